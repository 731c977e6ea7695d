//go:build e2e

package e2e

import (
	"fmt"
	"strings"
)

// The bed's containerd calls neither STATUS nor CHECK, so these scripts call them as later runtimes do.
const (
	statusScript = `jq '.plugins[0] + {name, cniVersion: "1.1.0"}' /etc/cni/net.d/10-cleat.conflist |
		CNI_COMMAND=STATUS CNI_PATH=/opt/cni/bin /opt/cni/bin/cleat`
	// checkScript goes by the runtime's cache, and prints the ID of each pod that passes.
	checkScript = `for entry in /var/lib/cni/results/cleat-*-eth0; do
		id=$(jq -r .containerId $entry)
		jq '(.config | @base64d | fromjson | .plugins[0] + {name, cniVersion}) + {prevResult: .result, runtimeConfig: .capabilityArgs}' $entry |
			CNI_COMMAND=CHECK CNI_PATH=/opt/cni/bin CNI_IFNAME=eth0 CNI_CONTAINERID=$id \
			CNI_NETNS=$(jq -r '.result.interfaces[].sandbox // empty' $entry) /opt/cni/bin/cleat || exit
		echo $id
	done`
)

// testAgentStopped keeps n1's agent away, with NetworkPolicy on, while Cleat's rules are flushed.
func (o overlay) testAgentStopped(c *cluster) {
	const daemonSet = "daemonset/cleat"
	strategy := c.kubectl("get", "-n", "kube-system", daemonSet, "-o", "jsonpath={.spec.updateStrategy}")
	c.kubectl("patch", "-n", "kube-system", daemonSet, "-p", `{"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
		"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "n2"}}}}}`)
	c.awaitOn("n1", "the agent to stop", "! "+curl+" http://127.0.0.1:9765/healthz")
	c.on("n1", "test -e /var/lib/cni/cleat/policed")
	c.on("n1", statusScript)

	c.on("n1", `nft list tables | awk '/cleat/ {print "delete", $0}' | nft -f -`)
	if passed := strings.Fields(c.on("n1", checkScript)); len(passed) != 2 {
		c.t.Errorf("CHECK ran for %q, want the server and its neighbour", passed)
	}
	c.require(c.reaches(o.server, o.outside.addresses[0], 80, o.outside, nodeAddresses["n1"][0]))
	c.require(c.reaches(o.outside, nodeAddresses["n1"][0], hostPort, o.server, ""))

	c.kubectl("patch", "-n", "kube-system", daemonSet, "-p", fmt.Sprintf(`{"spec": {"updateStrategy": %s,
		"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": null}}}}}`, strategy))
	c.awaitRollout("kube-system")
}
