//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"
)

// TestConformance runs the tests of ../conformance, which is another Go module, on a cluster that the chart has networked.
func TestConformance(t *testing.T) {
	const built = "../../bin/conformance/"
	// The suite uses no Service.
	c := newCluster(t, "BED_NO_CNI=1", "BED_PROXY=none", "BED_AGNHOST="+built+"agnhost")
	c.bed("import-image", imageArchive)
	c.helm("kube-system", "--set", "apiServer.host=172.30.0.10")
	c.awaitRollout("kube-system")

	// Each wrong verdict takes the whole timeout, so the first is the last.
	out := c.bed("node-exec", "cp", built+"conformance.test", "-test.v", "-test.failfast", "-test.run", os.Getenv("E2E_CONFORMANCE"),
		"-wait", timeout.String(), "-api-crd", built+"crd.yaml", "-chart-crd", chart+"/kinds/policy/clusternetworkpolicies.yaml")
	if strings.Contains(out, "--- SKIP") || strings.Contains(out, "no tests to run") {
		t.Fatalf("a test was skipped, or E2E_CONFORMANCE matches none:\n%s", out)
	}
	for line := range strings.Lines(out) {
		if result, found := strings.CutPrefix(strings.TrimSpace(line), "--- "); found && strings.Count(result, "/") < 2 {
			t.Log(result)
		}
	}
}
