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

// ruleState is what the job firewall remembers, to spare itself work.
type ruleState struct {
	// stamp is that of iptables-legacy when the rules were last found right, for node.
	stamp     string
	node      *ledger.Node
	checkedAt time.Time
	// comparedAt is when the pod network's ranges were last compared with the sets.
	comparedAt time.Time
	// zoned is the node that firewalld's zone was last compared with in full, at zonedAt.
	zoned   *ledger.Node
	zonedAt time.Time
	// inherited are the ranges that the first release has put in firewalld's zone trusted.
	inherited []netip.Prefix

	driver      ledger.Driver
	randomPorts bool
	tookOver    bool
}

// keepRules is a round of the job firewall. A look through iptables' programs
// is slow beside kube-proxy's many rules, so it is skipped while nothing has changed.
func (k *keeper) keepRules(engine *attach.Engine) error {
	snapshot := k.agent.Snapshot()
	node := snapshot.Wanted
	if snapshot.BeforeRules != nil {
		if err := snapshot.BeforeRules(engine, node); err != nil {
			return err
		}
	}
	before, err := engine.Firewall.LegacyStamp()
	if err != nil {
		return err
	}
	lost := k.nodeFileLost(snapshot)
	if !k.rulesChanged.Swap(false) && !lost && before == k.rules.stamp && node.Equal(k.rules.node) && time.Since(k.rules.checkedAt) < agent.CompareEvery {
		return nil
	}
	k.rules.stamp = ""
	switch {
	case node != nil:
		err = k.enforce(engine, *node)
	case lost && snapshot.Previous != nil:
		err = engine.Firewall.SetNode(snapshot.Previous) // The cluster has yet to answer.
	default:
		err = k.heal(engine)
	}
	// After a repair the next round looks again, or a second flush would pass for no change.
	if after, _ := engine.Firewall.LegacyStamp(); err == nil && after == before {
		k.rules.stamp, k.rules.node, k.rules.checkedAt = after, node, time.Now()
	}
	return err
}

// nodeFileLost reports whether the agent knows of a node whose file plugins cannot read.
func (k *keeper) nodeFileLost(snapshot *agent.Snapshot) bool {
	if snapshot.LatestNode() == nil {
		return false
	}
	saved, _ := k.ledger.LocalNode(snapshot.Overlay.Slot)
	return saved == nil
}

// heal reads the elements of Cleat's sets, of which there can be thousands, only if they may have changed.
func (k *keeper) heal(engine *attach.Engine) error {
	if k.elementsRead.Swap(true) {
		return engine.Firewall.RepairQuickly()
	}
	err := engine.Firewall.Repair()
	if err != nil {
		k.elementsRead.Store(false)
	}
	return err
}

// enforce puts the cluster's rules where the host keeps its own now.
func (k *keeper) enforce(engine *attach.Engine, node ledger.Node) error {
	var preference firewall.Preference
	if config := k.agent.Snapshot().Config; config != nil && config.NFTables {
		preference = firewall.UseNFTables
	}
	choice, err := engine.Firewall.Choose(preference)
	if err != nil {
		return err
	}
	if choice.Driver != k.rules.driver {
		slog.Info("the cluster's rules go to " + choice.String())
		k.rules.driver, k.rules.randomPorts = choice.Driver, firewall.RandomPorts(choice.Driver)
	}
	node.Driver, node.RandomPorts = choice.Driver, node.RandomPorts && k.rules.randomPorts
	if node.Host, err = kernel.OwnIdentity(); err != nil {
		return err
	} else if err := k.setNode(engine, &node); err != nil {
		return err
	}
	view, err := engine.Firewall.View()
	if err == nil && view.Firewalld {
		err = k.keepZone(engine, &node)
	}
	if err != nil {
		return err
	}
	if !node.Equal(k.agent.Snapshot().InForce) {
		k.agent.Publish(func(s *agent.Snapshot) { s.InForce = &node })
	}
	// What is in the way of the pods' traffic is worth a warning, and no reason to keep pods off the node.
	for _, chain := range view.Obstacles() {
		engine.Report(ledger.Warned, nil, chain.Name+" drops forwarded traffic that it does not accept, and Cleat leaves it as it is; accept the pods' network there")
	}
	if !k.rules.tookOver {
		places, err := migrate.RemoveFlannelRules(view)
		if k.rules.tookOver = err == nil; err != nil {
			engine.Report(ledger.Warned, nil, "could not remove flanneld's rules: "+err.Error())
			return nil
		}
		for _, place := range places {
			engine.Report(ledger.TookOver, nil, "removed flanneld's rules from "+place+", as Cleat's are in force")
		}
	}
	return nil
}

// setNode reads the ranges, of which there can be thousands, only if they may have changed. kube-proxy's every write causes a round.
func (k *keeper) setNode(engine *attach.Engine, node *ledger.Node) error {
	k.ownPort.Store(engine.Firewall.Port())
	saved, _ := k.ledger.LocalNode(node.Slot)
	if saved != nil && saved.Forward && saved.Uplink == "" {
		k.rules.inherited = saved.Networks // Only the first release names no uplink.
	}
	if saved == nil || !node.Equal(k.agent.Snapshot().InForce) {
		if err := engine.Firewall.SetNode(node); err != nil {
			return err
		}
	}
	if !k.rangesChanged.Swap(false) && time.Since(k.rules.comparedAt) < agent.CompareEvery {
		return k.heal(engine)
	}
	k.rules.comparedAt = time.Time{}
	err := engine.Firewall.SetNode(node)
	if err == nil {
		k.rules.comparedAt = time.Now()
	}
	return err
}

func (k *keeper) keepZone(engine *attach.Engine, node *ledger.Node) error {
	thorough := !node.Equal(k.rules.zoned) || time.Since(k.rules.zonedAt) >= agent.CompareEvery
	former := k.rules.inherited
	if k.rules.zoned != nil {
		former = k.rules.zoned.Networks
	}
	if err := engine.Firewall.KeepZone(*node, former, thorough); err != nil {
		k.rules.zonedAt = time.Time{}
		return err
	} else if thorough {
		k.rules.zoned, k.rules.zonedAt = node, time.Now()
	}
	return nil
}
