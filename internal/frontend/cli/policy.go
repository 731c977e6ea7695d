package cli

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

func explainCommand() *cobra.Command {
	var question agentapi.Question
	cmd := display.ExplainCommand("cleat", &question)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		all, err := agentapi.Ask[[]agentapi.Explanation](ledger.FromEnvironment().RunDir, agentapi.Explain, question,
			agentapi.Timeout)
		if err == nil && *asJSON {
			err = display.JSON(cmd.OutOrStdout(), all)
		} else {
			display.Explanations(cmd.OutOrStdout(), all)
		}
		if err == nil && slices.ContainsFunc(all, func(e agentapi.Explanation) bool { return !e.Allowed }) {
			return display.ExitStatus(exitFailure)
		}
		return err
	}
	return cmd
}

func dropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drops",
		Short: "Show the packets that NetworkPolicy has denied on this node",
		Long: `Show the latest thousand packets that NetworkPolicy has denied on this node, oldest first.

About twenty packets a second are kept for each reason, and the agent's metrics count them all.
With --follow, --json prints one object on each line.`,
		Args: cobra.NoArgs,
	}
	asJSON, follow := jsonFlag(cmd), cmd.Flags().BoolP("follow", "f", false, "keep showing packets as they are denied")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		out := cmd.OutOrStdout()
		for request := (agentapi.DropsRequest{}); ; request.Wait = true {
			drops, err := agentapi.Ask[[]agentapi.Drop](ledger.FromEnvironment().RunDir, agentapi.ListDrops, request,
				30*time.Second)
			switch {
			case err != nil:
				return err
			case *asJSON && !*follow:
				return display.JSON(out, drops)
			case len(drops) == 0 && !*follow:
				fmt.Fprintln(out, "Nothing has been denied since the agent started.")
			}
			for _, drop := range drops {
				if request.After = drop.Serial; *asJSON {
					err = json.NewEncoder(out).Encode(drop)
				} else {
					_, err = fmt.Fprintln(out, display.Escape(describeDrop(drop)))
				}
			}
			if err != nil || !*follow {
				return err
			}
		}
	}
	return cmd
}

func describeDrop(drop agentapi.Drop) string {
	text := fmt.Sprintf("%s  %-7s  %s", drop.Time.Local().Format(time.DateTime), drop.Reason, display.DescribeFlow(drop.Flow))
	if drop.HostEndpoint != "" {
		text += fmt.Sprintf(" at HostEndpoint %s (stage %s)", drop.HostEndpoint, drop.Stage)
	}
	if drop.Policy != "" {
		text += fmt.Sprintf(", denied by %s, rule %d", drop.Policy, drop.Rule)
	} else if len(drop.Isolating) > 0 {
		text += ", isolated by " + strings.Join(drop.Isolating, ", ")
	}
	if drop.RuleName != "" {
		text += fmt.Sprintf(" %q", drop.RuleName)
	}
	if drop.Trial {
		text += " (trial: let through)"
	} else if drop.Audit {
		text += " (audit: let through)"
	}
	return text
}
