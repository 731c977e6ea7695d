package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/kubectl/traffic"
)

func (s *session) suggestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Write the NetworkPolicies that allow only a namespace's observed connections",
		Long: `Write the NetworkPolicies that allow the connections which a namespace's pods have made and taken, and deny the rest.
They select pods as the workloads' own controllers do.

The policies are on trial: once applied they drop nothing, and "cleat drops" shows what they would. Comments at the top
say how long the nodes have watched, and what they have missed. A connection that is rarer than that is not allowed.`,
		Example: "  kubectl cleat suggest -n shop >policies.yaml\n  kubectl cleat suggest -n shop --watch 10m --enforce",
	}
	s.outputFlag(cmd)
	var request agentapi.FlowsRequest
	watch := cmd.Flags().Duration("watch", 0, "watch for this `duration`, and use only what happens meanwhile")
	cmd.Flags().DurationVar(&request.Within, "since", 0, "use only what was seen within this `duration` (default: all that the nodes have)")
	cmd.MarkFlagsMutuallyExclusive("watch", "since")
	enforce := cmd.Flags().Bool("enforce", false, "leave out the annotation that puts the policies on trial")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if *watch < 0 || request.Within < 0 {
			return errors.New("--watch and --since take a duration that is not negative")
		}
		return cobra.NoArgs(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, namespace, started := cmd.Context(), s.namespace(), time.Now()
		if err := s.get(ctx, namespaces, namespace, new(corev1.Namespace)); err != nil {
			return err
		}
		request.Namespace, request.Labels, request.Verdict = namespace, true, "allowed"
		var openAtStart []agentapi.FlowRecord
		if *watch > 0 {
			var err error
			if openAtStart, err = s.openFlows(ctx, request); err != nil {
				return err
			}
			stop := s.showProgress(func() string {
				return fmt.Sprintf("Watching: %s of %s", time.Since(started).Round(time.Second), *watch)
			})
			pause(ctx, *watch)
			stop()
			request.Within = time.Since(started)
		}
		agents, err := s.agents(ctx)
		if err != nil {
			return err
		}
		flows, err := s.listFlows(ctx, agents, request)
		if err != nil {
			return err
		} else if flows.Records = append(flows.Records, openAtStart...); len(flows.Records) == 0 {
			return cmp.Or(s.reportFailures(flows.Unanswered), fmt.Errorf("no connection of the namespace %s was seen, so the policies would deny all. %s",
				namespace, display.Coverage(flows.Flows)))
		}
		workloads, err := s.workloads(ctx, flows.Records)
		if err != nil {
			return err
		}
		nodes, err := s.nodeAddresses(ctx)
		if err != nil {
			return err
		}
		if from := time.Now().Add(-request.Within); request.Within > 0 && from.After(flows.Since) {
			flows.Since = from
		}
		policies, remarks := traffic.Suggest(namespace, flows.Records, workloads, &nodes, !*enforce)
		remarks = append([]string{display.Coverage(flows.Flows)}, remarks...)
		for _, f := range flows.Unanswered {
			remarks = append(remarks, fmt.Sprintf("The connections of node %s are missing.", f.Node))
		}
		return cmp.Or(s.printPolicies(policies, remarks), s.reportFailures(flows.Unanswered))
	}
	return cmd
}

// openFlows returns the flows that are open now. If one closes during a watch, its node cannot tell that it has not closed before.
func (s *session) openFlows(ctx context.Context, request agentapi.FlowsRequest) ([]agentapi.FlowRecord, error) {
	agents, err := s.agents(ctx)
	if err != nil {
		return nil, err
	}
	flows, err := s.listFlows(ctx, agents, request)
	return slices.DeleteFunc(flows.Records, func(r agentapi.FlowRecord) bool { return r.Open == 0 }), err
}

func (s *session) printPolicies(policies []traffic.NetworkPolicy, remarks []string) error {
	for _, remark := range remarks {
		if s.output != "json" {
			fmt.Fprintln(s.out, "#", display.Escape(remark))
		}
		if s.output == "json" || !display.IsTerminal(s.out) {
			s.notef("%s", remark)
		}
	}
	if s.output == "json" {
		return display.JSON(s.out, struct {
			metav1.TypeMeta
			Items []traffic.NetworkPolicy `json:"items"`
		}{metav1.TypeMeta{APIVersion: "v1", Kind: "List"}, policies})
	}
	for _, policy := range policies {
		encoded, err := yaml.Marshal(policy)
		if err == nil {
			_, err = fmt.Fprintf(s.out, "---\n%s", encoded)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
