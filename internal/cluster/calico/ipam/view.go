package ipam

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// View is the cluster as the agent's watches show it. It can lag, so it only says where to look: every write is
// conditional on what was read from the server.
type View struct {
	Pools      []calico.Object[calico.Pool]
	Blocks     []calico.Object[calico.Block]
	Affinities []calico.Object[calico.Affinity]
	Nodes      map[string]*calico.Node
	// Reserved has the ranges of all IPReservations, in order and with no overlap.
	Reserved []netip.Prefix
	Config   Config
}

// Config is the spec of the IPAMConfig "default". The zero value has Calico's defaults.
type Config struct {
	// StrictAffinity forbids borrowing.
	StrictAffinity     bool
	AutoAllocateBlocks *bool
	MaxBlocksPerHost   int
	IPCooldownSeconds  int
}

func (c Config) claimsBlocks() bool      { return c.AutoAllocateBlocks == nil || *c.AutoAllocateBlocks }
func (c Config) maxBlocks() int          { return cmp.Or(c.MaxBlocksPerHost, 20) }
func (c Config) cooldown() time.Duration { return time.Duration(c.IPCooldownSeconds) * time.Second }

// Reservation is the spec of an IPReservation.
type Reservation []netip.Prefix

// UnmarshalJSON skips the entries that are neither an address nor a range, as Calico does.
func (r *Reservation) UnmarshalJSON(data []byte) error {
	var spec struct{ ReservedCIDRs []string }
	err := json.Unmarshal(data, &spec)
	for _, text := range spec.ReservedCIDRs {
		if cidr := new(calico.CIDR); cidr.UnmarshalText([]byte(strings.TrimSpace(text))) == nil && cidr.IsValid() {
			*r = append(*r, cidr.Prefix)
		}
	}
	return err
}

// overlapping returns a range that overlaps a prefix. The ranges are in order and do not overlap each other.
func overlapping(ranges []netip.Prefix, prefix netip.Prefix) (_ netip.Prefix, found bool) {
	at, found := slices.BinarySearchFunc(ranges, prefix, func(one, prefix netip.Prefix) int {
		if one.Overlaps(prefix) {
			return 0
		}
		return one.Addr().Compare(prefix.Addr())
	})
	if !found {
		return netip.Prefix{}, false
	}
	return ranges[at], true
}

// blocksOf returns the blocks that belong to a node or from which it has borrowed.
func (v *View) blocksOf(node string) (all []calico.Object[calico.Block]) {
	for _, b := range v.Blocks {
		if b.Spec.Node == node || slices.ContainsFunc(b.Spec.Borrowed, func(one calico.Borrowed) bool { return one.Node == node }) {
			all = append(all, b)
		}
	}
	return all
}

// affinitiesOf returns a node's affinities, by their blocks.
func (v *View) affinitiesOf(node string) map[netip.Prefix]calico.Affinity {
	all := map[netip.Prefix]calico.Affinity{}
	for _, one := range v.Affinities {
		if one.Spec.Node == node && isOfHost(one) {
			all[one.Spec.CIDR.Prefix] = one.Spec
		}
	}
	return all
}

func isOfHost(one calico.Object[calico.Affinity]) bool {
	return one.Err == nil && one.Spec.CIDR.IsValid() && cmp.Or(one.Spec.Type, "host") == "host"
}

// blockFor returns the block that has an address or would have it. It is not valid for an address outside all blocks and pools.
func (v *View) blockFor(addr netip.Addr) netip.Prefix {
	for _, b := range v.Blocks {
		if b.Spec.CIDR.Contains(addr) {
			return b.Spec.CIDR
		}
	}
	if pool, found := calico.PoolOf(v.Pools, netip.PrefixFrom(addr, addr.BitLen())); found && hasBlocks(pool.Spec) {
		return netip.PrefixFrom(addr, pool.Spec.BlockSize).Masked()
	}
	return netip.Prefix{}
}
