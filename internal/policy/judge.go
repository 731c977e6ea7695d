package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// isolating returns the policies that select a pod in a direction. One whose
// labels are not known may be selected by any, and is allowed nothing.
func (c *Cluster) isolating(pod *Pod, d Direction) (policies []*Policy) {
	if pod == nil {
		return nil
	}
	for _, policy := range c.policies[pod.Namespace] {
		if policy.isolates(d) && (pod.Unknown || policy.PodSelector.Matches(pod.Labels)) {
			policies = append(policies, policy)
		}
	}
	return policies
}

// End names the holder of an address.
func (c *Cluster) End(addr netip.Addr) agentapi.End {
	if pod := c.at(addr).pod; pod != nil {
		return agentapi.End{Address: addr, Pod: pod.String()}
	}
	return agentapi.End{Address: addr}
}

// Isolating names the policies that select the pod on one side of a connection.
func (c *Cluster) Isolating(flow agentapi.Flow, d Direction) []string {
	return c.rule(flow, d).Isolating
}

// Judge says what the policies make of a connection. ownAddress tells those of this node.
func (c *Cluster) Judge(flow agentapi.Flow, ownAddress func(netip.Addr) bool) agentapi.Explanation {
	from, to := flow.From.Address, flow.To.Address
	e := agentapi.Explanation{Flow: flow, Egress: c.rule(flow, Egress), Ingress: c.rule(flow, Ingress)}
	if server := c.at(to); from == to {
		e.Egress = agentapi.Ruling{Allowed: true, Reason: "a pod can always reach itself"}
		e.Ingress = e.Egress
	} else if server.pod != nil && (slices.Contains(server.pod.NodeAddresses, from) || server.here && ownAddress(from)) {
		e.Ingress = agentapi.Ruling{Allowed: true, Reason: "a node can always reach its own pods", Isolating: e.Ingress.Isolating}
	}
	e.Allowed = e.Egress.Allowed && e.Ingress.Allowed
	return e
}

// Forbids reports whether this node would not let a connection start.
func (c *Cluster) Forbids(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	client, server := c.at(flow.From.Address).here, c.at(flow.To.Address).here
	if !client && !server {
		return false
	}
	e := c.Judge(flow, ownAddress)
	return client && !e.Egress.Allowed || server && !e.Ingress.Allowed
}

func (c *Cluster) rule(flow agentapi.Flow, d Direction) (ruling agentapi.Ruling) {
	own, other := flow.To.Address, flow.From.Address
	if d == Egress {
		own, other = other, own
	}
	pod := c.at(own).pod
	policies := c.isolating(pod, d)
	for _, policy := range policies {
		ruling.Isolating = append(ruling.Isolating, policy.String())
	}
	switch {
	case pod == nil:
		return agentapi.Ruling{Allowed: true, Reason: "it is not on the pod network, so no policy selects it"}
	case len(policies) == 0:
		return agentapi.Ruling{Allowed: true, Reason: fmt.Sprintf("no policy selects it for %s", d)}
	case pod.Unknown:
		ruling.Reason = "the API has no such pod any more, so its labels are not known"
		return ruling
	}
	peer, server := c.at(other), c.at(flow.To.Address).pod
	for _, policy := range policies {
		for i, rule := range policy.rules(d) {
			if rule.hasPeer(d, policy.Namespace, other, peer) && rule.hasPort(flow, server) {
				ruling.Allowed, ruling.Policy, ruling.Rule = true, policy.String(), i+1
				ruling.Reason = fmt.Sprintf("policy %s, %s rule %d", policy, d, i+1)
				return ruling
			}
		}
	}
	ruling.Reason = fmt.Sprintf("no %s rule of %s allows it", d, strings.Join(ruling.Isolating, ", "))
	return ruling
}

func (r Rule) hasPeer(d Direction, namespace string, addr netip.Addr, h holder) bool {
	return len(r.peers(d)) == 0 || slices.ContainsFunc(r.peers(d), func(peer Peer) bool {
		if peer.IPBlock != nil {
			return slices.ContainsFunc(peer.IPBlock.spans(), func(s span) bool { return s.contains(addr) })
		}
		return peer.selects(namespace, h)
	})
}

func (r Rule) hasPort(flow agentapi.Flow, server *Pod) bool {
	return len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(port Port) bool {
		switch id := port.Port; {
		case ProtocolNamed(port.Protocol) != flow.Protocol:
			return false
		case id.Name != "":
			return server != nil && slices.Contains(server.Ports, NamedPort{id.Name, flow.Protocol, flow.Port})
		default:
			return id.Number == 0 || id.Number <= flow.Port && flow.Port <= max(id.Number, port.EndPort)
		}
	})
}
