package overlay

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agent/overlay/mesh"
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

const (
	// cacheWriteInterval spaces out the writes, since a large cluster's cache has a megabyte.
	cacheWriteInterval = 2 * time.Second
	// replayAfter is long enough for a healthy cluster to answer.
	replayAfter = time.Second
)

func (n *network) cacheName() string { return instance.ClusterCache(n.own.Slot) }

// loadCache reads the node that the last agent saved. It reads that agent's cache too, unless the node has other subnets by now.
func (n *network) loadCache() {
	node, _ := n.ledger.WholeNode(n.own.Slot) // A corrupt file counts as none, since plugins cannot read it either.
	n.agent.Publish(func(s *agent.Snapshot) { s.Previous = node })
	cache := new(clusterCache)
	if node == nil || !n.ledger.LoadCache(n.cacheName(), cache) {
		return
	}
	if len(node.Subnets) == 0 || slices.Equal(node.Subnets, cache.Self.Subnets()) {
		n.cached = cache
	}
}

// updateCache queues a write if anything has changed. It never waits for the disk, so that a new peer gets its routes at once.
func (n *network) updateCache(topology mesh.Topology, changed bool) {
	if !changed && n.lastCached.Self == topology.Self && n.lastCached.Profile == n.profile && n.lastCached.Damage == n.damage {
		return
	}
	n.lastCached.Self, n.lastCached.Profile, n.lastCached.Damage = topology.Self, n.profile, n.damage
	n.replaceCache(&clusterCache{n.config, n.profile, n.damage, topology})
}

// replaceCache replaces the queued write. A nil cache deletes the file.
func (n *network) replaceCache(cache *clusterCache) {
	select {
	case <-n.cacheUpdates:
	default:
	}
	n.cacheUpdates <- cache
}

// writeCache deletes the stale file at each update, writes the new one after a pause, and puts it back if it is deleted.
// It runs until cacheUpdates is closed. After ctx has ended it makes no pause, so that the last update is written.
func (n *network) writeCache(ctx context.Context, current *clusterCache) {
	var next time.Time
	for {
		select {
		case cache, open := <-n.cacheUpdates:
			if !open {
				return
			}
			current = cache
			_ = n.ledger.DropCache(n.cacheName()) // If this fails, the directory takes no other writes either.
		case <-time.After(agent.PollEvery):
		}
		if current == nil || n.ledger.HasCache(n.cacheName()) {
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
		if len(n.cacheUpdates) == 0 {
			n.ledger.StoreCache(n.cacheName(), current)
			next = time.Now().Add(cacheWriteInterval)
		}
	}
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
	var running sync.WaitGroup
	running.Go(func() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(replayAfter):
		}
		backend, err := newBackend(cache.Config)
		if err != nil {
			return
		}
		n.mesh.Use(backend)
		slog.Info("the cluster has not answered; going by what it said last", "peers", len(cache.Peers))
		agent.RunJobs(ctx, n.routes.Substitute("stand-in", func(context.Context) error {
			if migrate.FlanneldRuns() {
				end() // The overlay is flanneld's now, and the cache goes stale.
				n.replaceCache(nil)
				return nil
			}
			return n.replay(cache)
		}))
	})
	return func() {
		end()
		running.Wait()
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
