package policy

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Explainer says what becomes of connections, with the fixed rules and the translations on their way.
type Explainer struct {
	*Cluster
	Settings Settings
	// Own reports whether an address is this node's.
	Own func(netip.Addr) bool
	// Masquerades reports whether a pod's packets for an address leave with their node's address as the source.
	Masquerades func(netip.Addr) bool
	// Tunnelled reports whether the way to an address of another node's pod is a tunnel.
	Tunnelled func(netip.Addr) bool
	// LinkTo names the link by which this node reaches an address. Only host endpoints need it.
	LinkTo func(netip.Addr) string
}

// Explain is Judge with what the fixed rules and the host endpoints add.
func (x Explainer) Explain(flow agentapi.Flow) agentapi.Explanation {
	return x.withHosts(x.explainPods(flow), "", netip.AddrPort{})
}

func (x Explainer) explainPods(flow agentapi.Flow) agentapi.Explanation {
	e := x.Judge(flow, x.Own)
	ipip := x.Settings.IPIP && flow.From.Address.Is4() && ProtocolNumber(flow) == unix.IPPROTO_IPIP
	if from := flow.From.Address; (ipip || flow.Protocol == "udp" && slices.Contains(x.Settings.TunnelPorts, flow.Port)) &&
		x.At(from).IsPod() && kernel.Covers(x.networks, kernel.SingleIP(from)) && !x.At(flow.To.Address).IsPod() {
		e.Egress = overrule(e.Egress, false, "it is the overlay's port, through which a pod could forge its source")
		if ipip {
			e.Egress.Reason = "it is the overlay's protocol, through which a pod could forge its source"
		}
	}
	if to := flow.To.Address; to.Is6() && to.IsLinkLocalUnicast() && e.Egress.Allowed &&
		x.Selection(x.At(flow.From.Address), Egress).Enforced().CanDeny(Egress) {
		e.Egress = overrule(e.Egress, false, "a pod whose egress is restricted cannot reach its node's link-local addresses")
	}
	for d, ruling := range map[Direction]*agentapi.Ruling{Egress: &e.Egress, Ingress: &e.Ingress} {
		own, other := d.ends(flow)
		if !ruling.Allowed || !x.Holds(other) {
			continue
		} else if r := x.Reused(d); slices.Contains(r.Addresses, other) && slices.Contains(r.Trusting, own) {
			*ruling = overrule(*ruling, false,
				fmt.Sprintf("its node takes %s for an earlier pod's, until the status of the pod that has it now says so", other))
		}
	}
	e.Allowed, e.Audit = e.Egress.Allowed && e.Ingress.Allowed, x.Settings.Audit
	return e
}

// ExplainFromNode is Explain for a client in a node's own network, whose source address depends on the way.
func (x Explainer) ExplainFromNode(flow agentapi.Flow, node string) agentapi.Explanation {
	if server := x.At(flow.To.Address); server.IsPod() && server.candidates[0].Node != node {
		flow.From.Address = cmp.Or(x.sourceOf(node, server.candidates[0].Node, flow.To.Address), flow.From.Address)
	}
	return x.Explain(flow)
}

// ExplainFromAddress is Explain, except that a node's own address stands for a client in that node's network.
func (x Explainer) ExplainFromAddress(flow agentapi.Flow) agentapi.Explanation {
	given := flow.From
	node := x.NodeAt(given.Address)
	if node == "" || x.addressOf(node, kernel.FamilyOf(given.Address)) != given.Address {
		return x.Explain(flow)
	}
	e := x.ExplainFromNode(flow, node)
	if e.From.Address != given.Address {
		e.Via, e.Masqueraded, e.From = "the tunnel from node "+node, e.From.Address, given
	}
	return e
}

// ExplainFront explains the connection to each endpoint that a client can get from a front.
func (x Explainer) ExplainFront(client agentapi.End, sourcePort uint16, front Front) (all []agentapi.Explanation, _ error) {
	if !front.admits(client.Address) {
		return nil, fmt.Errorf("the loadBalancerSourceRanges of %s leave out %s, so kube-proxy drops its connections",
			front, client.Address)
	}
	home, isPod := x.NodeAt(client.Address), x.At(client.Address).IsPod()
	if isPod {
		home = x.At(client.Address).candidates[0].Node
	}
	// entry is the node that translates. For a client outside, that can be any.
	entry, arriving := cmp.Or(front.Node, home), client.Address
	if isPod && entry != home && x.Masquerades(front.Addr()) {
		arriving, isPod = cmp.Or(x.addressOf(home, kernel.FamilyOf(arriving)), arriving), false
	}
	local, masqueraded := front.treatment(isPod, home != "" && entry == home)
	endpoints := front.usable("")
	if local {
		endpoints = front.usable(entry)
	}
	if len(endpoints) == 0 {
		return nil, fmt.Errorf("%s has no ready endpoint for this client, so no connection to it can succeed", front)
	}
	for _, endpoint := range endpoints {
		flow := agentapi.Flow{From: client, To: x.End(endpoint.Address),
			Protocol: front.Protocol, Port: endpoint.Ports[front.PortName], SourcePort: sourcePort}
		through := func(node string) agentapi.Explanation {
			e := x.explainPods(flow)
			e.Via = front.String()
			if home != "" && entry != home {
				e.Egress = x.explainPods(agentapi.Flow{From: client, To: x.End(front.Addr()),
					Protocol: front.Protocol, Port: front.Port(), SourcePort: sourcePort}).Egress
			}
			seen := flow
			if seen.From = (agentapi.End{Address: arriving}); masqueraded && node != endpoint.Node {
				seen.From.Address = cmp.Or(x.sourceOf(node, endpoint.Node, endpoint.Address), arriving)
			}
			if seen.From.Address != client.Address && x.At(endpoint.Address).IsPod() {
				e.Ingress, e.Masqueraded = x.explainPods(seen).Ingress, seen.From.Address
			}
			e.Allowed = e.Egress.Allowed && e.Ingress.Allowed
			return x.withHosts(e, node, netip.AddrPortFrom(front.Addr(), front.Port()))
		}
		if entry != "" {
			all = append(all, through(entry))
			continue
		}
		other := x.otherNode(endpoint.Node)
		far, near := through(other), through(endpoint.Node)
		if far.Masqueraded.IsValid() {
			far.Via += " on node " + other
		}
		if all = append(all, far); near.Allowed != far.Allowed {
			near.Via += " on node " + endpoint.Node
			all = append(all, near)
		}
	}
	return all, nil
}

// NodeAt names the node that has an address, if any does.
func (x Explainer) NodeAt(addr netip.Addr) string {
	if x.Own(addr) {
		return x.node
	}
	for name, node := range x.nodes {
		if node.tunnelAddress(kernel.FamilyOf(addr)) == addr || slices.Contains(node.Tunnels, addr) {
			return name
		}
	}
	for pod := range x.pods.all {
		if slices.Contains(pod.NodeAddresses, addr) {
			return pod.Node
		}
	}
	return ""
}

// addressOf returns a node's own address, or the zero Addr if no pod's status has it.
func (c *Cluster) addressOf(node string, family kernel.Family) netip.Addr {
	for pod := range c.pods.all {
		for _, addr := range pod.NodeAddresses {
			if pod.Node == node && kernel.FamilyOf(addr) == family {
				return addr
			}
		}
	}
	return netip.Addr{}
}

// sourceOf returns the address from which one node sends to a pod on another.
func (x Explainer) sourceOf(node, podsNode string, pod netip.Addr) netip.Addr {
	family := kernel.FamilyOf(pod)
	tunnel, remote := x.nodes[node].tunnelAddress(family), pod
	// Only this node's routes can be seen, and one of the two nodes is another.
	if podsNode == x.node {
		remote = tunnel
	}
	if tunnel.IsValid() && x.Tunnelled(remote) {
		return tunnel
	}
	return x.addressOf(node, family)
}

// otherNode returns this node or else another that is not the given one, if there is any.
func (c *Cluster) otherNode(not string) string {
	for _, name := range append([]string{c.node}, slices.Sorted(maps.Keys(c.nodes))...) {
		if name != not {
			return name
		}
	}
	return not
}
