// Package multinetwork serves pods with several networks, in the place of the daemons of Multus and Whereabouts.
// It also answers whatever else plugins ask of Kubernetes, since they have no client of their own.
package multinetwork

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cluster/whereabouts"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// feature is the jobs for pods with several networks.
type feature struct {
	options
	agent  *agent.Agent
	ledger *ledger.Ledger
	// requests is nil unless the agent has access to Kubernetes.
	requests *requests
	daemon   multinet.Daemon
	nodes    *kube.Registry
	usage    usage
	// The jobs are nil unless the flags ask for them.
	poolsJob, hotPlugJob, multusJob, runtimeJob *agent.Job

	// failedAt has the time at which each change of a pod's annotation last failed.
	failedAt map[string]time.Time
	// nodeDeleted and reclaimedAt decide when the pools are next searched for unused addresses.
	nodeDeleted atomic.Bool
	reclaimedAt time.Time
	podsListed  atomic.Bool
}

// options are the feature's flags.
type options struct {
	enabled, hotPlug                        bool
	multusConfig, poolNamespace, kubeletDir string
	reclaimEvery                            time.Duration
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (f *feature) Flags(flags *agent.Flags) {
	flags.BoolVar(&f.enabled, "multi-network", false,
		"answer multus, whereabouts and calico from Kubernetes, and have the native type honour Multus's annotations")
	flags.BoolVar(&f.hotPlug, "hot-plug", false, "add and remove a running pod's interfaces as its annotation changes")
	flags.StringVar(&f.multusConfig, "multus-config", "",
		"Multus's daemon-config.json: write 00-multus.conf as that `file` says, and lay its keys over the plugin's")
	flags.StringVar(&f.poolNamespace, "whereabouts-namespace", "",
		"the `namespace` of the IPPools (default: the kubeconfig's, or kube-system)")
	flags.DurationVar(&f.reclaimEvery, "whereabouts-reclaim", 5*time.Minute,
		"how often to look for addresses in the IPPools that nobody has use for")
	flags.StringVar(&f.kubeletDir, "kubelet-dir", "/var/lib/kubelet", "the kubelet's `directory`, for pods' devices")
	flags.Command("once", "answer one question of a plugin's, on stdin", func(ctx context.Context) error {
		if err := f.answerOnce(ctx, flags.Options.Access); ctx.Err() == nil {
			return err
		}
		return nil // The plugin has ended it, and needs no answer.
	})
	flags.Check(func() error {
		if !f.enabled && (f.hotPlug || f.multusConfig != "") {
			return cluster.Errorf("--hot-plug or --multus-config", "it needs --multi-network")
		}
		return agent.Within("--whereabouts-reclaim", f.reclaimEvery, time.Second, 24*time.Hour)
	})
	flags.OnLoad(f.load)
}

// load tells the other features that this one is on, and reads Multus's configuration from the agent's container.
func (f *feature) load(a *agent.Agent) error {
	if f.enabled = f.enabled && !a.Options.Uninstall; !f.enabled {
		return nil
	}
	a.Publish(func(s *agent.Snapshot) { s.MultiNetwork, s.AnswersPlugins = true, true })
	if f.multusConfig == "" {
		return nil
	}
	return agent.ReadFile("--multus-config", f.multusConfig, func(data []byte) (err error) {
		// Decode gives the line of a syntax error.
		if err = cluster.Decode("", bom.Trim(data), new(struct{})); err == nil {
			f.daemon, err = multinet.ParseDaemon(data)
		}
		return err
	})
}

func (f *feature) Setup(a *agent.Agent) error {
	f.agent, f.ledger = a, a.Ledger
	a.Handle(agentapi.GetMultiNetwork, func(context.Context, agentapi.Request) (any, error) { return f.settings(), nil })
	if !f.enabled && !a.Options.JoinsKubernetes() {
		return nil
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	f.requests = f.newRequests(kubernetes.Client, a.Options.Access, kubernetes.NodeName)
	f.requests.replacesCalico = a.Options.Calico
	f.requests.postponed = make(chan func(context.Context) error, 1024)
	handlers := f.requests.handlers()
	if a.Options.JoinsCalico() {
		// A plugin asks this only until it can read the node.
		handlers[agentapi.RuleOutCalico] = func(context.Context, agentapi.Request) (any, error) {
			return nil, cni.TryAgainLater.Errorf("cleatd has yet to take this node over; see `cleat doctor`")
		}
	}
	for op, handler := range handlers {
		a.Handle(op, handler)
	}
	a.AddTask(agent.Task{Run: f.requests.runPostponed})
	if f.enabled {
		f.addJobs()
		f.connectPools(kubernetes.Nodes)
		f.usage.reports, f.usage.pause = kubernetes.ReportsPools, f.poolsJob.Every/2
		a.OnRanges(f.usage.ranges)
		a.AddTask(agent.Task{Run: f.run})
	}
	return nil
}

func (f *feature) addJobs() {
	a := f.agent
	f.poolsJob = a.AddJob(&agent.Job{
		Name: "pools", Round: f.keepPools, Every: min(f.reclaimEvery, 30*time.Second), Debounce: 10 * time.Millisecond,
	})
	if f.hotPlug {
		f.hotPlugJob = a.AddJob(&agent.Job{
			Name: "hot-plug", Round: a.Repairs("attachment").WithEngine(f.replug), Every: 5 * time.Second, Debounce: 30 * time.Millisecond,
		})
	}
	if f.multusConfig != "" {
		f.multusJob = a.AddJob(&agent.Job{Name: "multus", Round: f.generate, Every: time.Second})
		f.runtimeJob = a.AddJob(&agent.Job{Name: "runtime", Round: f.checkLoaded, Every: 5 * time.Second, Required: true})
	}
}

// connectPools connects the pools to the node's ledger, and to the watch of all nodes.
func (f *feature) connectPools(nodes *kube.Registry) {
	f.requests.pools.Join(whereabouts.Node{
		Name: f.requests.node, MayLive: f.mayLive, HasPod: f.hasPod, Scan: link.ScanInUse, Wake: f.poolsJob.Wake,
	})
	f.nodes, nodes.Deleted, nodes.Noted = nodes, f.nodeDeletedOrListed, f.requests.pools.NoteNode
}

func (f *feature) mayLive(record *ledger.Record) bool {
	engine, err := attach.New(f.ledger, agent.Program)
	if err != nil {
		return true
	}
	defer engine.Close()
	return engine.Death(record, "") == ""
}

func (f *feature) hasPod(pod ledger.Pod) bool {
	_, known := f.requests.pods.Known(pod)
	return known
}

func (f *feature) podsChanged() {
	if f.hotPlugJob.Wake(); !f.podsListed.Swap(true) {
		f.poolsJob.Wake()
	}
}

func (f *feature) run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { f.requests.pods.Follow(ctx, f.requests.node, f.podsChanged) })
	if !f.agent.Options.JoinsKubernetes() {
		running.Go(func() { f.nodes.Follow(ctx, func() {}) })
	}
	agent.RunJobs(ctx, f.poolsJob, f.hotPlugJob, f.multusJob, f.runtimeJob)
	f.requests.pools.Save()
	return nil
}

// nodeDeletedOrListed is called after each list of the nodes, and for each deletion after the first list.
func (f *feature) nodeDeletedOrListed() {
	f.requests.pools.NodesListed()
	f.nodeDeleted.Store(true)
	f.poolsJob.Wake()
}

func (f *feature) settings() (settings agentapi.MultiNetwork) {
	if !f.enabled {
		return settings
	}
	return agentapi.MultiNetwork{Overrides: f.daemon.Keys, HotPlug: f.hotPlug, Fronted: multinet.Fronts(f.agent.Options.Runtime())}
}

// keepPools is a round of the job pools.
func (f *feature) keepPools(ctx context.Context) error {
	defer f.usage.refresh(ctx, f.requests.pools)
	return errors.Join(f.keepOwnAddresses(ctx), f.reclaim(ctx))
}

// keepOwnAddresses puts this node's allocations back into the pools if they were lost there.
func (f *feature) keepOwnAddresses(ctx context.Context) error {
	if !f.podsListed.Load() {
		return nil // The pods are needed to find the addresses that Whereabouts gave out.
	}
	return f.requests.pools.Keep(ctx, maps.Keys(f.nodes.PodCIDRs()))
}

// reclaim frees unused addresses in all pools. That serves the whole cluster, so only the first few nodes do it.
func (f *feature) reclaim(ctx context.Context) error {
	if !f.nodes.AmongFirst(3) || !f.nodeDeleted.Swap(false) && time.Since(f.reclaimedAt) < f.reclaimEvery {
		return nil
	}
	again, err := f.requests.pools.Reclaim(ctx)
	err = errors.Join(err, f.requests.pools.AddPlaceholders(ctx))
	if f.reclaimedAt = time.Now(); again || err != nil {
		f.reclaimedAt = time.Time{}
	}
	return err
}

// generate is a round of the job multus. It writes Multus's file for the runtime.
func (f *feature) generate(context.Context) error {
	file, err := f.daemon.Generate(f.agent.Options.Runtime())
	switch {
	case errors.Is(err, multinet.ErrNoNetwork):
		return agent.Waiting("the pods' default network: " + err.Error())
	case errors.Is(err, multinet.ErrDefaultLost):
		f.runtimeJob.Wake() // The job runtime reports this.
		return nil
	case err != nil || file.Content == nil:
		return err
	}
	return cmp.Or(agent.WriteFile(file.Path, file.Content, 0o600), file.Ignored)
}

// checkLoaded is a round of the job runtime. It fails while the runtime would not give pods their networks through Multus's file.
func (f *feature) checkLoaded(context.Context) error {
	file, err := f.daemon.Generate(f.agent.Options.Runtime())
	if errors.Is(err, multinet.ErrDefaultLost) {
		return err
	} else if _, err := os.Lstat(file.Path); err != nil {
		return nil
	}
	runtime := f.agent.Options.Runtime()
	runtime.ConfDir = filepath.Dir(file.Path)
	switch first, problem := runtime.First(); {
	case problem != nil:
		return fmt.Errorf("no pod can start, since the runtime stops at its first file: %w; correct that file, or move it away", problem)
	case first != nil && !first.IsMultus():
		return fmt.Errorf("the runtime loads %s and not %s, so pods get no other network; move that file away", first.File, file.Path)
	}
	return nil
}

// replug is a round of the job hot-plug. It runs the plugin for each pod whose annotation has changed, as a runtime would.
func (f *feature) replug(engine *attach.Engine) error {
	entries, err := engine.Ledger.All()
	failedAt := map[string]time.Time{}
	for _, entry := range entries {
		record := entry.Record
		if record == nil || record.Group() == nil || len(record.Group().Members) == 0 || record.Group().Members[0].Result == nil {
			continue
		}
		pod, known := f.requests.pods.Known(record.Pod)
		wanted := pod.Metadata.Annotations[multinet.NetworksAnnotation]
		upToDate := wanted == record.Group().Annotation && !record.Group().Unsettled
		if !known || pod.Metadata.DeletionTimestamp != "" || upToDate || !engine.AtItsPath(record) {
			continue
		}
		// A failed change is tried again only after a pause. Each failure posts an event, and a missing definition may take a while to come.
		change := string(entry.Tag) + wanted
		if since := f.failedAt[change]; time.Since(since) < 30*time.Second {
			failedAt[change] = since
			continue
		}
		call := delegate.Call{
			Delegate: record.Group().Call, Verb: delegate.Replug, Key: record.Key, Netns: record.Sandbox.Path,
			Timeout: 5 * time.Minute, Unlocked: true,
		}
		if _, err := call.Run(); err != nil {
			failedAt[change] = time.Now()
			engine.Report(ledger.Warned, record, fmt.Sprintf("could not change its networks: %v", err))
		} else {
			slog.Info("changed a pod's networks", "pod", record.Pod.String())
		}
	}
	f.failedAt = failedAt
	return err
}
