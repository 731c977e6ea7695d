//go:build e2e

package calico

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// explain returns the node's first answer, or nil if it has none.
func (n *node) explain(args string) *agentapi.Explanation {
	out, _ := n.Try(fmt.Sprintf("exec %s/cleat explain --json %s", n.BinDir, args))
	var all []*agentapi.Explanation
	_ = json.NewDecoder(strings.NewReader(out)).Decode(&all)
	return append(all, nil)[0]
}

// awaitIngress waits until the pod's node judges its port 80 for a reason, and then requires packets to fare the same.
func (p *pod) awaitIngress(from *nettest.Namespace, source string, allowed bool, reason string) {
	c, to := p.node.cluster, p.Result.Addr(0)
	c.Helper()
	var last *agentapi.Explanation
	defer func() {
		if c.Failed() {
			c.Logf("the last explanation was %+v", last)
		}
	}()
	nettest.Eventually(c, fmt.Sprintf("%s is allowed = %t by %q", source, allowed, reason), func() bool {
		last = p.node.explain(source + " " + to + " 80")
		return last != nil && last.Allowed == allowed && strings.Contains(last.Ingress.Reason, reason)
	})
	client, server := policytest.End{Namespace: from, Addresses: policytest.Addresses(source)},
		policytest.End{Addresses: policytest.Addresses(to)}
	must(policytest.Send(client.Probes(server, 80, allowed)))
}

func (c *cluster) awaitEvent(kind, name, text string) {
	c.Helper()
	nettest.Eventually(c, fmt.Sprintf("an event of the %s %s says %q", kind, name, text), func() bool {
		var events struct{ Items []struct{ Message string } }
		must(server.Get("/api/v1/events?fieldSelector=involvedObject.kind="+kind+",involvedObject.name="+name, &events))
		return strings.Contains(fmt.Sprint(events.Items), text)
	})
}

func TestPolicy(t *testing.T) {
	c := newCluster(t)
	c.create("IPPool", "pods", `{"cidr": "10.40.0.0/16", "vxlanMode": "Always"}`)
	// This pool only spares the LAN from masquerade, so an address there is no pod in doubt.
	c.create("IPPool", "lan", fmt.Sprintf(`{"cidr": "%s/32", "blockSize": 32, "disabled": true}`, nettest.LANV4))
	here, there := c.newNode(nil), c.newNode(nil)
	// kubeadm gives each node a podCIDR, which says nothing of where Calico's addresses are.
	must(server.Patch(here.path(), object{"spec": object{"podCIDR": "10.40.0.0/16"}}))
	must(server.Patch(there.path(), object{"spec": object{"podCIDR": "10.41.0.0/16"}}))
	here.launch()
	there.launch().await()
	here.await()
	db := here.newPod(object{"labels": labels{"app": "db"}}).run()
	web := there.newPod(object{"labels": labels{"app": "web"}}).run()
	web.awaitPath(db)
	lan.Sh("ip route add %s via %s", db.Result.Addr(0), here.V4)
	fromWeb := func(allowed bool, reason string) {
		t.Helper()
		db.awaitIngress(web.Namespace, web.Result.Addr(0), allowed, reason)
	}
	fromOutside := func(allowed bool, reason string) {
		t.Helper()
		db.awaitIngress(lan.Namespace, nettest.LANV4, allowed, reason)
	}
	ingress := func(rules string) string { return `{"ingress": [` + rules + `]}` }
	inNamespace := func(group, resource string) string { return group + "/namespaces/" + c.namespace + "/" + resource }

	t.Log("Kubernetes' policies are in the default tier at order 1000, and see Calico's labels.")
	must(server.Create(inNamespace("/apis/networking.k8s.io/v1", "networkpolicies"), object{"metadata": object{"name": "own"},
		"spec": json.RawMessage(`{"podSelector": {"matchLabels": {"app": "db"}},
			"ingress": [{"from": [{"namespaceSelector": {"matchLabels": {"projectcalico.org/name": "` + c.namespace + `"}}}]}]}`)}))
	fromWeb(true, c.namespace+"/own, ingress rule 1")
	local := c.create("NetworkPolicy", "default.local", `{"order": 999, "selector": "app == 'db'", "types": ["Ingress"],
		"ingress": [{"action": "Log"}, {"action": "Deny", "source": {"selector": "app == 'web'"}}]}`)
	t.Cleanup(func() { _ = server.Delete(local) })
	fromWeb(false, "NetworkPolicy.projectcalico.org/"+c.namespace+"/default.local, ingress rule 2")
	nettest.Eventually(t, "the Log rule's line", func() bool {
		return strings.Contains(here.agent.Log(), "ingress rule 1 of NetworkPolicy.projectcalico.org/"+c.namespace+"/default.local")
	})
	fromOutside(false, "no ingress rule")

	t.Log("Between equals, the order is that of the release of Calico that the cluster has run.")
	tie := c.create("GlobalNetworkPolicy", "default.tie", `{"order": 999, "selector": "app == 'db'", "types": ["Ingress"],
		"ingress": [{"action": "Allow"}]}`)
	fromOutside(true, "default.tie, ingress rule 1")
	fromWeb(false, "default.local, ingress rule 2")
	information := c.create("ClusterInformation", "default", `{"calicoVersion": "v3.30.2", "datastoreReady": true}`)
	fromWeb(true, "default.tie, ingress rule 1")
	must(server.Delete(information))
	fromWeb(false, "default.local, ingress rule 2")
	must(server.Delete(tie))

	t.Log("A policy's tier comes last until its object exists, and then moves with it.")
	guard := c.create("GlobalNetworkPolicy", "guard.first", `{"tier": "guard", "namespaceSelector": "all()", "types": ["Ingress"],
		"ingress": [{"action": "Allow", "source": {"serviceAccounts": {"selector": "trusted == 'yes'"}}},
			{"action": "Allow", "source": {"namespaceSelector": "global()", "selector": "role == 'office'"}},
			{"action": "Deny", "protocol": "ICMP", "icmp": {"type": 13}},
			{"action": "Deny", "protocol": "TCP", "source": {"ports": [7]}}]}`)
	c.awaitEvent("GlobalNetworkPolicy", "guard.first", `there is no Tier "guard"`)
	tier := c.create("Tier", "guard", `{"order": 100}`)
	fromWeb(false, "no ingress rule of GlobalNetworkPolicy/guard.first")
	for args, rule := range map[string]int{"icmp/13": 3, "icmp": 0, "ip/47": 0, "80 --source-port 7": 4} {
		if e := here.explain(web.Result.Addr(0) + " " + db.Result.Addr(0) + " " + args); e == nil || e.Ingress.Rule != rule {
			t.Errorf("%s: got %+v, want the rule %d", args, e, rule)
		}
	}
	for _, bad := range []string{"icmp/256", "icmp/8/0/0", "ip/0", "ip/6"} {
		expect.Contains(t, here.Cleat("explain 192.0.2.1 192.0.2.2 "+bad+" 2>&1 || true"), `"`+bad+`"`)
	}
	c.change(tier, `{"defaultAction": "Pass"}`)
	fromWeb(false, "default.local, ingress rule 2")

	t.Log("Pods inherit their account's labels, and a set has those that Calico's API keeps in an annotation.")
	accounts := inNamespace("/api/v1", "serviceaccounts")
	must(server.Create(accounts, object{"metadata": object{"name": "robot"}}))
	robot := there.newPodWith(nil, object{"serviceAccountName": "robot"}).run()
	db.awaitIngress(robot.Namespace, robot.Result.Addr(0), true, "/own, ingress rule 1")
	must(server.Patch(accounts+"/robot", object{"metadata": object{"labels": labels{"trusted": "yes"}}}))
	db.awaitIngress(robot.Namespace, robot.Result.Addr(0), true, "guard.first, ingress rule 1")
	office := c.create("GlobalNetworkSet", "office", `{"nets": ["`+nettest.LANV4+`/32"]}`)
	must(server.Patch(office, object{"metadata": object{"annotations": labels{"projectcalico.org/metadata": `{"labels": {"role": "office"}}`}}}))
	fromOutside(true, "guard.first, ingress rule 2")
	c.change(office, `{"nets": []}`)
	fromOutside(false, "no ingress rule")

	t.Log("A rule can name a Service. Another node comes from its tunnel's address, which is no pod in doubt.")
	c.change(guard, ingress(`{"action": "Allow", "source": {"services": {"namespace": "`+c.namespace+`", "name": "web"}}},
		{"action": "Deny", "source": {"selector": "all()"}}, {"action": "Allow"}`))
	fromWeb(false, "guard.first, ingress rule 2")
	fromOutside(true, "guard.first, ingress rule 3")
	db.awaitIngress(there.Namespace, there.annotation("IPv4VXLANTunnelAddr"), true, "guard.first, ingress rule 3")
	must(server.Create(inNamespace("/apis/discovery.k8s.io/v1", "endpointslices"), object{
		"metadata": object{"name": "web-1", "labels": labels{"kubernetes.io/service-name": "web"}}, "addressType": "IPv4",
		"endpoints": []object{{"addresses": []string{web.Result.Addr(0)}}},
	}))
	fromWeb(true, "guard.first, ingress rule 1")

	t.Log("A staged policy only reports, and an http rule fails closed.")
	c.create("StagedGlobalNetworkPolicy", "guard.next",
		`{"tier": "guard", "order": 1, "types": ["Ingress"], "ingress": [{"action": "Deny"}]}`)
	nettest.Eventually(t, "the staged policy is on trial", func() bool {
		e := here.explain(web.Result.Addr(0) + " " + db.Result.Addr(0) + " 80")
		return e != nil && e.Ingress.Trial != nil
	})
	fromWeb(true, "guard.first, ingress rule 1")
	nettest.Eventually(t, "the trial's report", func() bool {
		return strings.Contains(here.Cleat("drops"), "denied by StagedGlobalNetworkPolicy/guard.next, rule 1 (trial")
	})
	c.change(guard, ingress(`{"action": "Allow", "http": {"methods": ["GET"]}}`))
	fromWeb(false, "default.local, ingress rule 2")
	c.awaitEvent("GlobalNetworkPolicy", "guard.first", "ingress rule 1: http needs a proxy")
	report, err := here.Try(fmt.Sprintf("NODE_NAME= %s --preflight --calico --kubeconfig-file=%s", nettest.AgentProgram, server.Kubeconfig))
	if expect.Contains(t, report, "GlobalNetworkPolicy guard.first", "http needs a proxy"); err == nil {
		t.Error("the preflight has let an http rule pass")
	}

	t.Log("A new block reloads nothing, and a pod of Calico's plugin can send neither from another address nor into the tunnel.")
	const wholeLoads, forged = `cleat_policy_write_duration_seconds_count{kind="whole"}`,
		`cleat_policy_denied_packets_total{reason="forged"}`
	loads, old := here.agent.Metric(wholeLoads), here.madeByCalico("10.40.250.7")
	old.Sh("ip address add %s/32 dev eth0; ip route add default dev eth0; ip neighbour add %s lladdr ee:ee:ee:ee:ee:ee dev eth0",
		web.Result.Addr(0), there.V4)
	sendsForged := func(what, source string, port int) {
		before := here.agent.Metric(forged)
		nettest.Eventually(t, what+" is dropped", func() bool {
			old.Must(func() error { return sendDatagram(source, there.V4, port) })
			return here.agent.Metric(forged) > before
		})
	}
	sendsForged("VXLAN", "10.40.250.7", 4789)
	sendsForged("another pod's address", web.Result.Addr(0), 80)
	if now := here.agent.Metric(wholeLoads); now != loads {
		t.Errorf("the tables were loaded %v times more", now-loads)
	}
}

func sendDatagram(from, to string, port int) error {
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: net.ParseIP(from)}, &net.UDPAddr{IP: net.ParseIP(to), Port: port})
	if err == nil {
		_, err = conn.Write([]byte("?"))
		err = errors.Join(err, conn.Close())
	}
	return err
}
