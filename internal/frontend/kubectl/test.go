package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// The results of a check.
const passed, failed, skipped = "passed", "failed", "skipped"

// The steps, in order.
const (
	stepStart, stepPod, stepMTU, stepService       = "start", "pod-to-pod", "full-mtu", "service"
	stepHostPort, stepDNS, stepOutside, stepPolicy = "host-port", "dns", "outside", "policy"
)

var steps = []string{stepStart, stepPod, stepMTU, stepService, stepHostPort, stepDNS, stepOutside, stepPolicy}

// check is the result of one step, from one node.
type check struct {
	Step   string `json:"step"`
	Result string `json:"result"`
	// From is the client's node, and To the server's if there is only one.
	From   string `json:"from,omitempty"`
	To     string `json:"to,omitempty"`
	Target string `json:"target,omitempty"`
	// Detail says what has gone wrong, or why it was skipped. Cause is what is likely to blame.
	Detail string `json:"detail,omitempty"`
	Cause  string `json:"cause,omitempty"`
	Fix    string `json:"fix,omitempty"`
}

type testOptions struct {
	outside      []string
	maxNodes     int
	startTimeout time.Duration
}

func (s *session) testCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "test [--outside HOST:PORT]",
		Short: "Send real packets through the network",
		Long: `Start pods of Cleat's own image in a new namespace, and send packets from each node: to the other nodes' pods, at the full
MTU, to a Service, to a host port, to DNS, to each --outside address, and against a NetworkPolicy that must deny them.

A failure names the nodes, the step and the likely cause. A step that the cluster has nothing for is skipped, with the reason.
The namespace is deleted at the end, also after Ctrl-C. It exits with 1 if a step fails.`,
		Example: "  kubectl cleat test\n  kubectl cleat test --node n1,n2 --outside example.com:443",
	}
	s.outputFlag(cmd)
	var options testOptions
	cmd.Flags().StringSliceVar(&options.outside, "outside", nil, "also connect by TCP to this `HOST:PORT` outside the cluster; may repeat")
	cmd.Flags().IntVar(&options.maxNodes, "max-nodes", 10, "test only this `number` of nodes, spread over the cluster")
	cmd.Flags().DurationVar(&options.startTimeout, "start-timeout", 2*time.Minute, "how long a pod may take to start")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		for _, target := range options.outside {
			host, port, _ := net.SplitHostPort(target)
			if number, _ := strconv.ParseUint(port, 10, 64); host == "" || number == 0 || number > 65535 {
				return fmt.Errorf("--outside %.80q: write HOST:PORT, such as example.com:443 or [2001:db8::80]:443", target)
			}
		}
		if options.maxNodes < 1 || options.maxNodes > mostTestNodes {
			return fmt.Errorf("--max-nodes: write a number from 1 to %d", mostTestNodes)
		}
		return cobra.NoArgs(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		checks, err := s.test(cmd.Context(), options)
		if checks == nil || cmd.Context().Err() != nil {
			return cmp.Or(cmd.Context().Err(), err)
		}
		slices.SortStableFunc(checks, func(a, b check) int { return slices.Index(steps, a.Step) - slices.Index(steps, b.Step) })
		return cmp.Or(s.print(checks, func() error { return s.printChecks(checks) }), err,
			failIf(slices.ContainsFunc(checks, func(c check) bool { return c.Result == failed })))
	}
	return cmd
}

// mostTestNodes is a limit because every pair of nodes is tested.
const mostTestNodes = 100

func (s *session) test(ctx context.Context, options testOptions) (_ []check, err error) {
	all, err := s.agents(ctx)
	if err != nil {
		return nil, err
	}
	limit := max(options.maxNodes, min(len(s.nodes), mostTestNodes))
	t := &networkTest{session: s, options: options}
	for i := range min(len(all), limit) {
		t.agents = append(t.agents, all[i*len(all)/min(len(all), limit)])
	}
	if len(t.agents) < len(all) {
		s.notef("Testing %d of the %d nodes. --node, --node-selector and --max-nodes choose others.", len(t.agents), len(all))
	}
	t.statuses = map[string]reply[query.NodeStatus]{}
	for _, r := range ask[query.NodeStatus](ctx, s, t.agents, query.Status, nil) {
		if t.statuses[r.node] = r; r.failure != nil {
			t.checks = append(t.checks, check{Step: stepStart, Result: failed, From: r.node, Detail: "the agent does not answer"})
		}
	}
	if len(t.checks) < len(t.agents) {
		defer s.deferExit()()
		defer func() { err = errors.Join(err, t.cleanUp(ctx)) }()
		if err := t.setUp(ctx); err != nil {
			return nil, err
		}
		t.send(ctx)
	}
	t.findCauses(ctx)
	return t.checks, nil
}

// printChecks prints a line for each step and result. Failures with one cause share their lines.
func (s *session) printChecks(checks []check) error {
	type group struct{ step, result, detail, cause, fix string }
	var groups []group
	places, failures := map[group][]string{}, 0
	for _, c := range checks {
		g := group{c.Step, c.Result, c.Detail, c.Cause, c.Fix}
		if places[g] == nil {
			groups = append(groups, g)
		}
		place := strings.TrimSuffix(c.From+" -> "+cmp.Or(c.To, c.Target), " -> ")
		if s.wide() && c.To != "" {
			place += " (" + c.Target + ")"
		}
		if places[g] = append(places[g], place); c.Result == failed {
			failures++
		}
	}
	for _, g := range groups {
		text := display.Count(len(places[g]), "check")
		if named := slices.Compact(slices.Clone(places[g])); named[0] == "" {
			text = ""
		} else if g.result != passed || s.wide() {
			text = s.nodeList(named)
		}
		text = strings.TrimSuffix(strings.TrimPrefix(text+": "+g.detail, ": "), ": ")
		fmt.Fprintf(s.out, "%s%*s  %-10s  %s\n", display.Colour(s.out, g.result), len(skipped)-len(g.result), "", g.step, display.Escape(text))
		for _, line := range [][2]string{{"cause", g.cause}, {"fix", g.fix}} {
			if line[1] != "" {
				fmt.Fprintf(s.out, "%21s%s: %s\n", "", line[0], display.Escape(line[1]))
			}
		}
	}
	_, err := fmt.Fprintf(s.out, "\nFailed checks: %d\n", failures)
	return err
}
