package kubectl

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// nodeRow is a row, and the node that it is from.
type nodeRow struct {
	query.Row
	node string
}

// MarshalJSON writes what the node's own command does, with the node's name.
func (r nodeRow) MarshalJSON() ([]byte, error) {
	if r.Object != nil {
		r.Object["node"], _ = json.Marshal(r.node)
	}
	return json.Marshal(r.Object)
}

// listing is the output of a command that lists things from all nodes.
type listing[T any] struct {
	Items      []T       `json:"items"`
	Unanswered []failure `json:"unanswered"`
}

func (s *session) askRows(ctx context.Context, agents []agent, name query.Name, request any) listing[nodeRow] {
	replies := ask[[]query.Row](ctx, s, agents, name, request)
	all := listing[nodeRow]{[]nodeRow{}, failuresOf(replies)}
	for _, r := range replies {
		for _, row := range r.body {
			all.Items = append(all.Items, nodeRow{row, r.node})
		}
	}
	return all
}

// printRows prints a table whose rows start with what lead returns.
func (s *session) printRows(all listing[nodeRow], columns []string, lead func(nodeRow) []string) error {
	return cmp.Or(s.print(all, func() error {
		rows := [][]string{columns}
		for _, row := range all.Items {
			rows = append(rows, append(lead(row), row.Cells...))
		}
		switch {
		case len(all.Items) > 0:
			return display.Table(s.out, rows)
		case s.scope() == "":
			s.notef("Nothing found.")
		default:
			s.notef("Nothing found in the namespace %s. -A shows all namespaces.", s.scope())
		}
		return nil
	}), s.reportFailures(all.Unanswered))
}

func (s *session) psCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ps [-A]",
		Short: "List the pods' attachments on all nodes",
		Long:  "List one attachment for each pod's interface on each network, as \"cleat ps\" does on a node.\n-o wide adds the evidence for each state.",
		Args:  cobra.NoArgs,
	}
	s.outputFlag(cmd)
	s.allNamespacesFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		agents, err := s.agents(cmd.Context())
		if err != nil {
			return err
		}
		all := s.askRows(cmd.Context(), agents, query.Attachments, query.Scope{Namespace: s.scope()})
		columns := append([]string{"NODE"}, query.AttachmentColumns...)
		if s.wide() {
			columns = append(columns, "EVIDENCE")
			for i, row := range all.Items {
				var evidence string
				_ = json.Unmarshal(row.Object["evidence"], &evidence) // Most have none.
				all.Items[i].Cells = append(all.Items[i].Cells, evidence)
			}
		}
		return cmp.Or(cmd.Context().Err(), s.printRows(all, columns, func(row nodeRow) []string { return []string{row.node} }))
	}
	return cmd
}

func (s *session) eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events [-A]",
		Short: "Print what Cleat has done on all nodes, and why",
		Long: `Print the latest ADDs, DELs, failures, takeovers, reaps, repairs and warnings of all nodes, oldest first.
Events that concern no container are shown for every namespace.`,
		Args: cobra.NoArgs,
	}
	s.outputFlag(cmd)
	s.allNamespacesFlag(cmd)
	var scope query.Scope
	cmd.Flags().IntVar(&scope.Last, "tail", 200, "show only the last `number`, or with 0 all")
	cmd.Flags().DurationVar(&scope.Within, "since", 0, "show only those within this `duration`, such as 5m")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		agents, err := s.agents(cmd.Context())
		if err != nil {
			return err
		}
		scope.Namespace = s.scope()
		all := s.askRows(cmd.Context(), agents, query.Events, scope)
		slices.SortStableFunc(all.Items, func(a, b nodeRow) int { return a.Time.Compare(b.Time) })
		if scope.Last > 0 && len(all.Items) >= scope.Last {
			all.Items = all.Items[len(all.Items)-scope.Last:]
			defer s.notef("These are the last %d. --tail=0 shows all.", scope.Last)
		}
		layout := time.DateTime
		if s.wide() {
			layout = time.RFC3339Nano
		}
		return cmp.Or(cmd.Context().Err(), s.printRows(all, append([]string{"TIME", "NODE"}, query.EventColumns...),
			func(row nodeRow) []string { return []string{row.Time.Local().Format(layout), row.node} }))
	}
	return cmd
}

func (s *session) inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect WHAT",
		Short: "Show every link, route, lease and rule that belongs to a pod",
		Long: `Show every link, route, lease and rule that belongs to a pod, and where its node now differs.

WHAT is a pod's NAME or NAMESPACE/NAME, an address, a host port, or the start of a sandbox's ID.
Unless it is a pod that the API server has, every node is asked.`,
		Example:           "  kubectl cleat inspect web-0\n  kubectl cleat inspect 10.244.1.7\n  kubectl cleat inspect 8080/tcp",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: s.completePods(1),
	}
	s.outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx := cmd.Context()
		agents, err := s.agents(ctx)
		if err != nil {
			return err
		}
		node, pod := s.nodeOf(ctx, args[0])
		all := s.askRows(ctx, preferNode(agents, node), query.Inspect, cmp.Or(pod, args[0]))
		unanswered := s.reportFailures(all.Unanswered)
		if len(all.Items) == 0 && pod != "" {
			return cmp.Or(unanswered, fmt.Errorf("pod %s has no attachment: it has not started, has ended, or uses its node's network", pod))
		} else if len(all.Items) == 0 {
			return errors.New("no node that has answered has that pod, address, host port or sandbox")
		}
		return cmp.Or(s.print(all, func() error {
			for i, row := range all.Items {
				if i > 0 {
					fmt.Fprintln(s.out)
				}
				fmt.Fprintf(s.out, "On node %s, ", row.node)
				for _, line := range row.Cells {
					fmt.Fprintln(s.out, display.Escape(line))
				}
			}
			return nil
		}), unanswered)
	}
	return cmd
}
