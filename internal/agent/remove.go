package agent

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/uninstall"
)

// remove uninstalls, and then idles until ctx ends, since a DaemonSet would start it again.
// After a handover the keeper serves the pods that Cleat attached, until the last has ended.
func (a *agent) remove(ctx context.Context, removal *job) {
	keeping, stopKeeping := context.WithCancel(ctx)
	defer stopKeeping()
	var keeper sync.WaitGroup
	defer keeper.Wait()
	handedOver, done := false, false
	round := a.withEngine("attachment", func(engine *attach.Engine) error {
		if a.handover && !handedOver {
			if err := a.carryOut(engine, true); err != nil {
				return err
			}
			handedOver = true
			keeper.Go(func() {
				if err := a.keeper.run(keeping); err != nil {
					a.stop(err)
				}
			})
		}
		if a.handover {
			if err := stillNeeded(engine); err != nil {
				return err
			}
		}
		stopKeeping()
		keeper.Wait()
		return a.carryOut(engine, false)
	})
	removal.round = func(ctx context.Context) (err error) {
		if !done {
			err = round(ctx)
			done = err == nil
		}
		return err
	}
	a.run(ctx, removal)
}

func (a *agent) carryOut(engine *attach.Engine, handover bool) error {
	plan, err := uninstall.Plan(engine, a.binDir, a.confDir, handover)
	for _, action := range plan {
		if err == nil && action.Do != nil {
			if err := action.Do(); err != nil {
				return fmt.Errorf("%s: %w", action.Text, err)
			}
		}
		slog.Info(action.Text)
	}
	return err
}

// stillNeeded says who would lose something if Cleat's rules went now.
func stillNeeded(engine *attach.Engine) error {
	occupants, err := engine.Occupants()
	if err != nil {
		return err
	} else if len(occupants) > 0 {
		return waiting(fmt.Sprintf("the end of the pods that Cleat attached (%d, such as %s); drain the node to hurry that", len(occupants), occupants[0]))
	}
	node, err := engine.Ledger.Node()
	if node == nil || !node.Masquerade {
		return err
	}
	gateways, err := link.FormerGateways(node.Networks, nil)
	if !slices.ContainsFunc(gateways, func(gateway link.Gateway) bool {
		return (engine.IsPods(gateway) || slices.Contains(node.Subnets, gateway.Address.Masked())) && link.HasLodgers(gateway.Bridge)
	}) {
		return err
	}
	view, err := engine.Firewall.View()
	if err == nil && !adopt.HasFlannelRules(view) {
		err = waiting("flanneld, which must masquerade for the running pods in Cleat's place")
	}
	return err
}
