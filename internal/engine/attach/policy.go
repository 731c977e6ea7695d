package attach

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (e *Engine) enforcesPolicy(veth *ledger.Veth) bool {
	if veth == nil || !e.Ledger.Policed() {
		return false
	}
	node, _ := e.Ledger.Node()
	return veth.OnPodNetwork(cmp.Or(node, new(ledger.Node)).Networks)
}

// admit has the agent put a recorded veth's NetworkPolicy in force, or tells it of the veth's new MAC address. No
// packet may pass before the function that it returns has returned nil.
func (a *Attachment) admit(parts ledger.Parts) (wait func() error) {
	veth := parts.Veth
	if parts.Tuning != nil && parts.Tuning.Wanted.MAC != "" {
		veth = a.record.Veth()
	}
	if !a.enforcesPolicy(veth) {
		return func() error { return nil }
	}
	admitted := start(func() error {
		if err := (agentapi.Cluster{RunDir: a.Ledger.RunDir}).Tell(agentapi.Admit, a.Tag(), agentapi.Timeout); err != nil {
			return cni.TryAgainLater.Errorf("the pod cannot start without its NetworkPolicy: %w", err)
		}
		return nil
	})
	return func() (err error) {
		a.outside(func() { err = admitted() })
		return err
	}
}

// PolicyAvailable returns the reason why no pod could be admitted now, if there is one.
func (e *Engine) PolicyAvailable() error {
	if !e.Ledger.Policed() {
		return nil
	} else if err := (agentapi.Cluster{RunDir: e.Ledger.RunDir}).Tell(agentapi.Admit, "", agentapi.Timeout); err != nil {
		return fmt.Errorf("NetworkPolicy cannot be put in force: %w", err)
	}
	return nil
}

func (e *Engine) planPolicy() ([]Action, error) {
	view, err := e.Firewall.View()
	if err != nil || !view.HasPolicy() && !e.Ledger.Policed() {
		return nil, err
	}
	return []Action{{"stop enforcing NetworkPolicy", e.EndPolicy}}, nil
}

// EndPolicy removes NetworkPolicy's rules and settings, and lets pods start without it.
func (e *Engine) EndPolicy() error {
	return errors.Join(ruleset.RemoveFromPods(e.Ledger), ruleset.Remove(e.Ledger), link.ResumeLinkLocalLearning(e.Ledger))
}

// CheckPolicy reports a veth whose NetworkPolicy is not in force and cannot be put back.
func (e *Engine) CheckPolicy(veth *ledger.Veth) error {
	if !e.enforcesPolicy(veth) {
		return nil
	}
	return e.RepairPolicy()
}

// RepairPolicy puts back the last NetworkPolicy after a flush, unless an agent is running to do that.
func (e *Engine) RepairPolicy() error {
	if !e.Ledger.Policed() || e.Ledger.AgentHolds(ledger.ActiveAgent) {
		return nil
	}
	return e.restorePolicy()
}

func (e *Engine) restorePolicy() error {
	drift, err := ruleset.Restore(e.Ledger)
	if drift != "" {
		e.Report(ledger.Restored, nil, RestoredPolicy(drift))
	}
	return err
}

// RestoredPolicy returns the text of the event for a NetworkPolicy that was put back.
func RestoredPolicy(drift string) string { return "put back the last NetworkPolicy, as " + drift }

// PolicyDrift says why the node's NetworkPolicy is not in force as the agent last wrote it, if it is not.
func (e *Engine) PolicyDrift() string {
	drift, err := ruleset.Drift(e.Ledger)
	if err != nil {
		return err.Error()
	} else if drift != "" {
		return "NetworkPolicy is not in force, as " + drift
	}
	return ""
}

// Polices reports whether NetworkPolicy covers an attachment.
func (e *Engine) Polices(record *ledger.Record) bool { return e.enforcesPolicy(record.Veth()) }
