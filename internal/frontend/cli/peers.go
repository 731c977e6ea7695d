package cli

import (
	"errors"
	"slices"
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
		Long: `List the nodes that the agent knows, with this node first. The agent sends no traffic to a refused
node, and the list gives the reason. "cleat doctor" pings the other nodes.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		peers, err := agentapi.AllPeers(ledger.FromEnvironment(), 10*time.Second)
		if len(peers) == 0 {
			return err
		} else if *asJSON {
			return errors.Join(err, printJSON(cmd.OutOrStdout(), peers))
		}
		rows := [][]string{{"NODE", "SUBNETS", "ADDRESSES", "BACKEND", "STATE"}}
		if peers[0].Overlay != "" {
			rows[0] = slices.Insert(rows[0], 0, "OVERLAY")
		}
		for _, peer := range peers {
			row := []string{peer.Overlay, peer.Name, joinAll(peer.Subnets), joinAll(peer.Addresses), peer.Backend,
				strings.TrimSuffix(string(peer.State)+": "+peer.Reason, ": ")}
			rows = append(rows, row[len(row)-len(rows[0]):])
		}
		return errors.Join(err, printTable(cmd.OutOrStdout(), rows))
	}
	return cmd
}
