package uninstall

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// PlanOverlay lists the steps that remove one overlay, and leave the host's others and the plugins as they are.
func PlanOverlay(engine *attach.Engine, one ledger.Overlay) []attach.Action {
	return []attach.Action{
		{Text: "remove " + one.SubnetFile, Do: func() error {
			if err := os.Remove(one.SubnetFile); !errors.Is(err, fs.ErrNotExist) && err != nil {
				return err
			}
			return engine.Ledger.ForgetShared(ledger.Shared{File: one.SubnetFile})
		}},
		{Text: fmt.Sprintf("delete the devices and routes of overlay %d", one.Slot), Do: func() error {
			return link.RemoveOverlay(one.Slot)
		}},
		{Text: "remove its rules", Do: func() error { return engine.Firewall.RemoveOverlay(one) }},
	}
}

// PlanPrimary lists what also goes with the overlay that the runtime's pods are on.
func PlanPrimary(engine *attach.Engine, confDir string) ([]attach.Action, error) {
	policy, err := engine.PlanPolicyRemoval()
	return append(planWritten(confDir), policy...), err
}
