package lifecycle

import (
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestDelNeedsNoNamespace(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		for _, spoil := range []func(*pod){
			func(p *pod) { p.call.Netns = "" },
			func(p *pod) { p.call.Netns = ""; n.Kill(p.Container) },
			func(p *pod) { p.Unpin() },
			func(p *pod) { n.Sh("umount %s", p.Path) },
		} {
			p := n.start("a", 8080)
			spoil(p)
			n.finish(p)
			n.finish(p)
			n.Sh("umount %[1]s || true; rm -f %[1]s", p.Path)
		}
	})
}

func TestDelSparesThePodAtItsOldPath(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		old := n.start("a", 8080)
		old.Unpin()
		successor := n.newPod("a", 8081)
		successor.call.ID = "b"
		successor.call.Prev = n.Add(n.network, successor.call).Raw

		n.Del(n.network, old.call)
		n.Del(n.network, old.call)
		n.serves(successor)
		if _, err := n.Chain("CHECK", n.network, successor.call); err != nil {
			n.t.Fatal(err)
		}
		n.finish(successor)
	})
}

func TestDelAfterReboot(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		a, b := n.start("a", 8080), n.start("b", 8081)
		n.reboot()
		for _, p := range []*pod{a, b} {
			p.call.Netns, p.call.Prev = "", p.result.Raw
			n.Del(n.network, p.call)
			// The first call of the epoch takes the other along.
			if leases := n.Leases("web"); len(leases) > 0 || strings.Contains(strings.ToLower(n.Rules()), "cleat") {
				t.Fatalf("left over: leases %v, rules:\n%s", leases, n.Rules())
			}
		}
		n.hasStates(nil)
		n.finish(n.start("c", 8080))
	})
}

func TestDelNeedsNoneOfAddsInputs(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		for _, network := range []string{
			n.network,
			strings.NewReplacer("10.89.0.0/29", "10.90.0.0/24", `"ipMasq": true`, `"ipMasq": false`, "br0", "br1").Replace(n.network),
			list(`{"type": "bridge"}`),
			list(`{"type": "bridge", "mtu": "wrong", "vlan": 7, "ipam": {"type": "gone", "ranges": 1}}`),
			list(`{"type": "cleat", "subnets": ["nonsense"]}`),
		} {
			p := n.start("a", 8080)
			p.call.Runtime, p.call.Args = "", "no=such;arguments"
			n.Del(network, p.call)
			n.Unchanged(n.clean)
			p.Destroy()
		}
	})
}

func TestRenamedNetworkGoesWithItsContainer(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		renamed := strings.Replace(n.network, `"web"`, `"site"`, 1)
		p := n.start("a", 8080)
		// While the container lives, a DEL for another network may follow a failed ADD.
		n.Del(renamed, p.call)
		n.serves(p)

		n.Kill(p.Container)
		n.Del(renamed, p.call)
		n.Unchanged(n.clean)
	})
}

func TestDelLeavesTheContainersOtherAttachment(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		second := strings.NewReplacer(`"web"`, `"db"`, "10.89.", "10.90.", "fd00:89", "fd00:90", "br0", "br1").Replace(n.network)
		p := n.start("a", 8080)
		call := p.call
		call.IfName = "eth1"
		result := n.Add(second, call)

		n.Del(n.network, p.call)
		n.Reaches("a", result.Addr(0), 80)
		// It asked for the same port, and stood by.
		n.serves(p)
	})
}

func TestContainerIDComesAgain(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		n.Kill(n.start("a", 8080).Container)
		again := n.start("a", 8080)
		n.serves(again)
		n.logged("takeover", "a", "came again")

		// A repeated ADD keeps the address.
		if result := n.Add(n.network, again.call); result.Addr(0) != again.result.Addr(0) {
			t.Errorf("got %s, want %s again", result.Addr(0), again.result.Addr(0))
		}
		n.serves(again)
		n.finish(again)
	})
}

func TestLateDelSparesTheSuccessorOfTheSameName(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		const name = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=db-0;K8S_POD_UID="
		first, second := n.newPod("sandbox1", 8080), n.newPod("sandbox2", 8081)
		first.call.Args, second.call.Args = name+"1", name+"2"
		n.Add(n.network, first.call)
		second.result = n.Add(n.network, second.call)
		n.hasStates(map[string]string{"sandbox1": "alive", "sandbox2": "alive"})

		stop := n.keepFetching(second)
		n.Del(n.network, first.call)
		n.gc(keeping("sandbox2"))
		n.Del(n.network, first.call)
		if err := stop(); err != nil {
			t.Fatal(err)
		}
		n.hasStates(map[string]string{"sandbox2": "alive"})
		n.finish(second)
	})
}

func TestFailingStepOfDelStopsNoOther(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, true)
	p := n.start("a", 8080)
	n.Sh("mount --bind /bin/false /usr/sbin/xtables-legacy-multi")
	_, err := n.Chain("DEL", native, p.call)
	refused(t, err, 999, "iptables-legacy")
	if links := n.Sh("ip -brief link"); strings.Contains(links, "veth") || strings.Contains(links, "bwp") {
		t.Errorf("the links are still there:\n%s", links)
	}
	if len(n.Leases("web")) != 2 {
		t.Error("the addresses were freed while rules still lead to them")
	}
	n.logged("failure", "a", "DEL")

	n.Sh("umount /usr/sbin/xtables-legacy-multi")
	n.finish(p)
}

func TestRenamedNetworkTakesItsSubnetAlong(t *testing.T) {
	t.Parallel()
	named := func(name string) string {
		return strings.NewReplacer(`"bridge": "br0", `, "", `"web"`, `"`+name+`"`).Replace(native)
	}
	n := newNode(t, named("web"), false)
	old, renamed := n.start("a", 8080), n.newPod("b", 8081)
	_, err := n.Chain("ADD", named("site"), renamed.call)
	refused(t, err, 7, "subnets", "10.89.0.0/29 is in use")

	n.Del(n.network, old.call)
	n.Add(named("site"), renamed.call)
	n.serves(renamed)
}

func TestDelWhereTheLeasesCannotBe(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	network := strings.Replace(chain, `"ranges"`, `"dataDir": "/etc/passwd", "ranges"`, 1)
	p := n.newPod("a", 8080)
	_, err := n.Chain("ADD", network, p.call)
	refused(t, err, 5, "not a directory")
	n.Del(network, p.call)
	n.Unchanged(n.clean)
}

func TestBridgeThatRunsSTP(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.Sh("ip link set br0 type bridge stp_state 1 forward_delay 200")
	p := n.start("a", 8080)
	nettest.Eventually(t, "forwarding", func() bool { _, err := n.Fetch("tcp", p.result.Addr(0), 80, time.Second); return err == nil })
	n.finish(p)
}
