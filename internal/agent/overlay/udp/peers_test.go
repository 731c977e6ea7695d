package udp

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agent/mesh"
)

func TestPeersMatchALinearSearch(t *testing.T) {
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.AddrFrom4([4]byte{10, 0, rapid.ByteMax(3).Draw(t, "third"), rapid.ByteMax(1).Draw(t, "fourth")})
	})
	rapid.Check(t, func(t *rapid.T) {
		var table peers
		model := map[netip.Prefix]mesh.TunnelPeer{}
		for range 40 {
			subnet := netip.PrefixFrom(addr.Draw(t, "subnet"), rapid.SampledFrom([]int{0, 23, 24, 32}).Draw(t, "bits")).Masked()
			remote := mesh.TunnelPeer{Subnet: subnet, Endpoint: netip.AddrPortFrom(addr.Draw(t, "endpoint"), defaultPort)}
			if rapid.Bool().Draw(t, "add") {
				table.add(remote)
				model[subnet] = remote
			} else if table.remove(remote); model[subnet] == remote {
				delete(model, subnet)
			}
			probe, known := addr.Draw(t, "probe"), false
			var want *mesh.TunnelPeer
			for _, r := range model {
				if known = known || r.Endpoint.Addr() == probe; r.Subnet.Contains(probe) && (want == nil || r.Subnet.Bits() > want.Subnet.Bits()) {
					want = &r
				}
			}
			if got := table.route(probe); (got == nil) != (want == nil) || got != nil && *got != *want {
				t.Fatalf("route(%s) = %v, want %v", probe, got, want)
			}
			if table.knows(probe) != known || len(table.list()) != len(model) {
				t.Fatalf("knows(%s) = %t with %v; the model has %v", probe, !known, table.list(), model)
			}
		}
		for _, remote := range table.list() {
			table.remove(remote)
		}
		if !table.subnets.empty() || !table.senders.empty() {
			t.Fatal("nodes are left in an empty table")
		}
	})
}
