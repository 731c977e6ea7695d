package policy

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func macOf(end policytest.End) (mac net.HardwareAddr) {
	end.Must(func() error {
		eth0, err := net.InterfaceByName("eth0")
		if err == nil {
			mac = eth0.HardwareAddr
		}
		return err
	})
	return mac
}

// sendFrame sends one of a type that nothing handles, from any address.
func sendFrame(end policytest.End, from, to net.HardwareAddr) {
	sendOn(end, "eth0", slices.Concat(to, from, unhandledFrame))
}

// unhandledFrame is what follows such a frame's addresses.
var unhandledFrame = append([]byte{0x88, 0xb5}, make([]byte, 46)...)

func sendOn(end policytest.End, name string, frame []byte) {
	end.Must(func() error {
		own, err := net.InterfaceByName(name)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: own.Index})
	})
}

func (n *node) forged() (count uint64) {
	n.Must(func() (err error) { count, err = enforce.Denied(policy.Forged); return err })
	return count
}

func TestNoPodTakesANeighboursMAC(t *testing.T) {
	t.Parallel()
	l := newLab(t, 3)
	l.load(l.fixed())
	n, victim, thief, client := l.nodes[1], l.ends[3], l.ends[4], l.ends[5]
	n.Must(func() error { return link.StopLinkLocalLearning("cni0", ledger.FromEnvironment()) })
	l.send(client.Probes(victim, 80, true))
	mac := macOf(victim)
	port := func() string { return n.Sh("bridge fdb show | awk '$1 == \"%s\" {print $3}'", mac) }
	before := port()

	sendFrame(thief, mac, net.HardwareAddr{0x01, 0x80, 0xc2, 0, 0, 0x0e})
	// It keeps its own IP addresses.
	thief.Sh("ip link set eth0 address %s", mac)
	l.send(thief.Probes(client, 80, false))
	if after := port(); after != before || n.forged() == 0 {
		t.Fatalf("the bridge has the address on %q, and had it on %q; %d frames were forged", after, before, n.forged())
	}
	l.send(client.Probes(victim, 80, true))

	thief.Sh("ip link set eth0 address 02:00:00:00:77:77")
	for _, end := range []policytest.End{thief, client} {
		end.Sh("ip neigh flush all")
	}
	l.send(thief.Probes(client, 80, true))
}

// advertise tells a neighbour that a target is at the sender's MAC address.
func advertise(from policytest.End, to, target netip.Addr) {
	body := slices.Concat([]byte{0x20, 0, 0, 0}, target.AsSlice(), []byte{2, 1}, macOf(from))
	from.Must(func() error {
		conn, err := icmp.ListenPacket("ip6:ipv6-icmp", from.Addresses[1].String())
		if err != nil {
			return err
		}
		defer conn.Close()
		message, err := (&icmp.Message{Type: ipv6.ICMPTypeNeighborAdvertisement, Body: &icmp.RawBody{Data: body}}).Marshal(nil)
		if err == nil {
			err = conn.IPv6PacketConn().SetHopLimit(255)
		}
		if err == nil {
			_, err = conn.WriteTo(message, &net.IPAddr{IP: to.AsSlice()})
		}
		return err
	})
}

func TestNoPodAnswersForANeighboursIPv6Address(t *testing.T) {
	t.Parallel()
	l := newLab(t, 3)
	n, victim, thief, client := l.nodes[1], l.ends[3], l.ends[4], l.ends[5]
	gateway := netip.MustParseAddr("fd00:244:0:2::1")
	poisoned := func() (count int) {
		l.send(client.Probes(victim, 80, true), client.Probes(l.outside, 80, true), n.end.Probes(victim, 80, true), thief.Probes(client, 80, true), thief.Probes(l.outside, 80, true))
		advertise(thief, client.Addresses[1], victim.Addresses[1])
		advertise(thief, client.Addresses[1], gateway)
		advertise(thief, gateway, victim.Addresses[1])
		// These follow the advertisements, by the same ways.
		l.send(thief.Probes(client, 80, true), thief.Probes(n.end, 80, true))
		for line := range strings.Lines(client.Sh("ip -6 neigh") + "\n" + n.Sh("ip -6 neigh")) {
			if address := netip.MustParseAddr(strings.Fields(line)[0]); strings.Contains(line, macOf(thief).String()) && (address == gateway || address == victim.Addresses[1]) {
				count++
			}
		}
		return count
	}
	if count := poisoned(); count != 3 {
		t.Fatalf("with no rules, %d entries lead to the thief, want 3", count)
	}
	client.Sh("ip neigh flush all")
	n.Sh("ip neigh flush all")
	l.load(l.fixed())
	if count := poisoned(); count != 0 || n.forged() != 3 {
		t.Fatalf("%d entries lead to the thief, and %d packets were forged; want 0 and 3", count, n.forged())
	}

	// A check for a duplicate must not fail by the thief's answer.
	const wanted = "fe80::77"
	thief.Sh("ip addr add %s/64 dev eth0 nodad", wanted)
	n.Sh("ip addr add %s/64 dev cni0", wanted)
	state := func() string { return n.Sh("ip -6 -oneline addr show dev cni0 to %s", wanted) }
	nettest.Eventually(t, "the check to end", func() bool { return !strings.Contains(state(), "tentative") || strings.Contains(state(), "dadfailed") })
	if strings.Contains(state(), "dadfailed") {
		t.Errorf("the bridge has lost its address: %s", state())
	}
}
