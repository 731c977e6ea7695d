package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/kernel"
)

type selection struct {
	pod       *Pod
	direction Direction
}

// keptSelections is well above what a node's pods take. Pods that have changed or gone make up the rest.
const keptSelections = 4096

// isolating returns the policies that select a pod in a direction. One whose
// labels are not known may be selected by any, and is allowed nothing.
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

// Explain is Judge with what the fixed rules add.
func (c *Cluster) Explain(flow agentapi.Flow, settings Settings, ownAddress func(netip.Addr) bool) agentapi.Explanation {
	e := c.Judge(flow, ownAddress)
	if from := flow.From.Address; flow.Protocol == "udp" && slices.Contains(settings.TunnelPorts, flow.Port) &&
		c.at(from).pod != nil && kernel.Covers(settings.Networks, kernel.Alone(from)) && c.at(flow.To.Address).pod == nil {
		e.Allowed, e.Egress = false, agentapi.Ruling{Reason: "it is the overlay's port, through which a pod could forge its source", Isolating: e.Egress.Isolating}
	}
	e.Audit = settings.Audit
	return e
}

func (c *Cluster) fromOwnNode(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	server := c.at(flow.To.Address)
	return server.pod != nil && (slices.Contains(server.pod.NodeAddresses, flow.From.Address) || server.here && ownAddress(flow.From.Address))
}

// Forbids reports whether this node would not let a connection start. It is asked of every tracked one, so it words nothing.
func (c *Cluster) Forbids(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	denies := func(d Direction) bool {
		own, _ := d.ends(flow)
		h := c.at(own)
		if !h.here || len(c.isolating(h.pod, d)) == 0 {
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
	pod, peer, server := c.at(own).pod, c.at(other), c.at(flow.To.Address).pod
	for _, policy := range c.isolating(pod, d) {
		for i, rule := range policy.rules(d) {
			if !pod.Unknown && rule.hasPort(flow, server) && rule.hasPeer(d, policy.Namespace, other, peer) {
				return policy, i + 1
			}
		}
	}
	return nil, 0
}

func (c *Cluster) rule(flow agentapi.Flow, d Direction) (ruling agentapi.Ruling) {
	own, _ := d.ends(flow)
	pod := c.at(own).pod
	for _, policy := range c.isolating(pod, d) {
		ruling.Isolating = append(ruling.Isolating, policy.String())
	}
	switch policy, number := c.allowing(flow, d); {
	case pod == nil:
		return agentapi.Ruling{Allowed: true, Reason: "it is not on the pod network, so no policy selects it"}
	case len(ruling.Isolating) == 0:
		return agentapi.Ruling{Allowed: true, Reason: fmt.Sprintf("no policy selects it for %s", d)}
	case pod.Unknown:
		ruling.Reason = "the API has no such pod, so its labels are not known"
	case policy == nil:
		ruling.Reason = fmt.Sprintf("no %s rule of %s allows it", d, strings.Join(ruling.Isolating, ", "))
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
		return h.pod != nil && peer.covers(namespace, h.pod.Namespace, h.namespace) && peer.picks(h.pod)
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
