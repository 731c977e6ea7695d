package attach

import (
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// AdmitMembers has the agent put in force the MultiNetworkPolicies of a parent's recorded members. It is called before their
// plugins run, which covers a third party's interface too, and again once their addresses are recorded.
func (e *Engine) AdmitMembers(parent ledger.Key) error {
	if !e.Ledger.PolicesSecondary() {
		return nil
	}
	record, err := e.Ledger.Load(parent.Tag())
	if record == nil || record.Group() == nil {
		return err
	}
	for i := range record.Group().Members {
		if record.Group().Secondary(i) {
			return e.admitInterfaces(parent)
		}
	}
	return nil
}

func (e *Engine) admitInterfaces(parent ledger.Key) error {
	if err := (agentapi.Cluster{RunDir: e.Ledger.RunDir}).Tell(agentapi.AdmitInterfaces, parent, agentapi.Timeout); err != nil {
		return cni.TryAgainLater.Errorf("the pod cannot have its other networks without their MultiNetworkPolicy: %w", err)
	}
	return nil
}

// policesMember reports whether the attachment may be a secondary network that MultiNetworkPolicy covers.
func (a *Attachment) policesMember() bool {
	parent := a.record.Parent
	return parent != nil && parent.IfName != a.record.IfName && a.Ledger.PolicesSecondary()
}

// onSeparateBridge reports whether such a member's veth is on a bridge that the host does not route to.
func (a *Attachment) onSeparateBridge(veth *ledger.Veth) bool {
	return !veth.Primary && veth.Routed == nil && len(veth.Bridge.Gateways) == 0 && a.policesMember() &&
		link.Unaddressed(veth.Bridge.Name)
}

// admitMemberVeth has the host's own rules in force before a member's veth comes up. A pod that is running when it gets the
// veth could remove the ones inside it.
func (a *Attachment) admitMemberVeth(parts ledger.Parts) (err error) {
	if parts.Veth != nil && !parts.Veth.Down && a.policesMember() {
		a.outside(func() { err = a.AdmitMembers(*a.record.Parent) })
	}
	return err
}
