package calico

import (
	"context"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/host/install"
)

// conflist has the name and the plugins of Calico's own, so that either can delete the pods of the other.
// A runtime that knows cniVersions takes the newest version that it can.
const conflist = `{
  "cniVersion": "0.4.0",
  "cniVersions": ["0.4.0", "1.0.0", "1.1.0"],
  "name": "k8s-pod-network",
  ` + install.AgentMark + `,
  "plugins": [
    {"type": "calico", "policy": {"type": "k8s"}, "ipam": {"type": "calico-ipam", "assign_ipv4": "%t", "assign_ipv6": "%t"}},
    {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}},
    {"type": "bandwidth", "capabilities": {"bandwidth": true}}
  ]
}
`

// writeFiles is a round of the job files. Runtimes start pods once the conflist exists, so it comes after the routes and the rules.
func (n *network) writeFiles(context.Context) error {
	snapshot := n.agent.Snapshot()
	if snapshot.InForce == nil {
		return agent.Blocked("the routes and the firewall's rules")
	} else if err := n.view.Load().awaitTunnelAddresses(); err != nil {
		return err
	}
	assigns := func(family kernel.Family) bool {
		return snapshot.Calico.Address.Of(family).IsValid() &&
			slices.ContainsFunc(n.kubernetes.Calico.Pools.All(), func(pool calico.Object[calico.Pool]) bool {
				return !pool.Spec.Disabled && !pool.Spec.Manual && slices.Contains(pool.Spec.AllowedUses, calico.Workload) &&
					kernel.FamilyOf(pool.Spec.CIDR.Addr()) == family && pool.Spec.NodeSelector.Matches(snapshot.Calico.Labels)
			})
	}
	// With no automatic pool at all, pods can still name one, and most of those are IPv4.
	content := fmt.Sprintf(conflist, assigns(kernel.IPv4) || !assigns(kernel.IPv6), assigns(kernel.IPv6))
	return n.conflist.Keep(n.agent.Options, content, nil)
}
