package recovery

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// stepClockBack dates all that is on the disk in the future. No namespace has a wall clock of its own to set.
func (n *node) stepClockBack() {
	n.t.Helper()
	n.Sh(`for file in %s/*.json; do
			[ -e $file ] || continue
			text=$(sed -E 's/"created": ?"[0-9]{4}/"created":"2099/' $file)
			echo "$text" | tee $file | grep -q 2099
		done
		find %s -type f -exec touch -d 2099-01-01 {} +`, records, stateDir)
}

func TestAfterTheClockStepsBack(t *testing.T) {
	t.Parallel()
	t.Run("a pod's next sandbox takes its port", func(t *testing.T) {
		t.Parallel()
		n := newNode(t, "nft", bridge, 2)
		n.prime(cleat)
		earlier, later := n.newPod("earlier", 0), n.newPod("later", 1)
		earlier.Call.Args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_UID=1"
		later.Call.Args = earlier.Call.Args
		later.Publish(earlier.Ports[0])
		n.start(cleat, earlier)
		n.stepClockBack()
		n.serves("after its ADD", n.start(cleat, later))
		// A rebuild from the records must not take the later one for the earlier.
		n.Sh("nft flush ruleset")
		_, _ = n.command("repair") // It may tell of the port that has moved.
		n.serves("after a flush and `cleat repair`", later)
		n.Del(n.Network, earlier.Call)
		n.serves("after the earlier sandbox's DEL", later)
		n.Del(n.Network, later.Call)
		n.none("the host has gained", n.gained())
	})
	t.Run("a GC list removes what it omits", func(t *testing.T) {
		t.Parallel()
		n := newNode(t, "nft", bridge, 2)
		n.prime(cleat)
		omitted, listed := n.start(cleat, n.newPod("omitted", 0)), n.start(cleat, n.newPod("listed", 1))
		n.stepClockBack()
		list := nettest.Call{Extra: `{"cni.dev/valid-attachments": [{"containerID": "listed", "ifname": "eth0"}]}`}
		if _, err := n.Chain("GC", strings.Replace(n.Network, "1.0.0", "1.1.0", 1), list); err != nil {
			t.Fatal(err)
		}
		n.none("GC leaves", omitted.traces(n.gained()))
		n.serves("after GC", listed)
	})
	for _, by := range []maker{cleat, reference} {
		t.Run("the dead make room/"+string(by), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "nft", ptp, 1)
			n.kill(n.start(by, n.newPod("dead", 0)))
			n.stepClockBack()
			n.serves("after its ADD", n.start(cleat, n.newPod("heir", 0)))
		})
	}
}
