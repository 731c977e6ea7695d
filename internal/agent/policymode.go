package agent

import (
	"context"
	"errors"
	"log/slog"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Only --network-policy=false and uninstalling take NetworkPolicy off a node. An agent that is given
// no such flag goes on enforcing it if it can, and otherwise keeps the last rules in force.

// wantedPolicy returns nil unless this agent is to enforce NetworkPolicy.
func (a *agent) wantedPolicy() *ledger.PolicyMode {
	ruleset.DiscardStale(a.ledger)
	switch last := a.ledger.PolicyMode(); {
	case a.network == nil || !a.kubernetes || a.policyOff:
		return nil
	case a.networkPolicy:
		return &ledger.PolicyMode{Overlay: a.annotationPrefix, Audit: a.policyAudit, KeepConnections: a.keepConnections}
	case last != nil && (last.Overlay == "" || last.Overlay == a.annotationPrefix):
		slog.Warn("NetworkPolicy stays on, as it was on this node; --network-policy=false turns it off", "audit", last.Audit)
		last.Overlay = a.annotationPrefix
		return last
	}
	return nil
}

// endsPolicy reports whether the agent was told to end policy, and that is not another overlay's.
func (a *agent) endsPolicy() bool {
	if !a.policyOff || a.slot == nil || len(a.slot.others()) == 0 {
		return a.policyOff
	}
	last := a.ledger.PolicyMode()
	return a.kubernetes && last != nil && last.Overlay == a.annotationPrefix
}

// settlePolicy has plugins wait for the enforcer before they can know of a subnet, or else ends policy if told to.
func (k *keeper) settlePolicy(engine *attach.Engine, node *ledger.Node) error {
	switch {
	case k.enforcer != nil && node != nil:
		return k.ledger.SetPolicyMode(&k.enforcer.mode)
	case k.endsPolicy() && !k.rules.policyEnded:
		if k.ledger.Policed() {
			engine.Report(ledger.Warned, nil, "NetworkPolicy is no longer enforced, since the agent runs with --network-policy=false")
		}
		err := engine.EndPolicy()
		k.rules.policyEnded = err == nil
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
func (a *agent) notEnforcing() error {
	if a.ledger.Policed() && !a.endsPolicy() {
		return waiting(noEnforcer)
	} else if err := ruleset.Stray(a.ledger); err != nil {
		return err
	}
	return errors.New("cleatd does not enforce NetworkPolicy here, so every connection is allowed; --network-policy turns it on")
}

// keepLastPolicy is a round of the job last-policy. While an enforcer has the tables it keeps their journal, and at other times it restores them from that.
func (k *keeper) keepLastPolicy(ctx context.Context) error {
	if k.uninstall {
		return nil
	} else if !k.ledger.Policed() {
		k.journalFile.Close()
		return k.removeStrayPolicy(ctx)
	} else if loaded, err := k.enforcer.keepJournal(); loaded || k.endsPolicy() {
		k.journalFile.Close()
		return err
	}
	err := errors.Join(k.journalFile.Keep(k.ledger), k.restoreLastPolicy())
	switch {
	case k.enforcer == nil && err == nil:
		return waiting(noEnforcer)
	case k.enforcer != nil && errors.Is(err, ruleset.ErrNoJournal):
		return nil // The job policy says what it waits for.
	}
	return err
}

// removeStrayPolicy removes the tables that a saved ruleset has brought back, if the agent was told that policy is off. Otherwise it names them.
func (k *keeper) removeStrayPolicy(ctx context.Context) error {
	if k.enforcer != nil {
		return nil // It is about to replace them.
	} else if err := ruleset.Stray(k.ledger); !errors.Is(err, ruleset.ErrStray) || !k.policyOff {
		return err
	}
	return k.withEngine("policy", func(engine *attach.Engine) error {
		engine.Report(ledger.Warned, nil, "NetworkPolicy's tables have come back, and are removed since the agent runs with --network-policy=false")
		return engine.EndPolicy()
	})(ctx)
}

func (a *agent) restoreLastPolicy() error {
	drift, err := ruleset.Restore(a.ledger)
	if drift != "" {
		a.repaired("policy", 1, attach.RestoredPolicy(drift))
	}
	return err
}

// keepJournal reports whether the enforcer, which may be nil, has loaded the tables.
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
