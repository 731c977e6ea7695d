//go:build e2e

package e2e

import (
	"fmt"
	"strings"
)

// switchToNativeType takes the files of Multus and Calico away, and turns hot-plug on.
func (c *cluster) switchToNativeType() {
	for _, node := range workers {
		c.on(node, "rm /etc/cni/net.d/*")
	}
	c.kubectl("patch", "-n", "kube-system", "daemonset/cleat", "--type=json", "-p", `[
		{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--hot-plug"},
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

func (c *cluster) testAnnotations() {
	c.create(asking("lan", podYAML("born", "n1", hostPort)) + podYAML("plugged", "n2", 0))
	born, plugged := c.findPod("born", "n1"), c.findPod("plugged", "n2")
	c.require(c.reaches(plugged, nodeAddresses["n1"][0], hostPort, born, ""))
	const onLAN = `.[] | select(.name == "default/lan") | .ips[0]`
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

// testDefinitionsOutliveCleat follows the manual's steps, with pods still on a pool.
func (c *cluster) testDefinitionsOutliveCleat() {
	c.applyManifest("uninstall.yaml")
	c.kubectl("delete", "--wait=false", "-f", "../../deploy/uninstall.yaml")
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
