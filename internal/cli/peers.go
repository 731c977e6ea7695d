package cli

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/ledger"
)

func peersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "peers",
		Short: "List the nodes of this host's cluster",
		Long: `List the nodes that the agent knows, this one first, and why it sends nothing to those that it refuses.

"cleat doctor" probes them.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		peers, err := agentapi.Ask[[]agentapi.Peer](ledger.FromEnvironment().RunDir, agentapi.ListPeers, nil, 10*time.Second)
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(cmd.OutOrStdout(), peers)
		}
		rows := [][]string{{"NODE", "SUBNETS", "ADDRESSES", "BACKEND", "STATE"}}
		for _, peer := range peers {
			rows = append(rows, []string{peer.Name, joinAll(peer.Subnets), joinAll(peer.Addresses), peer.Backend, strings.TrimSuffix(string(peer.State)+": "+peer.Reason, ": ")})
		}
		return printTable(cmd.OutOrStdout(), rows)
	}
	return cmd
}
