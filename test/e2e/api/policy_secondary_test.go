//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func (s *site) multiPolicies() string {
	return "/apis/k8s.cni.cncf.io/v1beta1/namespaces/" + s.namespace + "/multi-networkpolicies"
}

func (s *site) addMultiPolicy(name, networks string, trial bool, spec string) {
	s.Helper()
	own := policytest.Annotations(trial)
	own[source.NetworksAnnotation] = networks
	nettest.Eventually(s, "the kind MultiNetworkPolicy", func() bool { return server.Get(s.multiPolicies(), nil) == nil })
	must(server.Create(s.multiPolicies(), object{"apiVersion": "k8s.cni.cncf.io/v1beta1", "kind": policytest.MultiKind,
		"metadata": object{"name": name, "annotations": own}, "spec": json.RawMessage(spec)}))
}

// declareOn makes a pod whose label app is its name, less any digits at the end, and which asks for some networks.
func (n *policedNode) declareOn(name, networks string) *workload {
	n.site.Helper()
	w := n.declare(name, labels{"app": strings.TrimRight(name, "0123456789")})
	w.annotate(wants(networks))
	// A pod that has finished gives up its addresses, which a later run of the test uses again.
	n.site.Cleanup(func() { must(server.Patch(w.path()+"/status", object{"status": object{"phase": "Succeeded"}})) })
	return w
}

// at returns the same pod, as it sends and answers at other addresses.
func (w *workload) at(addresses ...string) *workload {
	there := *w
	there.end.Addresses = policytest.Addresses(addresses...)
	there.end.Answer(policytest.Ports...)
	return &there
}

func (w *workload) hasTable() bool { return strings.Contains(w.Sh("nft list tables"), "cleat_policy") }

// onLAN asks for the network lan, with an address there.
func onLAN(host int) string {
	return fmt.Sprintf(`[{"name": "lan", "ips": ["172.16.0.%d/24"]}]`, host)
}

func (n *policedNode) launchOnLAN(name string, host int) *workload {
	n.site.Helper()
	return n.declareOn(name, onLAN(host)).attach().at(fmt.Sprint("172.16.0.", host))
}

// cacheAsMultus gives a pod the network lan, with no record and with the files that Multus leaves.
func (w *workload) cacheAsMultus(host int) *workload {
	n := w.node
	n.Sh("ip link add link eth0 name net1 netns %s type macvlan mode bridge", w.ID)
	w.Sh("ip addr add 172.16.0.%d/24 dev net1; ip link set net1 up", host)
	config := []byte(list("lan", `"type": "macvlan"`))
	n.WriteFile("/var/lib/cni/multus/"+w.ID, string(cni.JSON([]object{{"Bytes": []byte(routed("main", 1))},
		{"Bytes": config, "Name": w.namespace + "/lan"}})))
	n.WriteFile("/var/lib/cni/multus/results/lan-"+w.ID+"-net1", string(cni.JSON(object{
		"kind": "cniCacheV1", "containerId": w.ID, "config": config, "ifName": "net1", "networkName": "lan",
		"cniArgs": [][2]string{{"K8S_POD_NAMESPACE", w.namespace}, {"K8S_POD_NAME", w.name}, {"K8S_POD_UID", w.uid}},
		"result": object{"cniVersion": "1.0.0", "interfaces": []object{{"name": "net1", "sandbox": w.Path}},
			"ips": []object{{"address": fmt.Sprintf("172.16.0.%d/24", host), "interface": 0}}},
	})))
	return w.at(fmt.Sprint("172.16.0.", host))
}

const webToDB = `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}`

func TestMultiNetworkPolicyBetweenNodes(t *testing.T) {
	s := newSite(t)
	s.define("lan", list("lan", `"type": "macvlan", "master": "eth0", "capabilities": {"ips": true}, "ipam": {"type": "static"}`))
	near, far := s.newPolicedNode(native).enforce(), s.newPolicedNode(thin)
	old := far.declareOn("db0", "lan").cacheAsMultus(9)
	// The far node's default network needs no agent, and without the kind neither do its other networks.
	far.enforce().agent.Stop()
	web, stranger, db := near.launchOnLAN("web", 1), near.launchOnLAN("stranger", 2), far.launchOnLAN("db", 3)
	far.enforce()
	s.equal("a table in a cluster without the kind", db.hasTable(), false)

	// Pods from before the kind, and from before Cleat, get their rules and are known to other nodes.
	s.installPolicyKinds()
	nettest.Eventually(t, "the pods' tables", func() bool { return db.hasTable() && old.hasTable() })
	spared, forbidden := web.connect(db, 0, 90), stranger.connect(db, 0, 90)
	// The stranger's owner writes its address into the annotation of a pod that is allowed.
	far.declareOn("web2", "lan").annotate(annotations{statusKey: `[{"name": "` + s.namespace + `/lan", "ips": ["172.16.0.2"]}]`})
	s.addMultiPolicy("db", "lan", false, webToDB)
	for _, n := range []*policedNode{near, far} {
		n.awaitVerdict(stranger, "172.16.0.3", "80", false)
		n.awaitVerdict(stranger, "172.16.0.9", "80", false)
		n.awaitVerdict(web, db, "80 --network lan", true)
	}
	enforced := func() {
		s.Helper()
		s.probe(web.reaches(db, 80), web.reaches(old, 80), stranger.misses(db, 80), stranger.misses(old, 80),
			db.reaches(stranger, 80))
	}
	enforced()
	nettest.Eventually(t, "the cut", func() bool { return far.agent.Metric("cleat_policy_cut_connections_total") > 0 })
	s.equal("what the connections carry", [][2]bool{spared.carries(longWait), forbidden.carries(shortWait)},
		[][2]bool{{true, true}, {}})
	s.requireIn(far.Cleat("explain 172.16.0.1 172.16.0.3 80"), "80/tcp on "+s.namespace+"/lan",
		"policy MultiNetworkPolicy/"+s.namespace+"/db, ingress rule 1")
	far.awaitDrop(fmt.Sprintf("%s (172.16.0.2) -> %s (172.16.0.3) 80/tcp on %s/lan, isolated by MultiNetworkPolicy/%[3]s/db",
		stranger, db, s.namespace))
	s.equal("whether the metric counts the drops", far.denied("ingress") > 0, true)

	// No packet reaches a new pod before its rules do.
	next := far.declareOn("db2", onLAN(4))
	arrived := next.end.Count(91)
	stop := stranger.end.Stream([]netip.Addr{netip.MustParseAddr("172.16.0.4")}, time.Millisecond, 91)
	defer stop()
	next.must("ADD")
	far.awaitDrop("(172.16.0.4) 91/udp")
	stop()
	s.equal("the datagrams that arrived", arrived(), 0)
	next.must("DEL")
	nettest.Eventually(t, "the end of its table", func() bool { return !next.hasTable() })

	// A pod that asks for the address of an allowed one gets only the rights that both have.
	poser := far.declareOn("poser", onLAN(1)).attach()
	near.awaitVerdict("172.16.0.1", "172.16.0.3", "80", false)
	s.probe(poser.at("172.16.0.1").misses(db, 81))
	poser.must("DEL")
	far.awaitVerdict("172.16.0.1", "172.16.0.3", "80", true)
	for _, w := range []*workload{db, old} {
		w.Sh("ip neigh flush all")
	}

	db.Sh("nft flush ruleset")
	nettest.Eventually(t, "the repair", db.hasTable)
	far.agent.Stop()
	enforced()
	waiting := far.declareOn("db3", onLAN(5))
	s.refused(waiting.try("ADD"), tryAgainLater, "MultiNetworkPolicy")
	waiting.requireLinks()
	far.declare("plain", nil).must("ADD")
	far.enforce()
	enforced()

	// The agent keeps no namespace alive, and takes back the address of a pod that ends with no DEL.
	waiting.must("ADD")
	near.awaitVerdict(stranger, "172.16.0.5", "80", false)
	far.Kill(waiting.Container)
	near.awaitVerdict(stranger, "172.16.0.5", "80", true)

	far.agent.Stop()
	far.startOverlay("--network-policy=false")
	nettest.Eventually(t, "the end of the tables", func() bool { return !db.hasTable() && !old.hasTable() })
	s.probe(stranger.reaches(db, 80))
	s.equal("the notes of tables", far.Sh("ls /run/cleat /var/lib/cni/cleat | grep 'policy.pod\\|secondary-policy' || true"), "")
}

// thirdParty makes an interface with no help from Cleat, and notes whether the pod's rules knew its name before.
const thirdParty = `case $CNI_COMMAND in
ADD) nsenter --net=$CNI_NETNS nft list set inet cleat_policy interface_isolated_ingress >/run/seen; echo '{"cniVersion": "1.1.0"}' ;;
VERSION) echo '{"cniVersion": "1.1.0", "supportedVersions": ["1.1.0"]}' ;;
esac`

func TestMultiNetworkPolicyOnEachKindOfLink(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	// The bridge has the pod network's own addresses.
	n := s.newPolicedNode(native)
	s.define("bridged", list("bridged", `"type": "bridge", "bridge": "side", "ipam": {"type": "host-local", "subnet": "`+n.subnet+`128/25"}`))
	s.define("routed", list("routed", `"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.7.0.0/24"}`))
	s.define("device", list("device", `"type": "host-device", "device": "spare"`))
	s.define("foreign", list("foreign", `"type": "foreign"`))
	n.WithPlugins()
	n.Script("foreign", thirdParty)
	s.addMultiPolicy("db", "bridged, routed,foreign", false, webToDB)
	s.addMultiPolicy("block", "device", false, `{"podSelector": {}, "ingress": [{"from": [{"ipBlock": {"cidr": "10.8.0.0/24", "except": ["10.8.0.3/32"]}}]}]}`)
	s.addMultiPolicy("trial", "routed", true, `{"podSelector": {}, "policyTypes": ["Egress"]}`)
	s.addMultiPolicy("idle", "", false, `{"podSelector": {}}`)
	n.enforce("--hot-plug")
	n.Sh("ip link add spare type veth peer name far; ip addr add 10.8.0.2/24 dev far; ip addr add 10.8.0.3/24 dev far; ip link set far up")

	web, stranger := n.declareOn("web", "bridged,routed").attach(), n.declareOn("stranger", "bridged,routed").attach()
	db := n.declareOn("db", "bridged,device,foreign@third").attach()
	s.requireIn(n.Sh("cat /run/seen"), `"third"`)
	db.annotate(wants("bridged,device,foreign@third,routed@late"))
	nettest.Eventually(t, "the hot-plug", func() bool { return strings.Contains(fmt.Sprint(db.status()), "routed late") })
	db.Sh("ip addr add 10.8.0.1/24 dev net2")
	machine := func(addr string) policytest.End {
		return policytest.End{Namespace: n.Namespace, Addresses: policytest.Addresses(addr)}
	}
	device := db.at("10.8.0.1")
	s.probe(machine("10.8.0.2").Probes(device.end, 80, true), machine("10.8.0.3").Probes(device.end, 80, false),
		stranger.reaches(db, 80))
	n.awaitVerdict("10.8.0.3", db, "80 --network device", false)

	var veths []policytest.Probe
	for _, first := range []netip.Addr{netip.MustParseAddr(n.subnet + "130"), netip.MustParseAddr("10.7.0.2")} {
		server := db.at(first.Next().Next().String())
		veths = append(append(veths, web.at(first.String()).reaches(server, 80)...),
			stranger.at(first.Next().String()).misses(server, 80)...)
	}
	s.probe(veths, machine("10.7.0.1").Probes(policytest.End{Addresses: policytest.Addresses("10.7.0.4")}, 80, true))
	n.awaitDrop(fmt.Sprintf("%s (10.7.0.3) -> %s (10.7.0.4) 80/tcp on %s/routed, isolated by MultiNetworkPolicy/%[3]s/db",
		stranger, db, s.namespace))
	n.awaitDrop(fmt.Sprintf("%s (%s132) 80/tcp on %s/bridged, isolated by", db, n.subnet, s.namespace))
	n.awaitDrop(fmt.Sprintf("(10.7.0.4) 80/tcp on %s/routed, isolated by MultiNetworkPolicy/%[1]s/trial (trial: let through)",
		s.namespace))

	// The host's rules hold although the pod has removed its own, and no agent is there to put them back.
	n.agent.Stop()
	db.Sh("nft flush ruleset")
	n.Sh("nft flush ruleset")
	n.Cleat("repair")
	s.probe(veths)
	web.must("DEL")
	s.equal("a table after DEL with no agent", web.hasTable(), false)

	n.enforce("--policy-audit")
	nettest.Eventually(t, "the table", db.hasTable)
	server := policytest.End{Addresses: policytest.Addresses("10.7.0.4")}
	s.probe(policytest.End{Namespace: stranger.Namespace, Addresses: policytest.Addresses("10.7.0.3")}.Probes(server, 81, true))
	n.awaitDrop(fmt.Sprintf("81/tcp on %s/routed, isolated by MultiNetworkPolicy/%[1]s/db (audit: let through)", s.namespace))

	n.agent.Stop()
	n.Cleat("uninstall --force")
	s.equal("tables after uninstall", []bool{db.hasTable(), stranger.hasTable()}, []bool{false, false})
}

// The server takes this fraction for an integer.
func TestATenantsBadPortStopsNoAgent(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	s.addMultiPolicy("fraction", "lan", false, `{"podSelector": {}, "ingress": [{"ports": [{"port": 80.00000001}]}]}`)
	s.newPolicedNode(native).enforce().launch("web")
	s.awaitEvent(s.namespace, "fraction", "the port 80.00000001 is not")
}
