package kubectl

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// finding is what the doctors of some nodes have found. It has no nodes if it concerns the cluster.
type finding struct {
	query.Finding
	Nodes []string `json:"nodes,omitempty"`
}

// findingsOf merges the nodes' equal findings, and puts the problems first. A node that has not answered is a problem.
func (s *session) findingsOf(replies []reply[query.NodeStatus]) []finding {
	all, at := []finding{}, map[query.Finding]int{}
	for _, r := range replies {
		found := r.body.Findings
		if r.failure != nil {
			fix := cmp.Or(r.Fix, "see the agent's log, and delete its pod if it hangs: "+s.inspectPods())
			found = append(found, query.Finding{Level: query.Problem, Topic: "agent", Message: r.Error, Fix: fix})
		}
		for _, one := range found {
			if _, known := at[one]; !known {
				at[one], all = len(all), append(all, finding{Finding: one})
			}
			all[at[one]].Nodes = append(all[at[one]].Nodes, r.node)
		}
	}
	return byLevel(all)
}

func byLevel(all []finding) []finding {
	rank := func(f finding) int { return slices.Index([]string{query.Problem, query.Note, query.OK}, f.Level) }
	slices.SortStableFunc(all, func(a, b finding) int { return cmp.Or(rank(a)-rank(b), len(b.Nodes)-len(a.Nodes)) })
	return all
}

// withLevel returns the findings that have one of some levels.
func withLevel(all []finding, levels ...string) []finding {
	return slices.DeleteFunc(slices.Clone(all), func(f finding) bool { return !slices.Contains(levels, f.Level) })
}

func (s *session) printFindings(all []finding) {
	for _, f := range all {
		message := f.Message
		if len(f.Nodes) > 0 {
			message = s.nodeList(f.Nodes) + ": " + message
		}
		level := display.Escape(f.Level)
		fmt.Fprintf(s.out, "%s%*s  %-13s  %s\n",
			display.Colour(s.out, level), max(0, len(query.Problem)-len(level)), "", display.Escape(f.Topic), display.Escape(message))
		if f.Fix != "" {
			fmt.Fprintf(s.out, "%24sfix: %s\n", "", display.Escape(f.Fix))
		}
	}
}

func (s *session) doctorCommand() *cobra.Command {
	// Beyond this many, all nodes pinging all others would be a flood.
	const mostThatPingAll = 32
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Run the doctor on every node",
		Long: fmt.Sprintf(`Run "cleat doctor" on every node, and merge what they find. It changes nothing, and exits with 1 if it finds a problem.

It lists the problems and the notes. With one --node or -o wide, it also lists what is in order.
If more than %d nodes are asked, each pings only a sample of the others.`, mostThatPingAll),
		Args: cobra.NoArgs,
	}
	s.outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		agents, err := s.agents(cmd.Context())
		if err != nil {
			return err
		}
		name := query.Doctor
		if len(agents) > mostThatPingAll {
			name = query.Status
		}
		all := s.findingsOf(ask[query.NodeStatus](cmd.Context(), s, agents, name, nil))
		problems := len(withLevel(all, query.Problem))
		return cmp.Or(cmd.Context().Err(), s.print(all, func() error {
			if len(agents) > 1 && !s.wide() {
				all = withLevel(all, query.Problem, query.Note)
			}
			if s.printFindings(all); len(all) > 0 {
				fmt.Fprintln(s.out)
			}
			_, err := fmt.Fprintf(s.out, "Problems found on %s: %d\n", display.Count(len(agents), "node"), problems)
			return err
		}), failIf(problems > 0))
	}
	return cmd
}
