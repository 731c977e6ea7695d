// Package calicoswitch finishes the takeover of a node from calico-node, whose rules and routes outlive it. It removes each
// kind only when Cleat's own are in force, so that no packet meets neither.
package calicoswitch

import (
	"context"
	"fmt"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

type feature struct {
	agent *agent.Agent
	// unfinished says that the last removal of Felix's rules has failed, perhaps after its last chain.
	unfinished bool
}

// New returns the feature.
func New() agent.Feature { return new(feature) }

func (*feature) Flags(*agent.Flags) {}

// routesCache says that calico-node has run since the host started, and that its routes may be there. Nothing else tells
// BIRD's routes from those of an administrator's BIRD. It outlasts an agent that stops between the rules and the routes.
const routesCache = "calico-routes"

func (f *feature) Setup(a *agent.Agent) error {
	if !a.Options.JoinsCalico() {
		return nil
	}
	f.agent = a
	a.Publish(func(s *agent.Snapshot) { s.FelixRemains = true })
	engine := a.Repairs("firewall")
	// The timer also finds rules that the loading of a saved ruleset has brought back.
	rules := a.AddJob(&agent.Job{Name: "felix-rules", Round: engine.WithEngine(f.removeRules), Every: agent.CompareEvery, Required: true})
	routes := a.AddJob(&agent.Job{Name: "calico-routes", Round: engine.WithEngine(f.removeRoutes), Every: agent.CompareEvery})
	a.OnChange(func(before, now *agent.Snapshot) {
		if (now.InForce == nil) != (before.InForce == nil) || now.PolicyInForce != before.PolicyInForce {
			rules.Wake()
		}
		if now.FelixRemains != before.FelixRemains || now.BGPConverged != before.BGPConverged {
			routes.Wake()
		}
	})
	a.AddTask(agent.Task{OnStandby: true, Run: func(ctx context.Context) error {
		agent.RunJobs(ctx, rules, routes)
		return nil
	}})
	return nil
}

// removeRules is a round of the job felix-rules.
func (f *feature) removeRules(engine *attach.Engine) error {
	view, err := engine.Firewall.View()
	if err != nil {
		return err
	}
	snapshot, felix := f.agent.Snapshot(), f.unfinished || migrate.HasFelixRules(view)
	if felix || view.NFT.Tables[nft.Handover] != nil {
		f.setRemains(true)
		switch {
		case migrate.CalicoNodeRuns():
			return agent.Waiting("calico-node to leave this host")
		case snapshot.InForce == nil:
			return agent.Blocked("Cleat's routes and rules, which must be in force before Felix's go")
		case !snapshot.PolicyInForce:
			return agent.Blocked("Cleat's policy, which must be in force before Felix's goes")
		}
		if err := f.clear(engine, view, felix); err != nil {
			return err
		}
	}
	if snapshot.InForce == nil {
		return agent.Blocked("the routes and the firewall's rules") // A calico-node that is starting has no rules yet.
	}
	f.setRemains(false)
	return nil
}

func (f *feature) clear(engine *attach.Engine, view firewall.View, felix bool) error {
	if felix {
		engine.Ledger.StoreCache(routesCache, true)
		places, err := migrate.RemoveFelixRules(view)
		for _, place := range places {
			engine.Report(ledger.TookOver, nil, "removed Felix's rules from "+place+", as Cleat's are in force")
		}
		if f.unfinished = err != nil; f.unfinished {
			return err
		}
	}
	// A handover has been called off.
	if view.NFT.Tables[nft.Handover] != nil {
		return view.Conn.DeleteTable(nft.Handover)
	}
	return nil
}

func (f *feature) setRemains(remains bool) {
	if f.agent.Snapshot().FelixRemains != remains {
		f.agent.Publish(func(s *agent.Snapshot) { s.FelixRemains = remains })
	}
}

// removeRoutes is a round of the job calico-routes.
func (f *feature) removeRoutes(engine *attach.Engine) error {
	switch snapshot := f.agent.Snapshot(); {
	case !engine.Ledger.HasCache(routesCache):
		return nil
	case snapshot.FelixRemains:
		return agent.Blocked("the removal of Felix's rules")
	case !snapshot.BGPConverged:
		return agent.Blocked("the routes of the BGP peers, which must be in before BIRD's go")
	}
	removed, err := migrate.RemoveCalicoRoutes()
	if removed > 0 {
		engine.Report(ledger.TookOver, nil, fmt.Sprintf("removed %d routes of Felix and BIRD, as Cleat's are in force", removed))
	}
	if err != nil {
		return err
	}
	return engine.Ledger.DropCache(routesCache)
}
