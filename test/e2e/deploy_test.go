//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
)

const (
	imageArchive = "../../dist/cleat-image.tar"
	chart        = "../../deploy/chart"
)

// applyManifest applies a file of deploy/ as it is, and waits until every agent is ready.
func (c *cluster) applyManifest(file string) {
	c.t.Helper()
	c.kubectl("apply", "-f", "../../deploy/"+file)
	c.awaitRollout("kube-system")
}

// helm installs or upgrades the chart. It does not wait.
func (c *cluster) helm(namespace string, args ...string) {
	c.t.Helper()
	c.bed(append([]string{
		"node-exec", "cp", os.Getenv("HELM"), "upgrade", "--install", "--reuse-values", "--namespace", namespace, "cleat", chart,
	}, args...)...)
}

func (c *cluster) awaitRollout(namespace string) {
	c.t.Helper()
	c.kubectl("rollout", "status", "--namespace", namespace, "daemonset/cleat", "--timeout", timeout.String())
}

// agentRuns lists the container of each agent, which changes when that restarts.
func (c *cluster) agentRuns() []string {
	c.t.Helper()
	return sorted(strings.Fields(c.kubectl("get", "pods", "-A", "-l", "app.kubernetes.io/name=cleat",
		"-o", "jsonpath={.items[*].status.containerStatuses[*].containerID}")))
}

// awaitReadyz waits until a node's agent answers /readyz with this status.
func (c *cluster) awaitReadyz(node string, status int) {
	c.t.Helper()
	c.awaitOn(node, fmt.Sprint("/readyz to answer ", status), fmt.Sprint(
		"curl --silent --noproxy '*' --max-time 5 --include http://127.0.0.1:9765/readyz | grep '^HTTP.* ", status, "'"))
}
