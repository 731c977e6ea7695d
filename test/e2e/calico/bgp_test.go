//go:build e2e

package calico

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// allowSecrets gives the agents the rights that the chart's calico.bgp.secrets does.
func (c *cluster) allowSecrets(names ...string) {
	rbac := "/apis/rbac.authorization.k8s.io/v1/namespaces/" + c.namespace
	must(server.Create(rbac+"/roles", object{"metadata": object{"name": "bgp"}, "rules": []object{{
		"apiGroups": []string{""}, "resources": []string{"secrets"}, "resourceNames": names, "verbs": []string{"get", "list", "watch"},
	}}}))
	must(server.Create(rbac+"/rolebindings", object{
		"metadata": object{"name": "bgp"}, "roleRef": object{"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "bgp"},
		"subjects": []object{{"kind": "ServiceAccount", "name": "cleat", "namespace": "kube-system"}},
	}))
}

func passwordIn(secret, key string) string {
	return fmt.Sprintf(`{"secretKeyRef": {"name": %q, "key": %q}}`, secret, key)
}

const fromBGP = "proto 204 metric 1025"

// TestBGPMesh has Cleat's nodes in a mesh with Calico's BIRD, and one of them peer with a top-of-rack router.
func TestBGPMesh(t *testing.T) {
	c := newCluster(t)
	c.createRoutedPools()
	secrets := "--bgp-secret-namespace=" + c.namespace
	c.allowSecrets("bgp", "missing")
	must(server.Create("/api/v1/namespaces/"+c.namespace+"/secrets", object{
		"metadata": object{"name": "bgp"}, "stringData": labels{"mesh": "one", "rack": "two"},
	}))
	c.create("BGPConfiguration", "default", `{"nodeMeshPassword": `+passwordIn("bgp", "mesh")+`,
		"serviceClusterIPs": [{"cidr": "10.96.0.0/12"}], "serviceExternalIPs": [{"cidr": "203.0.113.0/25"}],
		"communities": [{"name": "pods", "value": "64512:1:2"}],
		"prefixAdvertisements": [{"cidr": "10.10.0.0/16", "communities": ["pods", "64512:7"]}]}`)

	// The node "switched" starts with BIRD and "old" keeps it. "steady" has the sessions that fail.
	old, switched, border, steady, rack := c.newNode(nil), c.newNode(nil), c.newNode(nil), c.newNode(nil), lan.Join(nettest.Plugins)
	peer := func(name string, n *node, addr string, as int, more string) {
		c.create("BGPPeer", name, fmt.Sprintf(`{"node": %q, "peerIP": %q, "asNumber": %d %s}`, n.name, addr, as, more))
	}
	peer("rack", border, rack.V4, 65000, `, "filters": ["rack"], "password": `+passwordIn("bgp", "rack"))
	peer("rack-v6", border, rack.V6, 65000, `, "ttlSecurity": 1`)
	filter := c.create("BGPFilter", "rack", `{"importV4": [{"action": "Reject", "cidr": "198.18.0.0/15", "matchOperator": "In"}]}`)
	peer("wrong-password", steady, rack.V4, 65000, `, "password": `+passwordIn("bgp", "mesh"))
	peer("wrong-as", steady, rack.V6, 65001, "")
	peer("refused", steady, nettest.LANV4, 65000, `, "holdTime": "9s"`)
	peer("missing", steady, "192.0.2.250", 65000, `, "password": `+passwordIn("missing", "key"))
	peer("forbidden", steady, "198.20.0.1", 65000, `, "reachableBy": "192.0.2.251", "password": `+passwordIn("forbidden", "key"))
	for _, n := range []*node{old, switched} {
		n.annotate(labels{"IPv4Address": n.V4 + "/24", "IPv6Address": n.V6 + "/64"})
	}
	steady.UseLegacyIPTables()
	onOld, onSwitched, onBorder, onSteady := old.giveBlocks(1), switched.giveBlocks(2), border.giveBlocks(3), steady.giveBlocks(4)
	border.launchRouter(secrets)
	steady.launchRouter(secrets)
	oldBIRD := c.startCalicoBIRD(old.Node, 1, "one", switched.Node, border.Node, steady.Node)[0]
	leaving := c.startCalicoBIRD(switched.Node, 2, "one", old.Node, border.Node, steady.Node)
	onRack := routedPod(rack, 9)
	rackConfig := func(more string) string {
		return fmt.Sprintf(bird2+`
			protocol static { ipv4; route 10.10.9.0/26 blackhole; route 198.18.1.0/24 blackhole; route 192.0.2.0/25 blackhole;
				route 192.0.2.0/24 blackhole; route 0.0.0.0/0 blackhole; route 10.96.0.9/32 blackhole; %s }
			protocol static { ipv6; route fd10:0:0:9::/122 blackhole; }
			template bgp v4 from quick { local as 65000; password "two"; ipv4 { import all; export where source = RTS_STATIC; }; }
			template bgp v6 from quick { local as 65000; ipv6 { import all; export where source = RTS_STATIC; }; }
			protocol bgp from v4 { neighbor %s as 64512; }
			protocol bgp from v6 { neighbor %s as 64512; ttl security on; }
			protocol bgp from v4 { neighbor %s as 64512; }
			protocol bgp from v6 { neighbor %s as 64512; passive on; }`, rack.V4, more, border.V4, border.V6, steady.V4, steady.V6)
	}
	rackBIRD := c.startBIRD(rack, nettest.BIRD2, rackConfig("route 198.51.100.0/24 blackhole; route 198.51.101.0/24 blackhole;"))

	streams := []func(){
		c.pingPong(onOld, onBorder), c.pingPong(onSteady, onBorder), c.pingPong(onRack, onBorder),
		c.pingPong(onSteady, onSwitched), c.pingPong(onBorder, onSwitched),
	}
	c.pingPong(onOld, onSwitched)()
	c.awaitKernel(border.Node, "10.10.1.0/26", "via "+old.V4+" dev eth0 "+fromBGP)
	c.awaitBIRD(oldBIRD, "10.10.3.0/26", "BGP.next_hop: "+border.V4, "local_pref: 2147482623", "(64512,7)", "(64512, 1, 2)")
	c.awaitBIRD(rackBIRD, "10.10.1.0/26", "BGP.next_hop: "+border.V4, "as_path: 64512\n")
	c.awaitBIRD(oldBIRD, "10.10.9.0/26", "BGP.next_hop: "+rack.V4, "as_path: 65000\n")
	c.awaitKernel(border.Node, "198.51.100.0/24", "via "+rack.V4)
	c.awaitKernel(border.Node, "0.0.0.0/0", "via "+nettest.LANV4, "via "+rack.V4+" dev eth0 "+fromBGP)
	for _, unwanted := range []string{"198.18.1.0/24", "192.0.2.0/25", "192.0.2.0/24", "10.96.0.9/32", "10.96.0.0/12", "10.10.3.0/26"} {
		expect.Lacks(t, kernelRoute(border.Node, unwanted), fromBGP)
	}
	c.awaitBIRD(oldBIRD, "198.51.100.0/24", "!BGP")

	t.Log("a Service with a local endpoint")
	must(server.Create("/api/v1/namespaces/"+c.namespace+"/services", object{"metadata": object{"name": "web"}, "spec": object{
		"externalIPs": []string{"203.0.113.7", "203.0.113.200"}, "externalTrafficPolicy": "Local", "ports": []object{{"port": 80}},
	}}))
	slices := "/apis/discovery.k8s.io/v1/namespaces/" + c.namespace + "/endpointslices"
	endpoint := func(ready bool) []object {
		return []object{{"addresses": []string{onBorder.Result.Addr(0)}, "nodeName": border.name, "conditions": object{"ready": ready}}}
	}
	must(server.Create(slices, object{
		"metadata": object{"name": "web", "labels": labels{"kubernetes.io/service-name": "web"}}, "addressType": "IPv4", "endpoints": endpoint(true),
	}))
	c.awaitBIRD(rackBIRD, "203.0.113.0/25", "BGP.next_hop: "+border.V4)
	c.awaitBIRD(oldBIRD, "203.0.113.7/32", "BGP.next_hop: "+border.V4, "!BGP.next_hop: "+steady.V4)
	c.awaitBIRD(oldBIRD, "203.0.113.200/32", "!BGP")
	must(server.Patch(slices+"/web", object{"endpoints": endpoint(false)}))
	c.awaitBIRD(oldBIRD, "203.0.113.7/32", "!BGP")

	t.Log("an address that no Service has is not forwarded, under either firewall")
	lan.Sh("ip addr add 203.0.113.9/32 dev lo; ip addr add 203.0.113.209/32 dev lo; ip route replace 10.10.3.0/26 via %s; ip route replace 10.10.4.0/26 via %s",
		border.V4, steady.V4)
	t.Cleanup(func() { lan.Sh("ip addr flush dev lo to 203.0.113.0/24; ip route flush root 10.10.0.0/16") })
	port := 2000 + serial
	lan.Serve("beyond", port)
	for _, from := range []*nettest.Pod{onBorder, onSteady} {
		from.Reaches("beyond", "203.0.113.209", port)
		from.CannotReach("203.0.113.9", port)
	}

	t.Log("a pod's address that is in none of its node's blocks is advertised by itself")
	steady.Sh("ip link add cali0 up type veth peer name unleased; ip link set unleased up; ip route add 10.10.8.8 dev cali0")
	c.awaitBIRD(oldBIRD, "10.10.8.8/32", "BGP.next_hop: "+steady.V4)
	steady.Sh("ip link del cali0")
	c.awaitBIRD(oldBIRD, "10.10.8.8/32", "!BGP")
	c.awaitKernel(border.Node, "10.10.8.8/32", "!"+fromBGP)
	c.awaitKernel(old.Node, "10.10.8.8/32", "!via")
	c.awaitKernel(rack, "10.10.8.8/32", "!via")

	t.Log("a filter changes, and no session is reset")
	before := border.awaitSession(rack.V4, agentapi.Established)
	border.Sh("ip addr add 198.19.0.1/32 dev lo")
	c.change(filter, `{"importV4": [{"action": "Reject", "asPathPrefix": [65000], "cidr": "0.0.0.0/0", "matchOperator": "Equal"},
			{"action": "Accept", "cidr": "10.10.9.0/24", "matchOperator": "In", "interface": "eth*",
				"operations": [{"setPriority": {"value": 512}}, {"addCommunity": {"value": "1:2:3"}}]}],
		"exportV4": [{"action": "Reject", "source": "RemotePeers", "cidr": "10.10.2.0/23", "matchOperator": "In", "prefixLength": {"max": 26}},
			{"action": "Reject", "peerType": "iBGP"}, {"action": "Reject", "communities": {"values": ["64512:7"]}, "priority": 1024},
			{"action": "Accept", "interface": "lo", "operations": [
				{"addCommunity": {"value": "1:2"}}, {"prependASPath": {"prefix": [64512, 64512, 65009]}}]}]}`)
	c.awaitKernel(border.Node, "198.18.1.0/24", fromBGP)
	c.awaitKernel(border.Node, "0.0.0.0/0", "!"+fromBGP)
	c.awaitBIRD(oldBIRD, "10.10.9.0/26", "local_pref: 2147483135", "(1, 2, 3)")
	c.awaitBIRD(rackBIRD, "198.19.0.1/32", "as_path: 64512 64512 65009 64512\n", "(1,2)")
	c.awaitBIRD(rackBIRD, "10.10.2.0/26", "!BGP")
	c.awaitBIRD(rackBIRD, "10.10.4.0/26", "!BGP")
	c.awaitBIRD(rackBIRD, "10.10.1.0/26", "BGP")
	c.awaitBIRD(oldBIRD, "198.19.0.1/32", "!BGP")
	expect.Equal(t, "the session's start", border.awaitSession(rack.V4, agentapi.Established).Since, before.Since)

	t.Log("a path that comes to lead through the node's own AS replaces the one before")
	c.awaitKernel(border.Node, "198.51.101.0/24", fromBGP)
	rackBIRD.Configure(rackConfig("route 198.51.100.0/24 blackhole; route 198.51.101.0/24 blackhole { bgp_path.prepend(64512); };"))
	c.awaitKernel(border.Node, "198.51.101.0/24", "!"+fromBGP)

	t.Log("deleted routes come back")
	border.Sh("ip route del 198.51.100.0/24")
	c.awaitKernel(border.Node, "198.51.100.0/24", fromBGP)

	t.Log("one agent restarts, and another takes over from BIRD")
	lost := []func() []string{watchDeletions(old.Node), watchDeletions(steady.Node), watchDeletions(rack), watchDeletions(border.Node)}
	rules := func() string { return border.Sh("nft -a list ruleset | grep -F 203.0.113.0/25") }
	rulesBefore := rules()
	expect.Equal(t, "the agent's exit code", border.agent.Stop(), 0)
	for _, bird := range leaving {
		bird.Kill()
	}
	rackBIRD.Configure(rackConfig(""))
	border.launchRouter(secrets)
	switched.launchRouter(secrets)
	// It is ready only once the next agent of a rolling upgrade can restart.
	border.agent.Await()
	expect.Equal(t, "the session of a ready node", border.agent.Metric(`cleat_bgp_session_up{peer="`+steady.V4+`",state="established"}`), 1)
	// This route was withdrawn while the agent was away. It goes once every peer has sent End-of-RIB.
	c.awaitKernel(border.Node, "198.51.100.0/24", "!"+fromBGP)
	for _, n := range []*node{old, border, steady} {
		c.awaitKernel(switched.Node, blocksOf(map[*node]int{old: 1, border: 3, steady: 4}[n])[0], fromBGP)
		c.awaitKernel(switched.Node, blocksOf(map[*node]int{old: 1, border: 3, steady: 4}[n])[1], fromBGP)
	}
	expect.Equal(t, "the rule for unused addresses of Services, with its handle", rules(), rulesBefore)
	switched.Sh("ip route flush proto bird; ip -6 route flush proto bird")
	// The peers have had End-of-RIB once they have a route that is newer than that.
	border.Sh("ip addr add 198.19.0.2/32 dev lo")
	c.awaitBIRD(rackBIRD, "198.19.0.2/32", "BGP")
	c.awaitBIRD(oldBIRD, "10.10.2.0/26", "local_pref: 2147482623")
	c.pingPong(onOld, onSwitched)()
	for _, end := range streams {
		end()
	}
	for i, deleted := range lost {
		for _, line := range deleted() {
			// BIRD 1.6 deletes and adds a route whenever its paths change, as they do for all that the switched node advertises.
			rewritten := i == 0 && regexp.MustCompile(`10.10.2.0|fd10:0:0:2:|10.96.0.0|203.0.113.0`).MatchString(line)
			if !rewritten && !strings.Contains(line, "198.51.100.0/24") {
				t.Errorf("host %d has lost a route: %s", i, line)
			}
		}
	}

	t.Log("sessions say why they are down")
	steady.awaitSession(rack.V4, agentapi.WrongPassword)
	expect.Contains(t, steady.awaitSession(rack.V6, agentapi.WrongAS).Reason, "not in AS 65001")
	steady.awaitSession(nettest.LANV4, agentapi.ConnectionRefused)
	expect.Contains(t, steady.awaitSession("192.0.2.250", agentapi.NotStarted).Reason, "Secret missing: it does not exist")
	c.awaitKernel(steady.Node, "198.20.0.1/32", "via 192.0.2.251 dev eth0 "+fromBGP)
	expect.Contains(t, steady.awaitSession("198.20.0.1", agentapi.NotStarted).Reason, "may not read it")
	expect.Contains(t, steady.Cleat("peers"), "BGP PEER", "(mesh)", "established", "refused: the connection to port 179 is refused")
	report, _ := steady.Try(nettest.Plugins + "/cleat doctor")
	expect.Contains(t, report, "(BGPPeer wrong-password) is down: the peer does not answer, so probably the password is wrong",
		"BGPPeer refused: the field holdTime is not supported")
	report, _ = steady.Try(fmt.Sprintf("%s --preflight --calico --kubeconfig-file=%s %s", nettest.AgentProgram, kubeconfig, secrets))
	_, refused, _ := strings.Cut(report, "Refused:")
	expect.Contains(t, refused, "BGPPeer refused: the field holdTime is not supported", "/missing: ", "/forbidden: ")
	expect.Lacks(t, refused, "/bgp: ")
}

// TestBGPReflectors has no mesh. BIRD reflects for Cleat's nodes, and one of Cleat's nodes for BIRD.
func TestBGPReflectors(t *testing.T) {
	c := newCluster(t)
	c.createRoutedPools()
	c.create("BGPConfiguration", "default", `{"nodeToNodeMeshEnabled": false}`)
	left, right, reflector := c.newNode(labels{"client": "both"}), c.newNode(labels{"client": "bird"}), c.newNode(labels{"reflector": ""})
	router, first, second := lan.Join(nettest.Plugins), lan.Join(nettest.Plugins), lan.Join(nettest.Plugins)
	reflector.annotate(labels{"RouteReflectorClusterID": "244.0.0.1"})
	onLeft, onRight, onFirst, onSecond := left.giveBlocks(1), right.giveBlocks(2), routedPod(first, 3), routedPod(second, 4)
	reflector.giveBlocks(5)
	for _, n := range []*node{left, right, reflector} {
		n.launchRouter()
	}
	c.awaitText("the metric", func() string { return fmt.Sprint(left.agent.Metric(`cleat_bgp_routes{kind="originated"}`)) }, "2")
	expect.Lacks(t, left.Sh("ss -Hlntu"), ":179", ":3784", ":50051")

	config := fmt.Sprintf(bird2+`
		protocol static { ipv4; route 198.51.100.0/24 via 192.0.2.201; route 198.18.0.0/24 blackhole { bgp_next_hop = 198.19.0.1; }; }
		protocol static { ipv4; route 198.51.100.0/24 via 192.0.2.202; }
		template bgp reflected from quick { local as 64512; rr client; }
		protocol bgp from quick { local as 64512; neighbor %s as 64999; passive on; ipv4 { import none; export none; }; }`, router.V4, reflector.V4)
	for i, channel := range []string{"ipv4", "ipv6"} {
		c.create("BGPPeer", "bird-"+channel, fmt.Sprintf(`{"nodeSelector": "has(client)", "peerIP": %q}`, router.Addresses()[i]))
		for _, n := range []*node{left, right} {
			config += fmt.Sprintf(`protocol bgp from reflected { neighbor %s as 64512;
				%s { import all; export where source != RTS_DEVICE; add paths on; next hop keep; }; }`, n.Addresses()[i], channel)
		}
		for _, n := range []*nettest.Node{first, second} {
			c.create("BGPPeer", unique("client"), fmt.Sprintf(`{"node": %q, "peerIP": %q}`, reflector.name, n.Addresses()[i]))
		}
	}
	clients := c.create("BGPPeer", "cleat", `{"nodeSelector": "client == 'both'", "peerSelector": "has(reflector)"}`)
	mistaken := c.create("BGPPeer", "mistaken", fmt.Sprintf(`{"node": %q, "peerIP": %q}`, reflector.name, router.V4))
	c.startBIRD(router, nettest.BIRD2, config)
	firstBIRD := c.startCalicoBIRD(first, 3, "", reflector.Node)[0]
	c.startCalicoBIRD(second, 4, "", reflector.Node)
	c.pingPong(onLeft, onRight)()
	c.pingPong(onLeft, onFirst)()
	end := c.pingPong(onFirst, onSecond)
	c.awaitBIRD(firstBIRD, "10.10.1.0/26", "BGP.next_hop: "+left.V4, "originator_id: "+left.V4, "cluster_list: 244.0.0.1")
	expect.Contains(t, reflector.awaitSession(router.V4, agentapi.WrongAS).Reason, "expects another AS than 64512")

	t.Log("equal paths share a route, and a next hop follows the host's routes")
	c.awaitKernel(left.Node, "198.51.100.0/24", "nexthop via 192.0.2.201", "nexthop via 192.0.2.202")
	c.awaitKernel(left.Node, "198.18.0.0/24", "via "+nettest.LANV4)
	left.Sh("ip route add 198.19.0.0/24 via 198.20.0.3 dev eth0 onlink")
	c.awaitKernel(left.Node, "198.18.0.0/24", "via 198.20.0.3 dev eth0 "+fromBGP+" onlink")

	t.Log("a borrowed address is routed to the node that has it")
	c.change(c.collection("IPAMBlock")+"/10-10-1-0-26",
		fmt.Sprintf(`{"allocations": [%s0], "attributes": [{"secondary": {"node": %q}}]}`, strings.Repeat("null,", 63), right.name))
	c.awaitKernel(left.Node, "10.10.1.63/32", "via "+right.V4+" dev eth0 "+fromBGP)

	t.Log("a deleted BGPPeer takes its routes along")
	must(server.Delete(clients))
	must(server.Delete(mistaken))
	c.awaitBIRD(firstBIRD, "10.10.1.0/26", "!BGP")
	c.awaitKernel(left.Node, "10.10.3.0/26", "!"+fromBGP)
	c.awaitText("the reflector's sessions", func() string { return reflector.Cleat("peers") }, "!mistaken")

	t.Log("the reflector restarts with the API server away")
	lost := []func() []string{watchDeletions(first), watchDeletions(second), watchDeletions(reflector.Node)}
	reflector.agent.Stop()
	c.awaitText("BIRD's session", func() string { return firstBIRD.Ask("show protocols all") }, "graceful restart active")
	reflector.launchRouter("--kube-api-url=https://" + nettest.LANV4 + ":1")
	c.awaitText("BIRD's session", func() string { return firstBIRD.Ask("show protocols all") }, "Established", "!graceful restart active")
	end()
	for i, deleted := range lost {
		expect.Equal(t, fmt.Sprint("the routes that host ", i, " has lost"), deleted(), nil)
	}

	t.Log("with its last peer a node loses its port and its routes")
	must(server.Patch(right.path(), object{"metadata": object{"labels": object{"client": nil}}}))
	c.awaitText("the routes", func() string { return right.Sh("ip -N route; ip -N -6 route; ss -Hlntu") }, "!"+fromBGP, "!:179")
}
