package policy

import (
	"maps"
	"net/netip"
	"slices"
)

// Resolved returns the policies that select an interface, with those on trial. Their peers are all fixed addresses, and their
// ports all numbers, as the interface's network has them now. The rules of a secondary network only ever allow, so whatever is
// in doubt is left out.
func (c *Cluster) Resolved(i Interface, d Direction) (resolved Selection) {
	on, owner := c.On(i.Network), c.ownerOf(i)
	for _, one := range on.selectionOf(owner, d) {
		policy := *one.Policy
		policy.Rules = map[Direction][]Rule{d: nil}
		for _, rule := range one.Rules[d] {
			policy.Rules[d] = append(policy.Rules[d], on.resolve(rule, one.Policy, d, owner.Pod)...)
		}
		resolved = append(resolved, Selected{&policy, one.Doubtful})
	}
	return resolved
}

// resolve returns the rules that take the place of one. In egress, a port's name can have another number at each peer.
func (c *Cluster) resolve(rule Rule, policy *Policy, d Direction, subject *Pod) (more []Rule) {
	plain := Rule{Name: rule.Name, Action: rule.Action}
	for _, peer := range rule.Peers {
		if peer.Pods != nil {
			peer = Peer{Ranges: c.rangesOf(peer.Pods, policy)}
		}
		plain.Peers = append(plain.Peers, peer)
	}
	for _, port := range rule.Ports {
		if port.Name == "" {
			plain.Ports = append(plain.Ports, port)
			continue
		}
		// The zero Port keeps the list from becoming empty, which would stand for all ports.
		plain.Ports = append(plain.Ports, Port{})
		if d == Egress {
			more = append(more, c.toServersOf(port, rule, policy)...)
			continue
		}
		for _, number := range (Holder{Here: true, candidates: []candidate{c.candidate(subject)}}).PortsNamed(port, Yes) {
			plain.Ports = append(plain.Ports, Port{Protocol: port.Protocol, First: number, Last: number})
		}
	}
	return append(more, plain)
}

// toServersOf returns a rule for each number that a rule's peers give to a port's name.
func (c *Cluster) toServersOf(port Port, rule Rule, policy *Policy) (rules []Rule) {
	servers := map[uint16][]Range{}
	for _, addr := range c.peersOf(policy) {
		if h := c.peerAt(addr, policy); anyOf(rule.Peers, func(p Peer) Match { return p.Match(addr, h) }) == Yes {
			for _, number := range h.PortsNamed(port, Yes) {
				servers[number] = append(servers[number], Range{addr, addr})
			}
		}
	}
	for _, number := range slices.Sorted(maps.Keys(servers)) {
		rules = append(rules, Rule{Name: rule.Name, Action: rule.Action,
			Peers: []Peer{{Ranges: servers[number]}}, Ports: []Port{{Protocol: port.Protocol, First: number, Last: number}}})
	}
	return rules
}

// peersOf returns the pods' addresses on all of a policy's networks, in order.
func (c *Cluster) peersOf(policy *Policy) (all []netip.Addr) {
	for _, network := range policy.Networks {
		all = slices.AppendSeq(all, maps.Keys(c.holdersOn(network)))
	}
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}

// peerKey is one of a policy's peers, as the interfaces on one network see it.
type peerKey struct {
	pods    *Pods
	network string
}

func (c *Cluster) rangesOf(pods *Pods, policy *Policy) []Range {
	s, key := c.secondary, peerKey{pods, c.view.network}
	ranges, known := s.ranges[key]
	if known {
		return ranges
	}
	for _, addr := range c.peersOf(policy) {
		if c.peerAt(addr, policy).matchPods(pods) != Yes {
			continue
		} else if last := len(ranges) - 1; last >= 0 && ranges[last].Last.Next() == addr {
			ranges[last].Last = addr
		} else {
			ranges = append(ranges, Range{addr, addr})
		}
	}
	if s.ranges == nil {
		s.ranges = map[peerKey][]Range{}
	}
	s.ranges[key] = ranges
	return ranges
}
