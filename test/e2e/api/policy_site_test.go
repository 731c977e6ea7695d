//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

type labels = map[string]string

var flannelBridge = list("cbr0", `"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}`)

// policedNetworks has each kind that NetworkPolicy covers.
var policedNetworks = map[string]string{"native": native, "calico": calico(`"ipam": {"type": "calico-ipam", "assign_ipv6": "true"}`), "flannel": flannelBridge}

func dualStack(backend string) string {
	return `{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/48", "Backend": {` + backend + `}}`
}

// policedNode is a node for an agent that enforces NetworkPolicy.
type policedNode struct {
	*node
	// end is the node itself, which answers on policytest.Ports.
	end     policytest.End
	subnets []string
}

func (s *site) newPolicedNode(network string) *policedNode {
	s.Helper()
	return s.newPolicedNodeOn(network, dualStack(`"Type": "vxlan"`))
}

func (s *site) newPolicedNodeOn(network, netConf string) *policedNode {
	s.Helper()
	n := &policedNode{node: s.newNode(network)}
	n.end, n.subnets = policytest.End{Namespace: n.Namespace, Addresses: policytest.Addresses(n.V4, n.V6)}, []string{n.subnet + "0/24"}
	if strings.Contains(netConf, "IPv6") {
		n.subnets = append(n.subnets, "fd00:244:0:"+strings.TrimPrefix(n.V4, "192.0.2.")+"::/64")
		// A node's subnets cannot be changed.
		must(server.Delete("/api/v1/nodes/" + n.name))
		must(server.Create("/api/v1/nodes", object{"metadata": object{"name": n.name}, "spec": object{"podCIDRs": n.subnets}}))
	}
	n.WriteFile("/run/net-conf.json", netConf)
	n.end.Answer(policytest.Ports...)
	return n
}

var overlayFlags = []string{"--kube-subnet-mgr", "--net-config-path=/run/net-conf.json", "--ip-masq"}

func (n *policedNode) enforce(flags ...string) *policedNode {
	n.site.Helper()
	n.startAgent(slices.Concat(overlayFlags, []string{"--network-policy"}, flags))
	return n
}

// workload is a pod that answers on policytest.Ports once it has started.
type workload struct {
	*pod
	namespace string
	end       policytest.End
}

// declare makes the object alone. Its container has the ports.
func (n *policedNode) declare(name string, own labels, ports ...object) *workload {
	n.site.Helper()
	w := &workload{pod: n.newSandbox(name), namespace: n.site.namespace}
	w.end.Namespace = w.Namespace
	must(server.Create("/api/v1/namespaces/"+n.site.namespace+"/pods", object{
		"metadata": object{"name": name, "labels": own},
		"spec":     object{"nodeName": n.name, "containers": []object{{"name": "main", "image": "cleat.invalid/none", "ports": ports}}},
	}))
	w.uid = w.metadata().UID
	return w
}

// attach runs ADD, and leaves the pod's status empty.
func (w *workload) attach() *workload {
	w.node.site.Helper()
	result, err := w.add()
	must(err)
	w.end.Addresses = nil
	for _, ip := range result.IPs {
		w.end.Addresses = append(w.end.Addresses, ip.Address.Addr())
	}
	w.end.Answer(policytest.Ports...)
	return w
}

// report writes the status as a kubelet does.
func (w *workload) report() *workload {
	w.node.site.Helper()
	ips := func(all []netip.Addr) (entries []object) {
		for _, addr := range all {
			entries = append(entries, object{"ip": addr})
		}
		return entries
	}
	must(server.Patch(w.path()+"/status", object{"status": object{
		"phase": "Running", "podIP": w.end.Addresses[0], "podIPs": ips(w.end.Addresses), "hostIP": w.node.V4, "hostIPs": ips(policytest.Addresses(w.node.V4, w.node.V6)),
	}}))
	return w
}

// launch starts a pod whose label app is its name, less any digits at the end.
func (n *policedNode) launch(name string) *workload {
	n.site.Helper()
	return n.declare(name, labels{"app": strings.TrimRight(name, "0123456789")}).attach().report()
}

func (w *workload) String() string { return w.namespace + "/" + w.name }

func policiesOf(namespace string) string {
	return "/apis/networking.k8s.io/v1/namespaces/" + namespace + "/networkpolicies"
}

func (s *site) addPolicy(name, spec string) {
	s.Helper()
	must(server.Create(policiesOf(s.namespace), object{"metadata": object{"name": name}, "spec": json.RawMessage(spec)}))
}

// onlyWebToDB denies all but port 80 of the app db to the app web.
func (s *site) onlyWebToDB() {
	s.Helper()
	const ports = `"ports": [{"port": 80}, {"port": 80, "protocol": "UDP"}]`
	s.addPolicy("deny", `{"policyTypes": ["Ingress", "Egress"]}`)
	s.addPolicy("db", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}], `+ports+`}]}`)
	// The ingress side decides for these, wherever they go.
	s.addPolicy("clients", `{"podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "stranger"]}]}, "policyTypes": ["Egress"], "egress": [{}]}`)
}

// explain returns what the command says, and requires the exit code to agree.
func (n *policedNode) explain(from, to any, port string) (all []agentapi.Explanation, err error) {
	n.site.Helper()
	out, err := n.Try(fmt.Sprintf("exec %s/cleat explain --json %s %s %s", n.BinDir, from, to, port))
	if json.Unmarshal([]byte(out), &all) != nil {
		return nil, err
	}
	n.site.equal("the failure of "+out, err != nil, slices.ContainsFunc(all, func(e agentapi.Explanation) bool { return !e.Allowed }))
	return all, nil
}

// awaitVerdict waits until the node has heard enough to say so, and so to do so.
func (n *policedNode) awaitVerdict(from, to any, port string, allowed bool) {
	n.site.Helper()
	nettest.Eventually(n.site, fmt.Sprintf("%s to say allowed = %t of %s -> %s %s", n.name, allowed, from, to, port), func() bool {
		all, err := n.explain(from, to, port)
		return err == nil && all[0].Allowed == allowed
	})
}

func (w *workload) reaches(to *workload, port uint16) []policytest.Probe {
	return w.end.Probes(to.end, port, true)
}

func (w *workload) misses(to *workload, port uint16) []policytest.Probe {
	return w.end.Probes(to.end, port, false)
}

func (s *site) probe(probes ...[]policytest.Probe) {
	s.Helper()
	must(policytest.Send(slices.Concat(probes...)))
}

// outside is the LAN's gateway, which is given routes to the nodes' pods.
func (s *site) outside(nodes ...*policedNode) policytest.End {
	s.Helper()
	for _, n := range nodes {
		for i, subnet := range n.subnets {
			lan.Sh("ip route add %s via %s", subnet, n.end.Addresses[i])
			s.Cleanup(func() { lan.Sh("ip route del %s", subnet) })
		}
	}
	end := policytest.End{Namespace: lan.Namespace, Addresses: policytest.Addresses(nettest.LANV4, nettest.LANV6)}
	outsideAnswers.Do(func() { end.Answer(policytest.Ports...) })
	return end
}

var outsideAnswers sync.Once

// meet waits until each node has routes to the others, and every link can ask for its neighbours.
func (s *site) meet(nodes ...*policedNode) {
	s.Helper()
	for _, n := range nodes {
		nettest.Eventually(s, n.name+" to have its peers", func() bool {
			return n.agent.Metric(`cleat_peers{state="routed"}`) == float64(len(nodes)-1) && n.Sh("ip -6 addr show tentative") == ""
		})
	}
}

// requireIn requires a text to have all the words.
func (s *site) requireIn(text string, words ...string) {
	s.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			s.Fatalf("%q is not in:\n%s", word, text)
		}
	}
}
