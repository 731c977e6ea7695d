package runtimes

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// containerd2 returns the directory of the first release that calls STATUS, where scripts/packages.sh has unpacked it.
func containerd2(t *testing.T) string {
	t.Helper()
	dir, err := filepath.Abs("../../.cache/containerd2/usr/bin")
	if err == nil {
		err = exec.Command(filepath.Join(dir, "containerd"), "--version").Run()
	}
	if err != nil {
		t.Skipf("containerd 2 from Debian 14 is missing, or does not run here: %v", err)
	}
	return dir
}

// unready returns why the kubelet would call the node NotReady, or "" if it would not.
func (c cri) unready() string {
	c.t.Helper()
	answer, err := c.Status(c.t.Context(), new(api.StatusRequest))
	if err != nil {
		c.t.Fatal(err)
	}
	for _, condition := range answer.Status.Conditions {
		if condition.Type == api.NetworkReady && condition.Status {
			return ""
		} else if condition.Type == api.NetworkReady {
			return condition.Reason + ": " + condition.Message
		}
	}
	return "the runtime has no condition " + api.NetworkReady
}

func TestContainerd2KeepsTheNodeReady(t *testing.T) {
	t.Parallel()
	// As the agent writes it, the list leaves the version to the runtime.
	c := newCRIFrom(t, containerd2(t), `{"cniVersion": "0.4.0", "cniVersions": ["0.4.0", "1.0.0", "1.1.0"], "name": "cbr0",
		"plugins": [{"type": "flannel"}, {"type": "portmap", "capabilities": {"portMappings": true}}]}`)
	wantReady := func(when string) {
		t.Helper()
		if why := c.unready(); why != "" {
			t.Errorf("%s, the node is not ready: %s", when, why)
		}
	}
	wantRefused := func(name, why string) {
		t.Helper()
		if _, err := c.tryRun(name); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("sandbox %s: got %v, want an error with %q", name, err, why)
		}
	}
	if why := c.unready(); !strings.Contains(why, "subnet.env") {
		t.Fatalf("with no subnet, got %q, want the node not ready for lack of subnet.env", why)
	}
	c.Must(func() error { return os.Mkdir("/run/flannel", 0o755) })
	c.writeFile("/run/flannel/subnet.env", "FLANNEL_NETWORK=10.5.0.0/16\nFLANNEL_SUBNET=10.5.0.1/30\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n")
	wantReady("with a subnet")

	stop := c.run("first")
	wantRefused("second", "no IP addresses available")
	wantReady("with a full range")

	c.Sh("rm -r /run/flannel /run/cleat")
	wantReady("with no subnet.env")
	wantRefused("third", "subnet.env")
	stop()
	wantReady("with no pod left")

	c.writeFile("/var/lib/net.d/10-test.conflist", `{"cniVersion": "1.1.0", "name": "cbr0", "plugins": [{"type": "bridge", "mtu": -1}]}`)
	nettest.Eventually(t, "a bad configuration to count", func() bool { return strings.Contains(c.unready(), "mtu") })
}
