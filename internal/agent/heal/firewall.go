package heal

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ruleState is what the job firewall keeps between rounds, so that it can skip comparisons.
type ruleState struct {
	// stamp is the fingerprint of iptables-legacy at checkedAt, when the rules for node were last found to be right.
	stamp     string
	node      *ledger.Node
	checkedAt time.Time
	// comparedAt is when the pod network's ranges were last compared with the sets.
	comparedAt time.Time
	// zoneNode is the node that firewalld's zone was last compared with in full, at zonedAt.
	zoneNode       *ledger.Node
	zoneComparedAt time.Time
	// inherited are the ranges that the first release has put in firewalld's zone trusted.
	inherited []netip.Prefix

	driver      ledger.Driver
	randomPorts bool
	// tookOver says that flanneld's rules have been removed.
	tookOver bool
}

// syncRules is a round of the job firewall. Listing rules with iptables' programs is slow
// beside kube-proxy's many rules, so it is skipped while nothing has changed.
func (h *healer) syncRules(engine *attach.Engine) error {
	snapshot := h.agent.Snapshot()
	node := snapshot.Wanted
	for _, prepare := range snapshot.BeforeRules {
		if err := prepare(engine, node); err != nil {
			return err
		}
	}
	before, err := engine.Firewall.LegacyStamp()
	if err != nil {
		return err
	}
	lost := h.nodeFileLost(snapshot)
	changed := h.rulesChanged.Swap(false) || lost || before != h.rules.stamp || !node.Equal(h.rules.node)
	if !changed && time.Since(h.rules.checkedAt) < agent.CompareEvery {
		return nil
	}
	h.rules.stamp = ""
	if !h.ledger.Exists() {
		h.reaper.Wake() // If the ledger was deleted, no rule can come back until the reaper has put back the records.
	}
	switch {
	case node != nil:
		err = h.applyNode(engine, *node)
	case lost && snapshot.Previous != nil:
		err = engine.Firewall.SetNode(snapshot.Previous) // The cluster has yet to answer.
	default:
		err = h.repairRules(engine)
	}
	// The stamp is kept only if this round wrote nothing. Otherwise a second flush would give the same stamp, and go unnoticed.
	if after, _ := engine.Firewall.LegacyStamp(); err == nil && after == before {
		h.rules.stamp, h.rules.node, h.rules.checkedAt = after, node, time.Now()
	}
	return err
}

// nodeFileLost reports whether the agent knows of a node whose file plugins cannot read.
func (h *healer) nodeFileLost(snapshot *agent.Snapshot) bool {
	if snapshot.LatestNode() == nil {
		return false
	}
	saved, _ := h.ledger.LocalNode(snapshot.Overlay.Slot)
	return saved == nil
}

// repairRules reads the elements of Cleat's sets, of which there can be thousands, only if they may have changed.
func (h *healer) repairRules(engine *attach.Engine) error {
	if h.elementsRead.Swap(true) {
		return engine.Firewall.RepairQuickly()
	}
	err := engine.Firewall.Repair()
	if err != nil {
		h.elementsRead.Store(false)
	}
	return err
}

// applyNode saves the node for the plugins, and writes the pod network's rules to the firewall that the host uses now.
func (h *healer) applyNode(engine *attach.Engine, node ledger.Node) error {
	var preference firewall.Preference
	if config := h.agent.Snapshot().Config; config != nil && config.NFTables {
		preference = firewall.UseNFTables
	}
	choice, err := engine.Firewall.Choose(preference)
	if err != nil {
		return err
	}
	if choice.Driver != h.rules.driver {
		slog.Info("the cluster's rules go to " + choice.String())
		h.rules.driver, h.rules.randomPorts = choice.Driver, firewall.RandomPorts(choice.Driver)
	}
	node.Driver, node.RandomPorts = choice.Driver, node.RandomPorts && h.rules.randomPorts
	if node.Host, err = kernel.OwnIdentity(); err != nil {
		return err
	} else if err := h.setNode(engine, &node); err != nil {
		return err
	}
	view, err := engine.Firewall.View()
	if err == nil && view.Firewalld {
		err = h.keepZone(engine, &node)
	}
	if err != nil {
		return err
	}
	if !node.Equal(h.agent.Snapshot().InForce) {
		h.agent.Publish(func(s *agent.Snapshot) { s.InForce = &node })
	}
	// A chain that may drop the pods' traffic is worth a warning, but is no reason to keep pods off the node.
	for _, chain := range view.Obstacles() {
		engine.Report(ledger.Warned, nil, chain.Name+" drops forwarded traffic that it does not accept, and Cleat leaves it as it is; accept the pods' network there")
	}
	if !h.rules.tookOver {
		places, err := migrate.RemoveFlannelRules(view)
		if h.rules.tookOver = err == nil; err != nil {
			engine.Report(ledger.Warned, nil, "could not remove flanneld's rules: "+err.Error())
			return nil
		}
		for _, place := range places {
			engine.Report(ledger.TookOver, nil, "removed flanneld's rules from "+place+", as Cleat's are in force")
		}
	}
	return nil
}

// setNode reads the pod network's ranges from the kernel only if they may have changed.
// There can be thousands of them, and each of kube-proxy's writes causes a round.
func (h *healer) setNode(engine *attach.Engine, node *ledger.Node) error {
	h.ownPort.Store(engine.Firewall.Port())
	saved, _ := h.ledger.LocalNode(node.Slot)
	if saved != nil && saved.Forward && saved.Uplink == "" {
		h.rules.inherited = saved.Networks // Only the first release names no uplink.
	}
	if saved == nil || !node.Equal(h.agent.Snapshot().InForce) {
		if err := engine.Firewall.SetNode(node); err != nil {
			return err
		}
	}
	if !h.rangesChanged.Swap(false) && time.Since(h.rules.comparedAt) < agent.CompareEvery {
		return h.repairRules(engine)
	}
	h.rules.comparedAt = time.Time{}
	err := engine.Firewall.SetNode(node)
	if err == nil {
		h.rules.comparedAt = time.Now()
	}
	return err
}

func (h *healer) keepZone(engine *attach.Engine, node *ledger.Node) error {
	full := !node.Equal(h.rules.zoneNode) || time.Since(h.rules.zoneComparedAt) >= agent.CompareEvery
	former := h.rules.inherited
	if h.rules.zoneNode != nil {
		former = h.rules.zoneNode.Networks
	}
	if err := engine.Firewall.KeepZone(*node, former, full); err != nil {
		h.rules.zoneComparedAt = time.Time{}
		return err
	} else if full {
		h.rules.zoneNode, h.rules.zoneComparedAt = node, time.Now()
	}
	return nil
}
