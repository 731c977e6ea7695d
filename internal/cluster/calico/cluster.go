package calico

import (
	"context"
	"maps"
	"sync"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// Cluster is the kinds that several of the agent's features read, each with one watch.
type Cluster struct {
	Pools      Collection[Pool]
	Blocks     Collection[Block]
	Affinities Collection[Affinity]
	Felix      Collection[Felix]
	// HostEndpoints counts for neither OnChange nor Listed, since the network does not depend on them.
	HostEndpoints Collection[HostEndpoint]

	client   *kube.Client
	registry *kube.Registry

	mu sync.Mutex
	// nodes has been made from the descriptions in described. Both are nil until the nodes are listed.
	nodes     map[string]*Node
	described map[string]*kube.Description
}

// NewCluster returns a cluster whose nodes come from a registry. It sends nothing.
func NewCluster(client *kube.Client, registry *kube.Registry) *Cluster {
	c := &Cluster{client: client, registry: registry}
	c.Pools.Resource, c.Blocks.Resource = "ippools", "ipamblocks"
	c.Affinities.Resource, c.Felix.Resource = "blockaffinities", "felixconfigurations"
	c.HostEndpoints.Resource, c.HostEndpoints.Optional = "hostendpoints", true
	return c
}

// Follow keeps the kinds and the nodes current until ctx ends.
func (c *Cluster) Follow(ctx context.Context) {
	var running sync.WaitGroup
	for _, follow := range []func(context.Context, *kube.Client){c.Pools.Follow, c.Blocks.Follow, c.Affinities.Follow, c.Felix.Follow} {
		running.Go(func() { follow(ctx, c.client) })
	}
	running.Go(func() { c.HostEndpoints.Follow(ctx, c.client) })
	c.registry.Follow(ctx, func() {})
	running.Wait()
}

// OnNodeChange is Collection.OnChange for the nodes.
func (c *Cluster) OnNodeChange(notify func()) { c.registry.OnRedescribed(notify) }

// OnChange registers a function for the nodes and for each kind.
func (c *Cluster) OnChange(notify func()) {
	for _, register := range []func(func()){c.OnNodeChange, c.Pools.OnChange, c.Blocks.OnChange, c.Affinities.OnChange, c.Felix.OnChange} {
		register(notify)
	}
}

// Listed reports whether the nodes and each kind have been read.
func (c *Cluster) Listed() bool {
	return c.Pools.Listed() && c.Blocks.Listed() && c.Affinities.Listed() && c.Felix.Listed() && c.Nodes() != nil
}

// Nodes returns every Kubernetes node by its name, or nil until they are listed. Callers share the result, and must not
// change it. A node that has not changed is the same pointer as before.
func (c *Cluster) Nodes() map[string]*Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	described := c.registry.Descriptions()
	if described == nil || c.nodes != nil && maps.Equal(described, c.described) {
		return c.nodes
	}
	nodes := make(map[string]*Node, len(described))
	for name, description := range described {
		if nodes[name] = c.nodes[name]; description != c.described[name] {
			nodes[name] = NodeOf(name, description)
		}
	}
	c.nodes, c.described = nodes, described
	return nodes
}
