package kubectl

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/kubectl/traffic"
)

// clusterFlows is the output of flows.
type clusterFlows struct {
	agentapi.Flows
	Unanswered []failure `json:"unanswered"`
}

func (s *session) flowsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flows [-A]",
		Short: "Show the pods' allowed and denied connections",
		Long: `Show the recent connections that have an end in a namespace. Each line is the total for one client, server and port,
with the rule that has decided about it.

--follow shows each connection as it starts and ends instead. -o svg draws the workloads as a graph.
-f lists the allowed connections that the policies in a file would deny, and exits with 1 if there are any.`,
		Example: "  kubectl cleat flows -n shop --verdict denied\n  kubectl cleat flows -A --follow --port 53\n" +
			"  kubectl cleat flows -n shop -o svg >shop.svg\n  kubectl cleat flows -n shop -f policy.yaml",
	}
	s.outputFlag(cmd, "svg")
	s.allNamespacesFlag(cmd)
	follow := cmd.Flags().BoolP("follow", "w", false, "show connections as they start and end")
	readProposed := s.filenameFlag(cmd, "show what the policies in this `file` or directory would deny")
	filter := display.FlowFlags(cmd)
	var request agentapi.FlowsRequest
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if *follow && (s.output == "svg" || cmd.Flag("filename").Changed) {
			return errors.New("--follow goes neither with -o svg nor with -f")
		} else if request.FlowFilter, err = filter(s.namespace()); err != nil {
			return err
		}
		// A filter that names an end says where to look.
		if cmd.Flag("namespace").Changed || request.From+request.To+request.Either == "" {
			request.Namespace = s.scope()
		}
		return cobra.NoArgs(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		ctx := cmd.Context()
		if request.Proposed, err = readProposed(); err != nil {
			return err
		}
		agents, err := s.agents(ctx)
		if err != nil {
			return err
		} else if *follow {
			return s.followFlows(ctx, agents, request)
		}
		request.Labels = s.output == "svg"
		flows, err := s.listFlows(ctx, agents, request)
		if err != nil {
			return err
		} else if request.Proposed != nil {
			s.keepBroken(&flows)
		}
		err = s.print(flows, func() error { return s.printFlows(ctx, flows.Flows) })
		return cmp.Or(err, s.reportFailures(flows.Unanswered), failIf(request.Proposed != nil && len(flows.Records) > 0))
	}
	return cmd
}

func (s *session) printFlows(ctx context.Context, flows agentapi.Flows) error {
	defer s.notef("%s", display.Coverage(flows))
	nodes, err := s.nodeAddresses(ctx)
	if err != nil {
		return err
	}
	for i := range flows.Records {
		nodes.Name(&flows.Records[i])
	}
	if s.output == "svg" {
		workloads, err := s.workloads(ctx, flows.Records)
		if err != nil {
			return err
		}
		return traffic.Draw(s.out, flows.Records, workloads)
	} else if len(flows.Records) == 0 {
		s.notef("No connection matches.")
		return nil
	}
	return display.Flows(s.out, flows.Records, s.wide())
}

// listFlows merges the nodes' totals. It fails if no node has answered.
func (s *session) listFlows(ctx context.Context, agents []agent, request agentapi.FlowsRequest) (all clusterFlows, _ error) {
	rest := splitFilter(agents, &request)
	replies := ask[agentapi.Flows](ctx, s, agents, query.Flows, request)
	if all.Unanswered = failuresOf(replies); ctx.Err() != nil || len(all.Unanswered) == len(agents) {
		return all, cmp.Or(ctx.Err(), s.reportFailures(all.Unanswered))
	}
	for _, r := range replies {
		if r.failure != nil {
			continue
		} else if r.body.Since.After(all.Since) {
			all.Since = r.body.Since
		}
		all.Records, all.Lost, all.Unlogged = append(all.Records, r.body.Records...), all.Lost+r.body.Lost, all.Unlogged+r.body.Unlogged
	}
	if all.Records = traffic.Merge(all.Records); !namesAllPods(agents) {
		if err := s.namePods(ctx, all.Records); err != nil {
			return all, err
		}
	}
	all.Records = slices.DeleteFunc(all.Records, func(r agentapi.FlowRecord) bool { return !rest.Matches(&r) })
	return all, nil
}

// keepBroken leaves only the allowed connections that the proposed policies deny, each with the verdict that it would get.
func (s *session) keepBroken(flows *clusterFlows) {
	broken, judged, unjudged := []agentapi.FlowRecord{}, 0, 0
	for _, r := range flows.Records {
		if !r.Allowed {
			continue
		} else if r.Proposed == nil {
			unjudged++
			continue
		}
		if judged++; !r.Proposed.Allowed {
			r.Allowed, r.Audit, r.Reason, r.Egress, r.Ingress = false, false, "egress", r.Proposed.Egress.Decider, r.Proposed.Ingress.Decider
			if r.Proposed.Egress.Allowed {
				r.Reason = "ingress"
			}
			broken = append(broken, r)
		}
	}
	flows.Records = broken
	if s.notef("The policies would deny %d of %s.", len(broken), display.Count(judged, "allowed flow")); unjudged > 0 {
		s.notef("%d more cannot be judged, since a pod of theirs has gone.", unjudged)
	}
}
