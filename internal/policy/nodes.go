package policy

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Node is what policies depend on. It is never changed once a Cluster has it.
type Node struct {
	Labels Labels
	// Addresses are those of its status.
	Addresses []netip.Addr
	// Tunnels are the addresses of its tunnels, if it has no podCIDR to take them from.
	Tunnels  []netip.Addr
	PodCIDRs kernel.PerFamily[netip.Prefix]
}

// addresses adds the node's two addresses in each podCIDR: its tunnel's, and its pods' gateway. Through either, a pod
// reaches the same services as through the address in the status.
func (n *Node) addresses() []netip.Addr {
	if n == nil {
		return nil
	}
	all := slices.Concat(n.Addresses, n.Tunnels)
	for _, subnet := range []netip.Prefix{n.PodCIDRs.V4, n.PodCIDRs.V6} {
		if subnet.IsValid() {
			all = append(all, subnet.Addr(), subnet.Addr().Next())
		}
	}
	return all
}

// tunnelAddress returns the source of what the node itself sends through a tunnel, or the zero Addr.
func (n *Node) tunnelAddress(family kernel.Family) netip.Addr {
	for i := 0; n != nil && i < len(n.Tunnels); i++ {
		if kernel.FamilyOf(n.Tunnels[i]) == family {
			return n.Tunnels[i]
		}
	}
	return n.podCIDR(family).Addr()
}

func (n *Node) podCIDR(family kernel.Family) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	return *n.PodCIDRs.Of(family)
}

// SetNodes replaces all nodes, by their names.
func (c *Cluster) SetNodes(all map[string]*Node) {
	before, nodes := *c, maps.Clone(all)
	for name, old := range before.nodes {
		if reflect.DeepEqual(old, nodes[name]) {
			nodes[name] = old
		} else {
			c.touch(old.addresses())
		}
	}
	c.nodes, c.nodesAt = nodes, make(map[netip.Addr][]*Node, len(c.nodesAt))
	var subnets []netip.Prefix
	for name, node := range nodes {
		addresses := node.addresses()
		if node != before.nodes[name] {
			c.touch(addresses)
		}
		for _, addr := range addresses {
			c.nodesAt[addr] = append(c.nodesAt[addr], node)
		}
		subnets = append(subnets, node.PodCIDRs.V4, node.PodCIDRs.V6)
	}
	if !maps.EqualFunc(before.nodes, nodes, func(a, b *Node) bool { return a.PodCIDRs == b.PodCIDRs }) {
		c.assigned = kernel.Aggregate(slices.DeleteFunc(subnets, func(p netip.Prefix) bool { return !p.IsValid() }))
		c.touchChangedSince(before)
	}
}
