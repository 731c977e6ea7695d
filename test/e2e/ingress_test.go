//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// These two tests follow a cluster that has the files of testdata/ingress, from keeping Calico to Cleat alone.
// They have a cluster each, since one after the other they would take longer than any other test.

func TestBesideMultusAndCalico(t *testing.T) {
	c := newCalicoCluster(t)
	c.onEachWorker("restarts", (*cluster).testRestarts)
	c.onEachWorker("Docker", (*cluster).testDockerRestarts)
	c.step("take Calico's place", (*cluster).replaceCalico)
}

func TestInPlaceOfMultusAndCalico(t *testing.T) {
	c := newCalicoCluster(t)
	c.step("take Calico's place", (*cluster).replaceCalico)
	c.step("policy", func(c *cluster) {
		c.testPolicy(c.startWorkload(), workers...)
		c.kubectl("delete", "service/server", "pod/server", "pod/neighbour", "pod/client", "--timeout", timeout.String())
	})
	c.onEachWorker("restarts", (*cluster).testRestarts)
	c.onEachWorker("Docker", (*cluster).testDockerRestarts)

	c.step("native type", (*cluster).switchToNativeType)
	c.step("annotations and hot-plug", (*cluster).testAnnotations)
	c.step("stray files", (*cluster).testStrayFiles)
	c.step("lost pools", (*cluster).testLostPools)
	c.step("devices", (*cluster).testDevices)
	c.step("uninstall", (*cluster).testDefinitionsOutliveCleat)
}

// newCalicoCluster installs Cleat beside Calico. n1 has its rules in nftables, and n2 in iptables-legacy.
func newCalicoCluster(t *testing.T) *cluster {
	c := newCluster(t, "BED_NO_CNI=1", "BED_IPTABLES=mixed")
	c.bed("import-image", imageArchive)
	c.step("install beside Calico", func(c *cluster) {
		// Multus has left its own definition of the kind.
		c.kubectl("apply", "-f", "testdata/multus-crd.yaml")
		c.awaitOn("n2", "the kubelet's hint", "iptables-legacy -t mangle -S KUBE-IPTABLES-HINT")
		for _, node := range workers {
			c.on(node, `kubectl get node `+node+` -o jsonpath={.spec.podCIDR} >/etc/cni/pod-cidr
				cp testdata/calico.sh /opt/cni/bin/calico; cp testdata/ingress/* /etc/cni/net.d`)
		}
		c.helm("kube-system", "--set", "mode=plugins")
		c.awaitRollout("kube-system")
		c.on("n1", "cmp testdata/calico.sh /opt/cni/bin/calico")
	})
	return c
}

func (c *cluster) replaceCalico() {
	c.bed("node-exec", "cp", os.Getenv("HELM"), "uninstall", "--namespace", "kube-system", "cleat")
	c.kubectl("wait", "--for=delete", "pods", "-n", "kube-system", "-l", "app.kubernetes.io/name=cleat", "--timeout", timeout.String())
	c.kubectl("get", "crd", "ippools.whereabouts.cni.cncf.io", "network-attachment-definitions.k8s.cni.cncf.io")
	c.applyManifest("cleat.yaml")
	c.create(podYAML("left", "n1", 0) + podYAML("right", "n2", 0))
	c.require(c.talk(c.findPod("left", "n1"), c.findPod("right", "n2")))
	for _, node := range workers {
		c.on(node, "diff -r testdata/ingress /etc/cni/net.d; ip route | grep ' dev cali'; /opt/cni/bin/cleat doctor")
	}
	c.kubectl("delete", "pods", "left", "right", "--timeout", timeout.String())
}

func (c *cluster) testRestarts(node string) {
	name := "ingress-" + node
	c.createWebPod(name, node, "kubernetes.io/ingress-bandwidth: 10M, kubernetes.io/egress-bandwidth: 20M")
	address := c.awaitPod(name, node, "")
	c.checkIngress("the start", node, address)
	for restart := range 6 {
		c.bed("crash", node)
		address = c.awaitPod(name, node, address)
		c.checkIngress(fmt.Sprint("restart ", restart+1), node, address)
	}
	c.delBare(node, c.on(node, "head -n 1 /var/lib/cni/networks/k8s-pod-network/"+address+` | tr -d '\r'`))
	c.kubectl("delete", "pod", name, "--timeout", timeout.String())
}

// testDockerRestarts calls the plugins as the kubelet's Docker shim did, which sends no DEL for a container that has ended.
func (c *cluster) testDockerRestarts(node string) {
	const docker = "testdata/docker.sh "
	name := "docker-" + node
	// The node's own kubelet waits for the volume, and so makes no sandbox.
	c.create(`{apiVersion: v1, kind: Pod, metadata: {name: ` + name + `}, spec: {nodeName: ` + node + `, volumes: [{name: absent, secret: {secretName: absent}}],
  containers: [{name: web, image: none, volumeMounts: [{name: absent, mountPath: /absent}]}]}}`)
	var id string
	for restart := range 3 {
		if restart > 0 {
			c.on(node, docker+"stop")
		}
		c.on(node, docker+"start")
		c.awaitOn(node, "dockerd", docker+"load -i $BED_DIR/images/0-busybox.tar")
		id = c.on(node, docker+`run --detach --network none --stop-signal KILL bed.local/busybox:1 sh -c 'until test -s /tmp/address; do sleep 0.1; done
			for port in 80 443; do nc -ll -p $port -e echo $(cat /tmp/address):$port & done; wait'`)
		address := c.on(node, fmt.Sprintf(`pid=$(%s inspect -f '{{.State.Pid}}' %s)
			jq '.runtimeConfig = {portMappings: [80, 443 | {hostPort: ., containerPort: ., protocol: "tcp"}],
				bandwidth: {ingressRate: 10000000, ingressBurst: 2147483647, egressRate: 20000000, egressBurst: 2147483647}}' /etc/cni/net.d/00-multus.conf |
				CNI_COMMAND=ADD CNI_CONTAINERID=%[2]s CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin CNI_NETNS=/proc/$pid/ns/net \
				CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=%s;K8S_POD_INFRA_CONTAINER_ID=%[2]s' /opt/cni/bin/multus-shim >/run/result || { cat /run/result; exit 1; }
			jq -r '.ips[0].address | split("/")[0]' /run/result | tee /proc/$pid/root/tmp/address`, docker, id, name))
		c.awaitOn(node, "the server", docker+"exec "+id+" netstat -ltn | grep -c LISTEN | grep 2")
		c.checkIngress(fmt.Sprint("Docker's restart ", restart), node, address)
	}
	c.delBare(node, id)
	c.on(node, docker+"stop")
	c.kubectl("delete", "pod", name, "--force")
}

// ingress is what a node has for its ingress controllers.
type ingress struct {
	Leases, Mappings, Limits []string
	Veths, IFBs              int
}

func (c *cluster) ingress(node string) ingress {
	c.t.Helper()
	s := c.state(node)
	return ingress{
		Leases: s.Leases, Mappings: s.Mappings, Veths: s.Veths, IFBs: strings.Count(c.on(node, "ip -oneline link show type ifb"), "mtu"),
		Limits: sorted(strings.Fields(c.on(node, `tc qdisc show | sed -n 's/^qdisc tbf .* rate \([^ ]*\) .*/\1/p'`))),
	}
}

// checkIngress requires that the first connection to each port reaches the pod at address, and that nothing is left of any other.
func (c *cluster) checkIngress(after, node, address string) {
	c.t.Helper()
	for _, hostPort := range []int{80, 443} {
		if got, err := c.fetch(node, hostPort); got != fmt.Sprintf("%s:%d", address, hostPort) {
			c.t.Fatalf("after %s: port %d: got an answer from %q (%v), want one from %s", after, hostPort, got, err, address)
		}
	}
	c.requireIngress(after, node, ingress{
		Leases: []string{address}, Mappings: []string{"tcp 443 " + address, "tcp 80 " + address}, Limits: []string{"10Mbit", "20Mbit"}, Veths: 1, IFBs: 1,
	})
	other := map[string]string{"n1": "iptables-legacy-save", "n2": nftButPolicy}[node]
	if rules := c.on(node, other); strings.Contains(rules, address) {
		c.t.Fatalf("after %s: the other driver has rules:\n%s", after, rules)
	}
}

func (c *cluster) requireIngress(after, node string, want ingress) {
	c.t.Helper()
	if diff := cmp.Diff(want, c.ingress(node), cmpopts.EquateEmpty()); diff != "" {
		c.t.Fatalf("after %s (-want +got):\n%s", after, diff)
	}
}

// delBare sends a DEL with no runtimeConfig, result, namespace or pod, which must remove everything.
func (c *cluster) delBare(node, sandbox string) {
	c.t.Helper()
	c.on(node, "CNI_COMMAND=DEL CNI_CONTAINERID="+sandbox+" CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin /opt/cni/bin/multus-shim </etc/cni/net.d/00-multus.conf")
	c.requireIngress("DEL", node, ingress{})
}
