package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

func eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Print what Cleat has done on this host, and why",
		Long: `Print every ADD, DEL, failure, takeover, reap, repair and warning, oldest first.
Runtimes discard what a plugin prints, so look here for errors. The log keeps the last 1 to 2 MiB.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		events, err := ledger.FromEnvironment().Events()
		if err != nil {
			return err
		} else if *asJSON {
			return display.JSON(cmd.OutOrStdout(), append([]ledger.Event{}, events...))
		}
		rows := [][]string{append([]string{"TIME"}, query.EventColumns...)}
		for _, e := range events {
			rows = append(rows, append([]string{e.Time.Local().Format(time.DateTime)}, eventCells(e)...))
		}
		return display.Table(cmd.OutOrStdout(), rows)
	}
	return cmd
}

func eventCells(e ledger.Event) []string {
	return []string{string(e.Kind), e.Plugin, display.ShortID(e.ContainerID), e.Pod.String(), e.Network, e.Detail}
}
