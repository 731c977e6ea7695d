package recovery

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Podman and nerdctl keep a container's ID over a restart, and the plugins may have been switched between its two lives.
func TestADeadRecordDoesNotSpeakForALaterContainerOfItsID(t *testing.T) {
	t.Parallel()
	for i, k := range []kind{bridge, ptp} {
		t.Run(fmt.Sprint(k, "/", []string{"same address", "another address"}[i]), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "iptables", k, 2)
			first := n.start(cleat, n.newPod("web", 0))
			n.kill(first)
			n.as(reference, func() { n.Del(list(k.first(addresses(1))), nettest.Call{ID: "web", IfName: "eth0"}) })
			later := n.newPod("later", i)
			later.Call.ID = "web"
			later.Publish(8100)
			n.Network = list(k.first(addresses(1)), chained("portmap"), chained("firewall"))
			n.start(reference, later)
			n.succeeds(n.gc())
			n.serves("after `cleat gc`", later)
			for _, addr := range later.addresses {
				n.succeeds(n.Try(fmt.Sprintf("grep web %s/%s", leases, addr)))
			}
			if left := n.Sh("ls %s", records); left != "" {
				t.Errorf("the dead record stays: %s", left)
			}
		})
	}
}

// The earlier ADD's link has the only addresses of the range.
func TestRepeatedAddWithTheRecordLost(t *testing.T) {
	t.Parallel()
	for i, test := range []struct {
		kind kind
		lost string
	}{{bridge, "*"}, {ptp, "*"}, {macvlan, "*"}, {macvlan, "cleat"}} {
		t.Run(fmt.Sprint(test.kind, "/", test.lost), func(t *testing.T) {
			t.Parallel()
			n := newNode(t, drivers[(i+*seed)%2], test.kind, 1)
			n.prime(cleat)
			p := n.start(cleat, n.newPod("web", 0))
			n.Sh("rm -r /run/cleat %s/%s", stateDir, test.lost)
			n.serves("after the second ADD", n.start(cleat, p))
			n.Del(n.Network, p.Call)
			n.none("DEL leaves", p.traces(n.gained()))
		})
	}
}
