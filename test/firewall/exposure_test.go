package firewall

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// routeLoopbackTo makes a namespace send what is for 127.0.0.1 over its link.
func routeLoopbackTo(n *nettest.Namespace, gateway string) {
	n.Sh(`ip -4 addr flush dev lo; echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet
		ip route add 127.0.0.1 via %s`, gateway)
}

func (h *host) localnetLinks() []string {
	h.t.Helper()
	return strings.Fields(h.Sh("cd /proc/sys/net/ipv4/conf; grep -l 1 */route_localnet | cut -d/ -f1"))
}

func TestLoopbackStaysPrivate(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		h.ServeAt("private", "127.0.0.1:9000")
		neighbour := h.start("neighbour", n)
		routeLoopbackTo(neighbour.Namespace, n.gateway(v4))
		routeLoopbackTo(h.Outside.Namespace, v4.host)
		// The test can tell: this is what route_localnet does with no guard.
		h.Sh("echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet")
		neighbour.Reaches("private", "127.0.0.1", 9000)
		h.Sh("echo 0 >/proc/sys/net/ipv4/conf/br0/route_localnet")

		server := h.start("server", n, tcp(8080).on("127.0.0.1"))
		wantPrivate := func() {
			t.Helper()
			h.Reaches("server", "127.0.0.1", 8080)
			h.Reaches("private", "127.0.0.1", 9000)
			for _, client := range []*nettest.Container{neighbour.Container, h.Outside} {
				client.CannotReach("127.0.0.1", 8080)
				_, _ = client.Fetch("udp", "127.0.0.1", 9001, 50*time.Millisecond)
			}
			neighbour.CannotReach("127.0.0.1", 9000)
			// A UDP packet needs no reply to do harm, so count those that came in.
			if arrived := h.unboundUDP(); arrived != "0" {
				t.Errorf("%s UDP packets reached the host's loopback", arrived)
			}
			if links := h.localnetLinks(); !slices.Equal(links, []string{"br0"}) {
				t.Errorf("route_localnet is on for %v, want the bridge alone", links)
			}
		}
		wantPrivate()
		h.flush()
		late := h.start("late", n)
		wantPrivate()
		h.del(server)
		if links := h.localnetLinks(); len(links) > 0 {
			t.Errorf("route_localnet is on for %v, where no port needs it", links)
		}
		h.del(neighbour, late)
		h.wantNothingLeft()
	})
}

func TestLocalnetIsLeftAsItWasFound(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.start("bound", n, tcp(8080).on(v4.host), tcp(8080).on("::"))
	if links := h.localnetLinks(); len(links) > 0 {
		t.Errorf("route_localnet is on for %v, where no port needs it", links)
	}
	h.Sh("echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet")
	h.del(h.start("wild", n, tcp(8081)))
	if len(h.localnetLinks()) == 0 {
		t.Error("DEL turned off the administrator's route_localnet")
	}
}

// advertise sends one router advertisement for a prefix from eth0.
func advertise(n *nettest.Namespace, prefix string) {
	n.Sh("echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip addr add fe80::2/64 dev eth0 nodad")
	n.Must(func() error {
		link, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		socket, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		onLink := func(address string) unix.Sockaddr {
			return &unix.SockaddrInet6{Addr: netip.MustParseAddr(address).As16(), ZoneId: uint32(link.Index)}
		}
		if err := unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255); err != nil {
			return err
		}
		if err := unix.Bind(socket, onLink("fe80::2")); err != nil {
			return err
		}
		// RFC 4861: a default router, then an on-link /64 for autoconfiguration.
		header := []byte{134, 0, 0, 0, 64, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0}
		option := []byte{3, 4, 64, 0xc0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0}
		return unix.Sendto(socket, slices.Concat(header, option, netip.MustParseAddr(prefix).AsSlice()), 0, onLink("ff02::1"))
	})
}

func TestPodsAreNotRouters(t *testing.T) {
	t.Parallel()
	for name, n := range shapes {
		parallel(t, name, func(t *testing.T) {
			// With IPv6 in use the host forwards it, and that alone would make it deaf.
			n.families = []family{v4}
			h := newHost(t, nft)
			p := h.start("a", n, tcp(8080))
			advertise(p.Namespace, "fdaa::")
			p.works(8080)
			advertise(h.Outside.Namespace, "fdbb::")
			var state string
			nettest.Eventually(t, "the real router's prefix", func() bool {
				state = h.Sh("ip -6 addr; ip -6 route")
				return strings.Contains(state, "fdbb:")
			})
			if strings.Contains(state, "fdaa:") || strings.Contains(state, "via fe80::2 dev br0") {
				t.Errorf("the host listened to a pod:\n%s", state)
			}
		})
	}
}
