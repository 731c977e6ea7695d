package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/uninstall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// takeForRemoval fails if the agent of the overlay that the flags name is running.
func (s *slot) takeForRemoval() error {
	known, found := s.find()
	staying := slices.DeleteFunc(s.ledger.InstalledOverlays(), func(one ledger.Overlay) bool { return one.Slot == known.Slot })
	if s.own.Slot = ledger.Slots; found {
		s.own = known
	}
	running := slices.ContainsFunc(s.others(), func(other ledger.Slot) bool { return s.ledger.AgentHolds(ledger.OverlayAgent(other)) })
	switch s.partial = found && (running || len(staying) > 0); {
	case !found && running:
		return fmt.Errorf("%w; stop it first, or name the overlay to remove with --subnet-file", errAnotherAgent)
	case s.partial && s.handover:
		return errors.New("--handover leaves the whole host to the programs that Cleat replaced, and it has another overlay; uninstall that first")
	case found:
		return s.lock(ledger.OverlayAgent(known.Slot))
	}
	return nil
}

// removeOverlay removes one of the host's several overlays. It reports whether none is left, and else idles until ctx ends.
func (a *agent) removeOverlay(ctx context.Context, removal *job) (last bool) {
	if !a.slot.partial {
		return true
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	done := a.slot.own.Removed
	round := a.withEngine("attachment", func(engine *attach.Engine) error {
		plan := uninstall.PlanOverlay(engine, a.slot.own)
		if a.slot.own.Precedence >= writesConflist && a.ledger.PrimarySlot() == a.slot.own.Slot {
			more, err := uninstall.PlanPrimary(engine, a.confDir)
			if err != nil {
				return err
			}
			plan = append(more, plan...)
		}
		return errors.Join(a.ledger.Forget(clusterMemoName(a.slot.own.Slot)), perform(plan))
	})
	removal.round = func(ctx context.Context) error {
		if !done {
			if err := round(ctx); err != nil {
				return err
			}
			// Of two uninstallers that run at once, the second to get here removes the rest.
			a.slot.close()
			if done, last = true, len(a.ledger.InstalledOverlays())+len(a.slot.others()) == 0; last {
				end()
			}
		}
		a.slot.close()
		return nil
	}
	a.run(ctx, removal)
	return last
}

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
	if err != nil {
		return err
	}
	return perform(plan)
}

func perform(plan []attach.Action) error {
	for _, action := range plan {
		if action.Do != nil {
			if err := action.Do(); err != nil {
				return fmt.Errorf("%s: %w", action.Text, err)
			}
		}
		slog.Info(action.Text)
	}
	return nil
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
		return (engine.IsPods(gateway) || slices.Contains(node.Subnets, gateway.Address.Masked())) && link.HasForeignPorts(gateway.Bridge)
	}) {
		return err
	}
	view, err := engine.Firewall.View()
	if err == nil && !migrate.HasFlannelRules(view) {
		err = waiting("flanneld, which must masquerade for the running pods in Cleat's place")
	}
	return err
}
