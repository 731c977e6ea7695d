//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// TestPluginsOnly puts Cleat under the bed's own network, which the reference plugins have run so far.
func TestPluginsOnly(t *testing.T) {
	c := newCluster(t)
	c.bed("import-image", imageArchive)
	oldPod, client := c.startPod("elder", "n1", hostPort), c.startPod("client", "n2", 0)
	before := c.snapshot("n1")
	n1 := nodeAddresses["n1"][0]
	var server pod
	checkTraffic := func(c *cluster) {
		c.t.Helper()
		c.require(errors.Join(c.talk(client, oldPod), c.talk(client, server),
			c.reaches(client, n1, hostPort, oldPod, ""), c.reaches(client, n1, hostPort+1, server, "")))
	}

	c.step("install", func(c *cluster) {
		c.helm("kube-system", "--set", "mode=plugins,multiNetwork.enabled=false,extraArgs={--cri-grace=2s}")
		c.awaitRollout("kube-system")
		server = c.startPod("server", "n1", hostPort+1)
		checkTraffic(c)
		if got := c.state("n1"); len(got.Attachments) != 1 || !slices.Equal(got.InRules, server.addresses) {
			c.t.Errorf("got %+v, want the server alone to be Cleat's", got)
		}
		if got := c.on("n1", "ls /etc/cni/net.d; ip -brief link show type vxlan"); got != "10-bed.conflist" {
			c.t.Errorf("got %q, want the bed's network and no tunnel", got)
		}
		if got := c.kubectl("get", "clusterroles,clusterrolebindings", "-l", "app.kubernetes.io/name=cleat", "-o", "name"); got != "" {
			c.t.Errorf("got %q, want no access to the API", got)
		}
	})
	c.step("flush", func(c *cluster) {
		c.on("n1", "nft delete table inet cleat")
		c.await("the host port", func() error { return c.reaches(client, n1, hostPort+1, server, "") })
	})
	c.step("sandbox dropped from the CRI list", func(c *cluster) {
		// It is older than the victim, so a reaper that went by the list alone would take it first.
		c.on("n1", "ctr images import $BED_DIR/images/0-busybox.tar; "+
			"ctr run --detach --cni --null-io bed.local/busybox:1 bystander")
		bystander := pod{name: "bystander", node: "n1", netns: c.on("n1", `ctr tasks ls | awk '$1 == "bystander" {print "/proc/" $2 "/ns/net"}'`)}
		bystander.addresses = strings.Fields(c.on("n1", bystander.command(`ip -4 -o addr show eth0 | awk -F '[ /]+' '{print $4}'`)))
		victim := c.startPod("victim", "n1", hostPort+2)
		id := c.on("n1", "head -n 1 /var/lib/cni/networks/bed/"+victim.addresses[0])
		c.awaitOn("n1", "the agent to see it listed", "grep -r --include='sandboxes*' "+id+" /run/cleat /var/lib/cni/cleat")
		c.dropSandbox(victim)
		c.awaitOnly("n1", oldPod, server, bystander)
		// Its namespace lives, so only the list can have marked it dead.
		c.on("n1", victim.command("true"))
		c.on("n1", "/opt/cni/bin/cleat events | grep 'reap .*default/victim .*omitted'")
		c.require(c.reaches(bystander, client.addresses[0], 80, client, bystander.addresses[0]))
		checkTraffic(c)

		c.on("n1", "ctr tasks rm --force bystander")
		c.awaitOnly("n1", oldPod, server)
	})
	c.step("handover", func(c *cluster) {
		c.withoutLoss(client, server, func() {
			c.helm("kube-system", "--set", "uninstall=true,handover=true")
			c.awaitOn("n1", "the old plugins", "cmp /opt/cni/bin/bridge /usr/lib/cni/bridge; test ! -e /opt/cni/bin/.cleat-replaced")
		})
		checkTraffic(c)
		// Only n1 has a pod of Cleat's to wait for.
		c.awaitReadyz("n2", http.StatusOK)
		c.awaitReadyz("n1", http.StatusServiceUnavailable)
		c.kubectl("delete", "pod", "server", "--timeout", timeout.String())
		c.awaitRollout("kube-system")
		c.unchanged("n1", before)
		c.require(errors.Join(c.talk(client, oldPod), c.reaches(client, n1, hostPort, oldPod, "")))
	})
}

// dropSandbox has containerd forget a pod with no DEL. Its namespace stays mounted.
func (c *cluster) dropSandbox(p pod) {
	c.t.Helper()
	// The kubelet would send the DEL. Stopped, it learns of nothing until the pod is gone from both sides.
	c.on(p.node, "kill -STOP $(cat /run/kubelet.pid)")
	c.kubectl("delete", "pod", p.name, "--force")
	c.on(p.node, fmt.Sprintf(`for id in $(ctr -n k8s.io containers ls -q 'labels."io.kubernetes.pod.name"==%s'); do
		ctr -n k8s.io tasks rm --force $id || true # the runtime may be first
		ctr -n k8s.io containers rm $id
	done
	kill -KILL $(cat /run/containerd.pid) $(cat /run/kubelet.pid)`, p.name))
}
