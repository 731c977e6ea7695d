// Package dhcplease gets and renews containers' DHCP leases, as a feature of the agent or alone as `dhcp daemon`.
package dhcplease

import (
	"context"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/engine/delegate"
)

type feature struct{}

// New returns the feature.
func New() agent.Feature { return feature{} }

func (feature) Flags(*agent.Flags) {}

func (feature) Setup(a *agent.Agent) error {
	r := newRenewer(a.Ledger, &a.Events, func() bool { return delegate.IsCleat(filepath.Join(a.Options.BinDir, "dhcp")) })
	a.Handle(agentapi.PingDHCP, r.answer)
	a.Handle(agentapi.AdvanceDHCP, r.answer)
	if a.Options.Uninstall {
		return nil
	}
	// A lease may be about to expire, and renewing it does not depend on the cluster's configuration.
	a.AddTask(agent.Task{BeforeValidation: true, Run: func(ctx context.Context) error {
		r.run(ctx)
		return nil
	}})
	return nil
}
