package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/base/ipproto"
)

// usualCauses has what to suspect for each step, if the doctor has found nothing.
var usualCauses = map[string]string{
	stepPod:      "something between the nodes, or a node's own firewall, drops the pods' packets, although pings get through",
	stepMTU:      "a link between the nodes has a smaller MTU than the pods' packets need",
	stepService:  "kube-proxy is not running on that node, or has not written the Service's rules, or translated packets do not cross the tunnel",
	stepHostPort: "a firewall between the nodes drops that port, or the network's file has no portMappings",
	stepDNS:      "the cluster's DNS pods are not ready, or cannot be reached",
	stepOutside:  "the node itself cannot reach it, or the pods' traffic is not masqueraded",
}

// findCauses gives each failure the likeliest cause. A check that the cluster's own policies deny is skipped instead.
func (t *networkTest) findCauses(ctx context.Context) {
	var suspects []agent
	for _, a := range t.agents {
		if slices.ContainsFunc(t.checks, func(c check) bool { return c.Result == failed && (c.From == a.node || c.To == a.node) }) &&
			t.statuses[a.node].failure == nil {
			suspects = append(suspects, a)
		}
	}
	for _, r := range ask[query.NodeStatus](ctx, t.session, suspects, query.Doctor, nil) {
		t.statuses[r.node] = r
	}
	denials := make([]string, len(t.checks))
	t.inParallel("Looking for causes", len(t.checks), func(i int) {
		c := &t.checks[i]
		if c.Result == failed {
			denials[i] = t.policyAgainst(ctx, *c)
		}
	})
	for i := range t.checks {
		c := &t.checks[i]
		if denials[i] != "" {
			c.Result, c.Detail = skipped, "the cluster's own policy decides: "+denials[i]
		} else if c.Result == failed {
			c.Cause, c.Fix = t.causeOf(*c)
		}
	}
}

// policyAgainst returns the reason if the cluster's policies overrule what a check expects.
func (t *networkTest) policyAgainst(ctx context.Context, c check) string {
	client := slices.IndexFunc(t.servers, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == c.From })
	question := agentapi.Question{Protocol: ipproto.TCP}
	if c.Step == stepDNS {
		question.To, question.Port, question.Protocol = t.dnsService, 53, ipproto.UDP
	} else if host, port, err := net.SplitHostPort(c.Target); err == nil {
		question.To = host
		_, _ = fmt.Sscan(port, &question.Port) // It has been checked.
	}
	if client < 0 || question.To == "" || t.statuses[c.From].body.Agent.Policy != "enforced" {
		return ""
	}
	question.From = t.testNamespace + "/" + t.servers[client].Name
	for _, e := range askOne[[]agentapi.Explanation](ctx, t.session, preferNode(t.agents, c.From)[0], query.Explain, question).body {
		switch {
		case c.Step == stepPolicy && e.Allowed && e.Ingress.Policy != "":
			return e.Ingress.Reason
		case c.Step == stepPolicy:
		case !e.Egress.Allowed:
			return e.Egress.Reason
		case !e.Ingress.Allowed:
			return e.Ingress.Reason
		}
	}
	return ""
}

// causeOf prefers a problem that the doctor of either node has found.
func (t *networkTest) causeOf(c check) (cause, fix string) {
	if c.Step != stepStart && c.Step != stepPod && slices.ContainsFunc(t.checks, func(other check) bool {
		return other.Step == stepPod && other.Result == failed && other.From == c.From && (c.To == "" || c.To == other.To)
	}) && c.Step != stepOutside {
		return "probably the same as for " + stepPod, ""
	}
	if c.Step == stepDNS && strings.HasSuffix(c.Detail, "no such host") {
		return "the DNS server answers, but does not know the test's new Service, or the pods' search list has another domain",
			"check that the DNS pods reach the API server, and that their zone is the kubelet's clusterDomain"
	}
	var problems []finding
	for _, node := range slices.Compact([]string{c.From, cmp.Or(c.To, c.From)}) {
		problems = append(problems, withLevel(t.findingsOf([]reply[query.NodeStatus]{t.statuses[node]}), query.Problem)...)
	}
	// A fault of the way to a third node explains nothing.
	problems = slices.DeleteFunc(problems, func(f finding) bool {
		names := func(node string) bool {
			return node != "" && (strings.Contains(f.Message, "node "+node+" ") || strings.Contains(f.Message, "node "+node+":"))
		}
		return (f.Topic == "peers" || f.Topic == "bgp") && (c.Step != stepPod && c.Step != stepMTU || f.Topic == "peers" && !names(c.To) && !names(c.From))
	})
	if len(problems) == 0 {
		return usualCauses[c.Step], ""
	}
	// A wrong network file or a blocked tunnel is the root of much else.
	best := slices.MaxFunc(problems, func(a, b finding) int {
		rank := func(f finding) int {
			return slices.Index([]string{"addresses", "peers", "configuration", "agent"}, f.Topic)
		}
		return rank(a) - rank(b)
	})
	return "on " + best.Nodes[0] + ", " + best.Message, best.Fix
}
