//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

// TestCalicoMode follows the manual for a new cluster, and for the start of a handover, with real kubelets.
func TestCalicoMode(t *testing.T) {
	if os.Getenv("E2E_CALICO") == "" {
		t.Skip("CI has no time for another cluster, and test/e2e/calico covers the mode without a kubelet; set E2E_CALICO=1")
	}
	const namespace = "kube-system"
	c := newCluster(t, "BED_NO_CNI=1")
	o := overlay{before: map[string][]string{}}
	for _, node := range workers {
		o.before[node] = c.snapshot(node)
	}
	c.bed("import-image", imageArchive)
	c.kubectl("create", "-f", "../../deploy/crds-calico.yaml")
	c.kubectl("wait", "--for", "condition=established", "crd", "--all")
	c.create(`{apiVersion: crd.projectcalico.org/v1, kind: IPPool, metadata: {name: default},
spec: {cidr: 10.244.0.0/16, vxlanMode: Always, natOutgoing: true}}`)
	c.create(`{apiVersion: crd.projectcalico.org/v1, kind: FelixConfiguration, metadata: {name: default}, spec: {bpfEnabled: true}}`)
	c.kubectl("label", "nodes", "--all", "network=cleat")
	c.helm(namespace, "--set", "mode=calico,nodeSelector.network=cleat")
	c.step("refusal", func(c *cluster) {
		c.awaitOn("n1", "the preflight to refuse", "grep eBPF /var/log/pods/*_cleat-*/preflight/*.log")
		c.on("n1", "test ! -e "+cleat)
		c.kubectl("delete", "felixconfiguration", "default")
		c.awaitRollout(namespace)
	})
	o.workload = c.startWorkload()
	c.step("traffic", func(c *cluster) { c.checkTraffic(o.workload) })
	c.step("commands", func(c *cluster) { c.on("n1", cleat+" doctor; "+cleat+" peers") })
	c.step("a handover that is called off", func(c *cluster) {
		c.on("cp", fmt.Sprintf("$HELM install cleat-handover %s -n %s --set mode=calico,uninstall=true,handover=true,nodeSelector.handover=calico",
			chart, namespace))
		c.withoutLoss(o.client, o.server, func() {
			c.kubectl("label", "node", "n1", "network=none", "handover=calico", "--overwrite")
			c.awaitOn("n1", "the uninstaller to wait", curl+" http://127.0.0.1:9765/healthz; nft list table inet cleat_handover")
			c.checkTraffic(o.workload)
			c.kubectl("label", "node", "n1", "network=cleat", "handover-", "--overwrite")
			c.awaitReadyz("n1", http.StatusOK)
		})
		c.require(c.talk(o.client, c.startPod("newcomer", "n1", 0)))
		c.on("cp", "$HELM uninstall cleat-handover -n "+namespace)
	})
	c.step("upgrade", o.testUpgrade)
	c.step("definitions are left alone", func(c *cluster) {
		c.kubectl("delete", "crd", "caliconodestatuses.crd.projectcalico.org")
		out := c.on("cp", fmt.Sprintf("$HELM install --dry-run=server other %s --set mode=calico,calico.crds=true,multiNetwork.crds=false", chart))
		if got := strings.Count(out, "kind: CustomResourceDefinition"); got != 1 {
			c.t.Errorf("the chart has %d definitions, want only the one that the cluster lacks", got)
		}
	})
	c.step("uninstall", func(c *cluster) {
		c.helm(namespace, "--set", "uninstall=true", "--force-conflicts") // The upgrade was kubectl's.
		c.awaitRollout(namespace)
		for _, node := range workers {
			c.unchanged(node, o.before[node])
		}
	})
}
