package docs

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestGettingStartedWithContainerd(t *testing.T) {
	t.Parallel()
	shell := doctest.NewShell(t)
	shell.Sh(`printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/run/containerd.toml`)
	shell.Start(nil, "/usr/bin/containerd", "--log-level", "error", "--config", "/run/containerd.toml")
	// Cgroups are the machine's, so the container's gets a name of its own. With no CPU share, it needs no controller.
	shell.Override("ctr", fmt.Sprintf(`if [ "$1" = run ]; then shift; set -- run --null-io --cpu-shares 0 --cgroup cleat-test-%s "$@"; fi
		exec /usr/bin/ctr "$@"`, rand.Text()))
	nettest.Eventually(t, "containerd", func() bool {
		_, err := shell.Try("test -S " + nettest.ContainerdSocket + "; ctr version")
		return err == nil
	})
	t.Cleanup(func() { shell.Sh("ctr task ls -q | xargs -r ctr task rm -f") })

	shell.Follow(doctest.Read(t, root+"/docs/getting-started/containerd.md").Steps())

	if leases := shell.Leases("web"); len(leases) > 0 {
		t.Errorf("the page says that the agent cleans up, and these leases are left: %v", leases)
	}
}

// Debian's Podman 4 takes the page's branch for CNI. The branch for netavark is run by test/e2e/podman.
func TestGettingStartedWithPodman4(t *testing.T) {
	t.Parallel()
	shell := doctest.NewShell(t)
	shell.UsePodman("/usr/bin/podman", "")
	steps := doctest.Read(t, root+"/docs/getting-started/podman.md").Steps()
	shell.Follow(slices.DeleteFunc(steps, func(step doctest.Step) bool { return strings.HasPrefix(step.Heading, "2a.") }))
}
