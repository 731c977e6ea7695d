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

// clusterMemo is the cluster as an agent last routed it. It lets the next one carry
// packets and heal while the cluster is away. It is either current or absent.
type clusterMemo struct {
	Config  cluster.Config
	Profile cluster.Profile
	// Damage lets the next agent keep the peers that the store has lost.
	Damage cluster.Damage `json:",omitzero"`
	mesh.Roster
}

const (
	// memoPause spaces out the writes, since a large cluster's memo has a megabyte.
	memoPause = 2 * time.Second
	// standInAfter is time enough for a cluster that is there to answer.
	standInAfter = time.Second
)

func (n *network) memoName() string { return instance.ClusterCache(n.own.Slot) }

// recall reads the last agent's node, and its memo unless the node has got other subnets since.
func (n *network) recall() {
	node, _ := n.ledger.WholeNode(n.own.Slot) // Plugins cannot read a damaged one either.
	n.agent.Publish(func(s *agent.Snapshot) { s.Previous = node })
	if memo := new(clusterMemo); node != nil && n.ledger.LoadCache(n.memoName(), memo) && (len(node.Subnets) == 0 || slices.Equal(node.Subnets, memo.Self.Subnets())) {
		n.recalled = memo
	}
}

// remember never waits, so that a node's joining does not pay for the memo.
func (n *network) remember(roster mesh.Roster, changed bool) {
	if !changed && n.noted.Self == roster.Self && n.noted.Profile == n.profile && n.noted.Damage == n.damage {
		return
	}
	n.noted.Self, n.noted.Profile, n.noted.Damage = roster.Self, n.profile, n.damage
	n.replaceMemo(&clusterMemo{n.config, n.profile, n.damage, roster})
}

// replaceMemo takes nil for no memo.
func (n *network) replaceMemo(memo *clusterMemo) {
	select {
	case <-n.memos:
	default:
	}
	n.memos <- memo
}

// keepMemo writes each new memo, and puts the current one back if it is deleted. It runs
// until the memos' channel is closed, and makes no pause after the end of ctx.
func (n *network) keepMemo(ctx context.Context, current *clusterMemo) {
	var next time.Time
	for {
		select {
		case memo, open := <-n.memos:
			if !open {
				return
			}
			current = memo
			_ = n.ledger.Forget(n.memoName()) // If that fails, so does all else in its directory.
		case <-time.After(agent.PollEvery):
		}
		if current == nil || n.ledger.HasCache(n.memoName()) {
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
		if len(n.memos) == 0 {
			n.ledger.StoreCache(n.memoName(), current)
			next = time.Now().Add(memoPause)
		}
	}
}

// standIn keeps the overlay as the memo has it, in place of the job routes, until relieve has returned.
// It publishes nothing and changes no file, and the node is not ready meanwhile.
func (n *network) standIn(ctx context.Context) (relieve func()) {
	memo := n.recalled
	if memo == nil {
		return func() {}
	} else if n.agent.Options.Kubernetes {
		if config, _ := n.registry.Config(ctx); !config.Equal(memo.Config) {
			return func() {}
		}
	}
	ctx, end := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(standInAfter):
		}
		backend, err := newBackend(memo.Config)
		if err != nil {
			return
		}
		n.mesh.Use(backend)
		slog.Info("the cluster has not answered; going by what it said last", "peers", len(memo.Peers))
		agent.RunJobs(ctx, n.routes.Substitute("stand-in", func(context.Context) error {
			if migrate.FlanneldRuns() {
				end() // The overlay is flanneld's now, and the memo goes stale.
				n.replaceMemo(nil)
				return nil
			}
			return n.replay(memo)
		}))
	})
	return func() {
		end()
		running.Wait()
	}
}

// replay is a round of the stand-in.
func (n *network) replay(memo *clusterMemo) error {
	n.disturbed.Store(false)
	families := slices.DeleteFunc(slices.Clone(kernel.Families), func(family kernel.Family) bool { return !memo.Self.Ends.Of(family).Subnet.IsValid() })
	profile := memo.Profile
	profile.Published = memo.Self
	host, _, err := n.locate(families, profile, memo.Peers, memo.Config)
	if err != nil {
		return err
	}
	tunnel, err := n.raiseDevices(host)
	if err == nil {
		_, err = n.lead(memo.Roster, tunnel)
	}
	return err
}
