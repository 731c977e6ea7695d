package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/enforce"
)

// enforcer is the jobs that enforce NetworkPolicy. Until it has all that the rules follow from, it leaves the last agent's in force.
type enforcer struct {
	*agent
	rules, census, cutter *job
	feed                  kube.PolicyFeed
	drops                 dropLog

	// mu guards the rest.
	mu       sync.Mutex
	cluster  *policy.Cluster
	settings policy.Settings
	// compiler is nil while the tables are not known to be what it has compiled.
	compiler *policy.Compiler
	tables   ruleset.Tables
	// counted says that the ledger has been read, and obstacle what keeps this host from enforcing, as of then.
	counted  bool
	obstacle error
	bridges  func() bool
	connections
}

func newEnforcer(a *agent) *enforcer {
	e := &enforcer{agent: a, connections: connections{used: map[netip.Addr]use{}}}
	e.bridges = sync.OnceValue(e.tables.CanFilterBridges)
	e.rules = a.add(&job{name: "policy", round: e.keepRules, every: compareEvery, gates: true})
	e.census = a.add(&job{name: "policy-pods", round: e.takeCensus, every: 2 * time.Second, gather: 50 * time.Millisecond})
	e.cutter = a.add(&job{name: "connections", round: e.cut, every: 10 * time.Second, gather: 20 * time.Millisecond})
	return e
}

func (e *enforcer) run(ctx context.Context) {
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.tables.Close()
	}()
	err := kernel.Watch(ctx, unix.NETLINK_ROUTE, []int{unix.RTNLGRP_LINK}, func(notice kernel.Notice) {
		if notice.Type != unix.RTM_NEWLINK {
			e.census.wake()
		}
	})
	// On a kernel with no nftables, the first write says so.
	_ = kernel.Watch(ctx, unix.NETLINK_NETFILTER, []int{unix.NFNLGRP_NFTABLES}, func(notice kernel.Notice) {
		if e.tables.Heed(notice) {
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
	e.runAll(ctx, e.rules, e.census, e.cutter)
}

// prepare connects the cluster to the API.
func (e *enforcer) prepare(client *kube.Client, node string) {
	e.cluster = policy.NewCluster(node)
	e.feed = kube.PolicyFeed{Client: client, Update: func(change func(*policy.Cluster)) {
		e.mu.Lock()
		defer e.mu.Unlock()
		if change(e.cluster); e.cluster.Changed() || e.compiler == nil {
			e.rules.wake()
		}
	}}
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
		return waiting("the node's subnet")
	} else if !e.feed.Listed() {
		return waiting("the cluster's pods, namespaces and policies")
	}
	settings := policy.Settings{
		Networks: node.Networks, Subnets: node.Subnets, Families: e.cluster.Families(node.Networks), TunnelPorts: node.OpenPorts,
		Bridges: e.bridges(), Audit: e.policyAudit, KeepConnections: e.keepConnections,
	}
	intact, certain := e.tables.Intact()
	repair := !intact && certain && e.compiler != nil
	if e.compiler == nil || !intact || !reflect.DeepEqual(settings, e.settings) {
		e.compiler, e.settings = policy.NewCompiler(settings), settings
	} else if !e.cluster.Changed() {
		return e.obstacle
	}
	started := time.Now()
	change := e.compiler.Compile(e.cluster)
	if change.Empty() {
		return e.obstacle
	} else if err := e.tables.Write(change); err != nil {
		if e.compiler = nil; !change.Replace {
			slog.Warn("making the policy's tables anew", "error", err)
			return e.sync()
		}
		return err
	}
	e.metrics.policyWrites.WithLabelValues(map[bool]string{false: "change", true: "whole"}[change.Replace]).Observe(time.Since(started).Seconds())
	if repair {
		e.repaired("policy", 1, "put back the tables of NetworkPolicy")
	}
	if change.Replace {
		e.looked, e.loads = false, e.loads+1
		// A whole load takes several times the memory that stays in use.
		go debug.FreeOSMemory()
	}
	if change.Narrows || change.Replace {
		e.narrowed = true
		e.cutter.wake()
	}
	return e.obstacle
}

func localOf(record *ledger.Record, networks []netip.Prefix) (l policy.Local, covered bool) {
	if record == nil || record.Veth() == nil || !record.Veth().OnPodNetwork(networks) {
		return l, false
	}
	veth := record.Veth()
	l = policy.Local{Link: veth.Host.Name, Bridged: veth.Routed == nil, Created: record.Created}
	// Podman names its containers too, and gives no namespace.
	if record.Pod.Namespace != "" {
		l.Pod = record.Pod
	}
	for _, address := range veth.Addresses {
		l.Addresses = append(l.Addresses, address.Addr())
	}
	return l, true
}

// takeCensus is a round of the job policy-pods. It follows the attachments that end, and finds those from before the agent's start.
func (e *enforcer) takeCensus(context.Context) error {
	node := e.network.node.Load()
	if node == nil {
		return waiting("the node's subnet")
	}
	gateways, gatewaysErr := link.FormerGateways(node.Networks, nil)
	host, err := kernel.OwnIdentity()
	if err := errors.Join(gatewaysErr, err); err != nil {
		return err
	}
	// A record is written before its admission, so under the lock none that is admitted can be missed.
	e.mu.Lock()
	defer e.mu.Unlock()
	tags, err := e.ledger.Tags()
	if err != nil {
		return err
	}
	gone := e.cluster.Attached()
	for _, tag := range tags {
		if gone[tag] == nil {
			record, _ := e.ledger.Load(tag) // The pod of one that cannot be read is known by its status.
			if l, covered := localOf(record, node.Networks); covered && record.Epoch.Host.Matches(host) {
				e.cluster.Attach(tag, l)
			}
		}
		delete(gone, tag)
	}
	for tag, addresses := range gone {
		e.cluster.Detach(tag)
		e.vacated(addresses)
	}
	before := e.obstacle
	e.counted, e.obstacle = true, e.findObstacle(len(gateways) > 0, node.Networks)
	if e.cluster.Changed() || e.compiler == nil || fmt.Sprint(before) != fmt.Sprint(e.obstacle) {
		e.rules.wake()
	}
	return nil
}

// findObstacle also has a bridge show the host's filter what it passes between its ports.
func (e *enforcer) findObstacle(bridged bool, networks []netip.Prefix) error {
	switch {
	case e.cluster.Policies() > 0 && link.Exists("kube-ipvs0"):
		return errors.New("NetworkPolicy cannot be enforced beside IPVS, whose Services pass for the node's own traffic; run kube-proxy in iptables or nftables mode, and delete the link kube-ipvs0")
	case !bridged:
		return nil
	case !e.bridges():
		return errors.New("NetworkPolicy on a bridge needs nftables' bridge family; load the kernel module nf_tables_bridge")
	}
	for _, family := range e.cluster.Families(networks) {
		sysctl := kernel.Pick[kernel.Sysctl](family, "net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables")
		if value, _ := sysctl.Get(); value == "1" {
			continue
		} else if err := sysctl.Set("1"); err != nil {
			return fmt.Errorf("NetworkPolicy on a bridge needs the kernel module br_netfilter; load it: %w", err)
		}
		e.ledger.NoteShared(ledger.Shared{Sysctl: sysctl})
	}
	return nil
}
