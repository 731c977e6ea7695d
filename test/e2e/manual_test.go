//go:build e2e

package e2e

import (
	"os"
	"strings"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
)

// checkGettingStarted runs the commands of the manual's page for Kubernetes, on a cluster that deploy/cleat.yaml has networked.
// They can all be repeated, so the page needs no cluster of its own.
func (c *cluster) checkGettingStarted() {
	for _, step := range doctest.Read(c.t, "../../docs/getting-started/kubernetes.md").Steps() {
		var printed string
		switch {
		case step.Script == "make image\n":
			// `make e2e` has run that already.
			_, err := os.Stat(imageArchive)
			c.require(err)
		case strings.HasPrefix(step.Script, "make kubectl-cleat\n"):
			// That too, and the bed has it on its PATH.
			c.on("cp", "kubectl cleat --version")
		case strings.HasPrefix(step.Script, "ctr "):
			printed = c.on("n1", "cd ../../dist\n"+step.Script)
		default:
			printed = c.on("cp", "cd ../..\n"+step.Script)
		}
		if !step.ShownIn(printed) {
			c.t.Errorf("under %q, the commands\n%sprinted\n%s\nand the page shows\n%s", step.Heading, step.Script, printed, step.Output)
		}
	}
}
