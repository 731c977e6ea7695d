package netpol

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agent/netpol/feed"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// enforcer is the jobs that enforce NetworkPolicy. Until it has read all that the rules depend on, the last agent's rules stay in force.
type enforcer struct {
	*feature
	rules, pods, conntrack *agent.Job
	status                 *agent.Job
	feed                   *feed.Feed
	drops                  dropLog
	unlogged               unloggedDrops
	mode                   ledger.PolicyMode
	nodes                  *kube.Registry
	// nodesChanged says that the nodes' podCIDRs, labels or addresses have changed.
	nodesChanged atomic.Bool
	unrecorded   unrecorded
	revoked      revocations
	domains      domains
	secondary    secondary
	calico       calicoNetwork
	hosts        hostEndpoints
	logLimit     *rate.Limiter
	// onDrop is nil unless flows are recorded.
	onDrop func(agentapi.Drop)
	// proposing is held by the one question that may work with policies that are not applied. It is taken before mu.
	proposing sync.Mutex

	// mu guards the rest.
	mu       sync.Mutex
	cluster  *policy.Cluster
	settings policy.Settings
	// compiler is nil unless the kernel's tables are known to hold what it has compiled.
	compiler *nft.Compiler
	tables   ruleset.Tables
	// nodesListed says that the nodes have been listed.
	nodesListed bool
	// podsRead says that the ledger has been read. hostErr is what kept this host from enforcing at that time, if anything.
	podsRead bool
	hostErr  error
	// bridges reports whether the kernel has nftables' bridge family.
	bridges func() bool
	connections
}

// reportingNodes is how many agents write the policies' status and events. One would do, but it may be down.
const reportingNodes = 3

// newEnforcer registers all that only an enforcing agent has.
func newEnforcer(f *feature, kubernetes *agent.Kubernetes, mode ledger.PolicyMode) *enforcer {
	a := f.agent
	e := &enforcer{feature: f, mode: mode, nodes: kubernetes.Nodes, cluster: policy.NewCluster(kubernetes.NodeName)}
	e.used, e.logLimit = map[netip.Addr]addressUse{}, newLogLimit()
	e.revoked.flows, e.unrecorded.ledger = map[nft.Revoked]bool{}, a.Ledger
	e.bridges = sync.OnceValue(e.tables.CanFilterBridges)
	e.rules = a.AddJob(&agent.Job{Name: "policy", Round: e.syncRules, Every: agent.CompareEvery, Required: true})
	e.pods = a.AddJob(&agent.Job{Name: "policy-pods", Round: e.syncPods, Every: 2 * time.Second, Debounce: 50 * time.Millisecond})
	e.conntrack = a.AddJob(&agent.Job{Name: "connections", Round: e.cut, Every: 10 * time.Second, Debounce: 20 * time.Millisecond})
	e.feed = feed.New(kubernetes.Client, func(change func(*policy.Cluster)) {
		e.mu.Lock()
		defer e.mu.Unlock()
		if change(e.cluster); e.cluster.Changed() || e.compiler == nil || e.secondaryChanged() || !a.Snapshot().PolicyInForce {
			e.rules.Wake()
		}
	})
	e.status = a.AddJob(&agent.Job{Name: "policy-status", Every: agent.CompareEvery, Debounce: 100 * time.Millisecond,
		Round: func(ctx context.Context) error {
			if !e.nodes.AmongFirst(reportingNodes) {
				return nil
			}
			return e.feed.Report(ctx, kubernetes.NodeName)
		}})
	e.feed.PoliciesChanged = e.status.Wake
	e.setUpDomains()
	e.setUpCalico(kubernetes)
	e.nodes.OnRedescribed(func() {
		e.nodesChanged.Store(true)
		e.rules.Wake()
		e.status.Wake()
	})
	a.Publish(func(s *agent.Snapshot) { s.AnswersPlugins = true })
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Wanted != before.Wanted {
			e.pods.Wake()
			e.rules.Wake()
		}
	})
	a.Handle(agentapi.Admit, agent.WithBody(func(ctx context.Context, tag string) (struct{}, error) {
		return struct{}{}, e.admit(ctx, tag)
	}))
	a.Handle(agentapi.Explain, agent.Limited(4, agent.WithBody(e.explain)))
	a.Handle(agentapi.ListDrops, agent.WithBody(e.listDrops))
	e.setUpSecondary()
	e.setUpFlows()
	e.setUpHostEndpoints(kubernetes)
	a.OnScrape(e.collectDenied, deniedCounter, trialCounter)
	a.AddTask(agent.Task{Run: e.run})
	return e
}

var (
	deniedCounter = prometheus.NewDesc("cleat_policy_denied_packets_total",
		"Packets that NetworkPolicy has dropped, or in audit mode would have.", []string{"reason"}, nil)
	trialCounter = prometheus.NewDesc("cleat_policy_trial_packets_total",
		"Packets that were let through, and that the policies on trial would have dropped.", []string{"reason"}, nil)
)

// collectDenied reads the tables' counters. It sends nothing while there are no tables.
func (e *enforcer) collectDenied(out chan<- prometheus.Metric) {
	collect := func(counter *prometheus.Desc, prefix, reason string) {
		if packets, err := enforce.Denied(prefix + reason); err == nil {
			out <- prometheus.MustNewConstMetric(counter, prometheus.CounterValue, float64(packets+e.deniedInPods(prefix+reason)), reason)
		}
	}
	collect(deniedCounter, "", policy.Forged)
	if e.hosts.calico != nil {
		collect(deniedCounter, "", policy.PodToHost)
	}
	for _, d := range policy.Directions {
		collect(deniedCounter, "", string(d))
		collect(trialCounter, nft.TrialPrefix, string(d))
	}
}

// node returns the node that the overlay wants, or nil before it has a subnet.
func (e *enforcer) node() *ledger.Node { return e.agent.Snapshot().Wanted }

func (e *enforcer) run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	defer e.stopSecondary()
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.tables.Close()
	}()
	err := kernel.Watch(ctx, unix.NETLINK_ROUTE, []int{unix.RTNLGRP_LINK}, func(event kernel.Event) {
		if e.unrecorded.changed.Store(true); event.Type != unix.RTM_NEWLINK {
			e.pods.Wake()
		}
	})
	err = errors.Join(err, e.watchAddresses(ctx))
	// On a kernel with no nftables, the first write says so.
	_ = kernel.Watch(ctx, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, func(event kernel.Event) {
		if e.tables.Handle(event) {
			e.rules.Wake()
		}
	})
	if err != nil {
		return err
	}
	running.Go(func() { e.feed.Follow(ctx) })
	running.Go(func() { e.domains.run(ctx) })
	running.Go(func() {
		cluster.Persist(ctx, "the denied packets", func(ctx context.Context) error { return enforce.FollowDenied(ctx, e.recordDrop) })
	})
	// A full load keeps the revoked flows that it finds in the tables. After a flush only the journal has them, so restore that first.
	_ = e.restoreLastPolicy()
	agent.RunJobs(ctx, e.rules, e.pods, e.conntrack, e.status, e.secondary.tablesJob, e.secondary.addressesJob)
	return nil
}

// syncRules is a round of the job policy.
func (e *enforcer) syncRules(context.Context) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.sync()
	if inForce := err == nil && e.compiler != nil && e.coversEveryPod(); inForce != e.agent.Snapshot().PolicyInForce {
		e.agent.Publish(func(s *agent.Snapshot) { s.PolicyInForce = inForce })
	}
	return err
}

// sync brings the tables in line with the cluster. The caller holds the lock.
func (e *enforcer) sync() error {
	node := e.node()
	if node == nil || !e.podsRead {
		return agent.Blocked("the node's subnet")
	} else if e.nodesChanged.Swap(false) {
		e.cluster.SetNodes(e.describeNodes())
		e.nodesListed = true
	}
	if !e.feed.Listed() || !e.calico.listed() || !e.hosts.listed() || !e.nodesListed || !e.domains.sought {
		if !e.on {
			return agent.Waiting("the cluster's nodes, pods, namespaces and policies, since NetworkPolicy was on here. " +
				"To turn it off, " + turnOff)
		}
		return agent.Blocked("the cluster's nodes, pods, namespaces and policies")
	}
	if err := e.hosts.update(e.cluster); err != nil {
		return err
	}
	e.noteSecondary()
	e.cluster.SetNetworks(e.podNetwork(node))
	if e.cluster.SetSubnets(node.Subnets) {
		// Nothing has counted the connections of the addresses that the node has gained.
		e.scanned, e.loads = false, e.loads+1
	}
	settings := policy.Settings{
		Families: e.cluster.Families(node.Networks), TunnelPorts: node.OpenPorts, IPIP: hasIPIP(node),
		Bridges: e.bridges(), Audit: e.mode.Audit, KeepConnections: e.mode.KeepConnections, Snooping: e.domains.snooping(),
		Secondary: e.secondary.served.Load(), Host: e.hosts.settings,
	}
	intact, certain := e.tables.Intact()
	repair := !intact && certain && e.compiler != nil
	if e.compiler == nil || !intact || !reflect.DeepEqual(settings, e.settings) {
		e.compiler, e.settings = nft.NewCompiler(settings), settings
		defer agent.LimitPeak()()
	} else if !e.cluster.Changed() && !e.domains.snooper.Behind() {
		return e.hostErr
	}
	started := time.Now()
	change := e.compiler.Compile(e.cluster)
	if err := e.load(&change); change.Empty() {
		return e.hostErr
	} else if err != nil {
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
	e.writes.WithLabelValues(kind).Observe(time.Since(started).Seconds())
	if repair {
		e.repairs.Report(1, "put back the tables of NetworkPolicy")
	}
	if change.Replace {
		e.scanned, e.loads = false, e.loads+1
	}
	if change.Narrows || change.Replace {
		e.narrowed = true
	}
	if e.narrowed || !e.scanned || e.revoked.any.Load() {
		e.conntrack.Wake()
	}
	return e.hostErr
}
