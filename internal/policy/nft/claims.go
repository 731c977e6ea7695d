package nft

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
)

// claims has the interfaces with each IP or MAC address on each bridge, oldest first. A pod's owner can ask for either kind.
type claims map[claim][]policy.Interface

type claim struct{ bridge, address string }

func claimsOf(veths []policy.Interface) claims {
	all := claims{}
	oldestFirst := func(a, b policy.Interface) int { return a.Created.Compare(b.Created) }
	for _, i := range slices.SortedStableFunc(slices.Values(veths), oldestFirst) {
		for _, bridge := range i.Bridges {
			add := func(address []byte) {
				all[claim{bridge, string(address)}] = append(all[claim{bridge, string(address)}], i)
			}
			for _, addr := range i.Addresses {
				add(addr.AsSlice())
			}
			for _, mac := range i.MACs {
				add(mac)
			}
		}
	}
	return all
}

// identifies reports whether a bridge's packets with an address are an interface's. Two VLANs of a bridge can both have it.
func (all claims) identifies(i policy.Interface, bridge string, address []byte) bool {
	claimants := all[claim{bridge, string(address)}]
	return claimants[0].HostLink == i.HostLink &&
		!slices.ContainsFunc(claimants, func(other policy.Interface) bool { return other.Network != i.Network })
}

// knownByMAC returns the families in which its addresses do not identify a bridged interface, or IPAM has given it none.
func (all claims) knownByMAC(i policy.Interface) []kernel.Family {
	return slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool {
		return hasFamily(i, family) && !slices.ContainsFunc(i.Addresses, func(addr netip.Addr) bool {
			return kernel.FamilyOf(addr) == family && !all.identifies(i, i.Bridges[0], addr.AsSlice())
		})
	})
}

func hasFamily(i policy.Interface, family kernel.Family) bool {
	return slices.ContainsFunc(i.Addresses, func(addr netip.Addr) bool { return kernel.FamilyOf(addr) == family })
}

// taken reports whether another pod on the same network and bridge had an interface's address first.
func (all claims) taken(i policy.Interface, address []byte) bool {
	if len(i.Bridges) == 0 {
		return false
	}
	claimants := all[claim{i.Bridges[0], string(address)}]
	first := slices.IndexFunc(claimants, func(other policy.Interface) bool { return other.Network == i.Network })
	return !claimants[first].Pod.Same(i.Pod)
}
