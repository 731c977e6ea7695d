//go:build e2e

package api

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// startDNS runs dnsmasq in a pod. api.example.test leads by a CNAME record to a server's addresses among 150 others, and each
// further server has the name site1.example.test, and so on.
func (w *workload) startDNS(api policytest.End, others ...policytest.End) {
	hosts := ""
	for i := range 150 {
		hosts += fmt.Sprintf("198.18.0.%d edge.cdn.test\n", 1+i)
	}
	for i, server := range append([]policytest.End{api}, others...) {
		for _, addr := range server.Addresses {
			hosts += fmt.Sprintln(addr, []string{"edge.cdn.test", fmt.Sprintf("site%d.example.test", i)}[min(i, 1)])
		}
	}
	w.WriteFile("/run/hosts", hosts)
	w.Start(nil, "/usr/sbin/dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--addn-hosts=/run/hosts",
		"--local=/test/", "--local-ttl=0", "--cname=api.example.test,edge.cdn.test")
	nettest.Eventually(w.node.site, "dnsmasq to answer", func() bool {
		given, _ := policytest.End{Namespace: w.node.Namespace}.LookUpWithin(time.Second, "tcp", w.end.Addresses[0], "site1.example.test")
		return len(given) > 0
	})
}

// serveClusterDNS creates the cluster's DNS Service, does kube-proxy's part on a node, and returns the Service's address.
func (n *policedNode) serveClusterDNS(endpoint *workload) netip.Addr {
	const services = "/api/v1/namespaces/kube-system/services"
	must(server.Create(services, object{
		"metadata": object{"name": "rke2-coredns", "labels": labels{"k8s-app": "kube-dns"}},
		"spec":     object{"ports": []object{{"port": 53, "protocol": "UDP"}}},
	}))
	n.site.Cleanup(func() { must(server.Delete(services + "/rke2-coredns")) })
	var service struct {
		Spec struct{ ClusterIP netip.Addr }
	}
	must(server.Get(services+"/rke2-coredns", &service))
	n.Sh("iptables -t nat -A PREROUTING -d %s -j DNAT --to-destination %s", service.Spec.ClusterIP, endpoint.end.Addresses[0])
	return service.Spec.ClusterIP
}

func TestPolicyByDomainName(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	n := s.newPolicedNode(native).enforce("--policy-dns-min-ttl=1h")
	// Only a pod of kube-system can answer for the cluster's resolver.
	system := &policedNode{node: new(*n.node)}
	system.site = &site{T: t, namespace: policy.DNSNamespace}
	dns := system.launch(unique("dns"))
	t.Cleanup(func() { must(server.Delete(dns.path() + "?gracePeriodSeconds=0")) })
	web, neighbour, first, second := n.launch("web"), n.launch("web2"), n.launch("site1"), n.launch("site2")
	outside := s.outside(n)
	s.meet(n)
	dns.startDNS(outside, first.end, second.end)
	allow := func(domains ...string) object {
		spec := policytest.AllowDomains("", domains...).Spec
		spec.Subject = source.PodSet{Pods: &source.NamespacedPods{PodSelector: policy.Selector{MatchLabels: labels{"app": "web"}}}}
		return object{"spec": spec}
	}
	createClusterPolicy(clusterPolicies, policytest.ClusterKind, object{"name": "names", "annotations": policytest.Annotations(true)},
		allow("API.example.test.")["spec"])

	// With no resolver to trust, the node says so and stays ready.
	nettest.Eventually(t, "the doctor to tell", func() bool { return strings.Contains(n.Cleat("doctor || true"), "--policy-dns-resolver") })
	resolver := n.serveClusterDNS(dns)
	nettest.Eventually(t, "the resolver", func() bool {
		return strings.Contains(n.Sh("nft list set inet cleat_policy dns_resolvers4"), resolver.String())
	})
	lookUp := func(w *workload, protocol, name string) []netip.Addr {
		t.Helper()
		given, err := w.end.LookUp(protocol, resolver, name)
		must(err)
		return given
	}
	s.requireIn(n.Cleat(fmt.Sprintf("explain %s api.example.test 80", web)), "-> api.example.test 80/tcp", "has no current answer")

	// A trial records the names, so that nothing is lost when it is enforced.
	s.equal("the addresses", len(lookUp(web, "tcp", "Api.Example.Test")), 152)
	lookUp(web, "udp", "site1.example.test")
	s.probe(web.end.Probes(outside, 80, true), web.reaches(first, 80))
	n.awaitDrop(fmt.Sprintf("-> site1.example.test (%s, %s) 80/tcp, denied by ClusterNetworkPolicy/names, rule 3 (trial", first, first.end.Addresses[0]))
	s.equal("a report of the allowed name", strings.Contains(n.Cleat("drops"), nettest.LANV4), false)
	must(server.Patch(clusterPolicies+"/names", object{"metadata": object{"annotations": policytest.Annotations(false)}}))
	n.awaitVerdict(web, "site1.example.test", "80", false)
	s.probe(web.end.Probes(outside, 80, true), web.misses(first, 80), neighbour.end.Probes(outside, 80, false))
	all, err := n.explain(web, "api.example.test", "80")
	must(err)
	s.equal("the explanations", fmt.Sprint(len(all), all[0].To, all[0].Egress.Rule), "152 api.example.test ("+nettest.LANV4+") 2")

	must(server.Patch(clusterPolicies+"/names", allow("*.example.test")))
	n.awaitVerdict(web, "site1.example.test", "80", true)
	s.probe(web.reaches(first, 80), web.misses(second, 80))

	// DNS works while the agent is frozen, and once it is dead.
	n.agent.Signal(syscall.SIGSTOP)
	nettest.Eventually(t, "an answer with a frozen agent", func() bool {
		_, err := web.end.LookUpWithin(300*time.Millisecond, "udp", resolver, "site1.example.test")
		return err == nil
	})
	n.agent.Kill()
	lookUp(web, "udp", "site2.example.test")
	s.probe(web.reaches(first, 80), web.misses(second, 80))

	// The next agent trusts the node's cache and a named resolver too.
	cache := netip.MustParseAddr("169.254.20.10")
	n.Sh(`ip link add nodelocaldns type bridge; ip addr add %[1]s/32 dev nodelocaldns
		iptables -t nat -A PREROUTING -d %[1]s -j DNAT --to-destination %s`, cache, dns.end.Addresses[0])
	n.enforce("--policy-dns-resolver=" + dns.end.Addresses[1].String())
	for i, addr := range []netip.Addr{cache, dns.end.Addresses[1]} {
		_, err := neighbour.end.LookUp("udp", addr, fmt.Sprintf("site%d.example.test", 1+i))
		must(err)
	}
	learned := slices.Concat(web.reaches(first, 80), web.misses(second, 80), neighbour.reaches(first, 80), neighbour.reaches(second, 80))
	s.probe(learned)
	s.equal("the repairs", n.agent.Metric(`cleat_repairs_total{part="policy"}`) > 0, false)
	n.Sh("nft delete table inet cleat_policy")
	nettest.Eventually(t, "the repair", func() bool { return n.agent.Metric(`cleat_repairs_total{part="policy"}`) > 0 })
	s.probe(learned)
	lookUp(web, "udp", "site2.example.test")
	s.probe(web.reaches(second, 80))
	s.equal("the pods", n.agent.Metric("cleat_policy_dns_pods"), 2.0)

	n.agent.Stop()
	n.Env = append(n.Env, "CLEAT_WITHOUT=nfqueue")
	n.enforce()
	nettest.Eventually(t, "the doctor to tell", func() bool { return strings.Contains(n.Cleat("doctor || true"), "cannot queue packets") })
	lookUp(neighbour, "tcp", "api.example.test")
	s.probe(neighbour.end.Probes(outside, 80, false))
}
