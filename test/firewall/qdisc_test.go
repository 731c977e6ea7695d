package firewall

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// streamDuring has the host send datagrams to a closed port of a pod while steps run, and returns how many were lost.
func (p *pod) streamDuring(steps func()) (lost int) {
	var socket net.PacketConn
	p.host.Must(func() (err error) { socket, err = net.ListenPacket("udp4", ":0"); return err })
	defer socket.Close()
	to := &net.UDPAddr{IP: net.ParseIP(p.addr(v4)), Port: 9}
	var stop atomic.Bool
	defer stop.Store(true)
	sent := make(chan int, 1)
	go func() {
		count := 0
		for deadline := time.Now().Add(time.Minute); !stop.Load() && time.Now().Before(deadline); count++ {
			_, _ = socket.WriteTo(nil, to) // One that fails is lost too.
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil)
		}
		sent <- count
	}()
	steps()
	stop.Store(true)
	lost = <-sent
	// A full backlog on a busy machine drops packets at the pod's veth, which is past the bridge.
	counts := p.Sh(`awk '$1 == "Udp:" {unbound = $3} END {print unbound}' /proc/net/snmp`) + " " +
		p.host.Sh(`awk '$1 == "%s:" {print $13}' /proc/net/dev`, p.Result.Interfaces[1].Name)
	var arrived, overflowed int
	if _, err := fmt.Sscan(counts, &arrived, &overflowed); err != nil {
		p.host.t.Fatalf("the counters are %q: %v", counts, err)
	}
	return lost - arrived - overflowed
}

func TestPublishingDoesNotPauseABridge(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		before string
		// without is the feature to do without.
		without string
		// once says that the first port has to add the qdisc, and tcx that the bridge never needs one.
		once, tcx bool
	}{
		"Cleat's":                        {},
		"an administrator's":             {before: "ip link add br0 type bridge", tcx: true},
		"an administrator's without tcx": {before: "ip link add br0 type bridge", without: "tcx", once: true},
		"an administrator's with clsact": {before: "ip link add br0 type bridge; tc qdisc add dev br0 clsact"},
	} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, nft), network{native: true}
			h.Sh("%s", row.before)
			h.Env = []string{"CLEAT_WITHOUT=" + row.without}
			before := h.qdiscs()
			a, b := h.start("a", n), h.newPod("b", n, tcp(8080))
			h.Reaches("a", a.addr(v4), 80)
			warns := strings.Contains(h.Cleat("doctor --conf-dir /run/none || true"), "tc qdisc add dev br0 clsact")
			if row.tcx && !hasTCX() {
				row.tcx, row.once = false, true
			}
			if warns != row.once {
				t.Errorf("the doctor warns of a pause: %t", warns)
			}
			if row.once {
				if h.qdiscs() != before {
					t.Errorf("with no port, the bridge has got %s", h.qdiscs())
				}
				h.del(b.add())
			}
			// A pause is too short to be sure of catching a packet, so the qdisc must also be there all along, or never.
			wantQdisc := func() {
				t.Helper()
				if has := strings.Contains(h.qdiscs(), "clsact"); has == row.tcx {
					t.Fatalf("the bridge has a qdisc between its ports: %t", has)
				}
			}
			wantQdisc()
			lost := a.streamDuring(func() {
				for range 3 {
					b.add()
					h.Reaches("b", "127.0.0.1", 8080)
					h.del(b)
				}
			})
			if wantQdisc(); lost > 0 {
				t.Errorf("another container has lost %d packets", lost)
			}
			if filters := h.Sh("tc filter show dev br0 ingress"); filters != "" {
				t.Errorf("DEL has left %s", filters)
			}
			h.Cleat(fmt.Sprintf("uninstall --force --bin-dir %s --conf-dir %[1]s", t.TempDir()))
			if now := h.qdiscs(); now != before {
				t.Errorf("uninstall has left the qdiscs %q, want %q", now, before)
			}
		})
	}
}

// hasTCX reports whether the kernel has it, which the second kernel of the tests may not.
var hasTCX = sync.OnceValue(func() bool {
	symbols, _ := os.ReadFile("/proc/kallsyms")
	return bytes.Contains(symbols, []byte(" tcx_prog_attach\n"))
})

func TestLocalnetFilterOnAnAdministratorsBridge(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.bridgeNetfilter(true)
	h.ServeAt("private", "127.0.0.1:9000")
	h.Sh("ip link add br0 type bridge")
	p, publisher := h.start("a", n), h.start("b", n, tcp(8080))
	h.Reaches("b", "127.0.0.1", 8080)
	publisher.must("CHECK")
	if slices.Contains(h.Snapshot(), "tcx br0") != hasTCX() {
		t.Errorf("the kernel has tcx: %t, and the host has:\n%s", hasTCX(), strings.Join(h.Snapshot(), "\n"))
	}
	p.wantLoopbackPrivate()

	// The filter goes with the last port, so the administrator's own setting then has its effect.
	h.del(publisher)
	h.flush()
	h.Sh("echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet")
	p.Reaches("private", "127.0.0.1", 9000)
}
