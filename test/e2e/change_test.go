//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// runHelm runs helm with exactly these arguments, in the repository's root.
func (c *cluster) runHelm(args string) {
	c.t.Helper()
	c.on("cp", "cd ../..; "+os.Getenv("HELM")+" "+args)
}

// testMoveToHelm follows the manual, on a cluster whose manifest has been given another image.
func (o overlay) testMoveToHelm(c *cluster) {
	const install = "install cleat deploy/chart -n kube-system --take-ownership --server-side=false"
	page, err := os.ReadFile("../../docs/how-to/kubernetes.md")
	c.require(err)
	expect.Contains(c.t, string(page), "helm "+install+"\n")

	const template = "jsonpath={.metadata.uid} {.metadata.generation} {.spec.template.spec.containers[0].image}"
	agents, before := c.agentRuns(), c.kubectl("get", "-n", "kube-system", "daemonset/cleat", "-o", template)
	c.withoutLoss(o.client, o.server, func() {
		c.runHelm(install + " --set image.tag=" + before[strings.LastIndex(before, ":")+1:])
		c.awaitRollout("kube-system")
	})
	expect.Equal(c.t, "the DaemonSet", c.kubectl("get", "-n", "kube-system", "daemonset/cleat", "-o", template), before)
	if now := c.agentRuns(); !slices.Equal(now, agents) {
		c.t.Errorf("an agent restarted: %v became %v", agents, now)
	}
}

func (o overlay) testChangeOfBackend(c *cluster) {
	const annotations = `jsonpath={.items[*].metadata.annotations.flannel\.alpha\.coreos\.com/backend-%s}`
	// The pings fill the pods' links, whose MTU goes down from 1430.
	c.withoutLossOf(1402, o.client, o.server, func() {
		c.runHelm("upgrade cleat deploy/chart -n kube-system --reuse-values --set netConf.Backend.Type=wireguard")
		c.awaitRollout("kube-system")
		expect.Contains(c.t, c.plugin(0, "status --wait="+timeout.String()), " wireguard on 2 nodes")
		c.await("the annotations to go", func() error {
			if got := c.kubectl("get", "nodes", "-o", fmt.Sprintf(annotations, "change")); got != "" {
				return fmt.Errorf("the nodes publish %s", got)
			}
			return nil
		})
		for _, p := range []pod{o.client, o.server} {
			c.awaitOn(p.node, "the new MTU in "+p.name, p.command("ip link show eth0")+" | grep 'mtu 1420'")
		}
	})
	expect.Equal(c.t, "the nodes' back ends", c.kubectl("get", "nodes", "-o", fmt.Sprintf(annotations, "type")), "wireguard wireguard")
	for _, node := range workers {
		expect.Lacks(c.t, c.on(node, "ip link; nft list table inet cleat"), "flannel.1", "flannel-v6.1", "8472")
	}
	expect.Contains(c.t, c.on("n1", cleat+" doctor"), "full-size packets reach 1 other node over wireguard")
	c.checkTraffic(o.workload)
}
