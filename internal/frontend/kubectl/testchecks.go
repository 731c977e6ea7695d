package kubectl

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/agentapi/query"
)

const (
	// reachTimeout lets new pods' routes and rules spread. kube-proxy and DNS can take longer.
	reachTimeout, serviceTimeout = 4 * time.Second, 15 * time.Second
	// denyTimeout is how long a packet that must be denied is tried.
	denyTimeout = time.Second
)

// plannedCheck is a check before its packets are sent.
type plannedCheck struct {
	check
	attempt query.Attempt
	// server is the start of the name of the pod that must answer.
	server string
}

func plan(step string, method query.Method, from, to *corev1.Pod, address string, port int32) plannedCheck {
	target := net.JoinHostPort(address, fmt.Sprint(port))
	return plannedCheck{
		check{Step: step, From: from.Spec.NodeName, To: to.Spec.NodeName, Target: target}, query.Attempt{Method: method, Target: target, Timeout: reachTimeout}, to.Name,
	}
}

// planFor returns the checks of the server at an index, as a client.
func (t *networkTest) planFor(at int) (all []plannedCheck) {
	client := t.servers[at]
	for _, other := range t.servers {
		for _, address := range other.Status.PodIPs {
			if other != client {
				all = append(all, plan(stepPod, query.TCP, client, other, address.IP, query.TestPort),
					plan(stepPod, query.UDP, client, other, address.IP, query.TestPort), plan(stepMTU, query.FullSize, client, other, address.IP, query.TestPort))
			}
		}
	}
	next := t.servers[(at+1)%len(t.servers)]
	for _, address := range next.Status.HostIPs {
		if t.hostPort != 0 && hasFamilyOf(client, address.IP) && hasFamilyOf(next, address.IP) {
			all = append(all, plan(stepHostPort, query.TCP, client, next, address.IP, t.hostPort))
		}
	}
	for _, pod := range t.sealedPods {
		for _, address := range pod.Status.PodIPs {
			if pod.Spec.NodeName == client.Spec.NodeName || pod.Spec.NodeName == next.Spec.NodeName {
				all = append(all, plan(stepPolicy, query.TCP, client, pod, address.IP, query.TestPort))
				all[len(all)-1].attempt.Timeout = denyTimeout
			}
		}
	}
	add := func(step string, method query.Method, target, server string) {
		all = append(all, plannedCheck{
			check{Step: step, From: client.Spec.NodeName, Target: target}, query.Attempt{Method: method, Target: target, Timeout: serviceTimeout}, server,
		})
	}
	for _, address := range t.service.Spec.ClusterIPs {
		if hasFamilyOf(client, address) {
			add(stepService, query.TCP, net.JoinHostPort(address, "80"), server)
			// The client is one of the Service's pods, and reaching itself says nothing of the way to another node.
			if len(t.servers) > 1 {
				all[len(all)-1].attempt.NotFrom = client.Name
			}
		}
	}
	if t.dnsService != "" {
		// The pod's search list completes it, whatever the cluster's domain is.
		add(stepDNS, query.Resolve, server+"."+t.testNamespace+".svc", "")
	}
	for _, target := range t.options.outside {
		add(stepOutside, query.Connect, target, "")
		all[len(all)-1].attempt.Timeout = reachTimeout
	}
	return all
}

func hasFamilyOf(pod *corev1.Pod, address string) bool {
	return slices.ContainsFunc(pod.Status.PodIPs, func(own corev1.PodIP) bool {
		return strings.Contains(own.IP, ":") == strings.Contains(address, ":")
	})
}

func (t *networkTest) attempt(ctx context.Context, from *corev1.Pod, attempts []query.Attempt) ([]query.Outcome, error) {
	answer, err := call[[]query.Outcome](ctx, t.api, container{from.Namespace, from.Name, testContainer}, []string{query.TestPodCommand, "send"}, attempts)
	if err == nil && len(answer.Body) != len(attempts) {
		err = fmt.Errorf("it has made %d of %d attempts", len(answer.Body), len(attempts))
	}
	return answer.Body, err
}

func (t *networkTest) send(ctx context.Context) {
	resolvers, err := t.listMetadata(ctx, services(metav1.NamespaceSystem), metav1.ListOptions{LabelSelector: "k8s-app=kube-dns"})
	switch {
	case err != nil:
		t.skip(stepDNS, "%v", err)
	case len(resolvers) == 0:
		t.skip(stepDNS, "kube-system has no Service with the label k8s-app=kube-dns")
	default:
		t.dnsService = "svc/" + metav1.NamespaceSystem + "/" + resolvers[0].Name
	}
	if len(t.options.outside) == 0 {
		t.skip(stepOutside, "no --outside address is given")
	}
	if len(t.servers) < 2 {
		t.skip(stepPod, "it needs pods on two nodes")
		t.skip(stepMTU, "it needs pods on two nodes")
	}
	// A denial proves nothing unless the pod answers where it may.
	listening := make([]bool, len(t.sealedPods))
	t.inParallel("Checking the servers", len(listening), func(i int) {
		pod := t.sealedPods[i]
		outcomes, err := t.attempt(ctx, pod, []query.Attempt{plan(stepPolicy, query.TCP, pod, pod, pod.Status.PodIP, query.TestPort).attempt})
		listening[i] = err == nil && outcomes[0].Error == ""
	})
	results := make([][]check, len(t.servers))
	t.inParallel("Sending from nodes", len(results), func(i int) {
		planned := t.planFor(i)
		attempts := make([]query.Attempt, len(planned))
		for j, one := range planned {
			attempts[j] = one.attempt
		}
		outcomes, err := t.attempt(ctx, t.servers[i], attempts)
		if err != nil {
			results[i] = []check{{Step: stepStart, Result: failed, From: t.servers[i].Spec.NodeName, Detail: "run the client: " + err.Error()}}
			return
		}
		for j, one := range planned {
			c := t.judge(one, outcomes[j])
			if c.Step == stepService && c.Result == failed &&
				slices.ContainsFunc(results[i], func(earlier check) bool { return earlier.Step == stepPod && earlier.Result == failed }) {
				c.Result, c.Detail = skipped, "its pods cannot be reached directly either"
			}
			results[i] = append(results[i], c)
		}
	})
	t.checks = append(t.checks, slices.Concat(results...)...)
	for i, c := range t.checks {
		silent := c.Step == stepPolicy && c.Result == passed &&
			!listening[slices.IndexFunc(t.sealedPods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == c.To })]
		if unreached := t.fails(stepPod, c.From, c.To); silent || c.Step == stepPolicy && c.Result == passed && unreached {
			t.checks[i].Result, t.checks[i].Detail = skipped, "what is allowed does not get through either"
		} else if c.Step == stepMTU && c.Result == failed && unreached {
			t.checks[i].Result, t.checks[i].Detail = skipped, "small packets do not get through either"
		}
	}
}

func (t *networkTest) fails(step, from, to string) bool {
	return slices.ContainsFunc(t.checks, func(c check) bool { return c.Step == step && c.Result == failed && c.From == from && c.To == to })
}

func (t *networkTest) judge(planned plannedCheck, outcome query.Outcome) check {
	c := planned.check
	switch c.Result = failed; {
	case c.Step == stepPolicy && outcome.Error == "":
		c.Detail = "a connection got through that a NetworkPolicy denies"
	case c.Step == stepPolicy:
		c.Result = passed
	case outcome.Error != "" && c.Step == stepMTU:
		c.Detail = fmt.Sprintf("a packet of %d bytes: %s", outcome.Size, outcome.Error)
	case outcome.Error != "" && c.Step == stepPod:
		c.Detail = strings.ToUpper(string(planned.attempt.Method)) + ": " + outcome.Error
	case outcome.Error != "":
		c.Detail = outcome.Error
	case !strings.HasPrefix(outcome.Server, planned.server):
		c.Detail = fmt.Sprintf("%.64q has answered in place of the test's pod", outcome.Server)
	case c.Step == stepDNS && !slices.Contains(outcome.Addresses, t.service.Spec.ClusterIP):
		c.Detail = fmt.Sprintf("the answer is %v, and the Service has %s", outcome.Addresses, t.service.Spec.ClusterIP)
	default:
		c.Result = passed
	}
	return c
}
