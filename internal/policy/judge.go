package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

type selection struct {
	pod       *Pod
	direction Direction
}

// keptSelections limits the cache of selections. It is well above what a node's pods need, so the cache fills up only with
// pods that have changed or gone.
const keptSelections = 4096

// isolating returns the policies that select a pod in a direction. A pod whose labels are not known counts as selected by
// every policy, and is allowed nothing.
func (c *Cluster) isolating(pod *Pod, d Direction) []*Policy {
	policies, known := c.selections[selection{pod, d}]
	if known || pod == nil {
		return policies
	}
	for _, policy := range c.policies[pod.Namespace] {
		if policy.isolates(d) && (pod.Unknown || policy.PodSelector.Matches(pod.Labels)) {
			policies = append(policies, policy)
		}
	}
	if len(c.selections) >= keptSelections {
		clear(c.selections)
	}
	c.selections[selection{pod, d}] = policies
	return policies
}

// selecting returns the policies that isolate any candidate for an address. granting has those whose rules may allow traffic,
// which are the ones that select every isolated candidate.
func (c *Cluster) selecting(h holder, d Direction) (isolating, granting []*Policy) {
	for _, one := range h.candidates {
		own := c.isolating(one.Pod, d)
		switch {
		case len(own) == 0:
			continue
		case isolating == nil:
			isolating, granting = own, own
		default:
			isolating = slices.Concat(isolating,
				slices.DeleteFunc(slices.Clone(own), func(p *Policy) bool { return slices.Contains(isolating, p) }))
			granting = slices.DeleteFunc(slices.Clone(granting), func(p *Policy) bool { return !slices.Contains(own, p) })
		}
		if one.Unknown {
			granting = nil
		}
	}
	return isolating, granting
}

// End names the pod that has an address, or each pod that may have it.
func (c *Cluster) End(addr netip.Addr) agentapi.End {
	var names []string
	for _, one := range c.at(addr).candidates {
		names = append(names, one.String())
	}
	return agentapi.End{Address: addr, Pod: strings.Join(names, " or ")}
}

// Isolating names the policies that select the pod on one side of a connection.
func (c *Cluster) Isolating(flow agentapi.Flow, d Direction) []string {
	return c.rule(flow, d).Isolating
}

// Judge says whether the policies allow a connection, and why. ownAddress reports whether an address is this node's.
func (c *Cluster) Judge(flow agentapi.Flow, ownAddress func(netip.Addr) bool) agentapi.Explanation {
	e := agentapi.Explanation{Flow: flow, Egress: c.rule(flow, Egress), Ingress: c.rule(flow, Ingress)}
	if flow.From.Address == flow.To.Address {
		e.Egress = agentapi.Ruling{Allowed: true, Reason: "a pod can always reach itself"}
		e.Ingress = e.Egress
	} else if c.fromOwnNode(flow, ownAddress) {
		e.Ingress = agentapi.Ruling{Allowed: true, Reason: "a node can always reach its own pods", Isolating: e.Ingress.Isolating}
	}
	e.Allowed = e.Egress.Allowed && e.Ingress.Allowed
	return e
}

func (c *Cluster) fromOwnNode(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	server := c.at(flow.To.Address)
	return server.all(func(pod candidate) bool { return slices.Contains(pod.NodeAddresses, flow.From.Address) }) ||
		server.isPod() && server.here && ownAddress(flow.From.Address)
}

// Forbids reports whether this node would not let a connection start. It is called for every conntrack entry, so it builds no
// explanation.
func (c *Cluster) Forbids(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	denies := func(d Direction) bool {
		own, _ := d.ends(flow)
		h := c.at(own)
		if !h.here {
			return false
		} else if isolating, _ := c.selecting(h, d); len(isolating) == 0 {
			return false
		}
		allowing, _ := c.allowing(flow, d)
		return allowing == nil
	}
	return flow.From.Address != flow.To.Address && (denies(Egress) || denies(Ingress) && !c.fromOwnNode(flow, ownAddress))
}

// ends returns the address that a direction's policies select, and its peer's.
func (d Direction) ends(flow agentapi.Flow) (own, other netip.Addr) {
	if d == Egress {
		return flow.From.Address, flow.To.Address
	}
	return flow.To.Address, flow.From.Address
}

// allowing returns the first policy that allows a connection on one side, and its rule, which counts from 1.
func (c *Cluster) allowing(flow agentapi.Flow, d Direction) (*Policy, int) {
	own, other := d.ends(flow)
	peer, server := c.at(other), c.at(flow.To.Address)
	_, granting := c.selecting(c.at(own), d)
	for _, policy := range granting {
		for i, rule := range policy.rules(d) {
			if rule.hasPort(flow, server) && rule.hasPeer(d, policy.Namespace, other, peer) {
				return policy, i + 1
			}
		}
	}
	return nil, 0
}

func (c *Cluster) rule(flow agentapi.Flow, d Direction) (ruling agentapi.Ruling) {
	own, _ := d.ends(flow)
	h := c.at(own)
	isolating, _ := c.selecting(h, d)
	for _, policy := range isolating {
		ruling.Isolating = append(ruling.Isolating, policy.String())
	}
	switch policy, number := c.allowing(flow, d); {
	case !h.isPod() && kernel.Covers(c.networks, kernel.SingleIP(own)):
		return agentapi.Ruling{Allowed: true, Reason: "no pod has this address, so no policy selects it"}
	case !h.isPod():
		return agentapi.Ruling{Allowed: true, Reason: "it is not on the pod network, so no policy selects it"}
	case len(ruling.Isolating) == 0:
		return agentapi.Ruling{Allowed: true, Reason: fmt.Sprintf("no policy selects it for %s", d)}
	case h.candidates[0].Unknown:
		ruling.Reason = "the API has no such pod, so its labels are not known"
	case policy == nil:
		ruling.Reason = fmt.Sprintf("no %s rule of %s allows it", d, strings.Join(ruling.Isolating, ", "))
		if len(c.at(flow.From.Address).candidates) > 1 || len(c.at(flow.To.Address).candidates) > 1 {
			ruling.Reason += " for every pod whose status has the address"
		}
	default:
		ruling.Allowed, ruling.Policy, ruling.Rule = true, policy.String(), number
		ruling.Reason = fmt.Sprintf("policy %s, %s rule %d", policy, d, number)
	}
	return ruling
}

func (r Rule) hasPeer(d Direction, namespace string, addr netip.Addr, h holder) bool {
	return len(r.peers(d)) == 0 || slices.ContainsFunc(r.peers(d), func(peer Peer) bool {
		if peer.IPBlock != nil {
			return slices.ContainsFunc(peer.IPBlock.spans(), func(s span) bool { return s.contains(addr) })
		}
		return h.isPeer(peer, namespace)
	})
}

func (r Rule) hasPort(flow agentapi.Flow, server holder) bool {
	return len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(port Port) bool {
		switch id := port.Port; {
		case ProtocolNamed(port.Protocol) != flow.Protocol:
			return false
		case id.Name != "":
			return server.hasPort(NamedPort{id.Name, flow.Protocol, flow.Port})
		default:
			return id.Number == 0 || id.Number <= flow.Port && flow.Port <= max(id.Number, port.EndPort)
		}
	})
}
