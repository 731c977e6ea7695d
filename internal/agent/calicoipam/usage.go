package calicoipam

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/ipam"
)

// usage counts the pools' addresses, on the few nodes that report them. It has its own watch of the blocks, since the
// one that all nodes have ignores most allocations, so that they wake no job.
type usage struct {
	*feature
	// blocks is nil unless this node reports the pools.
	blocks atomic.Pointer[calico.Collection[ipam.BlockUse]]
}

func (f *feature) reportUsage() {
	u := &usage{feature: f}
	f.agent.OnRanges(u.ranges)
	f.agent.AddTask(agent.Task{Run: u.watchWhileReporting})
}

func (u *usage) watchWhileReporting(ctx context.Context) error {
	// A second list of all blocks would delay the node's routes.
	await(ctx, time.Second, func() bool { return u.agent.Snapshot().BGPConverged })
	for u.awaitLists(ctx) == nil && await(ctx, time.Second, u.kubernetes.ReportsPools) && ctx.Err() == nil {
		watching, stop := context.WithCancel(ctx)
		go func() {
			defer stop()
			await(watching, time.Second, func() bool { return !u.kubernetes.ReportsPools() })
		}()
		blocks := &calico.Collection[ipam.BlockUse]{Resource: u.kubernetes.Calico.Blocks.Resource}
		u.blocks.Store(blocks)
		blocks.Follow(watching, u.kubernetes.Client)
		u.blocks.Store(nil)
	}
	return nil
}

func (u *usage) ranges() ([]agentapi.Range, error) {
	blocks := u.blocks.Load()
	if blocks == nil || !blocks.Listed() {
		return nil, nil
	}
	view := u.view()
	return view.Usage(blocks.All()), nil
}
