// Package uninstall plans the removal of Cleat from a host.
package uninstall

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/install"
)

// Plan changes the plugins first, so that no new call of Cleat's comes between.
// With handover, running containers and the overlay are left to the programs that Cleat replaced.
func Plan(engine *attach.Engine, binDir, confDir string, handover bool) (plan []attach.Action, err error) {
	steps, err := install.PlanRemoval(binDir, handover)
	if err != nil {
		return nil, err
	}
	losses, err := planLosses(engine, binDir, confDir, handover)
	if err != nil {
		return nil, err
	}
	var program []attach.Action
	written := planWritten(confDir)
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
			erasure = append(erasure, attach.Action{Text: "leave " + binDir + " alone: Cleat is not installed there. If it is elsewhere, run this again with --bin-dir"})
		}
		return slices.Concat(written, plan, erasure, program, losses), err
	}
	// The old plugins' first call must find these done.
	handing, err := engine.PlanHandover()
	note := attach.Action{Text: fmt.Sprintf("keep the running containers' records and rules; as they end, run: %s gc",
		filepath.Join(binDir, "cleat"))}
	return append(slices.Concat(written, handing, plan, losses), note), err
}

// PlanService ends the agent's systemd service. It comes before all else, since the agent would put back what is removed.
func PlanService(service install.Service) (plan []attach.Action) {
	for _, step := range service.PlanRemoval() {
		plan = append(plan, attach.Action{Text: step.Text, Do: step.Do})
	}
	return plan
}

func planWritten(confDir string) (plan []attach.Action) {
	for _, path := range install.AgentFiles(confDir) {
		plan = append(plan, attach.Action{Text: "remove " + path, Do: func() error { return os.Remove(path) }})
	}
	return plan
}
