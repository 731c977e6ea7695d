package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestCorruptFileBlocksNothing(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		round := 0
		for _, how := range nettest.Corruptions {
			for _, files := range []string{
				"/var/lib/cni/cleat/attachments/*", "/var/lib/cni/networks/web/[0-9f]*",
				"/var/lib/cni/networks/web/last* /var/lib/cni/cleat/events.log /run/cleat/*",
			} {
				round++
				p := startPod(n, fmt.Sprint("a", round), 8080)
				n.Corrupt(how, strings.Fields(files)...)
				n.Finish(p)
			}
		}
	})
}

func TestCorruptFilesNeverFreeALivingPodsAddress(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		pods := fillRange(n, "a", 8000)
		n.Corrupt("half", "/var/lib/cni/cleat/attachments", "/var/lib/cni/networks/web/[0-9f]*", "/run/cleat")
		n.GC(n.Network, "")
		_, err := n.Chain("ADD", n.Network, newPod(n, "b", 8100).Call)
		expect.Refused(t, err, 11)
		n.Serves(pods...)

		// The dead among them make room, and give up their port.
		n.Kill(pods[0].Container)
		pods[0] = startPod(n, "c", pods[0].Ports[0])
		n.Serves(pods...)
		for _, p := range pods {
			n.Del(n.Network, p.Call)
		}
		n.GC(n.Network, "")
		n.Unchanged(n.Clean)
	})
}

func TestPowerCut(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		for _, how := range nettest.Corruptions {
			fillRange(n, "a", 8000)
			n.Corrupt(how, "/var/lib/cni")
			n.Restart()
		}
		pods := fillRange(n, "b", 8000)
		n.Serves(pods...)
		n.Finish(pods...)
	})
}

// Podman starts a container again under its old ID, and another network's call may have come first.
func TestSameIDAfterItsRecordWent(t *testing.T) {
	other := list(`{"type": "bridge", "bridge": "br1", "ipam": {"type": "host-local", "subnet": "10.90.0.0/29"}}`)
	other = strings.Replace(other, `"web"`, `"other"`, 1)
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		for fate, inflict := range map[string]func(*nettest.Pod){
			"corrupt":            func(p *nettest.Pod) { n.Corrupt("half", "/var/lib/cni/cleat/attachments"); n.Kill(p.Container) },
			"corrupt by the cut": func(*nettest.Pod) { n.Corrupt("half", "/var/lib/cni/cleat/attachments"); n.Restart() },
			"lost in the cut":    func(*nettest.Pod) { n.Sh("rm /var/lib/cni/cleat/attachments/*"); n.Restart() },
		} {
			inflict(startPod(n, "a", 8080))
			stranger := n.NewContainer("stranger")
			n.Add(other, stranger.Call())
			again := startPod(n, "a", 8080)
			n.Del(n.Network, again.Call)
			if left := n.Leases("web"); len(left) > 0 {
				t.Fatalf("with a record %s, DEL leaves %v", fate, left)
			}
			n.Del(other, stranger.Call())
			again.Destroy()
			stranger.Destroy()
		}
	})
}

// A DEL that is killed after it freed a lease leaves a record that still names the address.
func TestCorruptLeaseOfASuccessor(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ network, successorsLink string }{
		"with its link":     {native, "true"},
		"without its link":  {native, "ip link del eth0"},
		"on another's link": {strings.Replace(list(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.89.0.0/29"}}`), "1.1.0", "1.0.0", 1), "true"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, test.network, false)
			n.WithPlugins("ptp")
			first := startPod(n, "first", 8080)
			n.Sh("cp -a /var/lib/cni/cleat/attachments /run/records")
			n.Del(n.Network, first.Call)
			lease := "/var/lib/cni/networks/web/" + first.Result.Addr(0)
			successor := newPod(n, "heir", 8081)
			successor.Call.Args = "IgnoreUnknown=1;IP=" + first.Result.Addr(0)
			successor.Result = n.Add(n.Network, successor.Call)
			successor.Sh("%s", test.successorsLink)
			n.Sh("cp /run/records/* /var/lib/cni/cleat/attachments; test -s %s; : >%[1]s", lease)
			n.Del(n.Network, first.Call)
			if !slices.Contains(n.Leases("web"), successor.Result.Addr(0)) {
				t.Fatalf("%s is in use, and its lease is gone", successor.Result.Addr(0))
			}
			n.Finish(successor)
		})
	}
}

func TestLostLedger(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		a := startPod(n, "a", 8080)
		n.Sh("rm -r /var/lib/cni/cleat /run/cleat")
		n.Clean = slices.DeleteFunc(n.Clean, func(fact string) bool { return strings.HasPrefix(fact, "/var/lib/cni/cleat/shared") })
		b := startPod(n, "b", 8081)
		n.Serves(a, b)
		n.Del(n.Network, a.Call)
		n.Serves(b)
		n.Del(n.Network, b.Call)
		// That Cleat had raised route_localnet was in the ledger. The filter stays as long as that does.
		n.Sh("echo 0 >/proc/sys/net/ipv4/conf/br0/route_localnet; tc filter del dev br0 ingress")
		n.Unchanged(n.Clean)
	})
}

// Removing a holder's unfinished step frees nothing, and on a full disk it can be done again and again.
func TestFullRangeOnAFullDisk(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.Sh("cp -a /var/lib/cni /run/saved; mount -t tmpfs -o size=256k full /var/lib/cni; cp -a /run/saved/. /var/lib/cni")
	pods := fillRange(n, "a", 8000)
	n.Must(func() error {
		book := ledger.Ledger{StateDir: "/var/lib/cni/cleat"}
		record, err := book.Load(ledger.Key{Network: "web", ContainerID: "a0", IfName: "eth0"}.Tag())
		if err != nil {
			return err
		}
		record.Steps = append(record.Steps, ledger.Step{Plugin: "tuning"})
		return book.Save(record)
	})
	n.Sh("cat /dev/zero >/var/lib/cni/filler || true")
	_, err := n.Chain("ADD", n.Network, newPod(n, "late", 8100).Call)
	expect.Refused(t, err, 11, "is held by")
	n.Sh("rm /var/lib/cni/filler")
	n.Serves(pods...)
	n.Finish(pods...)
}

func TestFullDisk(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		n.Sh("cp -a /var/lib/cni /run/saved; mount -t tmpfs -o size=256k full /var/lib/cni; cp -a /run/saved/. /var/lib/cni")
		kept, deleted := startPod(n, "a", 8080), startPod(n, "b", 8081)
		n.Sh("cat /dev/zero >/var/lib/cni/filler || true")
		before := n.Snapshot()
		for i := range 20 {
			_, err := n.Chain("ADD", n.Network, newPod(n, fmt.Sprint("c", i), 8082).Call)
			expect.Refused(t, err, 5, "no space left on device")
		}
		n.Unchanged(before)

		n.Del(n.Network, deleted.Call)
		if slices.Contains(n.Leases("web"), deleted.Result.Addr(0)) || strings.Contains(n.Rules(), "8081") {
			t.Errorf("DEL left something: leases %v, rules:\n%s", n.Leases("web"), n.Rules())
		}
		n.Sh("rm /var/lib/cni/filler")
		added := startPod(n, "d", 8082)
		n.Serves(kept, added)
		n.Finish(kept, added)
	})
}
