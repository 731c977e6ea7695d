package agent

import (
	"fmt"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestReapsAsLinksVanish(t *testing.T) {
	each(t, map[string]string{"bridged": bridged, "routed": routed, "standalone": local}, func(t *testing.T, network string) {
		var n *node
		if network == local {
			n = standalone(t)
		} else {
			n = newSite(t, dualStack(hostGW)).node().up("--ip-masq")
		}
		survivor := n.limited("survivor", network, 8080)
		before := n.Snapshot()
		var victims []*nettest.Pod
		for i := range outrunsAttachmentTimer {
			victims = append(victims, n.limited(fmt.Sprint("victim", i), network, 9000+i))
		}
		// Each ends only once the last has been reaped.
		ended := 0
		nettest.Eventually(t, "the reaping of each in turn", func() bool {
			reaped := int(n.agent.Metric("cleat_reaps_total"))
			if reaped == ended && ended < len(victims) {
				victims[ended].Destroy()
				ended++
			}
			return reaped == len(victims)
		})
		n.Unchanged(before)
		expect.Contains(t, n.agent.Log(), "event=reap container=victim0")
		expect.Equal(t, "events", len(n.Events("reap")), len(victims))
		victims[0].MustRun("DEL")
		wantPublished(survivor, 8080)
	})
}

func TestReportOnly(t *testing.T) {
	t.Parallel()
	n := standalone(t)
	n.Cleat("reaper report-only")
	p := n.pod("p", local)
	n.Kill(p.Container)
	n.awaitLog("event=would-reap container=p")
	n.Sh("ip link add spare type veth peer name other; ip link del spare")
	time.Sleep(500 * time.Millisecond) // That round must say nothing new.
	expect.Equal(t, "leases", len(n.Leases("local")), 2)
	expect.Equal(t, "reports", len(n.Events("would-reap")), 1)
	expect.Equal(t, "reaps", n.agent.Metric("cleat_reaps_total"), 0)

	n.Cleat("reaper on")
	n.Sh("ip link add spare type veth peer name other; ip link del spare")
	nettest.Eventually(t, "the reaping", func() bool { return len(n.Leases("local")) == 0 })
}

func TestStandaloneMakesNothing(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	before := n.Snapshot()
	n.up("--standalone")
	_, err := n.Try(n.BinDir + "/cleat peers")
	expect.Contains(t, fmt.Sprint(err), "--standalone, so this host has no peers")
	n.stop()
	n.Unchanged(before)
}

// Each DEL takes all the time that a round has for third parties, and no event asks for another round.
func TestReapsABacklogOfSlowRemovals(t *testing.T) {
	t.Parallel()
	n := newLAN(t).node()
	n.WithPlugins()
	n.Script("slow", `[ $CNI_COMMAND != DEL ] || sleep 1; exec "$(dirname "$0")/host-local"`)
	network := conflist("slow", `{"type": "ptp", "ipam": {"type": "slow", "subnet": "10.90.0.0/24"}}`)
	var victims []*nettest.Pod
	for i := range outrunsAttachmentTimer {
		victims = append(victims, n.pod(fmt.Sprint("victim", i), network))
	}
	for _, p := range victims {
		n.Kill(p.Container)
	}
	expect.Equal(t, "leases", len(n.Leases("slow")), len(victims))
	n.up("--standalone")
	nettest.Eventually(t, "every lease to return", func() bool { return len(n.Leases("slow")) == 0 })
}
