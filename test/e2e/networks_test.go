//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// switchToNativeType takes the files of Multus and Calico away, leaves a broken one, and turns hot-plug on.
func (c *cluster) switchToNativeType() {
	for _, node := range workers {
		c.on(node, "rm /etc/cni/net.d/*; echo '{' >/etc/cni/net.d/99-old.conflist")
	}
	c.kubectl("patch", "-n", "kube-system", "daemonset/cleat", "--type=json", "-p", `[
		{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--hot-plug"},
		{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--whereabouts-reclaim=2s"},
		{"op": "replace", "path": "/spec/updateStrategy/rollingUpdate/maxUnavailable", "value": 2}]`)
	c.awaitRollout("kube-system")
	c.create(definitionYAML("lan", "", `"type": "macvlan", "master": "eth0", "ipam": {"type": "whereabouts", "range": "10.5.0.0/24"}`))
}

func definitionYAML(name, resource, keys string) string {
	return fmt.Sprintf(`---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata: {name: %s, annotations: {k8s.v1.cni.cncf.io/resourceName: %q}}
spec: {config: '{"cniVersion": "1.0.0", %s}'}
`, name, resource, keys)
}

// asking adds the annotation to the text of podYAML.
func asking(networks, pod string) string {
	return strings.Replace(pod, "metadata: {", "metadata: {annotations: {k8s.v1.cni.cncf.io/networks: '"+networks+"'}, ", 1)
}

// awaitStatus waits until a jq filter yields something from a pod's network-status, and returns that.
func (c *cluster) awaitStatus(pod, filter string) string {
	c.t.Helper()
	return c.awaitOn("cp", "the status of "+pod, `kubectl get pod `+pod+` -o json |
		jq -er '.metadata.annotations["k8s.v1.cni.cncf.io/network-status"] | fromjson | `+filter+`'`)
}

const onLAN = `.[] | select(.name == "default/lan") | .ips[0]`

func (c *cluster) testAnnotations() {
	c.create(asking("lan", podYAML("born", "n1", hostPort)) + podYAML("plugged", "n2", 0))
	born, plugged := c.findPod("born", "n1"), c.findPod("plugged", "n2")
	c.require(c.reaches(plugged, nodeAddresses["n1"][0], hostPort, born, ""))
	c.withoutLoss(plugged, born, func() {
		c.kubectl("annotate", "pod", "plugged", "k8s.v1.cni.cncf.io/networks=lan@data")
		c.require(c.reaches(plugged, c.awaitStatus("born", onLAN), 80, born, c.awaitStatus("plugged", onLAN)))
		c.kubectl("annotate", "pod", "plugged", "k8s.v1.cni.cncf.io/networks-")
		c.awaitStatus("plugged", "length == 1")
		c.on("n2", "! "+plugged.command("ip link show data"))
	})
	_, err := c.feed(asking("lan", podYAML("static", "n1", 0)), "node-exec", "n1", "tee", "/etc/kubernetes/manifests/static.yaml")
	c.require(err)
	c.require(c.reaches(born, c.awaitStatus("static-n1", onLAN), 80, c.findPod("static-n1", "n1"), ""))
}

// testStrayFiles follows containerd, which stops at a broken file only if that sorts first.
func (c *cluster) testStrayFiles() {
	c.on("n2", "mv /etc/cni/net.d/99-old.conflist /etc/cni/net.d/05-old.conflist")
	c.awaitOn("n2", "containerd to stop at it", "grep -l 'failed to load CNI config list file .*05-old' $BED_DIR/log/*")
	c.awaitReadyz("n2", http.StatusServiceUnavailable)
	c.on("n2", "/opt/cni/bin/cleat doctor | grep 'stops at its first file.*05-old'")
	for _, node := range workers {
		c.on(node, "rm /etc/cni/net.d/*-old.conflist")
		c.awaitReadyz(node, http.StatusOK)
	}
}

// testLostPools deletes the kinds while two pods on n1 have addresses, and n2 has none.
func (c *cluster) testLostPools() {
	const crds = "../../deploy/crds.yaml"
	held := []string{c.awaitStatus("born", onLAN), c.awaitStatus("static-n1", onLAN)}
	c.kubectl("delete", "-f", crds)
	c.kubectl("apply", "-f", crds)
	c.kubectl("wait", "--for", "condition=established", "-f", crds)
	c.await("the kind to be served", func() error {
		_, err := c.feed(definitionYAML("lan", "", `"type": "macvlan", "master": "eth0",
  "ipam": {"type": "whereabouts", "range": "10.005.0.0/24", "range_end": "10.5.1.9"}`), "kubectl", "create", "--validate=false", "-f", "-")
		return err
	})
	c.create(asking(`[{"name": "lan", "default-route": ["0.0.0.0"]}]`, podYAML("newcomer", "n2", 0)))
	newcomer, address := c.findPod("newcomer", "n2"), c.awaitStatus("newcomer", onLAN)
	if slices.Contains(held, address) {
		c.t.Fatalf("the new pod has %s, and the living have %v", address, held)
	}
	c.on("n2", newcomer.command("ip route show default")+" | grep '^default dev net1'")
	c.require(c.reaches(newcomer, held[0], 80, c.findPod("born", "n1"), address))
	c.awaitOn("cp", "the pool to list them all", `kubectl get -n kube-system ippool 10.5.0.0-24 -o json |
		jq -e '[.spec.allocations[].podref] | sort == ["default/born", "default/newcomer", "default/static-n1"]'`)
}

// testDefinitionsOutliveCleat follows the manual's steps, with pods still on a pool.
func (c *cluster) testDefinitionsOutliveCleat() {
	c.applyManifest("uninstall.yaml")
	c.kubectl("delete", "--wait=false", "-f", "../../deploy/uninstall.yaml")
	c.kubectl("delete", "--wait=false", "--ignore-not-found", "-f", "../../deploy/cleat.yaml")
	c.kubectl("get", "net-attach-def", "lan")
	c.kubectl("get", "-n", "kube-system", "ippool", "10.5.0.0-24")
	if left := c.kubectl("get", "-A", "roles,rolebindings,clusterroles,clusterrolebindings", "-l", "app.kubernetes.io/name=cleat", "-o", "name"); left != "" {
		c.t.Errorf("these are left: %s", left)
	}
	for _, node := range workers {
		if left := c.on(node, "find /opt/cni/bin /etc/cni/net.d -mindepth 1; cmp testdata/calico.sh /opt/cni/bin/calico"); left != "/opt/cni/bin/calico" {
			c.t.Errorf("%s has %q, want only the plugin that it had before", node, left)
		}
	}
}
