package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func fillRange(n *nettest.Node, prefix string, firstPort int) (pods []*nettest.Pod) {
	n.T.Helper()
	for i := range 5 {
		pods = append(pods, startPod(n, fmt.Sprint(prefix, i), firstPort+i))
	}
	return pods
}

func statusOf(n *nettest.Node) error {
	_, err := n.Chain("STATUS", n.Network, nettest.Call{})
	return err
}

func TestFullRangeOfTheDead(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		for _, p := range fillRange(n, "a", 8000) {
			p.Destroy() // The kernel may not have ended it when the next ADD comes.
		}
		n.Serves(fillRange(n, "b", 8100)...)
		wantEvent(n, "reap", "a0", "no longer knows its namespace")

		n.Restart()
		pods := fillRange(n, "c", 8100)
		n.Serves(pods...)
		n.Finish(pods...)
	})
}

func TestFullRangeOfTheLivingNamesThem(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		pods := fillRange(n, "a", 8000)
		full := n.Snapshot()
		late := newPod(n, "late", 8100)
		_, err := n.Chain("ADD", n.Network, late.Call)
		expect.Refused(t, err, 11, "no IP addresses available in range set: 10.89.0.1-10.89.0.6", "container a0", "container a4")
		if err := statusOf(n); err != nil {
			t.Fatal(err)
		}
		n.Unchanged(full)

		n.Kill(pods[2].Container)
		n.Add(n.Network, late.Call)
		n.Finish(append(pods, late)...)
	})
}

func TestRequestedAddressOfTheDead(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		holder, claimant := startPod(n, "a", 8080), newPod(n, "b", 8081)
		claimant.Call.Args = "IP=" + holder.Result.Addr(0)
		_, err := n.Chain("ADD", n.Network, claimant.Call)
		expect.Refused(t, err, 101, "container a")

		holder.Destroy()
		n.Add(n.Network, claimant.Call)
		n.Del(n.Network, holder.Call)
		n.Serves(claimant)
		n.Finish(claimant)
	})
}

func TestReusedAddressWorksAtOnceForItsNeighbours(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		neighbour, old, successor := startPod(n, "neighbour", 8000), startPod(n, "old", 8001), newPod(n, "heir", 8002)
		address := old.Result.Addr(0)
		neighbour.Reaches("old", address, 80)
		n.Del(n.Network, old.Call)
		successor.Call.Args = "IP=" + address
		successor.Result = n.Add(n.Network, successor.Call)
		mac := strings.TrimSpace(successor.Sh("ip -br link show eth0 | awk '{print $3}'"))
		if entry := neighbour.Sh("ip neigh show %s", address); !strings.Contains(entry, "lladdr "+mac+" ") {
			t.Errorf("after ADD, the neighbour has %q for the address of %s", entry, mac)
		}
		n.Finish(neighbour, successor)
	})
}

func TestThirdPartyRangeFullOfTheDead(t *testing.T) {
	t.Parallel()
	// Debian's host-local is older than 1.1.0.
	n := newNode(t, strings.Replace(chain, "1.1.0", "1.0.0", 1), false)
	n.WithPlugins("host-local")
	for _, p := range fillRange(n, "a", 8000) {
		p.Destroy()
	}
	pods := fillRange(n, "b", 8100)
	n.Serves(pods...)
	for _, p := range pods {
		// The record replays the call, whatever the configuration says now.
		n.Del(list(`{"type": "bridge"}`), p.Call)
	}
	n.Unchanged(n.Clean)
}

// The ADD finds nobody left to reap, since another reaper was quicker.
func TestThirdPartyRangeFreedAsItRefuses(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, false)
	n.WithPlugins()
	n.Network = strings.NewReplacer("1.1.0", "1.0.0", "host-local", "overtaken").Replace(chain)
	n.Script("overtaken", `/usr/lib/cni/host-local && exit
touch /run/refused
timeout 60 sh -c 'until [ -e /run/reaped ]; do sleep 0.01; done'
exit 1`)
	pods, late := fillRange(n, "a", 8000), newPod(n, "late", 8100)
	added := make(chan error, 1)
	go func() { _, err := n.Chain("ADD", n.Network, late.Call); added <- err }()
	nettest.Eventually(t, "the refusal", func() bool { _, err := n.Try("test -e /run/refused"); return err == nil })
	n.Kill(pods[0].Container)
	n.Cleat("gc")
	wantEvent(n, "reap", "a0", "no longer knows its namespace")
	n.Sh("touch /run/reaped")
	if err := <-added; err != nil {
		t.Fatal(err)
	}
	pods[0] = late
	n.Serves(pods...)
	n.Finish(pods...)
}

func TestThirdPartyIPAMThatRunsOurs(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, false)
	n.WithPlugins()
	n.Script("wrapper", `exec "$(dirname "$0")/host-local"`)
	n.Network = strings.Replace(chain, "host-local", "wrapper", 1)
	dead, living := startPod(n, "a", 8080), startPod(n, "b", 8081)
	n.Kill(dead.Container)
	n.GC(n.Network, "")
	wantStates(n, map[string]string{"b": "alive"})
	n.Serves(living)
	n.Finish(living)
}

func TestEveryAddReapsAFew(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(native, "/29", "/24", 1), false)
	for _, p := range slices.Concat(fillRange(n, "a", 8000), fillRange(n, "b", 8100)) {
		n.Kill(p.Container)
	}
	for i := range 3 {
		n.Del(n.Network, startPod(n, fmt.Sprint("c", i), 9000).Call)
	}
	n.Unchanged(n.Clean)
}

func TestGC(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		a, b, c := startPod(n, "a", 8080), startPod(n, "b", 8081), startPod(n, "c", 8082)
		n.Kill(c.Container)
		n.GC(n.Network, "")
		wantStates(n, map[string]string{"a": "alive", "b": "alive"})

		n.GC(n.Network, nettest.ValidAttachments("a"))
		wantEvent(n, "reap", "b", "GC list omits it")
		n.Serves(a)
		n.Outside.CannotReach(nettest.HostV4, b.Ports[0])

		n.GC(n.Network, "null")
		n.Unchanged(n.Clean)
	})
}

func TestGCListUnderItsOlderName(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	other := strings.NewReplacer(`"web"`, `"db"`, "10.89.", "10.90.", "fd00:89", "fd00:90", "br0", "br1").Replace(native)
	startPod(n, "a", 8080)
	startPod(n, "b", 8081)
	n.Add(other, newPod(n, "elsewhere", 8082).Call)

	_, err := n.Chain("GC", native, nettest.Call{Extra: `{"cni.dev/attachments": [{"id": "a"}]}`})
	expect.Refused(t, err, 7, "containerID")
	if _, err := n.Chain("GC", native, nettest.Call{Extra: `{"cni.dev/attachments": ` + nettest.ValidAttachments("a") + `}`}); err != nil {
		t.Fatal(err)
	}
	wantStates(n, map[string]string{"a": "alive", "elsewhere": "alive"})
}

func TestGCOfUnrecordedLeases(t *testing.T) {
	t.Parallel()
	n := newNode(t, list(`{"type": "host-local", "ipam": {"subnet": "10.89.0.0/24"}}`), false)
	n.Sh(`cd /var/lib/cni/networks/web
		printf 'listed\r\neth0' >10.89.0.10; printf 'bare' >10.89.0.11; printf 'unlisted\r\neth0' >10.89.0.12`)
	for _, step := range []struct{ keep, want string }{
		{"", "10.89.0.10 10.89.0.11 10.89.0.12"},
		{nettest.ValidAttachments("listed", "bare"), "10.89.0.10 10.89.0.11"},
		{"[]", ""},
	} {
		if n.GC(n.Network, step.keep); strings.Join(n.Leases("web"), " ") != step.want {
			t.Errorf("GC with %q left %v, want %s", step.keep, n.Leases("web"), step.want)
		}
	}
}

func TestRangeKeysOutsideARangeAreIgnoredWithAWarning(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(chain, `"ranges"`, `"gateway": "10.89.0.6", "ranges"`, 1), false)
	if gateway := startPod(n, "a", 8080).Result.IPs[0].Gateway.String(); gateway != "10.89.0.1" {
		t.Errorf("got the gateway %s, want the range's own", gateway)
	}
	wantEvent(n, "warning", "a", "move them into their range")
}
