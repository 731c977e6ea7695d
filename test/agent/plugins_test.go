package agent

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestOverwrittenPluginsComeBack(t *testing.T) {
	t.Parallel()
	n := nettest.NewNode(t, "/var/lib/plugins")
	n.Sh("%s/cleat install --agent=false --except tuning,calico --bin-dir %s", nettest.Plugins, n.BinDir)
	agent := n.StartAgent("--standalone").Await()
	awaitRepairs := func(count float64) {
		t.Helper()
		nettest.Eventually(t, "the repair", func() bool { return agent.Metric(`cleat_repairs_total{part="plugins"}`) >= count })
	}

	// Calico's installer moves each file into place. More repairs in a row than the timer allows show that events drive them.
	for round := range outrunsAttachmentTimer {
		n.Sh(`cd %s; for name in tuning calico flannel host-local portmap; do
			cp %s/portmap $name.tmp; mv $name.tmp $name; done`, n.BinDir, nettest.Reference)
		awaitRepairs(float64(2 * (round + 1)))
	}
	expect.Equal(t, "the links", n.Sh("cd %s; readlink portmap host-local | xargs", n.BinDir), "cleat cleat")
	n.Sh("cd %s; for name in tuning calico flannel .cleat-replaced/portmap; do cmp $name %s/portmap; done", n.BinDir, nettest.Reference)

	// An older installer writes through the link.
	n.Sh("cp %s/bandwidth %s/bandwidth", nettest.Reference, n.BinDir)
	awaitRepairs(2*outrunsAttachmentTimer + 1)
	p := n.NewPod("a", `{"cniVersion": "1.0.0", "name": "web", "plugins": [
		{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`).Publish(8080).MustRun("ADD")
	if n.Serves(p); !strings.Contains(n.Cleat("ps"), "8080") {
		t.Errorf("the port is not Cleat's:\n%s", n.Cleat("ps"))
	}
}
