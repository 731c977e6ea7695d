// Package bgp is the agent's feature that speaks BGP in calico-node's place, with GoBGP. It has the sessions and advertises the
// routes that package peering plans, and writes the routes that it learns to the kernel.
//
// The agent never closes its sessions when it exits. To the peers that is a graceful restart, so they keep its routes.
package bgp

import (
	"context"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/host/link"
)

type feature struct{}

// New returns the feature.
func New() agent.Feature { return feature{} }

func (feature) Flags(*agent.Flags) {}

func (feature) Setup(a *agent.Agent) error {
	if !a.Options.JoinsCalico() {
		return nil
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	r := &router{agent: a}
	r.job = a.AddJob(&agent.Job{Name: "bgp", Round: r.round, Every: agent.CompareEvery, Debounce: 10 * time.Millisecond})
	r.repairs = a.Repairs("bgp")
	r.inputs = newInputs(kubernetes, a.Options.BGPSecretNamespace, r.waker(&r.planStale))
	a.OnChange(func(before, now *agent.Snapshot) {
		if now.Calico != before.Calico {
			r.waker(&r.planStale)()
		}
	})
	a.Handle(agentapi.ListSessions, func(context.Context, agentapi.Request) (any, error) { return r.status.Load().sessions(), nil })
	a.OnStatus(func(status *agentapi.Status) {
		if status.Troubles = append(status.Troubles, r.status.Load().troubles()...); r.restarting.Load() {
			line := "bgp: waiting for the sessions' graceful restart to end"
			status.Unready, status.Consequences = append(status.Unready, line), append(status.Consequences, line)
		}
	})
	a.OnScrape(r.collect, sessionGauge, routesGauge)
	a.OnStart(func() (err error) {
		// This runs before any feature can add a route, and after the overlay has got its slot.
		r.table.protocol = link.ProtocolOf(a.Snapshot().Overlay.Slot)
		if previous := a.Snapshot().Previous; previous != nil && previous.Calico != nil {
			// The node is published before there is a plan, and would lose the rules for these ranges meanwhile.
			a.Publish(func(s *agent.Snapshot) { s.ServiceRanges = previous.Calico.ServiceRanges })
		}
		r.resumed, err = hasFormerRoutes(r.table.protocol)
		r.restarting.Store(r.resumed)
		return err
	})
	// Sessions must outlast a time on standby, like the routes between nodes.
	a.AddTask(agent.Task{Run: r.inputs.follow, OnStandby: true, BeforeValidation: true})
	a.AddTask(agent.Task{Run: r.run, OnStandby: true})
	return nil
}
