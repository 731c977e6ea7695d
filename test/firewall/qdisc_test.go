package firewall

import (
	"fmt"
	"net"
	"strings"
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
		p.host.Sh(`awk '$1 == "%s:" {print $13}' /proc/net/dev`, p.result.Interfaces[1].Name)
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
		// once says that the first port has to add the qdisc.
		once bool
	}{
		"Cleat's":                        {},
		"an administrator's":             {"ip link add br0 type bridge", true},
		"an administrator's with clsact": {"ip link add br0 type bridge; tc qdisc add dev br0 clsact", false},
	} {
		parallel(t, name, func(t *testing.T) {
			h, n := newHost(t, nft), network{native: true}
			h.Sh("%s", row.before)
			before := h.qdiscs()
			a, b := h.start("a", n), h.newPod("b", n, tcp(8080))
			h.Reaches("a", a.addr(v4), 80)
			if row.once {
				if h.qdiscs() != before {
					t.Errorf("with no port, the bridge has got %s", h.qdiscs())
				}
				h.del(b.add())
			}
			// A pause is too short to be sure of catching a packet, so the qdisc must also be there all along.
			wantQdisc := func() {
				t.Helper()
				if !strings.Contains(h.qdiscs(), "clsact") {
					t.Fatal("the bridge has no qdisc between its ports")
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
