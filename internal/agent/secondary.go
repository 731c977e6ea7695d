package agent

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
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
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
	*agent
	daemon multinet.Daemon
	nodes  *kube.Registry
	// All but reclaimer are nil unless they were asked for.
	reclaimer, replugger, generator, loaded *job

	// refused has when each change of an annotation last failed.
	refused map[string]time.Time
	// nodeDeleted and reclaimedAt say when the pools need a look.
	nodeDeleted atomic.Bool
	reclaimedAt time.Time
	podsListed  atomic.Bool
}

func newSecondary(a *agent) *secondary {
	m := &secondary{agent: a}
	m.reclaimer = a.add(&job{name: "pools", round: m.keepPools, every: min(a.reclaimEvery, 30*time.Second), gather: 10 * time.Millisecond})
	if a.hotPlug {
		m.replugger = a.add(&job{name: "hot-plug", round: a.withEngine("attachment", m.replug), every: 5 * time.Second, gather: 30 * time.Millisecond})
	}
	if a.multusConfig != "" {
		m.generator = a.add(&job{name: "multus", round: m.generate, every: time.Second})
		m.loaded = a.add(&job{name: "runtime", round: m.checkLoaded, every: 5 * time.Second, gates: true})
	}
	return m
}

// join connects the pools to the node's ledger, and to the watch of all nodes.
func (m *secondary) join(nodes *kube.Registry) {
	m.questions.pools.Join(whereabouts.Node{Name: m.questions.node, MayLive: m.mayLive, HasPod: m.hasPod, Scan: scanAddresses, Wake: m.reclaimer.wake})
	m.nodes, nodes.Deleted, nodes.Noted = nodes, m.noteDeletion, m.questions.pools.NoteNode
}

func (m *secondary) mayLive(record *ledger.Record) bool {
	engine, err := attach.New(m.ledger, program)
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
	if m.replugger.wake(); !m.podsListed.Swap(true) {
		m.reclaimer.wake()
	}
}

func (m *secondary) run(ctx context.Context) {
	m.running.Go(func() { m.questions.pods.Follow(ctx, m.questions.node, m.notePods) })
	if m.network == nil || !m.kubernetes {
		m.running.Go(func() { m.nodes.Follow(ctx, func() {}) })
	}
	m.runAll(ctx, m.reclaimer, m.replugger, m.generator, m.loaded)
	m.questions.pools.Save()
}

// noteDeletion also follows each listing of the nodes, and never comes before the first.
func (m *secondary) noteDeletion() {
	m.questions.pools.NodesListed()
	m.nodeDeleted.Store(true)
	m.reclaimer.wake()
}

func (m *secondary) settings() (settings agentapi.MultiNetwork) {
	if m == nil {
		return settings
	}
	return agentapi.MultiNetwork{Overrides: m.daemon.Keys, HotPlug: m.hotPlug, Fronted: multinet.Fronts(m.runtime())}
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
	file, err := m.daemon.Generate(m.runtime())
	switch {
	case errors.Is(err, multinet.ErrNoNetwork):
		return waiting("the pods' default network: " + err.Error())
	case errors.Is(err, multinet.ErrDefaultLost):
		m.loaded.wake() // That job reports it.
		return nil
	case err != nil || file.Content == nil:
		return err
	}
	return cmp.Or(writeFile(file.Path, file.Content, 0o600), file.Ignored)
}

// checkLoaded is a round of the job runtime. It fails while the runtime would not give pods their networks through Multus's file.
func (m *secondary) checkLoaded(context.Context) error {
	file, err := m.daemon.Generate(m.runtime())
	if errors.Is(err, multinet.ErrDefaultLost) {
		return err
	} else if _, err := os.Lstat(file.Path); err != nil {
		return nil
	}
	runtime := m.runtime()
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
