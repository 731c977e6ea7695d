package policy

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

// SecondaryEnd is one end of a connection on a secondary network.
type SecondaryEnd struct {
	Network string
	// Address is the unspecified one for an interface that has no IPAM.
	Address netip.Addr
	// through is set if the end is known to be an interface of this node's.
	through *Interface
}

// listedWith returns a network, and then those that some policy lists together with it. They may all describe one link.
func (c *Cluster) listedWith(network string) []string {
	var others []string
	for _, policy := range c.policies {
		if policy.covers(network) {
			others = append(others, policy.Networks...)
		}
	}
	slices.Sort(others)
	return append([]string{network}, slices.Compact(others)...)
}

// SecondaryEndAt returns the end that has an address on a network's link.
func (c *Cluster) SecondaryEndAt(network string, addr netip.Addr) SecondaryEnd {
	for _, name := range c.listedWith(network) {
		if len(c.holdersOn(name)[addr]) > 0 {
			return SecondaryEnd{Network: name, Address: addr}
		}
	}
	return SecondaryEnd{Network: network, Address: addr}
}

// SecondaryEndsOf returns the ends that a pod has on a network's link.
func (c *Cluster) SecondaryEndsOf(network string, pod *Pod) (ends []SecondaryEnd) {
	for _, name := range c.listedWith(network) {
		for _, addr := range pod.Secondary[name] {
			if pod.Node != c.node {
				ends = append(ends, SecondaryEnd{Network: name, Address: addr})
			}
		}
		for _, i := range c.secondary.interfaces {
			addresses := i.Addresses
			if i.Network != name || !pod.runs(i.Pod) {
				continue
			} else if len(addresses) == 0 {
				addresses = []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
			}
			for _, addr := range addresses {
				ends = append(ends, SecondaryEnd{name, addr, &i})
			}
		}
		if len(ends) > 0 {
			break
		}
	}
	return ends
}

// JudgeBetween is Judge for two ends on secondary networks. Each side's policies are those of its own network.
func (c *Cluster) JudgeBetween(client, server SecondaryEnd, protocol ledger.Protocol, port uint16) agentapi.Explanation {
	from, to := c.seenFrom(client), c.seenFrom(server)
	flow := agentapi.Flow{From: from.End(client.Address), To: to.End(server.Address), Protocol: protocol, Port: port,
		Network: server.Network}
	e := to.Judge(flow, nil)
	e.Egress = from.Judge(flow, nil).Egress
	e.Allowed = e.Egress.Allowed && e.Ingress.Allowed
	return e
}

func (c *Cluster) seenFrom(end SecondaryEnd) *Cluster {
	on := c.On(end.Network)
	on.view.through, on.view.address = end.through, end.Address
	return on
}
