// Package netpol enforces the cluster's NetworkPolicies on this node's pods.
//
// Only --network-policy=false and uninstalling take NetworkPolicy off a node. An agent that is given
// no such flag goes on enforcing it if it can, and otherwise keeps the last rules in force.
package netpol

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// feature is what runs on every agent, whether or not that enforces policy.
type feature struct {
	options
	agent   *agent.Agent
	ledger  *ledger.Ledger
	repairs agent.Repairs
	cuts    prometheus.Counter
	writes  *prometheus.HistogramVec

	// enforcer is nil unless this agent enforces NetworkPolicy.
	enforcer   *enforcer
	lastPolicy *agent.Job
	// journalFile belongs to the job last-policy, and ended to beforeRules.
	journalFile ruleset.HeldJournal
	ended       bool
}

// options are the feature's flags. With neither on nor off, the node stays as it is.
type options struct {
	on, off, audit, keepConnections bool
	dns                             dnsOptions
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (f *feature) Flags(flags *agent.Flags) {
	flags.BoolFunc("network-policy", "enforce the cluster's NetworkPolicies; =false removes their rules (default: as the node last had it)",
		func(text string) (err error) {
			f.on, err = strconv.ParseBool(text)
			f.off = !f.on
			return err
		})
	flags.BoolVar(&f.audit, "policy-audit", false, "report what they would drop, and drop nothing")
	flags.BoolVar(&f.keepConnections, "policy-keep-connections", false, "let a connection run on that a change forbids")
	f.dns.register(flags)
	flags.Check(func() error {
		// A policy that Felix has enforced must not lapse for the want of a flag.
		f.on = f.on || flags.Options.JoinsCalico()
		switch {
		case f.on && f.off:
			return cluster.Errorf("--network-policy=false", "with --calico, policy is always on; --policy-audit makes it drop nothing")
		case f.on && (flags.Options.Standalone || !flags.Options.Kubernetes):
			return cluster.Errorf("--network-policy", "it needs --kube-subnet-mgr, and cannot go with --standalone")
		case !f.on && (f.audit || f.keepConnections):
			return cluster.Errorf("--policy-audit or --policy-keep-connections", "it needs --network-policy")
		case !f.on && (f.dns.resolvers != nil || f.dns.minTTL != defaultMinTTL):
			return cluster.Errorf("--policy-dns-resolver or --policy-dns-min-ttl", "it needs --network-policy")
		}
		return nil
	})
}

func (f *feature) Setup(a *agent.Agent) error {
	f.agent, f.ledger, f.repairs = a, a.Ledger, a.Repairs("policy")
	f.cuts = a.Metrics().NewCounter(prometheus.CounterOpts{
		Name: "cleat_policy_cut_connections_total", Help: "Connections that were cut since a change forbade them.",
	})
	f.writes = a.Metrics().NewHistogramVec(prometheus.HistogramOpts{
		Name: "cleat_policy_write_duration_seconds", Buckets: agent.DurationBuckets,
		Help: "How long it takes to compile and load a change to NetworkPolicy's tables, or the whole.",
	}, []string{"kind"})
	f.lastPolicy = a.AddJob(&agent.Job{
		Name: "last-policy", Round: f.keepLastPolicy, Every: 10 * time.Second, Debounce: 30 * time.Millisecond,
	})
	a.AddTask(agent.Task{Run: f.runLastPolicy})
	a.Publish(func(s *agent.Snapshot) { s.BeforeRules = append(slices.Clip(s.BeforeRules), f.beforeRules) })

	if a.Options.JoinsKubernetes() || a.Snapshot().MultiNetwork {
		ruleset.DiscardStale(a.Ledger)
	}
	mode := f.wantedMode(a.Options, a.Ledger.PolicyMode())
	if mode == nil {
		for _, op := range []agentapi.Op{agentapi.Admit, agentapi.AdmitInterfaces, agentapi.Explain, agentapi.ListDrops} {
			a.Handle(op, func(context.Context, agentapi.Request) (any, error) { return nil, f.notEnforcing() })
		}
		return nil
	} else if !f.on {
		slog.Warn("NetworkPolicy stays on, as it was on this node; --network-policy=false turns it off", "audit", mode.Audit)
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	f.enforcer = newEnforcer(f, kubernetes, *mode)
	return nil
}

// wantedMode returns nil unless this agent is to enforce NetworkPolicy. last is the node's mode, or nil if policy is off there.
func (o options) wantedMode(shared *agent.Options, last *ledger.PolicyMode) *ledger.PolicyMode {
	switch {
	case !shared.JoinsKubernetes() || o.off:
		return nil
	case o.on:
		return &ledger.PolicyMode{Overlay: shared.AnnotationPrefix, Audit: o.audit, KeepConnections: o.keepConnections,
			DNSResolvers: o.dns.resolvers, DNSMinTTL: o.dns.minTTL}
	case last != nil && (last.Overlay == "" || last.Overlay == shared.AnnotationPrefix):
		mode := *last
		mode.Overlay = shared.AnnotationPrefix
		return &mode
	}
	return nil
}

// endsPolicy reports whether the agent was told to turn policy off, and the policy on this host is not another overlay's.
func (f *feature) endsPolicy() bool {
	own := f.agent.Snapshot().Overlay
	if !f.off || own == nil || len(instance.OtherSlots(f.ledger, own.Slot)) == 0 {
		return f.off
	}
	last := f.ledger.PolicyMode()
	return f.agent.Options.Kubernetes && last != nil && last.Overlay == f.agent.Options.AnnotationPrefix
}

// beforeRules saves the policy mode, which makes plugins wait for the enforcer. That must happen before they can learn of a subnet,
// or a pod could start with no rules. With --network-policy=false, it removes the policy's tables instead.
func (f *feature) beforeRules(engine *attach.Engine, node *ledger.Node) error {
	switch {
	case f.enforcer != nil && node != nil:
		return f.ledger.SetPolicyMode(&f.enforcer.mode)
	case f.endsPolicy() && !f.ended:
		if f.ledger.Policed() {
			engine.Report(ledger.Warned, nil, "NetworkPolicy is no longer enforced, since the agent runs with --network-policy=false")
		}
		err := engine.EndPolicy()
		f.ended = err == nil
		return err
	}
	return nil
}

const (
	turnOff    = "run cleatd with --network-policy=false, or set the chart's networkPolicy.enabled=false"
	noEnforcer = "the cluster's agent, since NetworkPolicy is on here and this one cannot follow it. " +
		"The last rules stay in force, and no pod starts. To turn policy off, " + turnOff
)

// notEnforcing is the answer of an agent with no enforcer to a request about NetworkPolicy.
func (f *feature) notEnforcing() error {
	if f.ledger.Policed() && !f.endsPolicy() {
		return agent.Waiting(noEnforcer)
	} else if err := ruleset.Stray(f.ledger); err != nil {
		return err
	}
	return errors.New("cleatd does not enforce NetworkPolicy here, so every connection is allowed; --network-policy turns it on")
}

func (f *feature) runLastPolicy(ctx context.Context) error {
	defer f.journalFile.Close()
	// A kernel without nftables has no tables to lose.
	_ = f.agent.WatchNFTables(ctx, func(event kernel.Event) {
		if id, _ := nft.TableOf(event); id.IsPolicy() || event.Type == kernel.Overrun {
			f.lastPolicy.Wake()
		}
	})
	return f.lastPolicy.Run(ctx)
}

// keepLastPolicy is a round of the job last-policy. While an enforcer has loaded the tables, it keeps their journal in place.
// At other times it restores the tables from that journal.
func (f *feature) keepLastPolicy(ctx context.Context) error {
	if f.agent.Options.Uninstall {
		return nil
	} else if !f.ledger.Policed() {
		f.journalFile.Close()
		return f.removeStrayPolicy(ctx)
	} else if loaded, err := f.enforcer.keepJournal(); loaded || f.endsPolicy() {
		f.journalFile.Close()
		return err
	}
	err := errors.Join(f.journalFile.Keep(f.ledger), f.restoreLastPolicy())
	switch {
	case f.enforcer == nil && err == nil:
		return agent.Waiting(noEnforcer)
	case f.enforcer != nil && errors.Is(err, ruleset.ErrNoJournal):
		return nil // The job policy says what it waits for.
	}
	return err
}

// removeStrayPolicy deals with tables that loading a saved ruleset has brought back while policy is off.
// With --network-policy=false it removes them, and otherwise it reports them.
func (f *feature) removeStrayPolicy(ctx context.Context) error {
	if f.enforcer != nil {
		return nil // The enforcer is about to replace them.
	} else if err := ruleset.Stray(f.ledger); !errors.Is(err, ruleset.ErrStray) || !f.off {
		return err
	}
	return f.repairs.WithEngine(func(engine *attach.Engine) error {
		engine.Report(ledger.Warned, nil, "NetworkPolicy's tables have come back, "+
			"and are removed since the agent runs with --network-policy=false")
		return engine.EndPolicy()
	})(ctx)
}

func (f *feature) restoreLastPolicy() error {
	drift, err := ruleset.Restore(f.ledger)
	if drift != "" {
		f.repairs.Report(1, attach.RestoredPolicy(drift))
	}
	return err
}

// keepJournal writes the journal again if it was lost. loaded says whether the enforcer, which may be nil, has loaded the tables.
func (e *enforcer) keepJournal() (loaded bool, err error) {
	if e == nil {
		return false, nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.compiler == nil {
		return false, nil
	} else if e.tables.Saved() != nil {
		e.compiler = nil
		err = e.sync()
	}
	return true, errors.Join(err, e.tables.Saved())
}
