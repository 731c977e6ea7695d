//go:build e2e

package api

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func eachPolicedNetwork(t *testing.T, test func(*site, *policedNode)) {
	for name, network := range policedNetworks {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			test(s, s.newPolicedNode(network))
		})
	}
}

// service translates as kube-proxy does: ports 8080 and 8081 of the result lead to 80 and 81 of a pod.
func (n *policedNode) service(to *workload) policytest.End {
	n.site.Helper()
	end := policytest.End{Addresses: policytest.Addresses("10.96.0.10", "fd00:96::10")}
	for i, family := range []string{"ip", "ip6"} {
		n.Sh(`nft -f - <<-EOF
			table %[1]s proxy {
				chain services { type nat hook prerouting priority -100; %[1]s daddr %[2]s meta l4proto { tcp, udp } dnat %[1]s to th dport map { 8080 : %[3]s . 80, 8081 : %[3]s . 81 }; }
				chain hairpin { type nat hook postrouting priority 100; %[1]s saddr %[3]s %[1]s daddr %[3]s masquerade; }
			}
			EOF`, family, end.Addresses[i], to.end.Addresses[i])
	}
	return end
}

func TestPolicyOnEachNetwork(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		n.enforce()
		web, db, stranger, outside := n.launch("web"), n.launch("db"), n.launch("stranger"), s.outside(n)
		s.meet(n)
		s.probe(web.reaches(db, 80), web.misses(db, 81), stranger.misses(db, 80), db.misses(web, 80),
			n.end.Probes(db.end, 81, true), db.end.Probes(n.end, 80, false), web.end.Probes(n.end, 80, true),
			outside.Probes(db.end, 80, false), db.end.Probes(outside, 80, false), web.end.Probes(outside, 80, true))

		service := n.service(db)
		s.probe(web.end.Probes(service, 8080, true), web.end.Probes(service, 8081, false), stranger.end.Probes(service, 8080, false), db.end.Probes(service, 8081, true))
		web.must("CHECK").must("STATUS")
	})
}

func TestPolicyStopsForgedSources(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		n.enforce()
		web, db, stranger := n.launch("web"), n.launch("db"), n.launch("stranger")
		s.probe(web.reaches(db, 80), stranger.misses(db, 80))
		// The host's own check of the return path must not be what stops them.
		n.Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
		arrived := db.end.Count(80)
		stranger.Sh("ip addr add %s dev lo; ip addr add %s dev lo nodad", web.end.Addresses[0], web.end.Addresses[1])
		s.probe(policytest.End{Namespace: stranger.Namespace, Addresses: web.end.Addresses}.Probes(db.end, 80, false))
		s.equal("the datagrams that arrived", arrived(), 0)
		for _, addr := range web.end.Addresses {
			n.awaitDrop(fmt.Sprintf("forged   %s (%s) -> %s", stranger, addr, db))
		}
	})
}

func TestPolicyKeepsABridgesBroadcastsFromAnIsolatedPod(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(flannelBridge)
	s.addPolicy("db", `{"podSelector": {"matchLabels": {"app": "db"}}}`)
	n.enforce()
	web, db, open := n.launch("web"), n.launch("db"), n.launch("open")
	denied, allowed := db.end.Count(90), open.end.Count(90)
	sent := web.end.Stream(policytest.Addresses(n.subnet+"255", "224.0.0.1"), time.Millisecond, 90)()
	nettest.Eventually(t, "the pod that is not isolated to get them", func() bool { return allowed() == sent })
	s.equal("what the isolated pod got", denied(), 0)
}

// The second node keeps its rules in iptables-legacy, and drops what it forwards.
func TestPolicyOnEachBackEnd(t *testing.T) {
	for name, backend := range map[string]struct {
		netConf string
		port    uint16
	}{
		"vxlan": {dualStack(`"Type": "vxlan"`), 8472}, "host-gw": {dualStack(`"Type": "host-gw"`), 0}, "wireguard": {dualStack(`"Type": "wireguard"`), 0},
		"udp": {`{"Network": "10.244.0.0/16", "Backend": {"Type": "udp"}}`, 8285},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			a, b := s.newPolicedNodeOn(native, backend.netConf), s.newPolicedNodeOn(flannelBridge, backend.netConf)
			b.Sh("for tool in iptables-legacy ip6tables-legacy; do $tool -w -t mangle -N KUBE-IPTABLES-HINT; $tool -w -P FORWARD DROP; done")
			s.onlyWebToDB()
			a.enforce()
			s.requireIn(b.enforce().agent.Log(), "rules go to iptables-legacy")
			web1, web2, db1, db2, stranger1, stranger2 := a.launch("web1"), b.launch("web2"), a.launch("db1"), b.launch("db2"), a.launch("stranger1"), b.launch("stranger2")
			s.meet(a, b)
			a.awaitVerdict(web2, db1, "80", true)
			b.awaitVerdict(web1, db2, "80", true)
			for _, db := range []*workload{db1, db2} {
				s.probe(web1.reaches(db, 80), web2.reaches(db, 80), web1.misses(db, 81), web2.misses(db, 81),
					stranger1.misses(db, 80), stranger2.misses(db, 80), db.misses(web1, 80), db.misses(web2, 80))
			}
			if backend.port == 0 {
				return
			}
			// A pod that may send anything else.
			web1.end.Stream(b.end.Addresses[:1], 0, backend.port)()
			a.awaitDrop(fmt.Sprintf("forged   %s (%s) -> %s %d/udp", web1, web1.end.Addresses[0], b.V4, backend.port))
			a.awaitVerdict(web1, b.V4, fmt.Sprint(backend.port, "/udp"), false)
			a.awaitVerdict(web1, b.V4, fmt.Sprint(backend.port, "/tcp"), true)
		})
	}
}

// relabel gives an object just those of the dice's labels.
func relabel(path string, wanted policy.Labels) {
	change := object{}
	for _, key := range policytest.Keys {
		if value, has := wanted[key]; has {
			change[key] = value
		} else {
			change[key] = nil
		}
	}
	must(server.Patch(path, object{"metadata": object{"labels": change}}))
}

func TestPolicyModelExplainAndKernelAgree(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	collections := map[policy.Kind]string{policytest.ClusterKind: clusterPolicies}
	for _, kind := range []policy.Kind{policytest.AdminKind, policytest.BaselineKind} {
		collections[kind] = s.definePolicyKind(kind, "v1alpha1")
	}
	nodes, described := []*policedNode{s.newPolicedNode(native), s.newPolicedNode(flannelBridge)}, map[string]*policy.Node{}
	markers, dice := s.namespace, policytest.NewDice(1, newNamespace(), newNamespace())
	for _, n := range nodes {
		described[n.name] = &policy.Node{Labels: dice.Labels(), Addresses: n.end.Addresses}
		relabel("/api/v1/nodes/"+n.name, described[n.name].Labels)
		must(server.Patch("/api/v1/nodes/"+n.name+"/status", object{"status": object{"addresses": []object{
			{"type": "InternalIP", "address": n.V4}, {"type": "InternalIP", "address": n.V6}, {"type": "Hostname", "address": n.name},
		}}}))
		n.enforce()
	}
	// A pod's start makes its node read the cluster-wide policies.
	catchUp := func() {
		for _, n := range nodes {
			n.declare(unique("pod"), nil).attach().must("DEL")
		}
	}
	outside := s.outside(nodes...)
	dice.Addresses = slices.Concat(outside.Addresses, nodes[0].end.Addresses, nodes[1].end.Addresses)
	var pods []*policy.Pod
	var workloads []*workload
	for i := range 4 {
		n, named := nodes[i/2], dice.NamedPorts()
		var ports []object
		for _, port := range named {
			ports = append(ports, object{"name": port.Name, "containerPort": port.Number, "protocol": strings.ToUpper(string(port.Protocol))})
		}
		s.namespace = dice.Namespaces[i%2]
		w := n.declare(unique("pod"), nil, ports...).attach().report()
		pods = append(pods, &policy.Pod{Pod: ledger.Pod{Namespace: w.namespace, Name: w.name}, Addresses: w.end.Addresses, NodeAddresses: n.end.Addresses, Ports: named})
		workloads, dice.Addresses = append(workloads, w), append(dice.Addresses, w.end.Addresses...)
	}
	s.namespace = markers
	settle := s.newMarkers(nodes)
	s.meet(nodes...)

	for round := range 3 {
		world := dice.World(pods)
		world.Nodes, world.ClusterPolicies = described, nil
		for _, collection := range collections {
			must(server.Delete(collection))
		}
		catchUp()
		for name, labels := range world.Namespaces {
			relabel("/api/v1/namespaces/"+name, labels)
			must(server.Delete(policiesOf(name)))
		}
		for _, pod := range world.Pods {
			relabel("/api/v1/namespaces/"+pod.Namespace+"/pods/"+pod.Name, pod.Labels)
		}
		for _, p := range world.Policies {
			must(server.Create(policiesOf(p.Namespace), object{"metadata": object{"name": p.Name, "annotations": policytest.Annotations(p.Trial)}, "spec": p.Spec}))
		}
		settle(round)
		// These come last, since they can select the markers.
		for i, kind := range []policy.Kind{policytest.BaselineKind, policytest.AdminKind, policytest.ClusterKind, policytest.ClusterKind} {
			p := dice.ClusterPolicy(kind, fmt.Sprint("wide", i))
			createClusterPolicy(collections[kind], kind, object{"name": p.Name, "annotations": policytest.Annotations(p.Trial)}, p.Spec)
			world.ClusterPolicies = append(world.ClusterPolicies, p)
		}
		catchUp()
		var probes []policytest.Probe
		for i, w := range workloads {
			own := nodes[i/2].end
			probes = slices.Concat(probes, world.Probes(w.end, own), world.Probes(own, w.end), world.Probes(w.end, outside), world.Probes(outside, w.end))
			for _, other := range workloads {
				probes = append(probes, world.Probes(w.end, other.end)...)
			}
		}
		s.probe(probes)
		nodes[round%2].requireExplanations(probes, workloads)
	}
}

// newMarkers returns what waits until the nodes have heard all that was written. It changes
// one more pod, namespace and policy, and a connection is allowed only once all three are known.
func (s *site) newMarkers(nodes []*policedNode) (settle func(round int)) {
	marker := nodes[0].launch("marker")
	s.addPolicy("marker", `{}`)
	other := nodes[0].launch("other")
	// A node that has not heard of the policy allows all.
	for _, n := range nodes {
		n.awaitVerdict(marker, other, "1", false)
	}
	return func(round int) {
		now := labels{"round": fmt.Sprint(round)}
		must(server.Patch(marker.path(), object{"metadata": object{"labels": now}}))
		must(server.Patch("/api/v1/namespaces/"+s.namespace, object{"metadata": object{"labels": now}}))
		must(server.Patch(policiesOf(s.namespace)+"/marker", object{"spec": object{"ingress": []object{{
			"from": []object{{"podSelector": object{"matchLabels": now}, "namespaceSelector": object{"matchLabels": now}}}, "ports": []object{{"port": 1 + round}},
		}}}}))
		for _, n := range nodes {
			n.awaitVerdict(marker, other, fmt.Sprint(1+round), true)
		}
	}
}

// requireExplanations asks by name where there is one, which answers for both families.
func (n *policedNode) requireExplanations(probes []policytest.Probe, workloads []*workload) {
	n.site.Helper()
	word := func(addr netip.Addr) string {
		if i := slices.IndexFunc(workloads, func(w *workload) bool { return slices.Contains(w.end.Addresses, addr) }); i >= 0 {
			return workloads[i].String()
		}
		return addr.String()
	}
	said := map[policytest.Flow]bool{}
	for _, probe := range probes {
		if _, known := said[probe.Flow]; !known {
			all, err := n.explain(word(probe.From), word(probe.To), fmt.Sprintf("%d/%s", probe.Port, probe.Protocol))
			must(err)
			for _, e := range all {
				said[policytest.Flow{From: e.From.Address, To: e.To.Address, Protocol: e.Protocol, Port: e.Port}] = e.Allowed
			}
		}
		if allowed, known := said[probe.Flow]; !known || allowed != probe.Allowed {
			n.site.Fatalf("%s: the model says allowed = %t, and explain %t (it has answered: %t)", probe.Flow, probe.Allowed, allowed, known)
		}
	}
}
