package overlay

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// maxListed limits the ranges in subnet.env, since each becomes a route in every pod.
const maxListed = 32

// formerSubnets returns the subnets that the node has lost, but still has pods in. Those pods must keep their masquerade.
func (n *network) formerSubnets(current []netip.Prefix) []netip.Prefix {
	known := n.formerEnv.Subnets
	if last := n.agent.Snapshot().LatestNode(); last != nil {
		known = slices.Concat(last.Subnets, last.Former)
	}
	return slices.DeleteFunc(slices.Clone(known), func(subnet netip.Prefix) bool {
		return slices.Contains(current, subnet) || !link.LeadsToContainers(subnet)
	})
}

// subnetEnv returns the file for the flannel plugin. routePods adds the ranges that it has no room for.
func subnetEnv(node *ledger.Node) subnetenv.File {
	env := subnetenv.File{Networks: node.Networks, Subnets: node.Subnets, MTU: node.MTU, Masquerade: node.Masquerade}
	if len(env.Networks) > maxListed {
		env.Networks = node.LocalNetworks()
	}
	return env
}

// routePods is a round of the job pod-routes. It gives running pods the routes to ranges that have joined the pod network.
func (n *network) routePods(engine *attach.Engine) error {
	if node := n.agent.Snapshot().Wanted; node != nil && len(n.config.Networks) == 0 {
		return engine.RoutePods(*node)
	}
	return nil
}
