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
	"net/netip"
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
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// secondary is the jobs for pods with several networks.
type secondary struct {
	options
	agent  *agent.Agent
	ledger *ledger.Ledger
	// questions is nil unless the agent has access to Kubernetes.
	questions *questions
	daemon    multinet.Daemon
	nodes     *kube.Registry
	// All but reclaimer are nil unless they were asked for.
	reclaimer, replugger, generator, loaded *agent.Job

	// refused has when each change of an annotation last failed.
	refused map[string]time.Time
	// nodeDeleted and reclaimedAt say when the pools need a look.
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
func New() agent.Feature { return new(secondary) }

func (m *secondary) Flags(flags *agent.Flags) {
	flags.BoolVar(&m.enabled, "multi-network", false, "answer multus, whereabouts and calico from Kubernetes, and have the native type honour Multus's annotations")
	flags.BoolVar(&m.hotPlug, "hot-plug", false, "add and remove a running pod's interfaces as its annotation changes")
	flags.StringVar(&m.multusConfig, "multus-config", "", "Multus's daemon-config.json: write 00-multus.conf as that `file` says, and lay its keys over the plugin's")
	flags.StringVar(&m.poolNamespace, "whereabouts-namespace", "", "the `namespace` of the IPPools (default: the kubeconfig's, or kube-system)")
	flags.DurationVar(&m.reclaimEvery, "whereabouts-reclaim", 5*time.Minute, "how often to look for addresses in the IPPools that nobody has use for")
	flags.StringVar(&m.kubeletDir, "kubelet-dir", "/var/lib/kubelet", "the kubelet's `directory`, for pods' devices")
	flags.Command("once", "answer one question of a plugin's, on stdin", func(ctx context.Context) error {
		if err := m.answerOnce(ctx, flags.Options.Access); ctx.Err() == nil {
			return err
		}
		return nil // The plugin has ended it, and needs no answer.
	})
	flags.Command("preflight", "only check that Cleat may become this Kubernetes cluster's network", func(ctx context.Context) error {
		return checkCluster(ctx, flags.Options)
	})
	flags.Check(func() error {
		if !m.enabled && (m.hotPlug || m.multusConfig != "") {
			return cluster.Errorf("--hot-plug or --multus-config", "it needs --multi-network")
		}
		return agent.Within("--whereabouts-reclaim", m.reclaimEvery, time.Second, 24*time.Hour)
	})
	flags.OnLoad(m.load)
}

// load tells the other features that this one is on, and reads Multus's configuration from the agent's container.
func (m *secondary) load(a *agent.Agent) error {
	if m.enabled = m.enabled && !a.Options.Uninstall; !m.enabled {
		return nil
	}
	a.Publish(func(s *agent.Snapshot) { s.MultiNetwork, s.AnswersPlugins = true, true })
	if m.multusConfig == "" {
		return nil
	}
	return agent.ReadFile("--multus-config", m.multusConfig, func(data []byte) (err error) {
		// Decode gives the line of a syntax error.
		if err = cluster.Decode("", bom.Trim(data), new(struct{})); err == nil {
			m.daemon, err = multinet.ParseDaemon(data)
		}
		return err
	})
}

func (m *secondary) Setup(a *agent.Agent) error {
	m.agent, m.ledger = a, a.Ledger
	a.Handle(agentapi.GetMultiNetwork, func(context.Context, agentapi.Request) (any, error) { return m.settings(), nil })
	if !m.enabled && !a.Options.JoinsKubernetes() {
		return nil
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	m.questions = m.newQuestions(kubernetes.Client, a.Options.Access, kubernetes.NodeName)
	m.questions.later = make(chan func(context.Context) error, 1024)
	for op, handler := range m.questions.handlers() {
		a.Handle(op, handler)
	}
	a.AddTask(agent.Task{Run: m.questions.catchUp})
	if m.enabled {
		m.addJobs()
		m.join(kubernetes.Nodes)
		a.AddTask(agent.Task{Run: m.run})
	}
	return nil
}

func (m *secondary) addJobs() {
	a := m.agent
	m.reclaimer = a.AddJob(&agent.Job{
		Name: "pools", Round: m.keepPools, Every: min(m.reclaimEvery, 30*time.Second), Debounce: 10 * time.Millisecond,
	})
	if m.hotPlug {
		m.replugger = a.AddJob(&agent.Job{
			Name: "hot-plug", Round: a.Repairs("attachment").WithEngine(m.replug), Every: 5 * time.Second, Debounce: 30 * time.Millisecond,
		})
	}
	if m.multusConfig != "" {
		m.generator = a.AddJob(&agent.Job{Name: "multus", Round: m.generate, Every: time.Second})
		m.loaded = a.AddJob(&agent.Job{Name: "runtime", Round: m.checkLoaded, Every: 5 * time.Second, Required: true})
	}
}

// join connects the pools to the node's ledger, and to the watch of all nodes.
func (m *secondary) join(nodes *kube.Registry) {
	m.questions.pools.Join(whereabouts.Node{Name: m.questions.node, MayLive: m.mayLive, HasPod: m.hasPod, Scan: scanAddresses, Wake: m.reclaimer.Wake})
	m.nodes, nodes.Deleted, nodes.Noted = nodes, m.noteDeletion, m.questions.pools.NoteNode
}

func (m *secondary) mayLive(record *ledger.Record) bool {
	engine, err := attach.New(m.ledger, agent.Program)
	if err != nil {
		return true
	}
	defer engine.Close()
	return engine.Death(record, "") == ""
}

func (m *secondary) hasPod(pod ledger.Pod) bool {
	_, known := m.questions.pods.Known(pod)
	return known
}

// scanAddresses takes every address to be in use if it cannot look.
func scanAddresses() (inUse func(netip.Addr) bool) {
	scan, err := link.ScanAddresses(nil)
	return func(addr netip.Addr) bool {
		return err != nil || len(scan.Places(addr)) > 0
	}
}

func (m *secondary) notePods() {
	if m.replugger.Wake(); !m.podsListed.Swap(true) {
		m.reclaimer.Wake()
	}
}

func (m *secondary) run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { m.questions.pods.Follow(ctx, m.questions.node, m.notePods) })
	if !m.agent.Options.JoinsKubernetes() {
		running.Go(func() { m.nodes.Follow(ctx, func() {}) })
	}
	agent.RunJobs(ctx, m.reclaimer, m.replugger, m.generator, m.loaded)
	m.questions.pools.Save()
	return nil
}

// noteDeletion also follows each listing of the nodes, and never comes before the first.
func (m *secondary) noteDeletion() {
	m.questions.pools.NodesListed()
	m.nodeDeleted.Store(true)
	m.reclaimer.Wake()
}

func (m *secondary) settings() (settings agentapi.MultiNetwork) {
	if !m.enabled {
		return settings
	}
	return agentapi.MultiNetwork{Overrides: m.daemon.Keys, HotPlug: m.hotPlug, Fronted: multinet.Fronts(m.agent.Options.Runtime())}
}

// keepPools is a round of the job pools.
func (m *secondary) keepPools(ctx context.Context) error {
	return errors.Join(m.audit(ctx), m.reclaim(ctx))
}

// audit keeps the node's own addresses in the pools.
func (m *secondary) audit(ctx context.Context) error {
	if !m.podsListed.Load() {
		return nil // The addresses that Whereabouts gave out are found by their pods.
	}
	return m.questions.pools.Keep(ctx, maps.Keys(m.nodes.PodCIDRs()))
}

// reclaim is the whole cluster's work, so only a few nodes do it.
func (m *secondary) reclaim(ctx context.Context) error {
	if !m.nodes.AmongFirst(3) || !m.nodeDeleted.Swap(false) && time.Since(m.reclaimedAt) < m.reclaimEvery {
		return nil
	}
	again, err := m.questions.pools.Reclaim(ctx)
	err = errors.Join(err, m.questions.pools.Cover(ctx))
	if m.reclaimedAt = time.Now(); again || err != nil {
		m.reclaimedAt = time.Time{}
	}
	return err
}

// generate is a round of the job multus.
func (m *secondary) generate(context.Context) error {
	file, err := m.daemon.Generate(m.agent.Options.Runtime())
	switch {
	case errors.Is(err, multinet.ErrNoNetwork):
		return agent.Waiting("the pods' default network: " + err.Error())
	case errors.Is(err, multinet.ErrDefaultLost):
		m.loaded.Wake() // That job reports it.
		return nil
	case err != nil || file.Content == nil:
		return err
	}
	return cmp.Or(agent.WriteFile(file.Path, file.Content, 0o600), file.Ignored)
}

// checkLoaded is a round of the job runtime. It fails while the runtime would not give pods their networks through Multus's file.
func (m *secondary) checkLoaded(context.Context) error {
	file, err := m.daemon.Generate(m.agent.Options.Runtime())
	if errors.Is(err, multinet.ErrDefaultLost) {
		return err
	} else if _, err := os.Lstat(file.Path); err != nil {
		return nil
	}
	runtime := m.agent.Options.Runtime()
	runtime.ConfDir = filepath.Dir(file.Path)
	switch first, problem := runtime.First(); {
	case problem != nil:
		return fmt.Errorf("no pod can start, since the runtime stops at its first file: %w; correct that file, or move it away", problem)
	case first != nil && !first.IsMultus():
		return fmt.Errorf("the runtime loads %s and not %s, so pods get no other network; move that file away", first.File, file.Path)
	}
	return nil
}

// replug is a round of the job hot-plug. A plugin does the work, as it would for the runtime.
func (m *secondary) replug(engine *attach.Engine) error {
	entries, err := engine.Ledger.All()
	refused := map[string]time.Time{}
	for _, entry := range entries {
		record := entry.Record
		if record == nil || record.Group() == nil || len(record.Group().Members) == 0 || record.Group().Members[0].Result == nil {
			continue
		}
		pod, known := m.questions.pods.Known(record.Pod)
		wanted := pod.Metadata.Annotations[multinet.NetworksAnnotation]
		if !known || pod.Metadata.DeletionTimestamp != "" || wanted == record.Group().Annotation && !record.Group().Unsettled || !engine.AtItsPath(record) {
			continue
		}
		// Each failure is an event of the pod's, and a missing definition may take a while to come.
		change := string(entry.Tag) + wanted
		if since := m.refused[change]; time.Since(since) < 30*time.Second {
			refused[change] = since
			continue
		}
		call := delegate.Call{Delegate: record.Group().Call, Verb: delegate.Replug, Key: record.Key, Netns: record.Sandbox.Path, Timeout: 5 * time.Minute, Unlocked: true}
		if _, err := call.Run(); err != nil {
			refused[change] = time.Now()
			engine.Report(ledger.Warned, record, fmt.Sprintf("could not change its networks: %v", err))
		} else {
			slog.Info("changed a pod's networks", "pod", record.Pod.String())
		}
	}
	m.refused = refused
	return err
}
