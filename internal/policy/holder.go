package policy

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// holder is the pod that has an address. If the statuses of several pods list the address, and nothing on this node says
// which is right, the address gets only the rights that all those candidates share.
type holder struct {
	// candidates is empty for an address outside the cluster.
	candidates []candidate
	// here says that this node enforces its policies.
	here bool
}

type candidate struct {
	*Pod
	// namespace is nil while its labels are not known.
	namespace Labels
	// doubted says that its node is not known to have the address. Its own policies apply, but no other pod's policy accepts
	// it as a peer.
	doubted bool
}

func (h holder) isPod() bool { return len(h.candidates) > 0 }

// all reports whether the holder is a pod, and every candidate passes the test.
func (h holder) all(test func(candidate) bool) bool {
	return h.isPod() && !slices.ContainsFunc(h.candidates, func(c candidate) bool { return !test(c) })
}

// isPeer reports whether a peer of a policy in a namespace selects it.
func (h holder) isPeer(peer Peer, namespace string) bool {
	return h.all(func(c candidate) bool {
		return !c.doubted && peer.covers(namespace, c.Namespace, c.namespace) && peer.picks(c.Pod)
	})
}

func (h holder) hasPort(port NamedPort) bool {
	return h.all(func(c candidate) bool { return (!c.doubted || h.here) && slices.Contains(c.Ports, port) })
}

// portsNamed returns the numbers that a name stands for.
func (h holder) portsNamed(name string, protocol ledger.Protocol) (numbers []uint16) {
	if !h.isPod() {
		return nil
	}
	for _, port := range h.candidates[0].Ports {
		// Two containers may name the same one.
		if port.Name == name && port.Protocol == protocol && h.hasPort(port) && !slices.Contains(numbers, port.Number) {
			numbers = append(numbers, port.Number)
		}
	}
	return numbers
}

// at returns the holder of an address. An attachment on this node takes precedence over the pods' statuses.
func (c *Cluster) at(addr netip.Addr) holder {
	switch l := c.attached[addr]; {
	case l == nil:
		return c.byStatus(addr)
	case l.pod == nil:
		return holder{here: true}
	default:
		return holder{candidates: []candidate{{Pod: l.pod, namespace: c.namespaces[l.pod.Namespace]}}, here: true}
	}
}

// byStatus says who has an address by the pods' statuses, which is all that other nodes know.
func (c *Cluster) byStatus(addr netip.Addr) (h holder) {
	best := doubtful
	for _, pod := range c.listedBy[addr] {
		plausibility := c.plausibilityOf(pod.Node, addr)
		if plausibility > best {
			h, best = holder{}, plausibility
		}
		if plausibility == best {
			h.candidates = append(h.candidates, candidate{pod, c.namespaces[pod.Namespace], plausibility == doubtful})
			h.here = h.here || pod.Node == c.node
		}
	}
	slices.SortFunc(h.candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return h
}

// plausibility is how far a pod's status is believed. If several pods list an address, only the most plausible ones count.
type plausibility int

const (
	// impossible is for an address in another node's podCIDR.
	impossible plausibility = iota
	doubtful
	plausible
)

// plausibilityOf says whether a node could have given an address to its pod.
func (c *Cluster) plausibilityOf(node string, addr netip.Addr) plausibility {
	own, exists := c.podCIDRs[node]
	subnet := *own.Of(kernel.FamilyOf(addr))
	switch {
	case subnet.Contains(addr):
		return plausible
	case node == c.node && slices.ContainsFunc(c.unrecorded, func(l *local) bool { return slices.Contains(l.Addresses, addr) }):
		return plausible
	case within(c.assigned, addr):
		return impossible
	case exists && !subnet.IsValid():
		return plausible // It has some other source of addresses.
	case !exists && within(c.networks, addr):
		return plausible // The overlay keeps the route of a node that a restored or emptied store has lost.
	}
	return doubtful
}

// within takes ranges that are in order and do not overlap, so that only the last which starts by addr can hold it.
func within(ranges []netip.Prefix, addr netip.Addr) bool {
	next, found := slices.BinarySearchFunc(ranges, addr, func(p netip.Prefix, addr netip.Addr) int { return p.Addr().Compare(addr) })
	return found || next > 0 && ranges[next-1].Contains(addr)
}

// SetPodCIDRs replaces the podCIDRs of all nodes.
func (c *Cluster) SetPodCIDRs(all map[string]kernel.PerFamily[netip.Prefix]) {
	var subnets []netip.Prefix
	for _, own := range all {
		subnets = append(subnets, own.V4, own.V6)
	}
	defer c.touchChangedSince(*c)
	c.podCIDRs, c.assigned = all, kernel.Aggregate(slices.DeleteFunc(subnets, func(p netip.Prefix) bool { return !p.IsValid() }))
}

// SetNetworks replaces the ranges of the pod network, which must be in order and not overlap.
func (c *Cluster) SetNetworks(networks []netip.Prefix) {
	if !slices.Equal(c.networks, networks) {
		defer c.touchChangedSince(*c)
		c.networks, c.networksTouched = networks, true
	}
}

// touchChangedSince marks the addresses for which some pod's plausibility has changed.
func (c *Cluster) touchChangedSince(before Cluster) {
	for addr, pods := range c.listedBy {
		if slices.ContainsFunc(pods,
			func(pod *Pod) bool { return before.plausibilityOf(pod.Node, addr) != c.plausibilityOf(pod.Node, addr) }) {
			c.touched[addr] = true
		}
	}
}
