package netpol

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// calicoNetwork is what the rules need of Calico's pools and blocks.
type calicoNetwork struct {
	// Cluster is nil in the other modes.
	*calico.Cluster
	changed atomic.Bool
	// inUse has the pools that pods can have addresses of. The enforcer's lock guards it.
	inUse []netip.Prefix
}

func (e *enforcer) setUpCalico(kubernetes *agent.Kubernetes) {
	if e.calico.Cluster = kubernetes.Calico; kubernetes.Calico == nil {
		return
	}
	e.feed.AddCalico()
	e.unrecorded.ofCalico = true
	for _, onChange := range []func(func()){e.calico.Pools.OnChange, e.calico.Blocks.OnChange, e.calico.OnNodeChange} {
		onChange(func() {
			e.calico.changed.Store(true)
			e.rules.Wake()
		})
	}
}

func (n *calicoNetwork) listed() bool {
	return n.Cluster == nil || n.Pools.Listed() && n.Blocks.Listed()
}

// podNetwork returns the ranges in which an address that nobody is known to have may be a new pod's. The caller holds the lock.
func (e *enforcer) podNetwork(node *ledger.Node) []netip.Prefix {
	n := &e.calico
	if n.Cluster == nil {
		return node.Networks
	} else if n.changed.Swap(false) {
		n.inUse = poolsInUse(n.Pools.All(), n.Blocks.All(), n.Nodes())
	}
	return n.inUse
}

// poolsInUse leaves out a pool that has no block, and that no node can take one from. That is how users spare a network outside
// the cluster from masquerade, and its hosts must not be taken for pods.
func poolsInUse(pools []calico.Object[calico.Pool], blocks []calico.Object[calico.Block],
	nodes map[string]*calico.Node) (all []netip.Prefix) {
	for _, object := range pools {
		pool, used := object.Spec, false
		for _, node := range nodes {
			if used = !pool.Disabled && pool.NodeSelector.Matches(node.Labels); used {
				break
			}
		}
		has := func(block calico.Object[calico.Block]) bool { return pool.CIDR.Contains(block.Spec.CIDR.Addr()) }
		if pool.ForPods() && (used || slices.ContainsFunc(blocks, has)) {
			all = append(all, pool.CIDR)
		}
	}
	return kernel.Aggregate(all)
}

// describeNodes returns the cluster's nodes. Calico ignores any podCIDRs that they have, so those say nothing of a pod's node.
func (e *enforcer) describeNodes() map[string]*policy.Node {
	all := map[string]*policy.Node{}
	if e.calico.Cluster == nil {
		for name, description := range e.nodes.Descriptions() {
			all[name] = &policy.Node{Labels: description.Labels, Addresses: description.Addresses, PodCIDRs: description.PodCIDRs}
		}
		return all
	}
	valid := func(addresses ...netip.Addr) []netip.Addr {
		return slices.DeleteFunc(addresses, func(addr netip.Addr) bool { return !addr.IsValid() })
	}
	for name, node := range e.calico.Nodes() {
		all[name] = &policy.Node{Labels: node.Labels, Addresses: slices.Clone(node.Addresses),
			Tunnels: valid(node.VXLANAddress.V4, node.IPIPAddress, node.VXLANAddress.V6)}
		for _, addr := range valid(node.Address.V4.Addr(), node.Address.V6.Addr()) {
			if !slices.Contains(node.Addresses, addr) {
				all[name].Addresses = append(all[name].Addresses, addr)
			}
		}
	}
	return all
}

func hasIPIP(node *ledger.Node) bool {
	return node.Calico != nil && slices.ContainsFunc(node.Calico.Tunnels, func(t ledger.CalicoTunnel) bool { return t.Port == 0 })
}

// coversEveryPod reports whether the rules know the addresses of all pods that Calico's own plugin has attached. Only a pod's
// status tells of those, and it can lag. The caller holds the lock.
func (e *enforcer) coversEveryPod() bool {
	return e.calico.Cluster == nil || !slices.ContainsFunc(e.cluster.PodsWithoutAddress(), func(pod *policy.Pod) bool {
		return e.cluster.IsUnrecorded(link.CalicoName(ledger.Key{}, pod.Pod))
	})
}
