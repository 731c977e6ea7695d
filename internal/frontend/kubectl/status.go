package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// clusterStatus is the output of status.
type clusterStatus struct {
	Healthy bool `json:"healthy"`
	// RollingOut says that some nodes have yet to get the DaemonSet's present template, or to end a change of back end.
	RollingOut bool             `json:"rollingOut"`
	Nodes      []nodeStatus     `json:"nodes"`
	Pools      []agentapi.Range `json:"pools,omitempty"`
	// Findings has the problems and the notes.
	Findings []finding `json:"findings"`
}

type nodeStatus struct {
	Name     string `json:"name"`
	Answered bool   `json:"answered"`
	Ready    bool   `json:"ready"`
	query.NodeStatus
}

func (s *session) statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [--wait[=DURATION]]",
		Short: "Say whether the network is healthy",
		Long: `Sum up the agents, their peers and BGP sessions, the free addresses and NetworkPolicy, and list each problem with
its fix. Each node pings a few others through the tunnel. It exits with 1 if there is a problem.

-o wide adds a line for each node, and the notes.`,
		Example: "  kubectl cleat status\n  helm upgrade cleat deploy/chart -n kube-system && kubectl cleat status --wait=10m",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 && cmd.Flag("wait").Changed {
				return fmt.Errorf("write --wait=%.40s, with the equals sign", args[0])
			}
			return cobra.NoArgs(cmd, args)
		},
	}
	s.outputFlag(cmd)
	wait := cmd.Flags().Duration("wait", 0, "wait up to this `duration` until there is no problem, and no rollout is under way")
	cmd.Flag("wait").NoOptDefVal = "5m"
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx := cmd.Context()
		for deadline, told := time.Now().Add(*wait), ""; ; {
			status, err := s.status(ctx)
			settled := err == nil && status.Healthy && (!status.RollingOut || *wait == 0)
			if settled || time.Now().After(deadline) || ctx.Err() != nil {
				if err = cmp.Or(ctx.Err(), err); err != nil {
					return err
				}
				return cmp.Or(s.print(status, func() error { return s.printStatus(status) }), failIf(!settled))
			}
			why := fmt.Sprint(err)
			if err == nil {
				first := status.Findings[slices.IndexFunc(status.Findings, finding.delays)]
				why = strings.TrimPrefix(s.nodeList(first.Nodes)+": "+first.Message, ": ")
			}
			if why != told {
				s.notef("Waiting: %s", why)
			}
			told = why
			pause(ctx, time.Second)
		}
	}
	return cmd
}

// delays reports whether --wait waits for a finding to go.
func (f finding) delays() bool { return f.Level == query.Problem || f.Topic == "rollout" }

// pause sleeps, and reports whether ctx goes on.
func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

func (s *session) status(ctx context.Context) (status clusterStatus, _ error) {
	agents, err := s.agents(ctx)
	if err != nil {
		return status, err
	}
	sets, err := list[appsv1.DaemonSet](ctx, s.api, collection{"apps/v1", "daemonsets", s.agentNamespace}, metav1.ListOptions{LabelSelector: agentLabel})
	if err != nil {
		return status, err
	}
	add := func(level, topic, fix, format string, args ...any) {
		status.Findings = append(status.Findings,
			finding{Finding: query.Finding{Level: level, Topic: topic, Message: fmt.Sprintf(format, args...), Fix: fix}})
	}
	for _, set := range sets {
		if now := set.Status; now.ObservedGeneration < set.Generation || now.UpdatedNumberScheduled < now.DesiredNumberScheduled {
			status.RollingOut = true
			add(query.Note, "rollout", "", "DaemonSet %s has updated %d of its %d pods", set.Name, now.UpdatedNumberScheduled, now.DesiredNumberScheduled)
		}
	}
	replies := ask[query.NodeStatus](ctx, s, agents, query.Status, nil)
	found := withLevel(s.findingsOf(replies), query.Problem, query.Note)
	for _, r := range replies {
		node := nodeStatus{Name: r.node, Answered: r.failure == nil, NodeStatus: r.body}
		node.Ready, node.Findings, node.Ranges = node.Answered && len(r.body.Agent.Unready) == 0, nil, nil
		for _, one := range r.body.Ranges {
			if !one.Shared {
				node.Ranges = append(node.Ranges, one)
			} else if !slices.ContainsFunc(status.Pools, func(p agentapi.Range) bool { return p.Network == one.Network && p.Range == one.Range }) {
				status.Pools = append(status.Pools, one)
			}
		}
		status.Nodes = append(status.Nodes, node)
	}
	if i := slices.IndexFunc(status.Nodes, func(node nodeStatus) bool { return node.Agent.BackendChange != nil }); i >= 0 {
		status.RollingOut = true
		add(query.Note, "rollout", "", "on node %s, %s", status.Nodes[i].Name, status.Nodes[i].Agent.BackendChange)
	}
	for _, pool := range status.Pools {
		if pool.Free == 0 && pool.Size > 0 {
			add(query.Problem, "addresses", "add a pool, or widen this one", "the pool %s (%s) is full", pool.Network, pool.Range)
		}
	}
	status.Findings = byLevel(append(append([]finding{}, status.Findings...), found...))
	status.Healthy = len(withLevel(status.Findings, query.Problem)) == 0
	return status, nil
}

// tally counts the nodes that have each value, and leaves out the empty one.
func tally(nodes []nodeStatus, value func(nodeStatus) string) string {
	counts := map[string]int{}
	for _, node := range nodes {
		counts[value(node)]++
	}
	delete(counts, "")
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s on %s", name, display.Count(counts[name], "node")))
	}
	return strings.Join(parts, ", ")
}

func (n nodeStatus) backend() string {
	if change := n.Agent.BackendChange; change != nil {
		return strings.Join(change.From, "+") + "->" + change.To
	}
	return n.Agent.Backend
}

func (n nodeStatus) policy() string {
	if !n.Answered {
		return ""
	}
	return cmp.Or(n.Agent.Policy, "off")
}

func (c clusterStatus) summary() (lines [][]string) {
	var sum query.NodeStatus
	var ready int
	for _, node := range c.Nodes {
		sum.RoutedPeers, sum.RefusedPeers = sum.RoutedPeers+node.RoutedPeers, sum.RefusedPeers+node.RefusedPeers
		sum.SessionsUp, sum.SessionsDown = sum.SessionsUp+node.SessionsUp, sum.SessionsDown+node.SessionsDown
		if node.Agent.Policy != "" {
			sum.PolicyLag = max(sum.PolicyLag, node.PolicyLag)
		}
		if node.Ready {
			ready++
		}
	}
	add := func(name, format string, args ...any) {
		lines = append(lines, []string{name, fmt.Sprintf(format, args...)})
	}
	add("Agents", "%d of %d ready", ready, len(c.Nodes))
	add("Versions", "%s", tally(c.Nodes, func(n nodeStatus) string { return n.Version }))
	if backends := tally(c.Nodes, nodeStatus.backend); backends != "" {
		add("Peers", "%s; %d routed, %d refused", backends, sum.RoutedPeers, sum.RefusedPeers)
	}
	if sessions := sum.SessionsUp + sum.SessionsDown; sessions > 0 {
		add("BGP", "%d of %d sessions established", sum.SessionsUp, sessions)
	}
	if fullest, node := c.fullestRange(); node != "" {
		add("Addresses", "%d of %d free in the nodes' fullest range, %s on %s", fullest.Free, fullest.Size, fullest.Range, node)
	}
	const poolsShown = 4
	pools := slices.SortedFunc(slices.Values(c.Pools), func(a, b agentapi.Range) int { return cmp.Compare(freeShare(a), freeShare(b)) })
	for _, pool := range pools[:min(len(pools), poolsShown)] {
		add("Addresses", "%d of %d free in the pool %s, %s", pool.Free, pool.Size, pool.Network, pool.Range)
	}
	if len(pools) > poolsShown {
		add("Addresses", "the other %d pools are emptier", len(pools)-poolsShown)
	}
	if add("Policy", "%s", tally(c.Nodes, nodeStatus.policy)); sum.PolicyLag > 0 {
		lines[len(lines)-1][1] += fmt.Sprintf("; at most %s behind the API server", (sum.PolicyLag + time.Second).Truncate(time.Second))
	}
	return lines
}

func freeShare(r agentapi.Range) float64 { return float64(r.Free) / float64(max(1, r.Size)) }

func (c clusterStatus) fullestRange() (fullest agentapi.Range, node string) {
	for _, n := range c.Nodes {
		for _, one := range n.Ranges {
			if node == "" || freeShare(one) < freeShare(fullest) {
				fullest, node = one, n.Name
			}
		}
	}
	return fullest, node
}

func (c clusterStatus) nodeTable() [][]string {
	rows := [][]string{{"NODE", "READY", "VERSION", "BACKEND", "PEERS", "BGP", "FREE ADDRESSES", "POLICY"}}
	for _, n := range c.Nodes {
		if !n.Answered {
			rows = append(rows, []string{n.Name, "unknown", n.Version, "", "", "", "", ""})
			continue
		}
		var free []uint64
		for _, one := range n.Ranges {
			free = append(free, one.Free)
		}
		rows = append(rows, []string{
			n.Name, fmt.Sprint(n.Ready), n.Version, n.backend(), fmt.Sprintf("%d/%d", n.RoutedPeers, n.RoutedPeers+n.RefusedPeers),
			fmt.Sprintf("%d/%d", n.SessionsUp, n.SessionsUp+n.SessionsDown), display.Join(free), n.policy(),
		})
	}
	return rows
}

func (s *session) printStatus(status clusterStatus) error {
	const problemsShown = 8
	err := display.Table(s.out, status.summary())
	problems := withLevel(status.Findings, query.Problem)
	shown := slices.DeleteFunc(slices.Clone(status.Findings), func(f finding) bool { return !f.delays() })
	if fmt.Fprintln(s.out); s.wide() {
		err, shown = cmp.Or(err, display.Table(s.out, status.nodeTable())), status.Findings
		fmt.Fprintln(s.out)
	} else {
		shown = shown[:min(len(shown), problemsShown)]
	}
	if s.printFindings(shown); len(shown) > 0 {
		fmt.Fprintln(s.out)
	}
	if fmt.Fprintf(s.out, "Problems found: %d\n", len(problems)); len(problems) > len(shown) {
		fmt.Fprintf(s.out, "Only the first %d are shown. -o wide lists them all.\n", len(shown))
	}
	return err
}
