// Package overlay makes the host a node of a pod network, in flanneld's place. It joins the cluster, keeps the routes
// to the other nodes, and writes the files that let the runtime start pods.
package overlay

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/agent/podnetwork"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// network is the feature. Each job leaves its result for the next, and wakes that job:
//
//	routes ─advert─▶ membership ─self─▶ routes ─Snapshot.Wanted─▶ the firewall's job ─Snapshot.InForce─▶ files
//
// Only membership sends requests to the cluster, so an outage holds up no other job.
type network struct {
	options
	shared  *agent.NetworkOptions
	agent   *agent.Agent
	ledger  *ledger.Ledger
	metrics *podnetwork.Metrics

	own      *podnetwork.Slot
	conflist podnetwork.Conflist

	routes, membership, files *agent.Job
	// podRoutes has work only if no network is configured, so that the pod network is the nodes' subnets.
	podRoutes *agent.Job
	// trials and podMTUs have work only while the node changes its back end, and shortly after.
	trials, podMTUs *agent.Job
	registry        cluster.Registry
	config          cluster.Config
	// formerEnv is subnet.env as the last agent left it.
	formerEnv subnetenv.File
	// cached is the cluster as the last agent cached it, or nil. It is used until the cluster has answered.
	cached *clusterCache
	cache  *podnetwork.Cache[clusterCache]

	// advert is what the node is to publish, once its devices exist. self is the node as the cluster has confirmed it.
	advert atomic.Pointer[cluster.Advert]
	self   atomic.Pointer[cluster.Node]
	view   atomic.Pointer[view]
	// kernelChanged says that a kernel event calls for a fresh look at the underlay and the devices.
	kernelChanged atomic.Bool
	// noSubnet says that the cluster has no subnet for the node.
	noSubnet atomic.Bool
	// joinFailed says that the last try to publish the node has failed.
	joinFailed atomic.Bool

	// trialsDue and verdicts pass between the jobs routes and backend-trials, and resizeDue and resized between routes and pod-mtu.
	trialsDue          atomic.Pointer[[]trial]
	verdicts           atomic.Pointer[map[trial]verdict]
	resizeDue, resized atomic.Pointer[link.Resize]
	// trialStates belongs to the job backend-trials.
	trialStates map[trial]*trialState
	// changeStatus is nil unless the node is changing its back end.
	changeStatus atomic.Pointer[agentapi.BackendChange]

	// The rest belongs to the job routes.
	backends    backends
	change      change
	mesh        mesh.Mesh
	locator     mesh.Locator
	profile     cluster.Profile
	host        mesh.Host
	tunnel      mesh.Tunnel
	refreshedAt time.Time
	// guessed says that nobody has chosen the node's addresses.
	guessed bool
	// routed is the node for which this agent or the last one has made routes. It is used while the cluster confirms no node.
	routed   cluster.Node
	retainer cluster.Retainer
	damage   cluster.Damage
	// noPeers says that the underlay was chosen while no peer was known, so it must be chosen again when one joins.
	noPeers bool
	// lastCached is what was cached last, without its peers.
	lastCached clusterCache
}

// New returns the feature. It needs examine to tell whether the runtime's first network is the pod network.
func New(examine cniconf.Examiner) agent.Feature {
	return &network{conflist: podnetwork.Conflist{Examine: examine}}
}

func (n *network) Flags(flags *agent.Flags) {
	n.declare(flags)
	flags.Check(func() error { return n.check(flags.Options) })
	flags.OnLoad(n.loadNetConf)
}

// loadNetConf reads the network's configuration, which with Kubernetes is a file of the agent's container.
func (n *network) loadNetConf(a *agent.Agent) error {
	if !a.Options.JoinsKubernetes() || a.Options.Calico {
		return nil
	}
	return agent.ReadFile("--net-config-path", n.netConf, func(data []byte) error {
		config, err := cluster.ParseConfig(data)
		if err != nil {
			return err
		}
		a.Publish(func(s *agent.Snapshot) { s.Config = &config })
		_, err = newBackend(config)
		return err
	})
}

func (n *network) Setup(a *agent.Agent) error {
	if a.Options.JoinsCluster() || a.Options.Uninstall {
		identity := n.identity(a.Options)
		a.Publish(func(s *agent.Snapshot) { s.Overlay = &identity })
	}
	if a.Options.JoinsCalico() {
		return nil
	}
	n.agent, n.shared, n.ledger = a, &a.Options.Network, a.Ledger
	for _, op := range []agentapi.Op{agentapi.ListPeers, agentapi.ProbePeers, agentapi.SamplePeers} {
		a.Handle(op, func(ctx context.Context, _ agentapi.Request) (any, error) {
			return n.peers(ctx, op)
		})
	}
	n.metrics = podnetwork.NewMetrics(a)
	a.OnScrape(n.scrapeChange, changingGauge, formerPeersGauge)
	if !a.Options.JoinsCluster() {
		return nil
	}
	if a.Options.Kubernetes {
		kubernetes, err := a.Kubernetes()
		if err != nil {
			return err
		}
		n.registry = kubernetes.Nodes
	}
	n.mesh.Blackhole, n.locator.Selection = n.blackhole, n.shared.Selection
	n.addJobs()
	a.Publish(func(s *agent.Snapshot) { s.Validating = true })
	a.OnChange(n.handleSnapshot)
	a.OnStatus(n.fillStatus)
	a.OnStart(n.loadLastState)
	// Each overlay has an agent of its own, so this runs whichever agent is the host's active one.
	a.AddTask(agent.Task{Run: n.run, OnStandby: true, BeforeValidation: true})
	return nil
}

func (n *network) addJobs() {
	a := n.agent
	n.routes = a.AddJob(&agent.Job{Name: "routes", Round: n.route, Every: agent.CompareEvery, Required: true})
	n.membership = a.AddJob(&agent.Job{Name: "membership", Round: n.join, Every: 10 * time.Second})
	n.files = a.AddJob(&agent.Job{Name: "files", Round: n.writeFiles, Every: 5 * time.Second, Required: true})
	n.own = podnetwork.TakeSlot(a)
	n.cache = podnetwork.NewCache[clusterCache](n.own)
	n.trials = a.AddJob(&agent.Job{Name: "backend-trials", Round: n.runTrials, Every: agent.CompareEvery, Debounce: 100 * time.Millisecond})
	n.podMTUs = a.AddJob(&agent.Job{
		Name: "pod-mtu", Round: a.Repairs("attachment").WithEngine(n.resizePods), Every: agent.CompareEvery, Debounce: 20 * time.Millisecond,
	})
	n.podRoutes = a.AddJob(&agent.Job{
		Name: "pod-routes", Round: a.Repairs("attachment").WithEngine(n.routePods),
		Every: 10 * time.Second, Debounce: 50 * time.Millisecond,
	})
}

func (n *network) handleSnapshot(before, now *agent.Snapshot) {
	if now.Wanted != before.Wanted {
		n.podRoutes.Wake()
	}
	if now.InForce != before.InForce {
		n.files.Wake()
		if n.changeStatus.Load() != nil {
			n.routes.Wake() // The new back end is used only once its rules are in force.
		}
	}
	if now.Ready && !before.Ready {
		n.membership.Wake() // It tells the cluster that the node can run pods.
	}
}

func (n *network) fillStatus(status *agentapi.Status) {
	status.Overlay, status.NoSubnet = true, n.noSubnet.Load()
	if view := n.view.Load(); view != nil {
		status.Backend, status.BackendChange = view.Self.BackendType(), n.changeStatus.Load()
	}
}
