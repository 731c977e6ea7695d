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
	assigns := podFamilies(snapshot.Calico, n.kubernetes.Calico.Pools.All())
	return n.conflist.Keep(n.agent.Options, fmt.Sprintf(conflist, assigns.V4, assigns.V6), nil)
}

// podFamilies returns the families in which a node's pods get an address. In the kubelet's first family, a disabled or Manual pool
// counts too. Services have that family by default, so a pod had better wait for a pool than run without such an address for good.
func podFamilies(self *calico.Node, pools []calico.Object[calico.Pool]) (assigns kernel.PerFamily[bool]) {
	for _, pool := range pools {
		spec, family := pool.Spec, kernel.FamilyOf(pool.Spec.CIDR.Addr())
		isFirst := len(self.Addresses) > 0 && kernel.FamilyOf(self.Addresses[0]) == family
		if self.Address.Of(family).IsValid() && slices.Contains(spec.AllowedUses, calico.Workload) && spec.NodeSelector.Matches(self.Labels) &&
			(isFirst || !spec.Disabled && !spec.Manual) {
			*assigns.Of(family) = true
		}
	}
	// With no such pool at all, pods can still name one, and most of those are IPv4.
	assigns.V4 = assigns.V4 || !assigns.V6
	return assigns
}
