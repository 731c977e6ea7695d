package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

func peersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "peers",
		Short: "List the nodes of this host's cluster",
		Long: `List the nodes that the agent knows, with this node first. The agent sends no traffic to a refused
node, and the list gives the reason. "cleat doctor" pings the other nodes.

In Calico's place, a second table has this node's BGP sessions, and says why any is down.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		book := ledger.FromEnvironment()
		peers, err := agentapi.AllPeers(book, 10*time.Second)
		if len(peers) == 0 {
			return err
		}
		sessions, sessionsErr := agentapi.Sessions(book, 10*time.Second)
		if peers[0].Sessions, err = sessions, errors.Join(err, sessionsErr); *asJSON {
			return errors.Join(err, display.JSON(cmd.OutOrStdout(), peers))
		}
		rows := [][]string{{"NODE", "SUBNETS", "ADDRESSES", "BACKEND", "STATE"}}
		if peers[0].Overlay != "" {
			rows[0] = slices.Insert(rows[0], 0, "OVERLAY")
		}
		for _, peer := range peers {
			row := []string{peer.Overlay, peer.Name, display.Join(peer.Subnets), display.Join(peer.Addresses), peer.Backend,
				strings.TrimSuffix(string(peer.State)+": "+peer.Reason, ": ")}
			rows = append(rows, row[len(row)-len(rows[0]):])
		}
		return errors.Join(err, display.Table(cmd.OutOrStdout(), rows), printSessions(cmd.OutOrStdout(), sessions))
	}
	return cmd
}

func printSessions(out io.Writer, sessions []agentapi.Session) error {
	if len(sessions) == 0 {
		return nil
	}
	rows := [][]string{{"BGP PEER", "AS", "NODE", "FROM", "ROUTES", "SINCE", "STATE"}}
	for _, session := range sessions {
		since := "-"
		if !session.Since.IsZero() {
			since = session.Since.Local().Format(time.DateTime)
		}
		rows = append(rows, []string{
			session.Peer.String(), fmt.Sprint(session.AS), cmp.Or(session.Node, "-"), cmp.Or(session.BGPPeer, "(mesh)"),
			fmt.Sprint(session.Routes), since, strings.TrimSuffix(string(session.State)+": "+session.Reason, ": "),
		})
	}
	fmt.Fprintln(out)
	return display.Table(out, rows)
}
