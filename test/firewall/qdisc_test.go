package firewall

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// streamDuring has the host send datagrams to a pod while steps run, and returns how many the kernel dropped on the way out.
func (p *pod) streamDuring(steps func()) (dropped int) {
	var socket int
	p.host.Must(func() (err error) {
		if socket, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		return unix.SetsockoptInt(socket, unix.IPPROTO_IP, unix.IP_RECVERR, 1) // Otherwise UDP hides such a drop.
	})
	defer unix.Close(socket)
	var sink net.PacketConn
	p.Must(func() (err error) { sink, err = net.ListenPacket("udp4", ":9"); return err })
	defer sink.Close()
	to := &unix.SockaddrInet4{Port: 9, Addr: p.result.IPs[0].Address.Addr().As4()}
	var stop atomic.Bool
	defer stop.Store(true)
	done := make(chan int, 1)
	go func() {
		count := 0
		for deadline := time.Now().Add(time.Minute); !stop.Load() && time.Now().Before(deadline); {
			if errors.Is(unix.Sendto(socket, nil, 0, to), unix.ENOBUFS) {
				count++
			}
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil)
		}
		done <- count
	}()
	steps()
	stop.Store(true)
	return <-done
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
			dropped := a.streamDuring(func() {
				for range 3 {
					b.add()
					h.Reaches("b", "127.0.0.1", 8080)
					h.del(b)
				}
			})
			if wantQdisc(); dropped > 0 {
				t.Errorf("another container has lost %d packets", dropped)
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
