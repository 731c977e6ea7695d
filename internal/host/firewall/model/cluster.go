package model

import (
	"net/netip"
	"slices"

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
	Purpose  string
	From, To Match
	// HostVia, if set, limits it to what the host itself sends into that device.
	HostVia    string
	Masquerade bool
}

// ClusterNAT returns a family's steps. All exemptions come before all steps that masquerade, and no other order matters. The
// effect is that of Flannel's chain, or of Calico's.
func ClusterNAT(node ledger.Node, family kernel.Family) (steps []NATStep) {
	if len(kernel.OfFamily(node.Networks, family)) == 0 {
		return nil
	}
	network, subnets := Match{PodNetwork: true}, node.Subnets
	for _, exempt := range kernel.OfFamily(node.Exempt, family) {
		steps = append(steps, NATStep{Purpose: "exempt", From: network, To: Match{Prefix: exempt}})
	}
	if node.Calico != nil {
		return append(steps, calicoNAT(*node.Calico, family)...)
	} else if len(subnets) == 0 {
		subnets = node.Former // Until the node has another, the others may still send them here.
	}
	for _, subnet := range kernel.OfFamily(subnets, family) {
		steps = append(steps, NATStep{Purpose: "to this node's pods", To: Match{Prefix: subnet}},
			NATStep{Purpose: "from this node's pods to others", From: Match{Prefix: subnet}, To: network})
	}
	return append(steps,
		NATStep{Purpose: "leaving the network", From: network, To: Match{Prefix: family.Multicast(), Not: true}, Masquerade: true},
		NATStep{Purpose: "replies must pass this node", To: network, Masquerade: true})
}

func calicoNAT(node ledger.CalicoNode, family kernel.Family) []NATStep {
	network := Match{PodNetwork: true}
	steps := []NATStep{{Purpose: "within the pools", From: network, To: network}}
	for _, pool := range kernel.OfFamily(node.NATOutgoing, family) {
		steps = append(steps, NATStep{Purpose: "leaving the pools", From: Match{Prefix: pool}, Masquerade: true})
	}
	// A connection to a Service has its source before it has its route. Only the tunnel's address brings the replies back that way.
	for _, tunnel := range node.Tunnels {
		if tunnel.Family == family {
			steps = append(steps, NATStep{Purpose: "replies must take the tunnel", HostVia: tunnel.Device, Masquerade: true})
		}
	}
	return steps
}

// FilteredTunnels returns a family's tunnels that take packets only from the node's TunnelSenders.
func FilteredTunnels(node ledger.Node, family kernel.Family) []ledger.CalicoTunnel {
	if node.Calico == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(node.Calico.Tunnels), func(tunnel ledger.CalicoTunnel) bool { return tunnel.Family != family })
}
