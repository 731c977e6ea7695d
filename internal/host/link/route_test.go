package link

import (
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestARouteYieldsOnlyToALaterLinksEqual(t *testing.T) {
	everywhere := netip.MustParsePrefix("0.0.0.0/0")
	others := []netlink.Route{{LinkIndex: 3, Dst: kernel.IPNet(everywhere), Table: unix.RT_TABLE_MAIN}}
	for name, tc := range map[string]struct {
		route cni.Route
		index int
		want  bool
	}{
		"an earlier link":     {cni.Route{Dst: everywhere, Table: new(unix.RT_TABLE_MAIN)}, 2, true},
		"no table named":      {cni.Route{Dst: everywhere}, 2, true},
		"a later link":        {cni.Route{Dst: everywhere}, 4, false},
		"another table":       {cni.Route{Dst: everywhere, Table: new(100)}, 2, false},
		"another metric":      {cni.Route{Dst: everywhere, Priority: 5}, 2, false},
		"another destination": {cni.Route{Dst: netip.MustParsePrefix("10.0.0.0/8")}, 2, false},
	} {
		if got := yields(ledger.Route{Route: tc.route}, tc.index, others); got != tc.want {
			t.Errorf("%s: got %t, want %t", name, got, tc.want)
		}
	}
}
