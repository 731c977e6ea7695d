package cli

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

func flowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Show the connections of this node's pods",
		Long: `Show the recent connections of this node's pods, both allowed and denied. Each line is the total for one client,
server and port. The agent must run with --flows.

--follow shows each connection as it starts and ends instead. --json then prints one object on each line.`,
		Example: "  cleat flows --pod shop/web --verdict denied\n  cleat flows --follow --json",
	}
	asJSON, follow := jsonFlag(cmd), cmd.Flags().BoolP("follow", "f", false, "show connections as they start and end")
	wide := cmd.Flags().Bool("wide", false, "also show the addresses")
	var request agentapi.FlowsRequest
	filter := display.FlowFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if request.FlowFilter, err = filter(""); err != nil {
			return err
		}
		return cobra.NoArgs(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		out := cmd.OutOrStdout()
		if !*follow {
			flows, err := askFlows(agentapi.ListFlows, request)
			if err != nil {
				return err
			} else if *asJSON {
				return display.JSON(out, flows)
			}
			defer fmt.Fprintln(cmd.ErrOrStderr(), display.Coverage(flows))
			return display.Flows(out, flows.Records, *wide)
		}
		return followFlows(request, func(flows agentapi.Flows) (err error) {
			if flows.Skipped > 0 {
				fmt.Fprintf(cmd.ErrOrStderr(), "cleat: %s came too fast to be shown\n", display.Count(flows.Skipped, "event"))
			}
			for i := 0; i < len(flows.Records) && err == nil; i++ {
				if *asJSON {
					err = json.NewEncoder(out).Encode(flows.Records[i])
				} else {
					err = display.FlowLine(out, flows.Records[i])
				}
			}
			return err
		})
	}
	return cmd
}

func askFlows(op agentapi.Op, request agentapi.FlowsRequest) (agentapi.Flows, error) {
	return agentapi.Ask[agentapi.Flows](ledger.FromEnvironment().RunDir, op, request, 30*time.Second)
}

// followFlows passes each of the agent's answers to handle, until that fails. They come at least once a second. Their Skipped also
// counts what the agent has lost since the last one.
func followFlows(request agentapi.FlowsRequest, handle func(agentapi.Flows) error) error {
	for lost := uint64(0); ; {
		flows, err := askFlows(agentapi.FollowFlows, request)
		if err != nil {
			return err
		} else if request.After != 0 && flows.Lost > lost {
			flows.Skipped += flows.Lost - lost
		}
		if err := handle(flows); err != nil {
			return err
		}
		request.After, lost = flows.Cursor, flows.Lost
	}
}
