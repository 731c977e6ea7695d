package agent

import (
	"context"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agent/netpol/feed"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// enforcer is the jobs that enforce NetworkPolicy. Until it has all that the rules follow from, it leaves the last agent's in force.
type enforcer struct {
	*agent
	rules, census, cutter *job
	feed                  feed.Feed
	drops                 dropLog
	mode                  ledger.PolicyMode
	nodes                 *kube.Registry
	// reassigned says that the nodes' podCIDRs have changed.
	reassigned atomic.Bool
	unrecorded unrecorded
	revoked    revocations

	// mu guards the rest.
	mu       sync.Mutex
	cluster  *policy.Cluster
	settings policy.Settings
	// compiler is nil while the tables are not known to be what it has compiled.
	compiler *policy.Compiler
	tables   ruleset.Tables
	// assigned says that the nodes have been listed.
	assigned bool
	// counted says that the ledger has been read, and obstacle what keeps this host from enforcing, as of then.
	counted  bool
	obstacle error
	bridges  func() bool
	connections
}

// newEnforcer returns nil unless the agent is to enforce NetworkPolicy.
func newEnforcer(a *agent, client *kube.Client, nodes *kube.Registry, name string) *enforcer {
	mode := a.wantedPolicy()
	if mode == nil {
		return nil
	}
	e := &enforcer{agent: a, mode: *mode, nodes: nodes, cluster: policy.NewCluster(name), connections: connections{used: map[netip.Addr]use{}}}
	e.revoked.flows, e.unrecorded.ledger = map[policy.Revoked]bool{}, a.ledger
	e.bridges = sync.OnceValue(e.tables.CanFilterBridges)
	e.rules = a.add(&job{name: "policy", round: e.keepRules, every: compareEvery, gates: true})
	e.census = a.add(&job{name: "policy-pods", round: e.takeCensus, every: 2 * time.Second, gather: 50 * time.Millisecond})
	e.cutter = a.add(&job{name: "connections", round: e.cut, every: 10 * time.Second, gather: 20 * time.Millisecond})
	e.feed = feed.Feed{Client: client, Update: func(change func(*policy.Cluster)) {
		e.mu.Lock()
		defer e.mu.Unlock()
		if change(e.cluster); e.cluster.Changed() || e.compiler == nil {
			e.rules.wake()
		}
	}}
	nodes.Reassigned = func() {
		e.reassigned.Store(true)
		e.rules.wake()
	}
	return e
}

func (e *enforcer) run(ctx context.Context) {
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.tables.Close()
	}()
	err := kernel.Watch(ctx, unix.NETLINK_ROUTE, []int{unix.RTNLGRP_LINK}, func(notice kernel.Event) {
		if e.unrecorded.changed.Store(true); notice.Type != unix.RTM_NEWLINK {
			e.census.wake()
		}
	})
	// On a kernel with no nftables, the first write says so.
	_ = kernel.Watch(ctx, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, func(notice kernel.Event) {
		if e.tables.Handle(notice) {
			e.rules.wake()
		}
	})
	if err != nil {
		e.stop(err)
	}
	e.running.Go(func() { e.feed.Follow(ctx) })
	e.running.Go(func() {
		cluster.Persist(ctx, "the denied packets", func(ctx context.Context) error { return enforce.FollowDenied(ctx, e.noteDrop) })
	})
	// A whole load keeps the revoked flows that it finds, and after a flush only the journal has those.
	_ = e.restoreLastPolicy()
	e.runAll(ctx, e.rules, e.census, e.cutter)
}

// keepRules is a round of the job policy.
func (e *enforcer) keepRules(context.Context) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sync()
}

// sync brings the tables in line. The caller holds the lock.
func (e *enforcer) sync() error {
	node := e.network.node.Load()
	if node == nil || !e.counted {
		return blocked("the node's subnet")
	} else if e.reassigned.Swap(false) {
		e.cluster.SetPodCIDRs(e.nodes.PodCIDRs())
		e.assigned = true
	}
	if !e.feed.Listed() || !e.assigned {
		if !e.networkPolicy {
			return waiting("the cluster's nodes, pods, namespaces and policies, since NetworkPolicy was on here. To turn it off, " + turnOff)
		}
		return blocked("the cluster's nodes, pods, namespaces and policies")
	}
	e.cluster.SetNetworks(node.Networks)
	settings := policy.Settings{
		Subnets: node.Subnets, Families: e.cluster.Families(node.Networks), TunnelPorts: node.OpenPorts,
		Bridges: e.bridges(), Audit: e.mode.Audit, KeepConnections: e.mode.KeepConnections,
	}
	intact, certain := e.tables.Intact()
	repair := !intact && certain && e.compiler != nil
	if e.compiler == nil || !intact || !reflect.DeepEqual(settings, e.settings) {
		e.compiler, e.settings = policy.NewCompiler(settings), settings
		defer spareMemoryForLoad()()
	} else if !e.cluster.Changed() {
		return e.obstacle
	}
	started := time.Now()
	change := e.compiler.Compile(e.cluster)
	if change.Empty() {
		return e.obstacle
	} else if err := e.tables.Save(e.ledger, change); err != nil {
		if e.compiler = nil; !change.Replace {
			slog.Warn("making the policy's tables anew", "error", err)
			return e.sync()
		}
		return err
	}
	kind := "change"
	if change.Replace {
		kind = "whole"
	}
	e.metrics.policyWrites.WithLabelValues(kind).Observe(time.Since(started).Seconds())
	if repair {
		e.repaired("policy", 1, "put back the tables of NetworkPolicy")
	}
	if change.Replace {
		e.looked, e.loads = false, e.loads+1
	}
	if change.Narrows || change.Replace {
		e.narrowed = true
	}
	if e.narrowed || e.revoked.any.Load() {
		e.cutter.wake()
	}
	return e.obstacle
}
