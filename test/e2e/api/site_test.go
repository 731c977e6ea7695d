//go:build e2e

package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

type (
	object      = map[string]any
	annotations = map[string]string
)

// site is one test's share of the cluster.
type site struct {
	*testing.T
	namespace string
}

// serial makes names that no other test has.
var serial int

func unique(prefix string) string {
	serial++
	return fmt.Sprint(prefix, serial)
}

func newSite(t *testing.T) *site {
	outer := running.TB
	running.TB = t
	t.Cleanup(func() { running.TB = outer })
	return &site{t, newNamespace()}
}

func newNamespace() string {
	name := unique("site")
	must(server.Create("/api/v1/namespaces", object{"metadata": object{"name": name}}))
	return name
}

// define makes a NetworkAttachmentDefinition. Its name may start with a namespace.
func (s *site) define(name, config string) {
	s.Helper()
	namespace, rest, qualified := strings.Cut(name, "/")
	if !qualified {
		namespace, rest = s.namespace, name
	}
	collection := "/apis/k8s.cni.cncf.io/v1/namespaces/" + namespace + "/network-attachment-definitions"
	must(server.Create(collection, object{
		"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": object{"name": rest}, "spec": object{"config": config},
	}))
	s.Cleanup(func() { _ = server.Delete(collection + "/" + rest) })
}

func (s *site) equal(what string, got, want any) {
	s.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		s.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// The codes of CNI's errors. anyCode stands for all.
const anyCode, invalidConfig, tryAgainLater, notAvailable = 0, 7, 11, 50

// refused requires an error with that code, which has all the words.
func (s *site) refused(err error, code int, words ...string) {
	s.Helper()
	refusal, ok := errors.AsType[*nettest.Error](err)
	if !ok || code != anyCode && refusal.Code != code || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		s.Fatalf("got %v, want code %d and the words %q", err, code, words)
	}
}

// node has an /etc, /opt and /var/log of its own.
type node struct {
	*nettest.Node
	site  *site
	name  string
	agent *nettest.Agent
	// token is the manifest's service account's, and names the node as that of a pod there does.
	token string
	// subnet is the start of its pods' addresses, with the last dot.
	subnet string
}

const kubeconfig = "/etc/cni/net.d/calico-kubeconfig"

func (s *site) newNode(network string) *node {
	s.Helper()
	n := &node{Node: lan.Join(nettest.Plugins), site: s, name: unique("node")}
	n.Network = network
	n.subnet = "10.244." + strings.TrimPrefix(n.V4, "192.0.2.") + "."
	n.Env = []string{"NODE_NAME=" + n.name}
	n.PrivateEtc()
	n.Sh(`mount -t tmpfs tmpfs /opt; mount -t tmpfs tmpfs /var/log; rm -rf /etc/cni; mkdir -p /opt/cni/bin /etc/cni/net.d /run/spy
		cp %s /opt/cni/bin/spy`, absolute("testdata/spy.sh"))
	must(server.Create("/api/v1/nodes", object{"metadata": object{"name": n.name}, "spec": object{"podCIDR": n.subnet + "0/24"}}))
	s.Cleanup(func() { _ = server.Delete("/api/v1/nodes/" + n.name) })
	n.token = n.agentToken()
	n.useToken(n.token)
	return n
}

func (n *node) agentToken() string {
	n.site.Helper()
	name := unique("agent")
	must(server.Create("/api/v1/namespaces/kube-system/pods", object{"metadata": object{"name": name}, "spec": object{
		"nodeName": n.name, "serviceAccountName": "cleat", "hostNetwork": true, "containers": []object{{"name": "main", "image": "cleat.invalid/none"}},
	}}))
	n.site.Cleanup(func() { _ = server.Delete("/api/v1/namespaces/kube-system/pods/" + name) })
	token, err := server.Token("kube-system", "cleat", name)
	must(err)
	return token
}

func (n *node) useToken(token string) {
	n.site.Helper()
	n.WriteFile(kubeconfig, n.Sh(`sed 's/token: "[^"]*"/token: "%s"/' %s`, token, server.Kubeconfig))
}

// start runs the agent as the chart's mode plugins does.
func (n *node) start(args ...string) *node {
	n.site.Helper()
	return n.startAgent(append(args, "--standalone"))
}

// startOverlay runs it as the mode overlay does.
func (n *node) startOverlay(args ...string) *node {
	n.site.Helper()
	n.WriteFile("/run/net-conf.json", `{"Backend": {"Type": "vxlan"}}`)
	return n.startAgent(append(args, "--kube-subnet-mgr", "--net-config-path=/run/net-conf.json", "--ip-masq"))
}

func (n *node) startAgent(args []string) *node {
	n.site.Helper()
	agent := n.StartAgent(append(args, "--multi-network", "--kubeconfig-file="+kubeconfig)...)
	n.site.Cleanup(func() {
		if n.site.Failed() {
			n.site.Logf("%s:\n%s", n.name, agent.Log())
		}
	})
	n.agent = agent.Await()
	return n
}

// withDaemonConfig returns the flag for Multus's daemon-config.json.
func (n *node) withDaemonConfig(text string) string {
	n.WriteFile("/run/daemon-config.json", text)
	return "--multus-config=/run/daemon-config.json"
}

// podResources lists what the node has for pods, without what their networks share.
func (n *node) podResources() []string {
	n.site.Helper()
	return strings.Fields(n.Sh(`ip -brief link show type veth | awk '!/^eth0/ {print $1}'; ls /run/spy
		find /var/lib/cni/networks -type f ! -name lock ! -name 'last_reserved*' 2>/dev/null || true
		%s/cleat ps --json | jq -r '.[]? | .containerID'`, n.BinDir))
}

func (n *node) requireClean() {
	n.site.Helper()
	n.site.equal("what is left on "+n.name, n.podResources(), []string{})
}

// spied is what the plugin spy was given for an interface that it still has.
type spied struct {
	Args   string
	Config struct {
		RuntimeConfig, Args object
		DeviceID            string
	}
}

func (p *pod) spied(ifName string) (seen spied) {
	p.node.site.Helper()
	must(json.Unmarshal([]byte(p.node.Sh("cat /run/spy/%s-%s", p.ID, ifName)), &seen))
	return seen
}

// list makes a configuration list of one plugin's keys.
func list(name, keys string) string {
	return fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [{%s}]}`, name, keys)
}

// routed is a network that leases from 10.N.0.0/24, and brings a default route.
func routed(name string, n int) string {
	return list(name, fmt.Sprintf(`"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.%d.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}`, n))
}

// side is a definition with no name, which leases from 10.N.0.0/24 on the node's own link.
func side(n int) string {
	return fmt.Sprintf(`{"cniVersion": "0.4.0", "type": "macvlan", "master": "eth0", "ipam": {"type": "host-local", "subnet": "10.%d.0.0/24"}}`, n)
}

// shim is multus-shim with more keys, in front of the network main.
func shim(keys string) string {
	return list("multus-cni-network", `"type": "multus-shim", "delegates": [`+routed("main", 1)+`]`+keys)
}
