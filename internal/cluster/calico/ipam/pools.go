package ipam

import (
	"crypto/sha256"
	"iter"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cni"
)

func hasBlocks(pool calico.Pool) bool {
	bits := pool.CIDR.Addr().BitLen()
	return pool.CIDR.IsValid() && pool.BlockSize >= max(pool.CIDR.Bits(), bits-maxHostBits) && pool.BlockSize <= bits
}

// refusal says why a pool gives no address for a use, or is empty.
func refusal(pool calico.Object[calico.Pool], use calico.Use) string {
	switch {
	case pool.Err != nil:
		return "cannot be read: " + pool.Err.Error()
	case pool.Spec.DisabledBy != "":
		return "is disabled by " + pool.Spec.DisabledBy
	case pool.Spec.Disabled:
		return "is disabled"
	case !hasBlocks(pool.Spec):
		return "has a blockSize that does not fit its cidr"
	case !slices.Contains(pool.Spec.AllowedUses, use):
		return "lacks " + string(use) + " in its allowedUses"
	}
	return ""
}

// namedPools returns the pools that a pod or a network names, in that order. Their selectors do not apply.
func (v *View) namedPools(names []string, family kernel.Family) (pools []calico.Pool, _ error) {
	for _, name := range names {
		cidr, _ := netip.ParsePrefix(name)
		at := slices.IndexFunc(v.Pools, func(pool calico.Object[calico.Pool]) bool {
			return pool.Meta.Name == name || cidr.IsValid() && pool.Spec.CIDR == cidr.Masked()
		})
		if at < 0 {
			return nil, cni.TryAgainLater.Errorf("no IPPool has the name or the cidr %.80q; create it, or name another", name)
		} else if why := refusal(v.Pools[at], calico.Workload); why != "" {
			return nil, cni.TryAgainLater.Errorf("the IPPool %s %s; change it, or name another", v.Pools[at].Meta.Name, why)
		} else if kernel.FamilyOf(v.Pools[at].Spec.CIDR.Addr()) != family {
			return nil, cni.InvalidConfig.Errorf("the IPPool %s is among the %s pools, and has the cidr %s; name another",
				v.Pools[at].Meta.Name, family, v.Pools[at].Spec.CIDR)
		}
		pools = append(pools, v.Pools[at].Spec)
	}
	return pools, nil
}

// poolsOfNode returns the pools that select a node and give addresses for a use.
func (v *View) poolsOfNode(node *calico.Node, family kernel.Family, use calico.Use) (pools []calico.Pool) {
	for _, pool := range v.Pools {
		if refusal(pool, use) == "" && kernel.FamilyOf(pool.Spec.CIDR.Addr()) == family && pool.Spec.NodeSelector.Matches(node.Labels) {
			pools = append(pools, pool.Spec)
		}
	}
	return pools
}

// offLimits returns the parts of some pools that have another use, in order and with no overlap. A block there would
// take the routes to the nodes' network, or could be claimed at the same moment as one of another size.
func (v *View) offLimits(pools ...calico.Pool) (ranges []netip.Prefix) {
	for _, pool := range pools {
		isPart := func(part netip.Prefix) bool { return part.Bits() > pool.CIDR.Bits() && pool.CIDR.Contains(part.Addr()) }
		for _, other := range v.Pools {
			if !other.Spec.Disabled && other.Spec.BlockSize != pool.BlockSize && isPart(other.Spec.CIDR) {
				ranges = append(ranges, other.Spec.CIDR)
			}
		}
		for _, node := range v.Nodes {
			// A pool that lies wholly in a node's subnet can be meant to, and loses only the node's own address.
			if own := *node.Address.Of(kernel.FamilyOf(pool.CIDR.Addr())); isPart(own) {
				ranges = append(ranges, own.Masked())
			} else if pool.CIDR.Contains(own.Addr()) {
				ranges = append(ranges, kernel.SingleIP(own.Addr()))
			}
			for _, addr := range node.Addresses {
				if pool.CIDR.Contains(addr) {
					ranges = append(ranges, kernel.SingleIP(addr))
				}
			}
		}
	}
	return kernel.Aggregate(ranges)
}

func rangesOf(pools []calico.Pool) (ranges []netip.Prefix) {
	for _, pool := range pools {
		ranges = append(ranges, pool.CIDR)
	}
	return ranges
}

// unclaimed yields the blocks of a pool that overlap nothing taken, and are not wholly reserved. Each node starts at a
// place of its own, so that nodes seldom race for a block.
func unclaimed(pool calico.Pool, node string, taken, reserved []netip.Prefix) iter.Seq[netip.Prefix] {
	first, last, hash := pool.CIDR.Addr().AsSlice(), kernel.LastOf(pool.CIDR).AsSlice(), sha256.Sum256([]byte(node))
	for i := range first {
		first[i] |= (first[i] ^ last[i]) & hash[i]
	}
	start, _ := netip.AddrFromSlice(first)
	start = netip.PrefixFrom(start, pool.BlockSize).Masked().Addr()
	return func(yield func(netip.Prefix) bool) {
		for _, span := range [][2]netip.Addr{{start, kernel.LastOf(pool.CIDR)}, {pool.CIDR.Addr(), start.Prev()}} {
			for at := span[0]; at.IsValid() && at.Compare(span[1]) <= 0; {
				cidr := netip.PrefixFrom(at, pool.BlockSize)
				if obstacle, found := overlapping(taken, cidr); found {
					cidr = netip.PrefixFrom(at, min(obstacle.Bits(), cidr.Bits()))
				} else if obstacle, found := overlapping(reserved, cidr); found && obstacle.Bits() <= cidr.Bits() {
					cidr = obstacle
				} else if !yield(cidr) {
					return
				}
				at = kernel.LastOf(cidr).Next()
			}
		}
	}
}
