package model

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	// KubeProxyMarkBit is set on what kube-proxy is going to masquerade.
	KubeProxyMarkBit = 14
	// DefaultZone is the zone of firewalld's that a single host's containers are put in.
	DefaultZone = "trusted"
)

// Match is a test of an address. The zero value passes any.
type Match struct {
	netip.Prefix
	Not bool
	// PodNetwork stands for all of that network's ranges, in the place of Prefix.
	PodNetwork bool
}

// NATStep masquerades the packets that it matches, or else exempts them.
type NATStep struct {
	Purpose    string
	From, To   Match
	Masquerade bool
}

// ClusterNAT returns a family's steps. All exemptions come before all steps that masquerade, and no other order matters. The
// effect is that of Flannel's chain.
func ClusterNAT(node ledger.Node, family kernel.Family) (steps []NATStep) {
	if len(kernel.OfFamily(node.Networks, family)) == 0 {
		return nil
	}
	network, subnets := Match{PodNetwork: true}, node.Subnets
	if len(subnets) == 0 {
		subnets = node.Former // Until the node has another, the others may still send them here.
	}
	for _, subnet := range kernel.OfFamily(subnets, family) {
		steps = append(steps, NATStep{Purpose: "to this node's pods", To: Match{Prefix: subnet}},
			NATStep{Purpose: "from this node's pods to others", From: Match{Prefix: subnet}, To: network})
	}
	for _, exempt := range kernel.OfFamily(node.Exempt, family) {
		steps = append(steps, NATStep{Purpose: "exempt", From: network, To: Match{Prefix: exempt}})
	}
	return append(steps,
		NATStep{Purpose: "leaving the network", From: network, To: Match{Prefix: family.Multicast(), Not: true}, Masquerade: true},
		NATStep{Purpose: "replies must pass this node", To: network, Masquerade: true})
}
