// Package removal is `cleatd --uninstall`. It removes one overlay or all of Cleat from the host, and then idles,
// since a DaemonSet would start an agent again that had exited.
package removal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/uninstall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

type remover struct {
	handover bool

	agent   *agent.Agent
	ledger  *ledger.Ledger
	repairs agent.Repairs
	job     *agent.Job
	locks   *instance.Locks
	// overlay is the one that the flags name. Its slot is ledger.Slots if the host has no such overlay.
	overlay ledger.Overlay
	// partial says that the host has other overlays, which must stay.
	partial bool
}

// New returns the feature.
func New() agent.Feature { return new(remover) }

func (r *remover) Flags(flags *agent.Flags) {
	flags.BoolVar(&r.handover, "handover", false, "with --uninstall, leave running pods and the overlay to the programs that Cleat replaced")
	flags.Check(func() error {
		if r.handover && !flags.Options.Uninstall {
			return cluster.Errorf("--handover", "it needs --uninstall")
		}
		return nil
	})
}

func (r *remover) Setup(a *agent.Agent) error {
	if !a.Options.Uninstall {
		return nil
	}
	r.agent, r.ledger, r.repairs, r.locks = a, a.Ledger, a.Repairs("attachment"), instance.NewLocks(a.Ledger)
	r.job = a.AddJob(&agent.Job{Name: "uninstall", Every: time.Second, Required: true})
	a.OnStart(r.lockOverlay)
	a.OnStop(r.locks.ReleaseAll)
	a.ReplaceMainLoop(func(ctx context.Context) error {
		if (!r.partial || r.removeOverlay(ctx)) && a.AwaitActive(ctx) {
			r.removeAll(ctx)
		}
		return nil
	})
	return nil
}

// lockOverlay finds the overlay that the flags name, and fails if its agent is running.
func (r *remover) lockOverlay() error {
	own, found := instance.Find(r.ledger, *r.agent.Snapshot().Overlay)
	if !found {
		own.Slot = ledger.Slots
	}
	r.overlay = own
	r.agent.Publish(func(s *agent.Snapshot) { s.Overlay = &own })

	othersInstalled := slices.ContainsFunc(r.ledger.InstalledOverlays(), func(one ledger.Overlay) bool { return one.Slot != own.Slot })
	othersRun := slices.ContainsFunc(instance.OtherSlots(r.ledger, own.Slot), func(other ledger.Slot) bool {
		return r.ledger.AgentHolds(ledger.OverlayAgent(other))
	})
	switch r.partial = found && (othersRun || othersInstalled); {
	case !found && othersRun:
		return fmt.Errorf("%w; stop it first, or name the overlay to remove with --subnet-file", instance.ErrAnotherAgent)
	case r.partial && r.handover:
		return errors.New("--handover leaves the whole host to the programs that Cleat replaced, and it has another overlay; uninstall that first")
	case found:
		return r.locks.Hold(ledger.OverlayAgent(own.Slot))
	}
	return nil
}

// removeOverlay removes one of the host's several overlays. It returns true if none is left, and otherwise idles until ctx ends.
func (r *remover) removeOverlay(ctx context.Context) (last bool) {
	ctx, end := context.WithCancel(ctx)
	defer end()
	done := r.overlay.Removed
	r.job.Round = func(ctx context.Context) error {
		if !done {
			if err := r.repairs.WithEngine(r.performOverlayPlan)(ctx); err != nil {
				return err
			}
			// Of two uninstallers that run at once, the second to get here removes the rest.
			r.locks.ReleaseAll()
			done, last = true, len(r.ledger.InstalledOverlays())+len(instance.OtherSlots(r.ledger, r.overlay.Slot)) == 0
			if last {
				end()
			}
		}
		r.locks.ReleaseAll()
		return nil
	}
	agent.RunJobs(ctx, r.job)
	return last
}

func (r *remover) performOverlayPlan(engine *attach.Engine) error {
	plan := uninstall.PlanOverlay(engine, r.overlay)
	if r.overlay.Precedence >= instance.WritesConflist && r.ledger.PrimarySlot() == r.overlay.Slot {
		more, err := uninstall.PlanPrimary(engine, r.agent.Options.ConfDir)
		if err != nil {
			return err
		}
		plan = append(more, plan...)
	}
	return errors.Join(r.ledger.DropCache(instance.ClusterCache(r.overlay.Slot)), perform(plan))
}

// removeAll uninstalls, and then idles until ctx ends.
// After a handover, the other features go on repairing the pods that Cleat attached, until the last of those has ended.
func (r *remover) removeAll(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasksCtx, stopTasks := context.WithCancel(ctx)
	defer stopTasks()
	handedOver, done := false, false
	round := r.repairs.WithEngine(func(engine *attach.Engine) error {
		if r.handover && !handedOver {
			if err := r.performPlan(engine, true); err != nil {
				return err
			}
			handedOver = true
			tasks.Go(func() { r.agent.RunActiveTasks(tasksCtx) })
		}
		if r.handover {
			if err := leaveToCalico(engine); err != nil {
				return err
			} else if err := stillNeeded(engine); err != nil {
				return err
			}
		}
		stopTasks()
		tasks.Wait()
		return r.performPlan(engine, false)
	})
	r.job.Round = func(ctx context.Context) (err error) {
		if !done {
			err = round(ctx)
			done = err == nil
		}
		return err
	}
	agent.RunJobs(ctx, r.job)
}

func (r *remover) performPlan(engine *attach.Engine, handover bool) error {
	plan, err := uninstall.Plan(engine, r.agent.Options.BinDir, r.agent.Options.ConfDir, handover)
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

// leaveToCalico takes the steps of a handover that have waited for calico-node, and returns a Waiting error while any still does.
func leaveToCalico(engine *attach.Engine) error {
	plan, awaited, err := engine.PlanCalicoHandover()
	if err == nil {
		err = perform(plan)
	}
	if err == nil && awaited != "" {
		return agent.Waiting(awaited + ", which must enforce policy and masquerade in Cleat's place")
	}
	return err
}

// stillNeeded returns a Waiting error that names whoever would lose something if Cleat's rules were removed now.
func stillNeeded(engine *attach.Engine) error {
	occupants, err := engine.Occupants()
	if err != nil {
		return err
	} else if len(occupants) > 0 {
		return agent.Waiting(fmt.Sprintf("the end of the pods that Cleat attached (%d, such as %s); drain the node to hurry that",
			len(occupants), occupants[0]))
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
		err = agent.Waiting("flanneld, which must masquerade for the running pods in Cleat's place")
	}
	return err
}
