package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (n *node) fill(prefix string, firstPort int) (pods []*pod) {
	n.t.Helper()
	for i := range 5 {
		pods = append(pods, n.start(fmt.Sprint(prefix, i), firstPort+i))
	}
	return pods
}

func (n *node) status() error {
	_, err := n.Chain("STATUS", n.network, nettest.Call{})
	return err
}

func TestFullRangeOfTheDead(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		for _, p := range n.fill("a", 8000) {
			p.Destroy() // The kernel may not have ended it when the next ADD comes.
		}
		n.serves(n.fill("b", 8100)...)
		n.logged("reap", "a0", "no longer knows its namespace")

		n.reboot()
		pods := n.fill("c", 8100)
		n.serves(pods...)
		n.finish(pods...)
	})
}

func TestFullRangeOfTheLivingNamesThem(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		pods := n.fill("a", 8000)
		full := n.Snapshot()
		late := n.newPod("late", 8100)
		_, err := n.Chain("ADD", n.network, late.call)
		refused(t, err, 11, "no IP addresses available in range set: 10.89.0.1-10.89.0.6", "container a0", "container a4")
		if err := n.status(); err != nil {
			t.Fatal(err)
		}
		n.Unchanged(full)

		n.Kill(pods[2].Container)
		n.Add(n.network, late.call)
		n.finish(append(pods, late)...)
	})
}

func TestRequestedAddressOfTheDead(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		holder, claimant := n.start("a", 8080), n.newPod("b", 8081)
		claimant.call.Args = "IP=" + holder.result.Addr(0)
		_, err := n.Chain("ADD", n.network, claimant.call)
		refused(t, err, 101, "container a")

		holder.Destroy()
		n.Add(n.network, claimant.call)
		n.Del(n.network, holder.call)
		n.serves(claimant)
		n.finish(claimant)
	})
}

func TestReusedAddressWorksAtOnceForItsNeighbours(t *testing.T) {
	everywhere(t, func(t *testing.T, n *node) {
		neighbour, old, heir := n.start("neighbour", 8000), n.start("old", 8001), n.newPod("heir", 8002)
		address := old.result.Addr(0)
		neighbour.Reaches("old", address, 80)
		n.Del(n.network, old.call)
		heir.call.Args = "IP=" + address
		heir.result = n.Add(n.network, heir.call)
		mac := strings.TrimSpace(heir.Sh("ip -br link show eth0 | awk '{print $3}'"))
		if entry := neighbour.Sh("ip neigh show %s", address); !strings.Contains(entry, "lladdr "+mac+" ") {
			t.Errorf("after ADD, the neighbour has %q for the address of %s", entry, mac)
		}
		n.finish(neighbour, heir)
	})
}

func TestThirdPartyRangeFullOfTheDead(t *testing.T) {
	t.Parallel()
	// Debian's host-local is older than 1.1.0.
	n := newNode(t, strings.Replace(chain, "1.1.0", "1.0.0", 1), false)
	n.WithPlugins("host-local")
	for _, p := range n.fill("a", 8000) {
		p.Destroy()
	}
	pods := n.fill("b", 8100)
	n.serves(pods...)
	for _, p := range pods {
		// The record replays the call, whatever the configuration says now.
		n.Del(list(`{"type": "bridge"}`), p.call)
	}
	n.Unchanged(n.clean)
}

// The ADD finds nobody left to reap, since another reaper was quicker.
func TestThirdPartyRangeFreedAsItRefuses(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, false)
	n.WithPlugins()
	n.network = strings.NewReplacer("1.1.0", "1.0.0", "host-local", "overtaken").Replace(chain)
	n.Script("overtaken", `/usr/lib/cni/host-local && exit
touch /run/refused
timeout 60 sh -c 'until [ -e /run/reaped ]; do sleep 0.01; done'
exit 1`)
	pods, late := n.fill("a", 8000), n.newPod("late", 8100)
	added := make(chan error, 1)
	go func() { _, err := n.Chain("ADD", n.network, late.call); added <- err }()
	nettest.Eventually(t, "the refusal", func() bool { _, err := n.Try("test -e /run/refused"); return err == nil })
	n.Kill(pods[0].Container)
	n.Cleat("gc")
	n.logged("reap", "a0", "no longer knows its namespace")
	n.Sh("touch /run/reaped")
	if err := <-added; err != nil {
		t.Fatal(err)
	}
	pods[0] = late
	n.serves(pods...)
	n.finish(pods...)
}

func TestThirdPartyIPAMThatRunsOurs(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, false)
	n.WithPlugins()
	n.Script("wrapper", `exec "$(dirname "$0")/host-local"`)
	n.network = strings.Replace(chain, "host-local", "wrapper", 1)
	dead, living := n.start("a", 8080), n.start("b", 8081)
	n.Kill(dead.Container)
	n.gc("")
	n.hasStates(map[string]string{"b": "alive"})
	n.serves(living)
	n.finish(living)
}

func TestEveryAddReapsAFew(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(native, "/29", "/24", 1), false)
	for _, p := range slices.Concat(n.fill("a", 8000), n.fill("b", 8100)) {
		n.Kill(p.Container)
	}
	for i := range 3 {
		n.Del(n.network, n.start(fmt.Sprint("c", i), 9000).call)
	}
	n.Unchanged(n.clean)
}

func TestGC(t *testing.T) {
	everywhere(t, func(_ *testing.T, n *node) {
		a, b, c := n.start("a", 8080), n.start("b", 8081), n.start("c", 8082)
		n.Kill(c.Container)
		n.gc("")
		n.hasStates(map[string]string{"a": "alive", "b": "alive"})

		n.gc(keeping("a"))
		n.logged("reap", "b", "GC list omits it")
		n.serves(a)
		n.outside.CannotReach(nettest.HostV4, b.port)

		n.gc("null")
		n.Unchanged(n.clean)
	})
}

func TestGCListUnderItsOlderName(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	other := strings.NewReplacer(`"web"`, `"db"`, "10.89.", "10.90.", "fd00:89", "fd00:90", "br0", "br1").Replace(native)
	n.start("a", 8080)
	n.start("b", 8081)
	n.Add(other, n.newPod("elsewhere", 8082).call)

	_, err := n.Chain("GC", native, nettest.Call{Extra: `{"cni.dev/attachments": [{"id": "a"}]}`})
	refused(t, err, 7, "containerID")
	if _, err := n.Chain("GC", native, nettest.Call{Extra: `{"cni.dev/attachments": ` + keeping("a") + `}`}); err != nil {
		t.Fatal(err)
	}
	n.hasStates(map[string]string{"a": "alive", "elsewhere": "alive"})
}

func TestGCOfUnrecordedLeases(t *testing.T) {
	t.Parallel()
	n := newNode(t, list(`{"type": "host-local", "ipam": {"subnet": "10.89.0.0/24"}}`), false)
	n.Sh(`cd /var/lib/cni/networks/web
		printf 'listed\r\neth0' >10.89.0.10; printf 'bare' >10.89.0.11; printf 'unlisted\r\neth0' >10.89.0.12`)
	for _, step := range []struct{ keep, want string }{
		{"", "10.89.0.10 10.89.0.11 10.89.0.12"},
		{keeping("listed", "bare"), "10.89.0.10 10.89.0.11"},
		{"[]", ""},
	} {
		if n.gc(step.keep); strings.Join(n.Leases("web"), " ") != step.want {
			t.Errorf("GC with %q left %v, want %s", step.keep, n.Leases("web"), step.want)
		}
	}
}

func TestRangeKeysOutsideARangeAreIgnoredWithAWarning(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(chain, `"ranges"`, `"gateway": "10.89.0.6", "ranges"`, 1), false)
	if gateway := n.start("a", 8080).result.IPs[0].Gateway.String(); gateway != "10.89.0.1" {
		t.Errorf("got the gateway %s, want the range's own", gateway)
	}
	n.logged("warning", "a", "move them into their range")
}
