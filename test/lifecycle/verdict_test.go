package lifecycle

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// onEachKernel runs a test as this kernel is, and with the fallbacks of an old one.
func onEachKernel(t *testing.T, network string, test func(*testing.T, *nettest.Node)) {
	t.Parallel()
	for name, without := range map[string]string{"new": "", "old": "netns-cookie,nsid-lookup,peer-addresses,inet-nat"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newNode(t, network, false, "CLEAT_WITHOUT="+without))
		})
	}
}

func isOld(n *nettest.Node) bool { return strings.Contains(n.Env[0], "cookie") }

func TestEndedNamespaceIsDead(t *testing.T) {
	onEachKernel(t, native, func(_ *testing.T, n *nettest.Node) {
		n.Kill(startPod(n, "a", 8080).Container)
		wantStates(n, map[string]string{"a": "dead"})
		n.GC(n.Network, "")
		wantEvent(n, "reap", "a", "no longer knows its namespace")
		n.Unchanged(n.Clean)
	})
}

func TestMissingPathProvesNothing(t *testing.T) {
	onEachKernel(t, native, func(t *testing.T, n *nettest.Node) {
		// Like every container here, it holds no process.
		hidden, namesake := newPod(n, "a", 8080), newPod(n, "b", 8080)
		hidden.Call.Args = "IgnoreUnknown=1;K8S_POD_NAME=db-0;K8S_POD_UID=1"
		namesake.Call.Args = "IgnoreUnknown=1;K8S_POD_NAME=db-0;K8S_POD_UID=2"
		n.Add(native, hidden.Call)
		hidden.Unpin()

		_, err := n.Chain("ADD", native, namesake.Call)
		expect.Refused(t, err, 100, "db-0", "container a")
		n.GC(n.Network, "")
		n.Sh("rm -r /run/cleat") // A new epoch tests everything.
		n.GC(n.Network, "")
		wantStates(n, map[string]string{"a": "alive"})
		n.Serves(hidden)
		n.Finish(hidden)
	})
}

func TestLostLinkIsBrokenAndKeepsItsLease(t *testing.T) {
	onEachKernel(t, native, func(t *testing.T, n *nettest.Node) {
		p := startPod(n, "a", 8080)
		p.Sh("ip link del eth0")
		n.GC(n.Network, "")
		wantStates(n, map[string]string{"a": "broken"})
		if !slices.Contains(n.Leases("web"), p.Result.Addr(0)) {
			t.Error("its lease was freed")
		}
		n.Finish(p)
	})
}

func TestReusedLinkNameAndIndex(t *testing.T) {
	onEachKernel(t, native, func(_ *testing.T, n *nettest.Node) {
		p := startPod(n, "a", 8080)
		name := p.Result.Interfaces[1].Name
		index := n.Sh("ip -oneline link show %s | cut -d: -f1", name)
		n.Kill(p.Container)
		nettest.Eventually(n.T, "the link's end", func() bool {
			// The kernel may pick an address that starts as Cleat's marks do.
			_, err := n.Try(fmt.Sprintf("ip link add %s index %s address fe:00:00:00:00:01 type veth peer name foreign", name, index))
			return err == nil
		})
		n.Sh("tc qdisc add dev %s root handle 1: tbf rate 1mbit burst 10k limit 10k", name)

		wantStates(n, map[string]string{"a": "dead"})
		n.Del(native, p.Call)
		n.Del(native, p.Call)
		n.Sh("tc qdisc show dev %[1]s | grep tbf; ip link del %[1]s", name)
		n.Unchanged(n.Clean)
	})
}

// tuned is a network whose DEL enters the container.
var tuned = list(`{"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/29"}}`,
	`{"type": "tuning", "mtu": 1400}`, `{"type": "loopback"}`)

func TestReusedInodeAndPath(t *testing.T) {
	onEachKernel(t, tuned, func(t *testing.T, n *nettest.Node) {
		inode := func(p *nettest.Pod) string { return n.Sh("stat -c %%i %s", p.Path) }
		// The kernel gives out the lowest free inode, unless another test is quicker.
		for range 100 {
			old := startPod(n, "a", 8080)
			wanted := inode(old)
			n.Kill(old.Container)
			successor := newPod(n, "a", 8080)
			for try := 0; try < 20 && inode(successor) != wanted; try++ {
				// The old one is freed last of all. These stay, and fill any lower gaps.
				successor.Unpin()
				time.Sleep(20 * time.Millisecond)
				successor = newPod(n, "a", 8080)
			}
			if inode(successor) != wanted {
				successor.Destroy()
				continue
			}
			successor.Sh("ip link add eth0 mtu 1400 type veth peer name other")
			wantStates(n, map[string]string{"a": "dead"})
			n.Del(tuned, old.Call)
			successor.Sh("ip link show lo | grep LOOPBACK,UP; ip link show eth0 | grep 'mtu 1400'")
			n.Unchanged(n.Clean)
			return
		}
		t.Fatal("the kernel never reused the inode")
	})
}

func TestReusedPID(t *testing.T) {
	onEachKernel(t, native, func(t *testing.T, n *nettest.Node) {
		out := n.Sh(`%s unshare --pid --fork --kill-child --mount-proc sh -e <<'END'
			cleat=%s/cleat
			export CNI_IFNAME=eth0 CNI_NETNS=/proc/1000/ns/net
			call() { echo '{"cniVersion": "1.0.0", "name": "web", "type": "cleat", "bridge": "br0", "subnets": ["10.89.0.0/29"]}' |
				CNI_COMMAND=$1 CNI_CONTAINERID=$2 $cleat >/dev/null; }
			start() {
				echo 999 >/proc/sys/kernel/ns_last_pid
				unshare --net sleep 100 &
				test $! = 1000
				until grep -q ^sleep /proc/1000/comm; do sleep 0.01; done
			}
			start; call ADD a
			kill 1000; wait 1000 || true
			start; call ADD b
			call DEL a
			nsenter -t 1000 -n ip -brief -4 addr show eth0
			call DEL b
END`, n.Env[0], n.BinDir)
		if !strings.Contains(out, "UP") || !strings.Contains(out, "10.89.0.") {
			t.Errorf("the second container has %q", out)
		}
		n.Unchanged(n.Clean)
	})
}

// Debian's ptp makes the veth first, so the kernel picks the namespace's ID, and reuses it.
var routed = strings.Replace(list(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.89.0.0/29", "routes": [{"dst": "0.0.0.0/0"}]}}`,
	`{"type": "portmap", `+capabilities+`}`), "1.1.0", "1.0.0", 1)

func namespaceID(n *nettest.Node, p *nettest.Pod) string {
	return n.Sh(`ip netns list | sed -n 's/^%s (id: \(.*\))$/\1/p'`, p.ID)
}

func TestReusedNamespaceID(t *testing.T) {
	onEachKernel(t, native, func(t *testing.T, n *nettest.Node) {
		n.WithPlugins("ptp", "host-local")
		n.Network = strings.NewReplacer("10.89.", "10.90.", `"web"`, `"routed"`).Replace(routed)
		// Made first, these cannot get the inode too, which an old kernel would leave in doubt.
		recorded, unrecorded := newPod(n, "b", 8080), newPod(n, "c", 8081)
		old := startPod(n, "a", 8080)
		id := namespaceID(n, old)
		// The kernel stops answering for an ID at once, but frees it only when it cleans the namespace up.
		kill := func(p *nettest.Pod) {
			n.Kill(p.Container)
			nettest.Eventually(t, "the ID to be free", func() bool { return !strings.Contains(n.Sh("ip netns list-id")+" ", "nsid "+id+" ") })
		}
		kill(old)

		n.Add(n.Network, recorded.Call)
		if got := namespaceID(n, recorded); got != id {
			t.Fatalf("the kernel gave ID %s, not %s again", got, id)
		}
		n.Serves(recorded)
		wantEvent(n, "reap", "a", "has passed to")

		kill(recorded)
		n.Sh("ip netns set c %s", id)
		wantStates(n, map[string]string{"b": "dead"})
		// With its successor out of sight, nothing proves it.
		unrecorded.Unpin()
		wantStates(n, map[string]string{"b": "unknown"})

		n.Restart()
		n.NewContainer("d")
		n.Sh("ip netns set d %s; umount /run/netns/d", id)
		wantStates(n, map[string]string{"b": "dead"})
	})
}

func TestCallerInAnotherNamespaceNeverReaps(t *testing.T) {
	onEachKernel(t, native, func(_ *testing.T, n *nettest.Node) {
		p := startPod(n, "a", 8080)
		stranger := n.NewContainer("stranger")
		for range 2 {
			stranger.Must(func() error {
				_, err := n.ChainHere("GC", native, nettest.Call{Extra: `{"cni.dev/valid-attachments": []}`})
				return err
			})
			wantStates(n, map[string]string{"a": "alive"})
			n.Serves(p)
			// It is no different when the stranger makes the epoch's first call.
			n.Sh("rm -r /run/cleat")
		}
		n.Finish(p)
	})
}

func TestCallerThatSharesOnlyTheDiskNeverReaps(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	p := startPod(n, "a", 8080)
	startDaemon(n, "sleep", "60") // Every real host has a process.
	n.Sh(`unshare --net --mount sh -ec 'mount -t tmpfs run /run; %[1]s/cleat ps | grep unknown; %[1]s/cleat gc
		echo "{\"cniVersion\": \"1.1.0\", \"name\": \"web\"}" | CNI_COMMAND=GC %[1]s/cleat'`, n.BinDir)
	wantStates(n, map[string]string{"a": "alive"})
	n.Serves(p)
	n.Finish(p)
}

func TestUnrecordedLeaseOnABridge(t *testing.T) {
	onEachKernel(t, chain, func(t *testing.T, n *nettest.Node) {
		n.Network = strings.Replace(list(`{"type": "bridge", "bridge": "br0", "isGateway": true,
			"ipam": {"type": "host-local", "subnet": "10.89.0.0/29"}}`), "1.1.0", "1.0.0", 1)
		n.BinDir = "/usr/lib/cni"
		theirs := fillRange(n, "a", 0)
		n.BinDir = nettest.Plugins
		n.Kill(theirs[0].Container)
		add := func(p *nettest.Pod) error { _, err := n.Chain("ADD", n.Network, p.Call); return err }
		first, second := newPod(n, "b", 0), newPod(n, "c", 0)

		if isOld(n) {
			// It cannot see into a namespace that has no path.
			theirs[4].Unpin()
			expect.Refused(t, add(first), 11, "has no record")
			theirs[4].Release()
			nettest.Eventually(t, "its end", func() bool { return n.Sh("ip -oneline link show master br0 | wc -l") == "3" })
			n.Sh("printf 'keep\\r\\neth0' >/var/lib/cni/networks/web/%[1]s; ip route add %[1]s dev uplink", theirs[4].Result.Addr(0))
		}
		n.Add(n.Network, first.Call)
		wantEvent(n, "reap", "a0", "every port of bridge br0 has another address")
		expect.Refused(t, add(second), 11)

		// A port with no address could be anybody's, and a route of its own is somebody's.
		theirs[1].Sh("ip addr flush dev eth0")
		expect.Refused(t, add(second), 11)
		n.Kill(theirs[1].Container)
		n.Sh("ip route add %s dev uplink", theirs[1].Result.Addr(0))
		expect.Refused(t, add(second), 11)
		n.Sh("ip route del %s", theirs[1].Result.Addr(0))
		n.Add(n.Network, second.Call)
	})
}

func TestUnrecordedLeaseElsewhere(t *testing.T) {
	onEachKernel(t, native, func(t *testing.T, n *nettest.Node) {
		reserve := func(linkType string) error {
			_, err := n.Exec("host-local", "ADD", fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "one", "type": %q,
				"ipam": {"subnet": "10.90.0.0/30"}}`, linkType), n.NewContainer(linkType).Call())
			return err
		}
		n.Sh(`mkdir /var/lib/cni/networks/one; printf 'routed-owner\r\neth0' >/var/lib/cni/networks/one/10.90.0.2`)
		// A routed network's ADD may be between its lease and its route.
		running := exec.Command("sleep", "60")
		running.Env = []string{"CNI_COMMAND=ADD", "CNI_CONTAINERID=routed-owner"}
		n.Must(running.Start)
		expect.Refused(t, reserve("calico"), 11, `container "routed-owner"`)
		_, _ = running.Process.Kill(), running.Wait()
		n.Sh("touch -d '1 hour ago' /var/lib/cni/networks/one/10.90.0.2")
		expect.Refused(t, reserve("macvlan"), 11, `container "routed-owner"`)
		if err := reserve("ptp"); err != nil {
			t.Fatal(err)
		}
		wantEvent(n, "reap", "routed-owner", "has no route")
	})
}

func TestRecordOfANewerReleaseIsLeftAlone(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	p := startPod(n, "a", 8080)
	n.Sh(`sed -i 's/"format":[0-9]*/"format":%d/' /var/lib/cni/cleat/attachments/*`, ledger.Format+1)
	n.Kill(p.Container)
	n.GC(n.Network, "null")
	_, err := n.Chain("DEL", native, p.Call)
	expect.Refused(t, err, 999, "upgrade Cleat")
	if len(n.Leases("web")) != 2 || !strings.Contains(n.Rules(), "8080") {
		t.Errorf("it lost something: leases %v, rules:\n%s", n.Leases("web"), n.Rules())
	}
}
