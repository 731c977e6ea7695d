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

// clusterCache is the cluster as an agent last routed it. It lets the next one carry
// packets and heal while the cluster is away. It is either current or absent.
type clusterCache struct {
	Config  cluster.Config
	Profile cluster.Profile
	// Damage lets the next agent keep the peers that the store has lost.
	Damage cluster.Damage `json:",omitzero"`
	mesh.Topology
}

const (
	// cacheWriteInterval spaces out the writes, since a large cluster's memo has a megabyte.
	cacheWriteInterval = 2 * time.Second
	// replayAfter is time enough for a cluster that is there to answer.
	replayAfter = time.Second
)

func (n *network) cacheName() string { return instance.ClusterCache(n.own.Slot) }

// loadCache reads the last agent's node, and its memo unless the node has got other subnets since.
func (n *network) loadCache() {
	node, _ := n.ledger.WholeNode(n.own.Slot) // Plugins cannot read a damaged one either.
	n.agent.Publish(func(s *agent.Snapshot) { s.Previous = node })
	if cache := new(clusterCache); node != nil && n.ledger.LoadCache(n.cacheName(), cache) && (len(node.Subnets) == 0 || slices.Equal(node.Subnets, cache.Self.Subnets())) {
		n.cached = cache
	}
}

// updateCache never waits, so that a node's joining does not pay for the memo.
func (n *network) updateCache(topology mesh.Topology, changed bool) {
	if !changed && n.lastCached.Self == topology.Self && n.lastCached.Profile == n.profile && n.lastCached.Damage == n.damage {
		return
	}
	n.lastCached.Self, n.lastCached.Profile, n.lastCached.Damage = topology.Self, n.profile, n.damage
	n.replaceCache(&clusterCache{n.config, n.profile, n.damage, topology})
}

// replaceCache takes nil for no memo.
func (n *network) replaceCache(cache *clusterCache) {
	select {
	case <-n.cacheUpdates:
	default:
	}
	n.cacheUpdates <- cache
}

// writeCache writes each new memo, and puts the current one back if it is deleted. It runs
// until the memos' channel is closed, and makes no pause after the end of ctx.
func (n *network) writeCache(ctx context.Context, current *clusterCache) {
	var next time.Time
	for {
		select {
		case cache, open := <-n.cacheUpdates:
			if !open {
				return
			}
			current = cache
			_ = n.ledger.DropCache(n.cacheName()) // If that fails, so does all else in its directory.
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

// startOfflineReplay keeps the overlay as the memo has it, in place of the job routes, until relieve has returned.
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
				end() // The overlay is flanneld's now, and the memo goes stale.
				n.replaceCache(nil)
				return nil
			}
			return n.replay(cache)
		}))
	})
	return func() {
		end()
		running.Wait()
	}
}

// replay is a round of the stand-in.
func (n *network) replay(cache *clusterCache) error {
	n.kernelChanged.Store(false)
	families := slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool { return !cache.Self.Ends.Of(family).Subnet.IsValid() })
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
