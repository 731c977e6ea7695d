package overlay

import (
	"context"
	"slices"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/engine/migrate"
)

// clusterCache is the cluster as an agent last routed it. It lets the next agent forward packets and repair routes
// while the cluster does not answer. The file is either current or absent, and never stale.
type clusterCache struct {
	Config  cluster.Config
	Profile cluster.Profile
	// Damage lets the next agent keep the peers that the store has lost.
	Damage cluster.Damage `json:",omitzero"`
	mesh.Topology
}

// loadCache reads the last agent's cache, unless the node has other subnets by now.
func (n *network) loadCache() {
	node := n.agent.Snapshot().Previous
	if cache := n.cache.Load(); cache != nil && (len(node.Subnets) == 0 || slices.Equal(node.Subnets, cache.Self.Subnets())) {
		n.cached = cache
	}
}

// updateCache queues a write if anything has changed. It never waits for the disk, so that a new peer gets its routes at once.
func (n *network) updateCache(topology mesh.Topology, changed bool) {
	if !changed && n.lastCached.Self == topology.Self && n.lastCached.Profile == n.profile && n.lastCached.Damage == n.damage {
		return
	}
	n.lastCached.Self, n.lastCached.Profile, n.lastCached.Damage = topology.Self, n.profile, n.damage
	n.cache.Replace(&clusterCache{n.config, n.profile, n.damage, topology})
}

// startOfflineReplay keeps the overlay as the cache has it, in place of the job routes, until stopReplay has returned.
// It publishes nothing and changes no file, and the node is not ready meanwhile.
func (n *network) startOfflineReplay(ctx context.Context) (stopReplay func()) {
	cache := n.cached
	if cache == nil {
		return func() {}
	} else if n.agent.Options.Kubernetes {
		if config, _ := n.registry.Config(ctx); !config.Equal(cache.Config) {
			return func() {}
		}
	}
	ctx, end := context.WithCancel(ctx)
	stop := podnetwork.Replay(ctx, n.routes, func(context.Context) error {
		if n.mesh.Backend == nil {
			if err := n.openBackends(cache.Config, cache.Peers); err != nil {
				return err
			}
		}
		if migrate.FlanneldRuns() {
			end() // The overlay is flanneld's now, and the cache goes stale.
			n.cache.Replace(nil)
			return nil
		}
		return n.replay(cache)
	})
	return func() {
		stop()
		end()
		n.locator.ForgetAddress() // It came from the cache, and the cluster may say otherwise.
	}
}

// replay is a round of the job that runs while the cluster has not answered.
func (n *network) replay(cache *clusterCache) error {
	n.kernelChanged.Store(false)
	families := slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool {
		return !cache.Self.Ends.Of(family).Subnet.IsValid()
	})
	profile := cache.Profile
	profile.Published = cache.Self
	host, _, err := n.locate(families, profile, cache.Peers, cache.Config)
	if err != nil {
		return err
	}
	tunnel, err := n.ensureDevices(host)
	if err == nil {
		_, err = n.syncPeers(cache.Topology, tunnel)
	}
	return err
}
