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

// TestInFlannelsPlace takes over n1 while n2 stays with Flannel, and hands it back.
func TestInFlannelsPlace(t *testing.T) {
	const namespace = "kube-flannel"
	c := newCluster(t, "BED_NO_CNI=1")
	for _, node := range workers {
		c.on(node, "iptables -w -P FORWARD DROP; testdata/flanneld.sh register rules install")
	}
	for _, node := range workers {
		c.on(node, "testdata/flanneld.sh peers")
	}
	c.bed("import-image", imageArchive)
	c.kubectl("create", "namespace", namespace)
	c.kubectl("create", "-n", namespace, "configmap", "kube-flannel-cfg",
		`--from-literal=net-conf.json={"Network": "10.244.0.0/16", "EnableNFTables": false, "Backend": {"Type": "vxlan"}}`)
	w := c.startWorkload()
	c.checkTraffic(w)

	before := c.snapshot("n1")
	identity := func(c *cluster) string {
		return c.kubectl("get", "node", "n1", "-o", "jsonpath={.metadata.annotations}") +
			c.on("n1", "cat /sys/class/net/flannel.1/address /sys/class/net/flannel.1/ifindex /sys/class/net/cni0/ifindex /run/flannel/subnet.env /etc/cni/net.d/*")
	}
	flannels := identity(c)
	oldPod, n1 := c.startPod("elder", "n1", hostPort+1), nodeAddresses["n1"][0]
	var newcomer pod

	c.step("take over", func(c *cluster) {
		flanneld := c.on("n1", "cp /bin/sleep /opt/flanneld; /opt/flanneld 1800 </dev/null >/dev/null 2>&1 & echo $!")
		c.withoutLoss(w.server, w.outside, func() {
			c.withoutLoss(w.client, w.server, func() {
				c.kubectl("label", "node", "n1", "network=cleat")
				c.helm(namespace, "--set", "mode=flannel,existingConfigMap=kube-flannel-cfg,nodeSelector.network=cleat,apiServer.host=172.30.0.10")
				c.awaitOn("n1", "the agent to wait for flanneld", "grep flanneld /var/log/pods/*_cleat-*/cleatd/*.log")
				c.awaitReadyz("n1", http.StatusServiceUnavailable)
				c.on("n1", "iptables -w -t nat -S FLANNEL-POSTRTG; kill "+flanneld)
				c.awaitRollout(namespace)
				c.awaitOn("n1", "Flannel's chains to go", `rules=$(iptables-save); ! echo "$rules" | grep FLANNEL`)
			})
		})
		if now := identity(c); now != flannels {
			c.t.Errorf("got\n%s\nwant Flannel's annotations, devices and files as they were:\n%s", now, flannels)
		}
		// The agent goes to the address in the values, and so would need no kube-proxy.
		c.on("n1", "ss -Htnp dst 172.30.0.10:6443 | grep cleatd")
		c.on("n2", "test ! -e /opt/cni/bin/cleat; testdata/flanneld.sh peers")
		c.checkTraffic(w)
	})
	c.step("new pod", func(c *cluster) {
		newcomer = c.startPod("newcomer", "n1", hostPort+2)
		c.awaitOnly("n1", w.server, w.neighbour, oldPod, newcomer)
		c.require(errors.Join(c.talk(newcomer, w.client), c.talk(newcomer, oldPod),
			c.reaches(w.outside, n1, hostPort+2, newcomer, w.outside.addresses[0])))
		if got := c.state("n1"); len(got.Attachments) != 1 {
			c.t.Errorf("got %+v, want the newcomer alone to be Cleat's", got)
		}
	})
	c.step("delete a pod of Flannel's", func(c *cluster) {
		id := c.on("n1", "head -n 1 /var/lib/cni/networks/cbr0/"+oldPod.addresses[0])
		c.on("n1", "test -f /var/lib/cni/flannel/"+id)
		c.kubectl("delete", "pod", "elder", "--timeout", timeout.String())
		c.awaitOnly("n1", w.server, w.neighbour, newcomer)
		if left := slices.DeleteFunc(c.snapshot("n1"), func(fact string) bool {
			return !strings.Contains(fact, id) && !strings.Contains(fact, oldPod.addresses[0])
		}); len(left) > 0 {
			c.t.Errorf("the pod left behind:\n%s", strings.Join(left, "\n"))
		}
	})
	c.step("dormant policy", func(c *cluster) { c.testWakingPolicy(namespace, w) })
	c.step("sources on the bridge", func(c *cluster) { c.testTakenOverBridge(w) })
	c.step("policy", func(c *cluster) { c.testPolicy(w, "n1") })
	c.step("handover", func(c *cluster) {
		c.withoutLoss(w.server, w.outside, func() {
			c.withoutLoss(w.client, w.server, func() {
				c.helm(namespace, "--set", "uninstall=true,handover=true")
				c.awaitOn("n1", "the old plugins", "cmp /opt/cni/bin/flannel testdata/flannel-plugin.sh; test ! -e /opt/cni/bin/.cleat-replaced")
				c.require(errors.Join(c.talk(newcomer, w.client), c.reaches(w.outside, n1, hostPort+2, newcomer, "")))
				c.kubectl("delete", "pod", "newcomer", "--timeout", timeout.String())
				// The older pods still depend on Cleat's masquerade.
				c.checkTraffic(w)
				c.awaitReadyz("n1", http.StatusServiceUnavailable)
				c.on("n1", "testdata/flanneld.sh rules peers")
				c.awaitRollout(namespace)
			})
		})
		c.unchanged("n1", before)
		c.checkTraffic(w)
	})
}

// testWakingPolicy follows the manual's steps for a policy that Flannel has ignored.
func (c *cluster) testWakingPolicy(namespace string, w *workload) {
	c.create(policyYAML("default", "dormant", toServer+"ingress: [{from: ["+neighbours+"]}]"))
	c.require(c.talk(w.client, w.server))
	c.on("n1", cleat+" explain client server 80 2>&1 | grep 'does not enforce'")

	c.helm(namespace, "--set", "networkPolicy.enabled=true,networkPolicy.audit=true")
	c.awaitRollout(namespace)
	c.require(c.talk(w.client, w.server))
	c.awaitOn("n1", "the report", cleat+" drops | grep 'default/client .* default/server .*default/dormant (audit'")

	c.helm(namespace, "--set", "networkPolicy.audit=false")
	c.awaitRollout(namespace)
	c.require(errors.Join(c.talk(w.neighbour, w.server), probe{from: c.enter(w.client), protocol: "tcp", address: w.server.addresses[0], port: 80}.send()))
	c.kubectl("delete", "networkpolicy", "dormant")

	// An upgrade that forgets the value must not end it.
	_, err := c.tryOn("cp", fmt.Sprintf("$HELM upgrade -n %s cleat %s --set mode=flannel,existingConfigMap=kube-flannel-cfg", namespace, chart))
	if !strings.Contains(fmt.Sprint(err), "set networkPolicy.enabled to true or false") {
		c.t.Fatalf("got %v, want a refusal", err)
	}
	// A rollback asks nobody. The agent goes on enforcing, and so must keep its rights.
	c.on("cp", fmt.Sprintf("$HELM rollback -n %s cleat 1", namespace))
	c.awaitRollout(namespace)
	c.on("n1", "grep 'NetworkPolicy stays on' /var/log/pods/*_cleat-*/cleatd/*.log")
}
