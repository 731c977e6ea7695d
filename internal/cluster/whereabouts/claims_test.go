package whereabouts

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
)

// Whatever a pool has lost, and in whichever order the nodes' claims arrive, it gives out exactly what is left.
func TestACoveredPoolGivesOutNoClaimedAddress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := poolOf(rapid.SampledFrom([]string{"10.0.0.0/28", "fd00::/124"}).Draw(t, "subnet"))
		p.Metadata.Name, p.Metadata.Annotations = poolName("blue", p.Spec.Range), map[string]string{}
		var all []netip.Addr
		for addr := p.Spec.Range.Addr(); p.Spec.Range.Contains(addr); addr = addr.Next() {
			all = append(all, addr)
		}
		some := rapid.SliceOfNDistinct(rapid.SampledFrom(all), 0, 5, rapid.ID)
		taken, seen := map[netip.Addr]bool{}, &claims{byNode: map[string]claim{}}
		for _, node := range []string{"n1", "n2"} {
			for _, second := range rapid.Permutation([]int64{1, 2, 3}).Draw(t, "order") {
				var own []ownAddress
				for _, addr := range some.Draw(t, "claimed") {
					network := rapid.SampledFrom([]string{"blue", "blue", ""}).Draw(t, "network")
					own = append(own, ownAddress{Network: network, Address: netip.PrefixFrom(addr, p.Spec.Range.Bits())})
					taken[addr] = taken[addr] || second == 3 && network == "blue"
				}
				seen.note(node, parseClaim(string(cni.JSON(claimOf(own, time.Unix(second, 0))))))
			}
		}
		for _, addr := range some.Draw(t, "kept") {
			p.Spec.Allocations[p.offsetOf(addr)], taken[addr] = allocation{ID: addr.String()}, true
		}
		kept := maps.Clone(p.Spec.Allocations)
		if seen.addPlaceholders(p); seen.addPlaceholders(p) {
			t.Fatal("a covered pool still lacks an address")
		}
		for offset, a := range p.Spec.Allocations {
			if a != kept[offset] && (kept[offset] != allocation{} || !seen.of(p.nodeOf(offset)).has(p.network(), p.prefixAt(offset))) {
				t.Fatalf("offset %s has %v in the place of %v", offset, a, kept[offset])
			}
		}
		span := agentapi.Span{Subnet: p.Spec.Range, First: all[0], Last: all[len(all)-1]}
		if got, want := p.free(span, func(netip.Addr) bool { return false }), all[slices.IndexFunc(all, func(a netip.Addr) bool { return !taken[a] })]; got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	})
}
