package link

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// hostUnderVPN has a bridge, a link with routed containers behind it, and a VPN whose table comes before the main one.
func hostUnderVPN(t *testing.T) *nettest.Host {
	h := nettest.NewHost(t, "")
	h.Sh(`ip link add br0 up type bridge; ip link add pods up type veth peer name peer; ip link set peer up
		ip link add vpn up type veth peer name far; ip link set far up
		for family in -4 -6; do ip $family route add default dev vpn table 52; ip $family rule add priority 100 table 52; done`)
	return h
}

func TestTowardFollowsTheMainTableUnderAVPN(t *testing.T) {
	h := hostUnderVPN(t)
	h.Sh(`ip address add 10.1.0.1/16 dev br0; ip address add fd00:1::1/64 dev br0 nodad
		ip route add 10.1.0.7 dev pods; ip route add fd00:1::7 dev pods; ip route add 10.1.0.7 dev br0 metric 9
		ip route add 10.1.2.0/24 via 10.1.0.2; ip route add fd00:1::8/126 via fd00:1::2 dev br0 onlink
		ip route add blackhole 10.1.3.0/24; ip route add 128.0.0.0/1 dev vpn; ip route add 10.2.0.0/16 dev pods table 7`)
	h.Must(func() error {
		var cache RouteCache
		for addr, want := range map[string]string{
			"10.1.0.7": "pods", "fd00:1::7": "pods", "10.1.0.8": "br0", "fd00:1::20": "br0",
			"10.1.2.1": "", "fd00:1::9": "", "10.1.3.1": "", "192.0.2.1": "", "10.2.0.1": "", "2001:db8::1": "",
		} {
			got := ""
			if found := cache.Toward(netip.MustParseAddr(addr)); found != nil {
				got = found.Attrs().Name
			}
			if got != want {
				t.Errorf("%s is a neighbour on %q, want %q", addr, got, want)
			}
		}
		return nil
	})
}

func TestAnAddressOnAnotherNodeIsNotInUseHere(t *testing.T) {
	h := hostUnderVPN(t)
	h.Sh(`ip route add 10.201.0.7 dev pods; ip route add 10.201.0.8 via 192.0.2.1 dev vpn onlink
		ip route add 10.201.0.9 nexthop via 192.0.2.1 dev vpn onlink nexthop via 192.0.2.2 dev vpn onlink`)
	h.Must(func() error {
		inUse := ScanInUseHere()
		for addr, want := range map[string]bool{"10.201.0.7": true, "10.201.0.8": false, "10.201.0.9": false} {
			if got := inUse(netip.MustParseAddr(addr)); got != want {
				t.Errorf("%s is in use: got %t, want %t", addr, got, want)
			}
		}
		return nil
	})
}

// Allocations stand for the cost, since a busy machine does not change their number.
func TestTowardCostsTheSameBesideManyContainersUnderAVPN(t *testing.T) {
	h := hostUnderVPN(t)
	addrOf := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}) }
	addRoutes := func(count int, table any) {
		var lines strings.Builder
		for i := range count {
			fmt.Fprintf(&lines, "route replace %s dev pods table %v\n", addrOf(i), table)
		}
		h.Sh("echo '%s' | ip -batch -", lines.String())
	}
	allocations := func(lookUp func()) (count float64) {
		h.Must(func() error { count = testing.AllocsPerRun(1, lookUp); return nil })
		return count
	}
	alone := func() { Toward(addrOf(1)) }
	each := func(count int) float64 {
		return allocations(func() {
			var cache RouteCache
			for i := range count {
				cache.Toward(addrOf(i))
			}
		}) / float64(count)
	}

	addRoutes(40, "main")
	fewAlone, fewEach := allocations(alone), each(40)
	addRoutes(400, SteeringTable)
	if many := allocations(alone); many > 1.5*fewAlone {
		t.Errorf("a look-up allocates %v times beside 400 steering routes, and %v times beside none", many, fewAlone)
	}
	addRoutes(400, "main")
	if many := each(400); many > 1.5*fewEach {
		t.Errorf("each of 400 look-ups allocates %v times, and each of 40 %v times", many, fewEach)
	}
}
