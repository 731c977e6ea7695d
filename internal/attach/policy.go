package attach

import (
	"cmp"
	"fmt"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (e *Engine) polices(veth *ledger.Veth) bool {
	if veth == nil || !e.Ledger.Policed() {
		return false
	}
	node, _ := e.Ledger.Node()
	return veth.OnPodNetwork(cmp.Or(node, new(ledger.Node)).Networks)
}

// admit has the agent put a recorded veth's NetworkPolicy in force. No packet may pass before the wait has returned nil.
func (a *Attachment) admit(veth *ledger.Veth) (wait func() error) {
	if !a.polices(veth) {
		return func() error { return nil }
	}
	return start(func() error {
		if err := (agentapi.Cluster{RunDir: a.Ledger.RunDir}).Tell(agentapi.Admit, a.Tag(), agentapi.Patience); err != nil {
			return cni.TryAgainLater.Errorf("the pod's NetworkPolicy is not in force: %w", err)
		}
		return nil
	})
}

// PolicyAvailable returns the reason why no pod could be admitted now, if there is one.
func (e *Engine) PolicyAvailable() error {
	if !e.Ledger.Policed() {
		return nil
	} else if err := (agentapi.Cluster{RunDir: e.Ledger.RunDir}).Tell(agentapi.Admit, "", agentapi.Patience); err != nil {
		return fmt.Errorf("NetworkPolicy cannot be put in force: %w", err)
	}
	return nil
}

func (e *Engine) planPolicy() ([]Action, error) {
	view, err := e.Firewall.View()
	if err != nil || !view.HasPolicy() && !e.Ledger.Policed() {
		return nil, err
	}
	return []Action{{"stop enforcing NetworkPolicy", e.Firewall.RemovePolicy}}, nil
}

// CheckPolicy reports a veth whose NetworkPolicy is not in force, as after a flush with no agent to mend it.
func (e *Engine) CheckPolicy(veth *ledger.Veth) error {
	if !e.polices(veth) {
		return nil
	}
	view, err := e.Firewall.View()
	if err != nil {
		return err
	} else if gate := view.NFT.Tables[nft.Policy]["forward_ingress"]; gate == nil || len(gate.Rules()) == 0 {
		return fmt.Errorf("NetworkPolicy is not in force, as nftables table %s has been flushed; cleatd puts it back, so see that it is running and ready", nft.Policy)
	}
	return nil
}
