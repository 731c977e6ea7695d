package policy

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Holder is what has an address. If the statuses of several pods list the address, and nothing on this node says which is
// right, the address gets only the rights that all those candidates share.
type Holder struct {
	// Here says that this node enforces its policies.
	Here bool
	// candidates is empty unless it is a pod, and nodes unless it is a node.
	candidates []candidate
	nodes      []*Node
	// unidentified says that the address is in the pod network, and that no pod or node is known to have it. A pod that has
	// just started on another node looks like that, so the address may be any pod's.
	unidentified bool
}

type candidate struct {
	*Pod
	// namespace is nil while its labels are not known.
	namespace Labels
	// account has the labels of its service account.
	account Labels
	// doubted says that its node is not known to have the address. Its own policies apply, but it only may be a rule's peer.
	doubted bool
}

func (c *Cluster) candidate(pod *Pod) candidate {
	return candidate{Pod: pod, namespace: c.namespaces[pod.Namespace], account: c.accounts[podName{pod.Namespace, pod.ServiceAccount}]}
}

// IsPod reports whether it is a pod.
func (h Holder) IsPod() bool { return len(h.candidates) > 0 }

// Identified reports whether it is a pod that the API has, a node, or a container of this node's that is no pod.
func (h Holder) Identified() bool {
	if h.IsPod() {
		return !h.candidates[0].Unknown
	}
	return h.Here || len(h.nodes) > 0
}

// Namespace returns the namespace of its pod. It is empty unless there is exactly one candidate.
func (h Holder) Namespace() string {
	if len(h.candidates) != 1 || h.unidentified {
		return ""
	}
	return h.candidates[0].Namespace
}

// all reports whether the holder is a pod, and every candidate passes the test.
func (h Holder) all(test func(candidate) bool) bool {
	return h.IsPod() && !slices.ContainsFunc(h.candidates, func(c candidate) bool { return !test(c) })
}

// match returns the result that all candidates have, or else Maybe.
func (h Holder) match(test func(candidate) Match) (result Match) {
	if h.unidentified {
		return Maybe
	}
	for i, one := range h.candidates {
		if own := test(one); i == 0 {
			result = own
		} else if own != result {
			return Maybe
		}
	}
	return result
}

func (h Holder) matchPods(pods *Pods) Match {
	// A full load spends most of its time here, nearly always on one candidate.
	if len(h.candidates) == 1 && !h.unidentified {
		return h.candidates[0].matchPeer(pods)
	}
	return h.match(func(c candidate) Match { return c.matchPeer(pods) })
}

func (c candidate) matchPeer(pods *Pods) Match {
	if c.doubted {
		return min(pods.match(c), Maybe)
	}
	return pods.match(c)
}

func (h Holder) matchPort(port NamedPort) Match {
	return h.match(func(c candidate) Match {
		match := matchOf(slices.Contains(c.Ports, port))
		if c.doubted && !h.Here {
			return min(match, Maybe)
		}
		return match
	})
}

// Match says whether the peer has an address, whose holder is given. Address sets are the cluster's to match.
func (p Peer) Match(addr netip.Addr, h Holder) Match {
	switch {
	case p.Pods != nil:
		return h.matchPods(p.Pods)
	case p.Nodes != nil:
		return matchOf(slices.ContainsFunc(h.nodes, func(n *Node) bool { return p.Nodes.Matches(n.Labels) }))
	}
	return matchOf(slices.ContainsFunc(p.Ranges, func(r Range) bool { return r.Contains(addr) }))
}

// PortsNamed returns the numbers that a port's name stands for, with at least the given certainty.
func (h Holder) PortsNamed(wanted Port, needs Match) (numbers []uint16) {
	for _, one := range h.candidates {
		for _, port := range one.Ports {
			// Two containers may name the same one.
			if port.Name == wanted.Name && port.Protocol == wanted.Protocol && h.matchPort(port) >= needs &&
				!slices.Contains(numbers, port.Number) {
				numbers = append(numbers, port.Number)
			}
		}
	}
	return numbers
}

// At returns the holder of an address. An attachment on this node takes precedence over the pods' statuses.
func (c *Cluster) At(addr netip.Addr) (h Holder) {
	if c.view.network != "" {
		return c.holderOn(addr, c.view.network)
	}
	switch l := c.attached[addr]; {
	case l == nil:
		h = c.byStatus(addr)
	case l.pod == nil:
		h.Here = true
	default:
		h = Holder{Here: true, candidates: []candidate{c.candidate(l.pod)}}
	}
	if h.nodes = c.nodesAt[addr]; len(h.nodes) > 0 && h.IsPod() {
		// A network with no gateway gives the first addresses of a podCIDR to pods.
		h.nodes = slices.DeleteFunc(slices.Clone(h.nodes), func(n *Node) bool { return !slices.Contains(n.Addresses, addr) })
	}
	h.unidentified = !h.Identified() && within(c.networks, addr)
	return h
}

// byStatus says who has an address by the pods' statuses, which is all that other nodes know.
func (c *Cluster) byStatus(addr netip.Addr) (h Holder) {
	best := doubtful
	for _, pod := range c.listedBy[addr] {
		plausibility := c.plausibilityOf(pod.Node, addr)
		if plausibility > best {
			h, best = Holder{}, plausibility
		}
		if plausibility == best {
			one := c.candidate(pod)
			one.doubted = plausibility == doubtful
			h.candidates = append(h.candidates, one)
			h.Here = h.Here || pod.Node == c.node
		}
	}
	slices.SortFunc(h.candidates, compareCandidates)
	return h
}

func compareCandidates(a, b candidate) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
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
	own, exists := c.nodes[node]
	subnet := own.podCIDR(kernel.FamilyOf(addr))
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

// SetNetworks replaces the ranges of the pod network, which must be in order and not overlap.
func (c *Cluster) SetNetworks(networks []netip.Prefix) {
	if !slices.Equal(c.networks, networks) {
		defer c.touchChangedSince(*c)
		c.networks, c.changes.Networks = networks, true
		// A sandbox that the API lacks is unidentified only within the pod network.
		c.touch(c.LocalAddresses())
	}
}

// Networks returns the ranges of the pod network.
func (c *Cluster) Networks() []netip.Prefix { return c.networks }

// SetSubnets replaces the ranges that this node gives addresses from, and reports whether they have changed.
func (c *Cluster) SetSubnets(subnets []netip.Prefix) (changed bool) {
	subnets = kernel.Aggregate(slices.Clone(subnets))
	if changed = !slices.Equal(c.subnets, subnets); changed {
		c.subnets, c.changes.Networks = subnets, true
	}
	return changed
}

// Subnets returns those ranges.
func (c *Cluster) Subnets() []netip.Prefix { return c.subnets }

// touchChangedSince marks the addresses for which some pod's plausibility has changed.
func (c *Cluster) touchChangedSince(before Cluster) {
	for addr, pods := range c.listedBy {
		if slices.ContainsFunc(pods,
			func(pod *Pod) bool { return before.plausibilityOf(pod.Node, addr) != c.plausibilityOf(pod.Node, addr) }) {
			c.changes.Addresses[addr] = true
		}
	}
}
