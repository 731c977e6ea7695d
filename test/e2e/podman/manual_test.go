//go:build e2e

package podman

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
)

// Podman 5 takes the page's branch for netavark. The branch for CNI is run by test/docs.
func TestGettingStarted(t *testing.T) {
	t.Parallel()
	shell := doctest.NewShell(t)
	// This build of Podman would look for its helpers elsewhere, and keep its networks beside its programs.
	shell.UsePodman(prefix+"/bin/podman", fmt.Sprintf(`helper_binaries_dir = ["%[1]s/lib/podman"]
		conmon_path = ["%[1]s/bin/conmon"]
		runtime = "%[1]s/bin/runc"
		[network]
		network_config_dir = "/etc/containers/networks"`, prefix))
	steps := doctest.Read(t, "../../../docs/getting-started/podman.md").Steps()
	shell.Follow(slices.DeleteFunc(steps, func(step doctest.Step) bool { return strings.HasPrefix(step.Heading, "2b.") }))
}
