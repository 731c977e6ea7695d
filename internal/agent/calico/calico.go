// Package calico makes the host a node of Calico's pod network, in the place of calico-node. It publishes the node's addresses,
// keeps the tunnels and the routes to other nodes' blocks, and writes the file that lets the runtime start pods.
// Addresses, BGP and policy are other features.
package calico

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/migrate"
)

// network is the feature. Each job leaves its result for the next, and wakes that job:
//
//	routes ─addresses─▶ membership ─the node's object─▶ routes ─Snapshot.Wanted─▶ the firewall's job ─Snapshot.InForce─▶ files
//
// Only membership sends requests to the cluster, so an outage holds up no other job.
type network struct {
	agent      *agent.Agent
	kubernetes *agent.Kubernetes
	own        *podnetwork.Slot
	metrics    *podnetwork.Metrics
	cache      *podnetwork.Cache[topology]
	conflist   podnetwork.Conflist

	routes, membership, files, families *agent.Job
	// addresses is what the node is to publish.
	addresses atomic.Pointer[kernel.PerFamily[netip.Prefix]]
	view      atomic.Pointer[view]
	// kernelChanged says that a kernel event calls for a fresh look at the underlay and the devices.
	kernelChanged atomic.Bool

	// The rest belongs to the job routes.
	mesh     mesh.Mesh
	locator  mesh.Locator
	choosers kernel.PerFamily[addressChooser]
	planner  planner
	// needs is what the devices were last made for, at refreshedAt.
	needs       needs
	refreshedAt time.Time
	// last is the cluster as it was last routed, by this agent or the one before.
	last *topology
}

// New returns the feature. It needs examine to tell whether the runtime's first network is the pod network.
func New(examine cniconf.Examiner) agent.Feature {
	return &network{conflist: podnetwork.Conflist{Examine: examine}}
}

func (*network) Flags(*agent.Flags) {}

func (n *network) Setup(a *agent.Agent) (err error) {
	if !a.Options.JoinsCalico() {
		return nil
	} else if n.kubernetes, err = a.Kubernetes(); err != nil {
		return err
	}
	n.agent, n.metrics, n.locator.Selection = a, podnetwork.NewMetrics(a), a.Options.Network.Selection
	n.routes = a.AddJob(&agent.Job{Name: "routes", Round: n.route, Every: agent.CompareEvery, Debounce: time.Millisecond, Required: true})
	n.membership = a.AddJob(&agent.Job{Name: "membership", Round: n.join, Every: 2 * time.Second})
	n.files = a.AddJob(&agent.Job{Name: "files", Round: n.writeFiles, Every: 5 * time.Second, Required: true})
	// This job has no rounds. It reports what keeps a part of the network from the node, which still serves the rest.
	n.families = a.AddJob(&agent.Job{Name: "pools-in-use"})
	n.own = podnetwork.TakeSlot(a)
	n.cache = podnetwork.NewCache[topology](n.own)

	shared := n.kubernetes.Calico
	for _, register := range []func(func()){shared.OnNodeChange, shared.Pools.OnChange, shared.Blocks.OnChange, shared.Felix.OnChange} {
		register(n.routes.Wake)
	}
	shared.Pools.OnChange(n.files.Wake)
	a.OnChange(func(before, now *agent.Snapshot) {
		if !slices.Equal(now.ServiceRanges, before.ServiceRanges) {
			n.routes.Wake()
		}
		if now.InForce != before.InForce {
			n.files.Wake()
		}
		if now.Ready && !before.Ready {
			n.membership.Wake() // It tells the cluster that the node can run pods.
		}
	})
	a.OnStatus(func(status *agentapi.Status) {
		if status.Overlay = true; n.view.Load() != nil {
			status.Backend = n.view.Load().backend()
		}
	})
	for _, op := range []agentapi.Op{agentapi.ListPeers, agentapi.ProbePeers, agentapi.SamplePeers} {
		a.Handle(op, func(ctx context.Context, _ agentapi.Request) (any, error) {
			return n.peers(ctx, op)
		})
	}
	a.AddTask(agent.Task{Run: n.run, OnStandby: true, BeforeValidation: true})
	return nil
}

// run waits for calico-node to leave the host, and then runs the jobs until ctx ends.
func (n *network) run(ctx context.Context) error {
	for ; migrate.CalicoNodeRuns(); time.Sleep(100 * time.Millisecond) {
		if err := errors.New("calico-node is running on this host; once it has gone, the agent takes over"); n.routes.SetErr(err) {
			slog.Warn("waiting", "reason", err)
		}
		if ctx.Err() != nil {
			return nil
		}
	}
	if err := podnetwork.WatchRouting(ctx, n.handleEvent); err != nil {
		return err
	}
	if cached := n.cache.Load(); cached != nil && cached.Self == n.kubernetes.NodeName {
		n.last = cached
	}
	defer n.cache.Start(ctx, n.last)()
	n.awaitCluster(ctx)
	agent.RunJobs(ctx, n.routes, n.membership, n.files)
	return nil
}

// awaitCluster keeps the routes as the cache has them until the cluster has answered. The node is not ready meanwhile.
func (n *network) awaitCluster(ctx context.Context) {
	if n.last != nil {
		defer n.locator.ForgetAddress()
		defer podnetwork.Replay(ctx, n.routes, func(context.Context) error { return n.apply(n.last) })()
	}
	n.routes.SetErr(agent.Blocked("the lists of the nodes and of Calico's objects, whose definitions are in crds-calico.yaml"))
	for ctx.Err() == nil && !n.kubernetes.Calico.Listed() {
		time.Sleep(10 * time.Millisecond)
	}
}

// join is a round of the job membership. It publishes the node's addresses, and then that the node can run pods.
func (n *network) join(ctx context.Context) error {
	addresses, self := n.addresses.Load(), n.kubernetes.Calico.Nodes()[n.kubernetes.NodeName]
	if addresses == nil || self == nil {
		return agent.Blocked("the node's address")
	}
	changes := map[string]*string{}
	for _, family := range kernel.Families {
		if address := *addresses.Of(family); address.IsValid() && address != *self.Address.Of(family) {
			changes[calico.AddressKey(family)] = new(address.String())
		}
	}
	if len(changes) > 0 {
		return n.kubernetes.Nodes.Publish(ctx, changes)
	} else if n.agent.Options.Network.MarkReady && n.agent.Snapshot().Ready {
		return n.kubernetes.Nodes.MarkReadyAs(ctx, "CalicoIsUp")
	}
	return nil
}
