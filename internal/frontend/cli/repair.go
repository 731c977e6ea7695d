package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

func repairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Restore rules, routes and sysctls from the ledger",
		Long: `Restore the host's side of every living attachment from the ledger: firewall rules, bridges and their
addresses, routes, sysctls, leases and rate limits, and the last NetworkPolicy. It never enters a container.

Run it after a firewall reload. It exits with 1 if something could not be restored.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) error {
		filelock.ShareTimeout() // All stuck calls together delay the repair by at most one minute.
		results, err := engine.Repair()
		rows, out := [][]string{{"RESULT", "CONTAINER", "POD", "NETWORK", "FAULT"}}, cmd.OutOrStdout()
		for _, r := range results {
			for i, fault := range slices.Concat(r.Repaired, r.Remaining) {
				result := "repaired"
				if i >= len(r.Repaired) {
					result = "remains"
				}
				rows = append(rows, []string{result, display.ShortID(r.ContainerID), r.Pod.String(), r.Network, fault})
			}
		}
		switch {
		case *asJSON:
			err = errors.Join(err, display.JSON(out, results))
		case len(results) > 0:
			err = errors.Join(err, display.Table(out, rows))
		case err == nil:
			fmt.Fprintln(out, "Nothing was missing.")
		}
		if err == nil && slices.ContainsFunc(results, func(r attach.Repaired) bool { return len(r.Remaining) > 0 }) {
			return display.ExitStatus(exitFailure)
		}
		return err
	})
	return cmd
}
