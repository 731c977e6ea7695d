package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/uninstall"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/host/install"
	"github.com/cleatnet/cleat/internal/ledger"
)

func uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Put the old plugins back, and remove Cleat from this host",
		Long: `Take Cleat out of the plugin directory, put back the plugins that it replaced, and remove its
links, routes, rules, leases and ledger. It leaves other programs' state alone, and prints what it keeps.

It stops the standalone agent that systemd runs; any other agent must be stopped first.
--handover leaves a standalone agent running, whoever started it.

It refuses while containers are attached. --force cuts them off. --handover leaves them running for
the old plugins to take over, and keeps the cleat program: run "cleat gc" as they end, and
"cleat uninstall" after the last.`,
		Example: "  cleat uninstall --dry-run\n  cleat uninstall --handover",
		Args:    cobra.NoArgs,
	}
	dir, confDir, dryRun, asJSON := binDirFlag(cmd), confDirFlag(cmd), dryRunFlag(cmd), jsonFlag(cmd)
	force := cmd.Flags().Bool("force", false, "go ahead even though containers lose their network")
	handover := cmd.Flags().Bool("handover", false, "restore the old plugins, and leave running containers as they are")
	cmd.MarkFlagsMutuallyExclusive("force", "handover")
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) error {
		engine.Ledger.ReadOnly = true
		service, err := install.FindService()
		if err != nil && !errors.Is(err, install.ErrNoSystemd) {
			fmt.Fprintln(cmd.ErrOrStderr(), "cleat: the agent's service is left as it is:", display.Escape(err.Error()))
		}
		refusal := refuseIfAgentRuns(engine.Ledger, service, *handover)
		if refusal == nil && !*force && !*handover {
			refusal = refuseIfAttached(engine)
		}
		if refusal != nil && *dryRun {
			fmt.Fprintln(cmd.ErrOrStderr(), "cleat: a real run would refuse:", display.Escape(refusal.Error()))
		} else if refusal != nil {
			return refusal
		}
		plan, err := uninstall.Plan(engine, *dir, *confDir, *handover)
		if err != nil {
			return err
		}
		// After a handover the agent keeps running, to repair and reap the containers that Cleat attached.
		if !*handover {
			plan = append(uninstall.PlanService(service), plan...)
		}
		engine.Ledger.ReadOnly = *dryRun
		return runPlan(cmd, plan, *dryRun, *asJSON)
	})
	return cmd
}

func agentAnswers(hostLedger *ledger.Ledger) bool {
	_, err := agentapi.Ask[agentapi.Status](hostLedger.RunDir, agentapi.GetStatus, nil, 5*time.Second)
	return err == nil
}

// refuseIfAgentRuns fails if a running agent would put back what uninstall removes. It allows the standalone agent that
// systemd runs, because uninstall stops that one. With handover it allows any standalone agent, because the agent is
// meant to keep running.
func refuseIfAgentRuns(hostLedger *ledger.Ledger, service install.Service, handover bool) error {
	harmless := service.Running && service.Standalone || handover && hostLedger.AgentHolds(ledger.StandaloneAgent)
	if hostLedger.OverlayRuns() || hostLedger.AgentHolds(ledger.PreferredAgent) || !harmless && agentAnswers(hostLedger) {
		return errors.New("cleatd is running, and would put back what is removed; stop it first")
	}
	return nil
}

func refuseIfAttached(engine *attach.Engine) error {
	attached, err := engine.Occupants()
	if err != nil || len(attached) == 0 {
		return err
	}
	if more := len(attached) - 3; more > 0 {
		attached = append(attached[:3], fmt.Sprintf("and %d more", more))
	}
	return fmt.Errorf("containers are still attached (%s); stop them, or add --handover to leave them to the old plugins, or --force to cut them off",
		strings.Join(attached, "; "))
}

// runPlan performs and prints the actions in order. It stops at the first failure, so that the ledger is still there
// for another try.
func runPlan(cmd *cobra.Command, plan []attach.Action, dryRun, asJSON bool) (err error) {
	type step struct {
		Action string `json:"action"`
		Done   bool   `json:"done"`
	}
	steps, out := []step{}, cmd.OutOrStdout()
	for _, action := range plan {
		doing := action.Do != nil && !dryRun
		if doing {
			if err = action.Do(); err != nil {
				err = fmt.Errorf("%s: %w", action.Text, err)
				break
			}
		}
		if steps = append(steps, step{action.Text, doing}); asJSON {
			continue
		} else if dryRun {
			fmt.Fprint(out, "would ")
		}
		fmt.Fprintln(out, display.Escape(action.Text))
	}
	if asJSON {
		return errors.Join(err, display.JSON(out, steps))
	} else if len(plan) == 0 {
		fmt.Fprintln(out, "Nothing of Cleat's is here.")
	}
	return err
}
