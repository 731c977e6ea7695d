package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

const (
	dnsLookups     = 2000
	dnsDelayTarget = 2 * time.Millisecond
	dnsRate        = 5000
	dnsFlood       = 10 * time.Second
)

// dnsNode is a node with a resolver behind the cluster's DNS Service, and some pods that ask it.
type dnsNode struct {
	*policyNode
	service netip.Addr
}

// numberedZone answers for "7.example.com" with the seventh address of a range.
func numberedZone(name string) []dnsmessage.Resource {
	label, _, _ := strings.Cut(name, ".")
	n, _ := strconv.Atoi(label)
	return []dnsmessage.Resource{policytest.AddressRecord(name, netip.AddrFrom4([4]byte{100, 64 + byte(n>>16), byte(n >> 8), byte(n)}), 300)}
}

// asker is a pod's socket to the resolver. With fresh, each of its questions has a new name and a new address.
type asker struct {
	*net.UDPConn
	fresh bool
	asked int
	times samples
}

func (a *asker) ask() error {
	if a.fresh {
		a.asked++
	}
	_, err := a.Write(policytest.Query(fmt.Sprint(a.asked, ".example.com"), kernel.IPv4))
	return err
}

func (a *asker) timeLookup() error {
	started := time.Now()
	if err := errors.Join(a.SetDeadline(started.Add(timeout)), a.ask()); err != nil {
		return err
	}
	_, err := a.Read(make([]byte, 512))
	a.times = append(a.times, time.Since(started))
	return err
}

// flood asks at a fixed rate without waiting for the answers, and returns how many never came.
func (a *asker) flood() (lost int, err error) {
	const total = dnsRate * int(dnsFlood/time.Second)
	var answers atomic.Int64
	read, started := make(chan struct{}), time.Now()
	err = errors.Join(a.SetReadBuffer(4<<20), a.SetDeadline(started.Add(dnsFlood+5*time.Second)))
	go func() {
		defer close(read)
		for buffer := make([]byte, 512); answers.Load() < int64(total); answers.Add(1) {
			if _, err := a.Read(buffer); err != nil {
				return
			}
		}
	}()
	for i := 0; i < total && err == nil; i++ {
		time.Sleep(time.Until(started.Add(time.Duration(i) * time.Second / dnsRate)))
		err = a.ask()
	}
	<-read
	return total - int(answers.Load()), err
}

// launch starts a pod of a workload, and returns it with its address.
func (n dnsNode) launch(w workload, replica int) (policytest.End, error) {
	s, err := n.schedule(w, replica)
	if err == nil {
		err = n.run(add, s, untimed)
	}
	if err != nil {
		return policytest.End{}, err
	}
	address, err := s.addressGiven()
	return policytest.End{Namespace: s.Namespace, Addresses: []netip.Addr{address}}, err
}

func (n dnsNode) newAsker(t nettest.TB, app, replica int, fresh bool) (*asker, error) {
	pod, err := n.launch(workload{app: app}, replica)
	if err != nil {
		return nil, err
	}
	a := &asker{fresh: fresh}
	err = pod.Do(func() (err error) {
		a.UDPConn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(n.service, 53)))
		return err
	})
	if err == nil {
		t.Cleanup(func() { _ = a.Close() })
	}
	return a, err
}

// The apps of the pods.
const resolverApp, plainApp, namesApp = 0, 1, 2

func startDNSNodes(t *nettest.Program, installed, apiServer string) (nodes [2]dnsNode, _ error) {
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	cluster, err := startKubernetes(t, lan, apiServer)
	if err != nil {
		return nodes, err
	}
	const services = "/api/v1/namespaces/kube-system/services"
	var service struct {
		Spec struct{ ClusterIP netip.Addr }
	}
	spec := policytest.AllowDomains("", "*.example.com").Spec
	spec.Subject = source.PodSet{Pods: &source.NamespacedPods{PodSelector: policy.Selector{MatchLabels: policy.Labels{"app": appName(namesApp)}}}}
	if err := errors.Join(installClusterPolicies(t, cluster.server),
		cluster.server.Create(clusterPoliciesPath, object{
			"apiVersion": "policy.networking.k8s.io/v1beta1", "kind": "ClusterNetworkPolicy", "metadata": object{"name": "names"}, "spec": spec,
		}),
		cluster.server.Create("/api/v1/namespaces", object{"metadata": object{"name": workload{}.namespaceName()}}),
		cluster.server.Create(services, object{
			"metadata": object{"name": "kube-dns", "labels": object{"k8s-app": "kube-dns"}}, "spec": object{"ports": []object{{"port": 53}}},
		}),
		cluster.server.Get(services+"/kube-dns", &service)); err != nil {
		return nodes, fmt.Errorf("make the cluster: %w", err)
	}
	for i, name := range []string{policed: "names", plain: "plain"} {
		n, err := cluster.joinPolicyNode(lan, installed, name, i, []string{"--network-policy"})
		if err != nil {
			return nodes, err
		}
		nodes[i] = dnsNode{n, service.Spec.ClusterIP}
		resolver, err := nodes[i].launch(workload{dnsNamespace, resolverApp}, i)
		if err != nil {
			return nodes, err
		}
		policytest.Zone(numberedZone).Serve(t, resolver)
		n.Sh(`nft 'add table ip proxy; add chain ip proxy in { type nat hook prerouting priority dstnat; }
			add rule ip proxy in ip daddr %s dnat to %s'`, service.Spec.ClusterIP, resolver.Addresses[0])
	}
	return nodes, nil
}

// measureDNS times the lookups of pods with and without a rule that has domain names.
func measureDNS(t *nettest.Program, opts options, installed string) (string, error) {
	apiServer, err := findAPIServer()
	if err != nil || apiServer == "" {
		return "**Without -apiserver, egress by DNS name is left out of this run.**", err
	}
	nettest.AgentProgram = opts.cleatd()
	nodes, err := startDNSNodes(t, installed, apiServer)
	if err != nil {
		return "", err
	}
	n := nodes[policed]
	elsewhere, elsewhereErr := nodes[plain].newAsker(t, plainApp, 0, false)
	beside, besideErr := n.newAsker(t, plainApp, 1, false)
	known, knownErr := n.newAsker(t, namesApp, 0, false)
	fresh, freshErr := n.newAsker(t, namesApp, 1, true)
	if err := errors.Join(elsewhereErr, besideErr, knownErr, freshErr); err != nil {
		return "", err
	}
	log.Print("dns: timing")
	askers, order := []*asker{elsewhere, beside, known, fresh}, rand.New(rand.NewPCG(1, 1))
	for range dnsLookups {
		for _, i := range order.Perm(len(askers)) {
			time.Sleep(200 * time.Microsecond)
			if err := askers[i].timeLookup(); err != nil {
				return "", fmt.Errorf("a lookup: %w", err)
			}
		}
	}
	const answers = "cleat_policy_dns_answers_total"
	if read := n.agent.Metric(answers); read != 2*dnsLookups {
		return "", fmt.Errorf("the agent has read %.0f answers, and the pods with a rule have had %d", read, 2*dnsLookups)
	}
	rows := [][]string{dnsDelay("a known address", known, elsewhere), dnsDelay("a new address", fresh, elsewhere)}
	for _, a := range []*asker{known, fresh} {
		what := map[bool]string{false: "known", true: "new"}[a.fresh]
		recorded := n.agent.Metric(answers)
		before, beforeErr := processorTime(n.agent.PID())
		lost, err := a.flood()
		after, afterErr := processorTime(n.agent.PID())
		if err := errors.Join(beforeErr, err, afterErr); err != nil {
			return "", err
		}
		rows = append(rows, []string{
			fmt.Sprintf("Answers lost at %d a second, with %s addresses", dnsRate, what), fmt.Sprintf("%d (none: %s)", lost, verdict(lost == 0)),
			fmt.Sprintf("%.0f recorded; the agent takes %.0f%% of a core", n.agent.Metric(answers)-recorded, 100*(after-before).Seconds()/dnsFlood.Seconds()),
		})
	}
	rows = append(rows, []string{
		"Delay for a pod with no such rule, ms", fmt.Sprintf("%.3f", milliseconds(beside.times.median()-elsewhere.times.median())),
		fmt.Sprintf("%.3f against %.3f; none of its packets goes to the agent", milliseconds(beside.times.median()), milliseconds(elsewhere.times.median())),
	})
	return fmt.Sprintf("Egress by DNS name, with a resolver on the pods' node behind a Service. A delay is the median of %d whole lookups over UDP, "+
		"less that on a node where no pod has a rule with domain names. So it includes the question's delay. One pod sends each flood, for %s.\n\n%s",
		dnsLookups, dnsFlood, table([]string{"Measure", "Result", "Detail"}, rows)), nil
}

func dnsDelay(what string, held, unheld *asker) []string {
	delay := held.times.median() - unheld.times.median()
	return []string{
		"Delay of an answer with " + what + ", ms",
		fmt.Sprintf("%.3f (under %.0f: %s)", milliseconds(delay), milliseconds(dnsDelayTarget), verdict(delay < dnsDelayTarget)),
		fmt.Sprintf("The lookup's 95th percentile: %.3f against %.3f", milliseconds(held.times.p95()), milliseconds(unheld.times.p95())),
	}
}
