package migrate

import (
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

func TestEachRouteIsLeftToTheProgramThatWantsIt(t *testing.T) {
	const uplink, tunnel = 2, 3
	vxlan := heirs{vxlan: map[int]bool{tunnel: true}, hasVXLAN: kernel.PerFamily[bool]{V4: true}, bgp: true}
	for name, test := range map[string]struct {
		heirs        heirs
		link, metric int
		want         netlink.RouteProtocol
	}{
		"VXLAN":                    {vxlan, tunnel, 0, unix.RTPROT_BOOT},
		"VXLAN, within the subnet": {vxlan, uplink, 0, link.FelixProtocol},
		"from BGP, beside VXLAN":   {vxlan, uplink, 1025, unix.RTPROT_BIRD},
		"IPIP, within the subnet":  {heirs{hasIPIP: true, bgp: true}, uplink, 0, unix.RTPROT_BIRD},
		"IPIP, with no BIRD":       {heirs{hasIPIP: true}, tunnel, 0, link.FelixProtocol},
	} {
		route := netlink.Route{Dst: kernel.IPNet(netip.MustParsePrefix("10.0.0.0/26")), LinkIndex: test.link, Priority: test.metric}
		if got := test.heirs.of(route); got != test.want {
			t.Errorf("%s: got the protocol %d, want %d", name, got, test.want)
		}
	}
}
