//go:build e2e || vm

package calico

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

type (
	object = map[string]any
	labels = map[string]string
)

// cluster is the API server while one test has it. It starts with no node and none of Calico's objects.
type cluster struct {
	*testing.T
	namespace string
}

// serial makes names that no other test has.
var serial int

func unique(prefix string) string {
	serial++
	return fmt.Sprint(prefix, serial)
}

const calicoAPI = "/apis/crd.projectcalico.org/v1/"

func newCluster(t *testing.T) *cluster {
	outer := running.TB
	running.TB = t
	c := &cluster{t, unique("site")}
	must(server.Create("/api/v1/namespaces", object{"metadata": object{"name": c.namespace}}))
	// This runs after the agents have stopped.
	t.Cleanup(func() {
		var kinds struct {
			Resources []struct {
				Name       string
				Namespaced bool
			}
		}
		must(server.Get(calicoAPI, &kinds))
		for _, kind := range kinds.Resources {
			if !kind.Namespaced && !strings.Contains(kind.Name, "/") {
				must(server.Delete(calicoAPI + kind.Name))
			}
		}
		must(server.Delete("/api/v1/namespaces/" + c.namespace + "/pods"))
		must(server.Delete("/api/v1/nodes"))
		running.TB = outer
	})
	return c
}

// collection returns the path of one of Calico's kinds. A namespaced one is in the test's namespace.
func (c *cluster) collection(kind string) string {
	plural := strings.ToLower(kind) + "s"
	if stem, found := strings.CutSuffix(plural, "ys"); found {
		plural = stem + "ies"
	}
	if strings.Contains(kind, "Network") && !strings.Contains(kind, "Global") {
		return calicoAPI + "namespaces/" + c.namespace + "/" + plural
	}
	return calicoAPI + plural
}

// create makes one of Calico's objects from the JSON of its spec, and returns its path.
func (c *cluster) create(kind, name, spec string) string {
	c.Helper()
	must(server.Create(c.collection(kind), object{
		"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": object{"name": name}, "spec": json.RawMessage(spec),
	}))
	return c.collection(kind) + "/" + name
}

// change merges JSON into the spec of the object at a path.
func (c *cluster) change(path, spec string) {
	c.Helper()
	must(server.Patch(path, object{"spec": json.RawMessage(spec)}))
}

// node has an /etc, /opt and /var/log of its own.
type node struct {
	*nettest.Node
	cluster *cluster
	name    string
	agent   *nettest.Agent
}

const kubeconfig = "/run/kubeconfig"

// newNode registers a node with no podCIDR, and gives it the token of an agent's pod there. It starts no agent.
func (c *cluster) newNode(nodeLabels labels) *node {
	c.Helper()
	n := &node{Node: lan.Join(nettest.Plugins), cluster: c, name: unique("node")}
	n.Env = []string{"NODE_NAME=" + n.name}
	n.PrivateEtc()
	n.Sh("mount -t tmpfs tmpfs /opt; mount -t tmpfs tmpfs /var/log; rm -rf /etc/cni; mkdir -p /opt/cni/bin /etc/cni/net.d")
	must(server.Create("/api/v1/nodes", object{
		"metadata": object{"name": n.name, "labels": nodeLabels},
		"status":   object{"addresses": []object{{"type": "InternalIP", "address": n.V4}, {"type": "InternalIP", "address": n.V6}}},
	}))
	must(server.Create("/api/v1/namespaces/kube-system/pods", object{"metadata": object{"name": n.name}, "spec": object{
		"nodeName": n.name, "serviceAccountName": "cleat", "hostNetwork": true, "containers": containers,
	}}))
	c.Cleanup(func() { _ = server.Delete("/api/v1/namespaces/kube-system/pods/" + n.name) })
	token, err := server.Token("kube-system", "cleat", n.name)
	must(err)
	n.WriteFile(kubeconfig, n.Sh(`sed 's/token: "[^"]*"/token: "%s"/' %s`, token, server.Kubeconfig))
	return n
}

var containers = []object{{"name": "main", "image": "cleat.invalid/none"}}

// launch runs the agent as the chart does, and does not wait for it.
func (n *node) launch(args ...string) *node {
	n.cluster.Helper()
	agent := n.StartAgent(append(args, "--calico", "--write-conflist", "--network-policy", "--kubeconfig-file="+kubeconfig)...)
	n.cluster.Cleanup(func() {
		if n.cluster.Failed() {
			n.cluster.Logf("%s:\n%s", n.name, agent.Log())
		}
	})
	n.agent = agent
	return n
}

// await waits until the agent is ready. Pods then use the conflist that the runtime would load.
func (n *node) await() *node {
	n.cluster.Helper()
	n.agent.Await()
	n.Network = n.Sh("cat $(ls /etc/cni/net.d/*.conflist | head -n 1)")
	return n
}

// startNodes starts some new nodes at once.
func (c *cluster) startNodes(count int, args ...string) (nodes []*node) {
	c.Helper()
	for range count {
		nodes = append(nodes, c.newNode(nil).launch(args...))
	}
	for _, n := range nodes {
		n.await()
	}
	return nodes
}

func (n *node) path() string { return "/api/v1/nodes/" + n.name }

// annotation returns the node's annotation projectcalico.org/NAME.
func (n *node) annotation(name string) string {
	n.cluster.Helper()
	var found struct {
		Metadata struct{ Annotations map[string]string }
	}
	must(server.Get(n.path(), &found))
	return found.Metadata.Annotations["projectcalico.org/"+name]
}

// pod is the kit's sandbox, with its object in the API. It answers on port 80 with its ID, which is also its name.
type pod struct {
	*nettest.Pod
	node *node
}

// newPod makes a pod's object and sandbox, and does not attach it. metadata may be nil.
func (n *node) newPod(metadata object) *pod {
	n.cluster.Helper()
	return n.newPodWith(metadata, object{})
}

// newPodWith also takes more keys for its spec.
func (n *node) newPodWith(metadata, spec object) *pod {
	n.cluster.Helper()
	p := &pod{n.NewPod(unique("pod"), n.Network), n}
	named := object{"name": p.ID}
	maps.Copy(named, metadata)
	spec["nodeName"], spec["containers"] = n.name, containers
	must(server.Create("/api/v1/namespaces/"+n.cluster.namespace+"/pods", object{"metadata": named, "spec": spec}))
	var created struct{ Metadata struct{ UID string } }
	must(server.Get(p.path(), &created))
	p.SandboxOf(n.cluster.namespace, p.ID, created.Metadata.UID)
	return p
}

func (p *pod) path() string {
	return "/api/v1/namespaces/" + p.node.cluster.namespace + "/pods/" + p.ID
}

// run attaches the pod, and reports its addresses as a kubelet does.
func (p *pod) run() *pod {
	p.node.cluster.Helper()
	p.MustRun("ADD")
	var addresses []object
	for i := range p.Result.IPs {
		addresses = append(addresses, object{"ip": p.Result.Addr(i)})
	}
	must(server.Patch(p.path()+"/status", object{"status": object{
		"phase": "Running", "podIP": p.Result.Addr(0), "podIPs": addresses, "hostIP": p.node.V4, "hostIPs": []object{{"ip": p.node.V4}},
	}}))
	return p
}

// awaitPath waits for the routes to another pod, and then requires that it sees this pod's own addresses.
func (p *pod) awaitPath(other *pod) {
	p.node.cluster.Helper()
	for i := range other.Result.IPs {
		nettest.Eventually(p.node.cluster, p.ID+" reaches "+other.Result.Addr(i), func() bool {
			_, err := p.Fetch("tcp", other.Result.Addr(i), 80, 200*time.Millisecond)
			return err == nil
		})
	}
	p.TalksTo(other.Pod)
}
