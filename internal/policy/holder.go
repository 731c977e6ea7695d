package policy

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// holder is who has an address. Where the statuses of several pods list it and nothing
// on this node says which is right, it has only the rights that they all share.
type holder struct {
	// claimants is empty for an address outside the cluster.
	claimants []claimant
	// here says that this node enforces its policies.
	here bool
}

type claimant struct {
	*Pod
	// namespace is nil while its labels are not known.
	namespace Labels
}

func (h holder) isPod() bool { return len(h.claimants) > 0 }

// all reports whether the holder is a pod, and a test holds whichever claimant it is.
func (h holder) all(test func(claimant) bool) bool {
	return h.isPod() && !slices.ContainsFunc(h.claimants, func(c claimant) bool { return !test(c) })
}

// isPeer reports whether a peer of a policy in a namespace selects it.
func (h holder) isPeer(peer Peer, namespace string) bool {
	return h.all(func(c claimant) bool { return peer.covers(namespace, c.Namespace, c.namespace) && peer.picks(c.Pod) })
}

func (h holder) hasPort(port NamedPort) bool {
	return h.all(func(c claimant) bool { return slices.Contains(c.Ports, port) })
}

// portsNamed returns the numbers that a name stands for.
func (h holder) portsNamed(name string, protocol ledger.Protocol) (numbers []uint16) {
	if !h.isPod() {
		return nil
	}
	for _, port := range h.claimants[0].Ports {
		// Two containers may name the same one.
		if port.Name == name && port.Protocol == protocol && h.hasPort(port) && !slices.Contains(numbers, port.Number) {
			numbers = append(numbers, port.Number)
		}
	}
	return numbers
}

// at says who has an address. An attachment here knows best.
func (c *Cluster) at(addr netip.Addr) holder {
	switch l := c.attached[addr]; {
	case l == nil:
		return c.claimed(addr)
	case l.pod == nil:
		return holder{here: true}
	default:
		return holder{claimants: []claimant{{l.pod, c.namespaces[l.pod.Namespace]}}, here: true}
	}
}

// claimed says who has an address by the pods' statuses, which is all that other nodes know.
func (c *Cluster) claimed(addr netip.Addr) (h holder) {
	for _, pod := range c.claims[addr] {
		if c.couldGive(pod.Node, addr) {
			h.claimants, h.here = append(h.claimants, claimant{pod, c.namespaces[pod.Namespace]}), h.here || pod.Node == c.node
		}
	}
	slices.SortFunc(h.claimants, func(a, b claimant) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return h
}

// couldGive reports whether a node's pod can have an address: one in the node's podCIDR or,
// where it has none of that family, one in no other node's.
func (c *Cluster) couldGive(node string, addr netip.Addr) bool {
	own := c.podCIDRs[node]
	if subnet := *own.Of(kernel.FamilyOf(addr)); subnet.IsValid() {
		return subnet.Contains(addr)
	}
	// The ranges are in order and do not overlap, so only the last that starts by addr can hold it.
	next, found := slices.BinarySearchFunc(c.assigned, addr, func(p netip.Prefix, addr netip.Addr) int { return p.Addr().Compare(addr) })
	return !found && (next == 0 || !c.assigned[next-1].Contains(addr))
}

// SetPodCIDRs replaces those of all the nodes.
func (c *Cluster) SetPodCIDRs(all map[string]kernel.PerFamily[netip.Prefix]) {
	var subnets []netip.Prefix
	for _, own := range all {
		subnets = append(subnets, own.V4, own.V6)
	}
	before := Cluster{podCIDRs: c.podCIDRs, assigned: c.assigned}
	c.podCIDRs, c.assigned = all, kernel.Aggregate(slices.DeleteFunc(subnets, func(p netip.Prefix) bool { return !p.IsValid() }))
	for addr, pods := range c.claims {
		if slices.ContainsFunc(pods, func(pod *Pod) bool { return before.couldGive(pod.Node, addr) != c.couldGive(pod.Node, addr) }) {
			c.touched[addr] = true
		}
	}
}
