package cli

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/attach"
	"github.com/cleatnet/cleat/internal/install"
)

func uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Put the old plugins back, and remove all of Cleat's from this host",
		Long: `Take Cleat out of the plugin directory, put back the plugins that it replaced, and remove its
links, rules, leases and ledger. It touches nothing of anybody else's, and says what it keeps.

It refuses while containers are attached. --force cuts them off. --handover leaves them running for
the old plugins to take over, and keeps the cleat program: run "cleat gc" as they end, and
"cleat uninstall" after the last.`,
		Example: "  cleat uninstall --dry-run\n  cleat uninstall --handover",
		Args:    cobra.NoArgs,
	}
	dir, dryRun, asJSON := binDirFlag(cmd), dryRunFlag(cmd), jsonFlag(cmd)
	force := cmd.Flags().Bool("force", false, "go ahead even though containers lose their network")
	handover := cmd.Flags().Bool("handover", false, "restore the old plugins, and leave running containers as they are")
	cmd.MarkFlagsMutuallyExclusive("force", "handover")
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) error {
		engine.Ledger.ReadOnly = true
		if !*force && !*handover {
			if err := refuseIfOccupied(engine); err != nil && *dryRun {
				fmt.Fprintln(cmd.ErrOrStderr(), "cleat: a real run would refuse:", plain(err.Error()))
			} else if err != nil {
				return err
			}
		}
		plan, err := planUninstall(engine, *dir, *handover)
		if err != nil {
			return err
		}
		engine.Ledger.ReadOnly = *dryRun
		return carryOut(cmd, plan, *dryRun, *asJSON)
	})
	return cmd
}

func refuseIfOccupied(engine *attach.Engine) error {
	occupants, err := engine.Occupants()
	if err != nil || len(occupants) == 0 {
		return err
	}
	if more := len(occupants) - 3; more > 0 {
		occupants = append(occupants[:3], fmt.Sprintf("and %d more", more))
	}
	return fmt.Errorf("containers are still attached (%s); stop them, or add --handover to leave them to the old plugins, or --force to cut them off",
		strings.Join(occupants, "; "))
}

// planUninstall changes the plugins first, so that no new call of Cleat's comes between.
func planUninstall(engine *attach.Engine, dir string, handover bool) (plan []attach.Action, err error) {
	steps, err := install.PlanRemoval(dir, handover)
	if err != nil {
		return nil, err
	}
	var program []attach.Action
	for _, step := range steps {
		// If anything fails, the program is still there to try again.
		if step.Program {
			program = append(program, attach.Action{Text: step.Text, Do: step.Do})
		} else {
			plan = append(plan, attach.Action{Text: step.Text, Do: step.Do})
		}
	}
	if !handover {
		erasure, err := engine.PlanErasure()
		if len(steps) == 0 && len(erasure) > 0 {
			erasure = append(erasure, attach.Action{Text: "leave " + dir + " alone: Cleat is not installed there. If it is elsewhere, run this again with --bin-dir"})
		}
		return append(append(plan, erasure...), program...), err
	}
	// The old plugins' first call must find these done.
	handing, err := engine.PlanHandover()
	note := attach.Action{Text: fmt.Sprintf("keep the running containers' records and rules; as they end, run: %s gc", filepath.Join(dir, "cleat"))}
	return append(append(handing, plan...), note), err
}

// carryOut stops at the first failure, which leaves the ledger for another try.
func carryOut(cmd *cobra.Command, plan []attach.Action, dryRun, asJSON bool) (err error) {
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
		fmt.Fprintln(out, plain(action.Text))
	}
	if asJSON {
		return errors.Join(err, printJSON(out, steps))
	} else if len(plan) == 0 {
		fmt.Fprintln(out, "Nothing of Cleat's is here.")
	}
	return err
}
