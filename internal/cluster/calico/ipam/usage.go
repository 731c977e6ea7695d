package ipam

import (
	"encoding/json"
	"net/netip"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// BlockUse is the part of an IPAMBlock's spec that says which addresses are taken. Unlike calico.Block, it changes with
// every allocation.
type BlockUse struct {
	cidr netip.Prefix
	// taken has the ordinals that are allocated or cool down.
	taken []uint16
}

// UnmarshalJSON implements json.Unmarshaler.
func (b *BlockUse) UnmarshalJSON(text []byte) error {
	var spec struct {
		CIDR        calico.CIDR
		Deleted     bool
		Allocations []*int
	}
	if err := json.Unmarshal(text, &spec); err != nil || spec.Deleted || !spec.CIDR.IsValid() {
		return err
	}
	*b = BlockUse{cidr: spec.CIDR.Prefix}
	for ordinal, index := range spec.Allocations[:min(len(spec.Allocations), 1<<min(hostBits(b.cidr), maxHostBits))] {
		if index != nil {
			b.taken = append(b.taken, uint16(ordinal))
		}
	}
	return nil
}

// Usage says how full each pool is that gives addresses to pods or tunnels. Reserved addresses are not part of a pool.
func (v *View) Usage(blocks []calico.Object[BlockUse]) (all []agentapi.Range) {
	for _, pool := range v.Pools {
		if refusal(pool, calico.Workload) != "" && refusal(pool, calico.Tunnel) != "" {
			continue
		}
		var used uint64
		for _, b := range blocks {
			if !b.Spec.cidr.Overlaps(pool.Spec.CIDR) {
				continue
			}
			for _, ordinal := range b.Spec.taken {
				addr := calico.AddrAt(b.Spec.cidr, int(ordinal))
				if _, reserved := overlapping(v.Reserved, kernel.SingleIP(addr)); !reserved && pool.Spec.CIDR.Contains(addr) {
					used++
				}
			}
		}
		size := cluster.CountAddresses([]netip.Prefix{pool.Spec.CIDR}, v.Reserved)
		all = append(all, agentapi.Range{
			Network: pool.Meta.Name, Range: pool.Spec.CIDR.String(), Shared: true, Size: size, Free: size - min(used, size),
		})
	}
	return all
}
