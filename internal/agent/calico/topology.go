package calico

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// topology is all that the node's routes follow from. It is cached as JSON, and never changed.
type topology struct {
	Self     string
	Kubelet  cluster.Profile
	Settings settings
	// Pools are the pools for pods. Of two that overlap, the narrower comes first.
	Pools  []pool
	Nodes  map[string]node
	Blocks []block
}

// settings are the keys of FelixConfiguration that concern the network.
type settings struct {
	VXLANVNI, VXLANPort           int
	IPIPMTU, VXLANMTU, VXLANMTUV6 int
	IPIPEnabled, VXLANEnabled     *bool
	ExternalNodesList             []calico.CIDR
	DefaultEndpointToHostAction   string
	ProgramClusterRoutes          string
	ServiceLoopPrevention         string
	ChainInsertMode, NFTablesMode string
	FeatureDetectOverride         string
}

// acceptsPods reports whether Felix would accept pods' packets in iptables' INPUT. From a table of its own it overrules no other.
func (s settings) acceptsPods() bool {
	// Felix's own default is to drop, but every installation of Calico overrides that.
	return strings.EqualFold(cmp.Or(s.DefaultEndpointToHostAction, "Accept"), "Accept") && !strings.EqualFold(s.NFTablesMode, "Enabled")
}

// followsKubeProxy reports whether Felix would use a table of its own wherever kube-proxy has one.
func (s settings) followsKubeProxy() bool {
	return strings.EqualFold(cmp.Or(s.NFTablesMode, "Auto"), "Auto")
}

// override returns what featureDetectOverride says of one of the features that Felix detects.
func (s settings) override(feature string) (value, given bool) {
	for item := range strings.SplitSeq(s.FeatureDetectOverride, ",") {
		if name, text, _ := strings.Cut(item, "="); strings.TrimSpace(name) == feature {
			value, err := strconv.ParseBool(strings.TrimSpace(text))
			return value, err == nil
		}
	}
	return false, false
}

// routesUnencapsulated reports whether pools with no tunnel are routed by their blocks, and not by BGP alone.
func (s settings) routesUnencapsulated() bool {
	return s.ProgramClusterRoutes == "Enabled" || s.ProgramClusterRoutes == "EnabledNoEncapOnly"
}

type pool struct {
	CIDR                     netip.Prefix
	Encapsulation            calico.Encapsulation
	CrossSubnet, NATOutgoing bool
	// GivesTunnelAddress says that the local node can get one from it. Even a Manual pool gives those.
	GivesTunnelAddress bool
}

// node has the fields of a calico.Node that routes need.
type node struct {
	Address      kernel.PerFamily[netip.Prefix]
	IPIPAddress  netip.Addr
	VXLANAddress kernel.PerFamily[netip.Addr]
	VXLANMAC     kernel.PerFamily[[6]byte]
}

// tunnelAddress returns the zero Addr if the node has none for such a tunnel.
func (n node) tunnelAddress(encapsulation calico.Encapsulation, family kernel.Family) netip.Addr {
	switch encapsulation {
	case calico.IPIP:
		return n.IPIPAddress
	case calico.VXLAN:
		return *n.VXLANAddress.Of(family)
	default:
		return netip.Addr{}
	}
}

// block is a calico.Block that is encoded field by field.
type block calico.Block

// lends reports whether a node other than the block's has an address.
func (b block) lends(addr netip.Addr) bool {
	return slices.ContainsFunc(b.Borrowed, func(one calico.Borrowed) bool { return one.Addr == addr })
}

// readTopology needs the cluster to have the node self. faults names the objects that it could not use whole.
func readTopology(c *calico.Cluster, self *calico.Node, nodes map[string]*calico.Node) (t *topology, faults error) {
	t = &topology{Self: self.Name, Settings: settings{VXLANVNI: 4096, VXLANPort: 4789}, Nodes: make(map[string]node, len(nodes))}
	faults = errors.Join(self.Err, calico.FelixFor(c.Felix.All(), self).Decode(&t.Settings))
	faults = errors.Join(faults, overlaps(c.Pools.All()))
	for _, object := range c.Pools.All() {
		if object.Err != nil {
			faults = errors.Join(faults, fmt.Errorf("IPPool %s: %w", object.Meta.Name, object.Err))
		}
		if spec := object.Spec; spec.ForPods() {
			if own := *self.Address.Of(kernel.FamilyOf(spec.CIDR.Addr())); own.Overlaps(spec.CIDR) && spec.Encapsulation != calico.Unencapsulated {
				faults = errors.Join(faults, fmt.Errorf("IPPool %s overlaps this node's subnet, %s, so pods cannot reach the hosts there; "+
					"move the pods to a pool with another cidr", object.Meta.Name, own.Masked()))
			}
			gives := !spec.Disabled && slices.Contains(spec.AllowedUses, calico.Tunnel) && spec.NodeSelector.Matches(self.Labels)
			t.Pools = append(t.Pools, pool{spec.CIDR, spec.Encapsulation, spec.CrossSubnet, spec.NATOutgoing, gives})
		}
	}
	slices.SortStableFunc(t.Pools, func(a, b pool) int { return b.CIDR.Bits() - a.CIDR.Bits() })
	for name, n := range nodes {
		t.Nodes[name] = node{n.Address, n.IPIPAddress, n.VXLANAddress, n.VXLANMAC}
	}
	blocks := c.Blocks.All()
	t.Blocks = make([]block, 0, len(blocks))
	for _, object := range blocks {
		if object.Spec.CIDR.IsValid() {
			t.Blocks = append(t.Blocks, block(object.Spec))
		}
	}
	return t, faults
}

// overlaps names the enabled pools that change how a part of another is routed or masqueraded. Calico's own API refuses such a
// pool, but a CustomResourceDefinition cannot.
func overlaps(pools []calico.Object[calico.Pool]) (faults error) {
	for i, first := range pools {
		for _, second := range pools[i+1:] {
			a, b := first.Spec, second.Spec
			if a.CIDR.Overlaps(b.CIDR) && a.ForPods() && b.ForPods() && !a.Disabled && !b.Disabled &&
				(a.Encapsulation != b.Encapsulation || a.CrossSubnet != b.CrossSubnet || a.NATOutgoing != b.NATOutgoing) {
				faults = errors.Join(faults, fmt.Errorf("the IPPools %s (%s) and %s (%s) overlap, and differ in their tunnel or natOutgoing; "+
					"delete one, or give both the same settings", first.Meta.Name, a.CIDR, second.Meta.Name, b.CIDR))
			}
		}
	}
	return faults
}

// poolOf returns false for a block whose pool has been deleted.
func (t *topology) poolOf(block netip.Prefix) (_ pool, found bool) {
	for _, one := range t.Pools {
		if one.CIDR.Bits() <= block.Bits() && one.CIDR.Contains(block.Addr()) {
			return one, true
		}
	}
	return pool{}, false
}

// ranges returns the ranges of the pools that pass a test.
func (t *topology) ranges(wanted func(pool) bool) (all []netip.Prefix) {
	for _, one := range t.Pools {
		if wanted(one) {
			all = append(all, one.CIDR)
		}
	}
	return kernel.Aggregate(all)
}

func (t *topology) networks() []netip.Prefix { return t.ranges(func(pool) bool { return true }) }

// uses reports whether the nodes have such a tunnel.
func (t *topology) uses(encapsulation calico.Encapsulation, family kernel.Family) bool {
	forced := t.Settings.VXLANEnabled
	if encapsulation == calico.IPIP {
		forced = t.Settings.IPIPEnabled
	}
	if forced != nil && family == kernel.IPv4 {
		return *forced
	}
	return slices.ContainsFunc(t.Pools, func(one pool) bool {
		return one.Encapsulation == encapsulation && kernel.FamilyOf(one.CIDR.Addr()) == family
	})
}

// alwaysTunnels reports whether a pool of the family has VXLAN also within a subnet.
func (t *topology) alwaysTunnels(family kernel.Family) bool {
	return slices.ContainsFunc(t.Pools, func(one pool) bool {
		return one.Encapsulation == calico.VXLAN && !one.CrossSubnet && kernel.FamilyOf(one.CIDR.Addr()) == family
	})
}

// subnets returns the addresses that are a node's, by its name: its blocks without what others have borrowed, and what it
// has borrowed.
func (t *topology) subnets(wanted func(node string) bool) map[string][]netip.Prefix {
	all := map[string][]netip.Prefix{}
	for _, b := range t.Blocks {
		if wanted(b.Node) {
			all[b.Node] = append(all[b.Node], without(b.CIDR, b.Borrowed)...)
		}
		for _, borrowed := range b.Borrowed {
			if wanted(borrowed.Node) {
				all[borrowed.Node] = append(all[borrowed.Node], kernel.SingleIP(borrowed.Addr))
			}
		}
	}
	return all
}

// without returns the fewest ranges that hold all of a range but some addresses.
func without(whole netip.Prefix, holes []calico.Borrowed) []netip.Prefix {
	if !slices.ContainsFunc(holes, func(hole calico.Borrowed) bool { return whole.Contains(hole.Addr) }) {
		return []netip.Prefix{whole}
	} else if whole.IsSingleIP() {
		return nil
	}
	lower := netip.PrefixFrom(whole.Addr(), whole.Bits()+1)
	return append(without(lower, holes), without(netip.PrefixFrom(kernel.LastOf(lower).Next(), lower.Bits()), holes)...)
}

// senders returns the ranges that may send into the tunnels.
func (t *topology) senders() []netip.Prefix {
	all := make([]netip.Prefix, 0, len(t.Nodes))
	for _, n := range t.Nodes {
		for _, family := range kernel.Families {
			if address := *n.Address.Of(family); address.IsValid() {
				all = append(all, kernel.SingleIP(address.Addr()))
			}
		}
	}
	for _, external := range t.Settings.ExternalNodesList {
		if external.IsValid() {
			all = append(all, external.Prefix)
		}
	}
	return kernel.Aggregate(all)
}
