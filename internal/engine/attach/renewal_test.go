package attach

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestRoutesAfterANewLease(t *testing.T) {
	all := netip.MustParsePrefix("0.0.0.0/0")
	grant := func(address, gateway string) ledger.Grant {
		router := netip.MustParseAddr(gateway)
		return ledger.Grant{Address: netip.MustParsePrefix(address), Server: router, Routes: []cni.Route{{Dst: all, Gateway: router}}}
	}
	// The plugin sbr has moved the routes to table 100, and another plugin has added one.
	old, table := grant("10.0.0.5/24", "10.0.0.1"), new(100)
	lease := ledger.DHCP{Grant: &old, Shelved: []ledger.Route{
		{Route: cni.Route{Dst: old.Address.Masked(), Table: table}, Source: old.Address.Addr()},
		{Route: cni.Route{Dst: all, Gateway: old.Server, Table: table}},
		{Route: cni.Route{Dst: netip.MustParsePrefix("172.16.0.0/12"), Gateway: old.Server, Table: table}},
	}}
	for _, c := range []struct {
		next ledger.Grant
		want []string
	}{
		{grant("10.0.0.6/24", "10.0.0.1"), []string{"10.0.0.0/24 10.0.0.6 100", "0.0.0.0/0 10.0.0.1 100", "172.16.0.0/12 10.0.0.1 100"}},
		{grant("10.0.7.6/24", "10.0.7.1"), []string{"10.0.7.0/24 10.0.7.6 100", "0.0.0.0/0 10.0.7.1 100"}},
	} {
		var got []string
		for _, route := range routesFor(lease, c.next) {
			got = append(got, fmt.Sprint(route.Dst, cmp.Or(route.Gateway, route.Source), *route.Table))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("for %s: got %q, want %q", c.next.Address, got, c.want)
		}
	}
}
