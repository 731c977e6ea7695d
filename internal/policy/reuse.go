package policy

import (
	"net/netip"
	"slices"
)

// Other nodes learn a pod's address from its status. While an address of this node's is listed
// only by the pod that had it before, they give its new holder that pod's rights. Only this node
// knows better, so it denies those connections until one of the two statuses has caught up.

// Reuse is the connections that other nodes would misjudge in one direction.
type Reuse struct {
	// Addresses are this node's, and Trusting those of the pods elsewhere whose policies favour an earlier holder of any of them.
	Addresses, Trusting []netip.Addr
}

// Reused returns the connections that other nodes' policies for a direction would misjudge.
func (c *Cluster) Reused(d Direction) (r Reuse) {
	misled := map[*Policy]bool{}
	for addr, l := range c.attached {
		listed := c.byStatus(addr)
		if !listed.all(func(other candidate) bool { return !other.runs(l.Pod) }) {
			continue
		}
		actual, found := c.At(addr), false
		for _, policy := range c.policies {
			if !policy.Trial && policy.covers("") && policy.favours(d, listed, actual) {
				misled[policy], found = true, true
			}
		}
		if found {
			r.Addresses = append(r.Addresses, addr)
		}
	}
	if len(misled) == 0 {
		return r
	}
	for pod := range c.pods.all {
		trusts := func(p *Policy) bool { return misled[p] && p.selects(c.candidate(pod)) != No }
		if pod.Node != c.node && !pod.HostNetwork &&
			(slices.ContainsFunc(c.policiesIn[pod.Namespace], trusts) || slices.ContainsFunc(c.policiesIn[""], trusts)) {
			r.Trusting = append(r.Trusting, pod.Addresses...)
		}
	}
	return r
}

// favours reports whether a rule allows or passes one holder and not the other, or denies only the other.
func (p *Policy) favours(d Direction, one, other Holder) bool {
	for check := range (Selected{Policy: p}).Checks(d) {
		matching, spared := one, other
		if check.Action == Log {
			continue
		} else if check.Action == Deny {
			matching, spared = other, one
		}
		for _, test := range check.Conditions {
			if test.End == d.Opposite().Own() && test.separates(matching, spared, check.Needs) {
				return true
			}
		}
		if slices.ContainsFunc(check.Peers, func(peer Peer) bool {
			return peer.Pods != nil && matching.matchPods(peer.Pods) >= check.Needs && spared.matchPods(peer.Pods) < check.Needs
		}) || d == Egress && slices.ContainsFunc(check.Ports, func(port Port) bool {
			return port.Name != "" && slices.ContainsFunc(matching.PortsNamed(port, check.Needs), func(number uint16) bool {
				return spared.matchPort(NamedPort{port.Name, port.Protocol, number}) < check.Needs
			})
		}) {
			return true
		}
	}
	return false
}

// separates reports whether one holder can pass the test with some certainty where the other does not.
func (test Condition) separates(passing, failing Holder, result Match) bool {
	needs := test.Needs(result)
	if test.Not {
		passing, failing = failing, passing
	}
	return slices.ContainsFunc(test.peers(), func(peer Peer) bool {
		if peer.Pods == nil {
			return false
		} else if test.Ports == nil {
			return passing.matchPods(peer.Pods) >= needs && failing.matchPods(peer.Pods) < needs
		}
		return slices.ContainsFunc(passing.SocketsNamed(netip.Addr{}, []Peer{peer}, test.Ports.Names, needs), func(at Socket) bool {
			return failing.matchSocket(peer.Pods, test.Ports.Names, at) < needs
		})
	})
}
