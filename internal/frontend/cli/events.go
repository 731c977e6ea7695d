package cli

import (
	"time"

	"github.com/spf13/cobra"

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
			return printJSON(cmd.OutOrStdout(), append([]ledger.Event{}, events...))
		}
		rows := [][]string{{"TIME", "EVENT", "BY", "CONTAINER", "POD", "NETWORK", "DETAIL"}}
		for _, e := range events {
			rows = append(rows, []string{
				e.Time.Local().Format(time.DateTime), string(e.Kind), e.Plugin, shortID(e.ContainerID), e.Pod.String(),
				e.Network, e.Detail,
			})
		}
		return printTable(cmd.OutOrStdout(), rows)
	}
	return cmd
}
