package lifecycle

import (
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestDelNeedsNoNamespace(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		for _, damage := range []func(*nettest.Pod){
			func(p *nettest.Pod) { p.Call.Netns = "" },
			func(p *nettest.Pod) { p.Call.Netns = ""; n.Kill(p.Container) },
			func(p *nettest.Pod) { p.Unpin() },
			func(p *nettest.Pod) { n.Sh("umount %s", p.Path) },
		} {
			p := startPod(n, "a", 8080)
			damage(p)
			n.Finish(p)
			n.Finish(p)
			n.Sh("umount %[1]s || true; rm -f %[1]s", p.Path)
		}
	})
}

func TestDelKeepsThePodAtItsOldPath(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		old := startPod(n, "a", 8080)
		old.Unpin()
		successor := newPod(n, "a", 8081)
		successor.Call.ID = "b"
		successor.Call.Prev = n.Add(n.Network, successor.Call).Raw

		n.Del(n.Network, old.Call)
		n.Del(n.Network, old.Call)
		n.Serves(successor)
		if _, err := n.Chain("CHECK", n.Network, successor.Call); err != nil {
			n.T.Fatalf("%v", err)
		}
		n.Finish(successor)
	})
}

func TestDelAfterReboot(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		a, b := startPod(n, "a", 8080), startPod(n, "b", 8081)
		n.Restart()
		for _, p := range []*nettest.Pod{a, b} {
			p.Call.Netns, p.Call.Prev = "", p.Result.Raw
			n.Del(n.Network, p.Call)
			// The first call of the epoch takes the other along.
			if leases := n.Leases("web"); len(leases) > 0 || strings.Contains(strings.ToLower(n.Rules()), "cleat") {
				t.Fatalf("left over: leases %v, rules:\n%s", leases, n.Rules())
			}
		}
		wantStates(n, nil)
		n.Finish(startPod(n, "c", 8080))
	})
}

func TestDelNeedsNoneOfAddsInputs(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		for _, network := range []string{
			n.Network,
			strings.NewReplacer("10.89.0.0/29", "10.90.0.0/24", `"ipMasq": true`, `"ipMasq": false`, "br0", "br1").Replace(n.Network),
			list(`{"type": "bridge"}`),
			list(`{"type": "bridge", "mtu": "wrong", "vlan": 7, "ipam": {"type": "gone", "ranges": 1}}`),
			list(`{"type": "cleat", "subnets": ["nonsense"]}`),
		} {
			p := startPod(n, "a", 8080)
			p.Call.Runtime, p.Call.Args = "", "no=such;arguments"
			n.Del(network, p.Call)
			n.Unchanged(n.Clean)
			p.Destroy()
		}
	})
}

func TestRenamedNetworkGoesWithItsContainer(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		renamed := strings.Replace(n.Network, `"web"`, `"site"`, 1)
		p := startPod(n, "a", 8080)
		// While the container lives, a DEL for another network may follow a failed ADD.
		n.Del(renamed, p.Call)
		n.Serves(p)

		n.Kill(p.Container)
		n.Del(renamed, p.Call)
		n.Unchanged(n.Clean)
	})
}

func TestDelLeavesTheContainersOtherAttachment(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *nettest.Node) {
		second := strings.NewReplacer(`"web"`, `"db"`, "10.89.", "10.90.", "fd00:89", "fd00:90", "br0", "br1").Replace(n.Network)
		p := startPod(n, "a", 8080)
		call := p.Call
		call.IfName = "eth1"
		result := n.Add(second, call)

		n.Del(n.Network, p.Call)
		n.Reaches("a", result.Addr(0), 80)
		// It asked for the same port, and stood by.
		n.Serves(p)
	})
}

func TestContainerIDComesAgain(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		n.Kill(startPod(n, "a", 8080).Container)
		again := startPod(n, "a", 8080)
		n.Serves(again)
		wantEvent(n, "takeover", "a", "came again")

		// A repeated ADD keeps the address.
		if result := n.Add(n.Network, again.Call); result.Addr(0) != again.Result.Addr(0) {
			t.Errorf("got %s, want %s again", result.Addr(0), again.Result.Addr(0))
		}
		n.Serves(again)
		n.Finish(again)
	})
}

func TestLateDelKeepsTheSuccessorOfTheSameName(t *testing.T) {
	everywhere(t, func(t *testing.T, n *nettest.Node) {
		const name = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=db-0;K8S_POD_UID="
		first, second := newPod(n, "sandbox1", 8080), newPod(n, "sandbox2", 8081)
		first.Call.Args, second.Call.Args = name+"1", name+"2"
		n.Add(n.Network, first.Call)
		second.Result = n.Add(n.Network, second.Call)
		wantStates(n, map[string]string{"sandbox1": "alive", "sandbox2": "alive"})

		stop := keepFetching(n, second)
		n.Del(n.Network, first.Call)
		n.GC(n.Network, nettest.ValidAttachments("sandbox2"))
		n.Del(n.Network, first.Call)
		if err := stop(); err != nil {
			t.Fatal(err)
		}
		wantStates(n, map[string]string{"sandbox2": "alive"})
		n.Finish(second)
	})
}

func TestFailingStepOfDelStopsNoOther(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, true)
	p := startPod(n, "a", 8080)
	n.Sh("mount --bind /bin/false /usr/sbin/xtables-legacy-multi")
	_, err := n.Chain("DEL", native, p.Call)
	expect.Refused(t, err, 999, "iptables-legacy")
	if links := n.Sh("ip -brief link"); strings.Contains(links, "veth") || strings.Contains(links, "bwp") {
		t.Errorf("the links are still there:\n%s", links)
	}
	if len(n.Leases("web")) != 2 {
		t.Error("the addresses were freed while rules still lead to them")
	}
	wantEvent(n, "failure", "a", "DEL")

	n.Sh("umount /usr/sbin/xtables-legacy-multi")
	n.Finish(p)
}

func TestRenamedNetworkTakesItsSubnetAlong(t *testing.T) {
	t.Parallel()
	named := func(name string) string {
		return strings.NewReplacer(`"bridge": "br0", `, "", `"web"`, `"`+name+`"`).Replace(native)
	}
	n := newNode(t, named("web"), false)
	old, renamed := startPod(n, "a", 8080), newPod(n, "b", 8081)
	_, err := n.Chain("ADD", named("site"), renamed.Call)
	expect.Refused(t, err, 7, "subnets", "10.89.0.0/29 is in use")

	n.Del(n.Network, old.Call)
	n.Add(named("site"), renamed.Call)
	n.Serves(renamed)
}

func TestDelWhereTheLeasesCannotBe(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	network := strings.Replace(chain, `"ranges"`, `"dataDir": "/etc/passwd", "ranges"`, 1)
	p := newPod(n, "a", 8080)
	_, err := n.Chain("ADD", network, p.Call)
	expect.Refused(t, err, 5, "not a directory")
	n.Del(network, p.Call)
	n.Unchanged(n.Clean)
}

func TestBridgeThatRunsSTP(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.Sh("ip link set br0 type bridge stp_state 1 forward_delay 200")
	p := startPod(n, "a", 8080)
	nettest.Eventually(t, "forwarding", func() bool { _, err := n.Fetch("tcp", p.Result.Addr(0), 80, time.Second); return err == nil })
	n.Finish(p)
}
