package kubectl

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

func (s *session) explainCommand() *cobra.Command {
	var question agentapi.Question
	cmd := display.ExplainCommand(program, &question)
	cmd.Long = strings.Replace(cmd.Long, `the namespace "default"`, "the current namespace", 1) +
		"\n\nWith -f, it answers as if the policies in a file had been applied. Nothing is applied."
	cmd.Example += "\n  kubectl cleat explain -f policy.yaml web db 5432"
	cmd.ValidArgsFunction = s.completePods(2)
	s.outputFlag(cmd)
	readProposed := s.filenameFlag(cmd, "answer as if the policies in this `file` or directory had been applied")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if question.Proposed, err = readProposed(); err != nil {
			return err
		}
		agents, err := s.agents(cmd.Context())
		if err != nil {
			return err
		}
		question.From, question.To = s.qualify(question.From), s.qualify(question.To)
		all, err := s.explain(cmd.Context(), agents, question)
		if err != nil {
			return err
		}
		return cmp.Or(s.print(all, func() error {
			display.Explanations(s.out, all)
			return nil
		}), failIf(slices.ContainsFunc(all, func(e agentapi.Explanation) bool { return !e.Allowed })))
	}
	return cmd
}

// qualify puts a pod or a Service that has no namespace into the current one.
func (s *session) qualify(word string) string {
	kind, name, hasKind := strings.Cut(word, "/")
	_, notAddress := netip.ParseAddr(word)
	switch {
	case !hasKind && notAddress != nil && !strings.Contains(word, "."):
		return s.namespace() + "/" + word
	case hasKind && !strings.Contains(name, "/") && slices.Contains([]string{"po", "pod", "pods", "svc", "service", "services"}, kind):
		return kind + "/" + s.namespace() + "/" + name
	}
	return word
}

// explain asks the client's own node, which alone knows its DNS lookups. Any other node can answer for the rest.
func (s *session) explain(ctx context.Context, agents []agent, question agentapi.Question) ([]agentapi.Explanation, error) {
	node, _ := s.nodeOf(ctx, question.From)
	if node == "" {
		node, _ = s.nodeOf(ctx, question.To)
	}
	present := slices.DeleteFunc(slices.Clone(agents), func(a agent) bool { return whyAway(a.pod) != "" })
	if len(present) == 0 {
		present = agents
	}
	chosen := preferNode(present, node)[0]
	if node != "" && chosen.node != node && s.nodes == nil {
		s.notef("The agent on %s is away, so %s answers. Until it is back, that node enforces its last rules.", node, chosen.node)
	}
	r := askOne[[]agentapi.Explanation](ctx, s, chosen, query.Explain, question)
	// The pod of a node that is down looks as if it ran.
	others := slices.DeleteFunc(slices.Clone(present), func(a agent) bool { return a.node == chosen.node })
	if r.failure != nil && r.Fix != "" && len(others) > 0 && ctx.Err() == nil {
		if second := askOne[[]agentapi.Explanation](ctx, s, others[0], query.Explain, question); second.failure == nil {
			s.notef("The agent on %s does not answer, so %s does: %s", r.node, second.node, r.Error)
			r = second
		}
	}
	if r.failure != nil && r.Fix == "" {
		return nil, errors.New(r.Error)
	} else if r.failure != nil {
		return nil, s.reportFailures([]failure{*r.failure})
	}
	return r.body, nil
}
