package networks

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// Addresses on the uplink, and behind the node.
const (
	onUplink = `"ipam":{"type":"host-local","ranges":[[{"subnet":"192.0.2.0/24","rangeStart":"192.0.2.10","gateway":"192.0.2.2"}]],"routes":[{"dst":"0.0.0.0/0"}]}`
	fixed    = `"ipam":{"type":"static","addresses":[{"address":"192.0.2.10/24","gateway":"192.0.2.2"},{"address":"2001:db8::10/64","gateway":"2001:db8::2"}],
		"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"},{"dst":"10.7.0.0/16","gw":"192.0.2.7"}]}`
	dualStack = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]}`
	dns       = `"dns":{"nameservers":["192.0.2.53"],"domain":"a.example","search":["b.example"],"options":["ndots:2"]}`
)

func TestMacvlanAnnouncesItself(t *testing.T) {
	n := newNode(t)
	network := list("net", plugin("macvlan", fixed))
	for _, id := range []string{"old", "new"} {
		p := n.NewPod(id, network).MustRun("ADD")
		expect.Contains(t, p.Sh("ip addr show eth0"), "!tentative")
		if id == "new" {
			nettest.Eventually(t, "the neighbour to learn the new address", func() bool {
				return strings.Count(n.Outside.Sh("ip neigh show 192.0.2.10; ip neigh show 2001:db8::10"), p.Result.Interfaces[0].Mac) == 2
			})
		}
		n.Outside.Reaches(id, "192.0.2.10", 80)
		n.Outside.Reaches(id, "2001:db8::10", 80)
		wantClean(n, p.MustRun("DEL"))
	}
}

func TestMacvlanRefusesADuplicate(t *testing.T) {
	n := newNode(t)
	n.Outside.Sh("ip addr add 2001:db8::10/64 dev eth0 nodad")
	p := n.NewPod("p", list("net", plugin("macvlan", fixed)))
	expect.Refused(t, p.Run("ADD"), 999, "another machine", "2001:db8::10")
	wantClean(n, p)
}

func TestMacvlanKeysThatTheReferenceLacks(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", list("net", plugin("macvlan", `"master":"inner","linkInContainer":true,"bcqueuelen":2345`, onUplink)))
	p.Sh("ip link add inner up type veth peer name far; ip link set far up")
	expect.Contains(t, p.MustRun("ADD", "CHECK").Sh("ip -details link show eth0"), "eth0@inner", "bcqueuelen 2345")
	expect.Equal(t, "links", p.MustRun("DEL").Links(), "far inner lo")
	wantClean(n)
}

func TestPtp(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) {
			n := newNode(t)
			n.Outside.Serve("outside", 80)
			network := list("net", plugin("ptp", dualStack, `"ipMasq":true,"ipMasqBackend":"`+backend+`"`), plugin("portmap"), plugin("bandwidth"))
			n.NewPod("first", network).Ask(rateLimits).Publish(1).MustRun("ADD", "DEL")
			n.Clean = stateOf(n)
			a, b := n.NewPod("a", network).Ask(rateLimits).Publish(8080).MustRun("ADD"), n.NewPod("b", network).MustRun("ADD")
			expect.Contains(t, b.Sh("ip addr show eth0")+n.Sh("ip addr"), "!tentative")
			for i, far := range [][2]string{{nettest.OutsideV4, nettest.HostV4}, {nettest.OutsideV6, nettest.HostV6}} {
				expect.Equal(t, "the source outside", a.Reaches("outside", far[0], 80), far[1])
				expect.Equal(t, "the source in the subnet", a.Reaches("b", b.Result.Addr(i), 80), a.Result.Addr(i))
				n.Outside.Reaches("a", far[1], 8080)
			}
			a.MustRun("CHECK", "DEL")
			n.Reaches("b", b.Result.Addr(0), 80)
			n.Reaches("b", b.Result.Addr(1), 80)
			wantClean(n, a, b.MustRun("CHECK", "DEL"))
		})
	}
}

// eachLink runs a test with both plugins, above Cleat's IPAM and above a third party.
func eachLink(t *testing.T, test func(t *testing.T, n *nettest.Node, network string)) {
	t.Helper()
	t.Parallel()
	for _, kind := range []string{"macvlan", "ptp"} {
		for _, ipam := range []string{"host-local", "ref-host-local"} {
			t.Run(kind+"/"+ipam, func(t *testing.T) {
				test(t, newNode(t), list("net", plugin(kind, strings.Replace(leasing(1), "host-local", ipam, 1))))
			})
		}
	}
}

func TestDelWhateverBecameOfTheNamespace(t *testing.T) {
	eachLink(t, func(t *testing.T, n *nettest.Node, network string) {
		other := n.NewPod("other", network).MustRun("ADD", "CHECK")
		n.Clean = stateOf(n)

		p := n.NewPod("empty", network).MustRun("ADD")
		p.Call.Netns = ""
		wantClean(n, p.MustRun("DEL", "DEL"))

		p = n.NewPod("gone", network).MustRun("ADD")
		n.Kill(p.Container)
		p.MustRun("DEL", "DEL")
		wantClean(n)

		p = n.NewPod("unpinned", network).MustRun("ADD")
		p.Unpin()
		wantClean(n, p.MustRun("DEL", "DEL"))

		p = n.NewPod("renamed", network).MustRun("ADD", "ADD")
		p.Sh("ip link set eth0 down; ip link set eth0 name lan")
		wantClean(n, p.MustRun("DEL"))

		p = n.NewPod("reused", network).MustRun("ADD")
		p.Unpin()
		n.Sh("ln -s %s %s", other.Path, p.Path)
		wantClean(n, p.MustRun("DEL", "DEL"))
		expect.Equal(t, "the other's links", other.MustRun("CHECK").Links(), "eth0 lo")
	})
}

func TestDelWithACorruptRecord(t *testing.T) {
	eachLink(t, func(_ *testing.T, n *nettest.Node, network string) {
		p := n.NewPod("p", network).MustRun("ADD")
		n.Sh("truncate -s 10 /var/lib/cni/cleat/attachments/*")
		wantClean(n, p.MustRun("DEL"))
	})
}

func TestCheckFindsDamage(t *testing.T) {
	eachLink(t, func(t *testing.T, n *nettest.Node, network string) {
		for damage, why := range map[string]string{
			"ip link del eth0": "eth0", "ip addr flush dev eth0": "address", "ip route del default": "route",
			"ip link set eth0 address 02:00:00:00:00:09": "", "rm /var/lib/cni/networks/net/10.*": "",
		} {
			p := n.NewPod("p", network).MustRun("ADD")
			p.Sh("%s", damage)
			if err := p.Run("CHECK"); why != "" {
				expect.Refused(t, err, 999, why)
			} else if _, passed := errors.AsType[*nettest.Drift](err); !passed {
				t.Errorf("after %q: got %v, want CHECK to succeed and to tell of it", damage, err)
			}
			wantClean(n, p.MustRun("DEL"))
			p.Destroy()
		}
	})
}

func TestStatusAndGCOfLinks(t *testing.T) {
	n := newNode(t)
	expect.Refused(t, n.NewPod("p", listAt("1.1.0", "net", plugin("macvlan", `"master":"eth7"`))).Run("STATUS"), 50, "eth7")
	for _, kind := range []string{"macvlan", "ptp"} {
		network := listAt("1.1.0", kind, plugin(kind, `"ipam":{"type":"host-local","subnet":"10.1.0.0/29","rangeEnd":"10.1.0.3"}`))
		kept, dropped := n.NewPod(kind+"-kept", network).MustRun("STATUS", "ADD"), n.NewPod(kind+"-dropped", network).MustRun("ADD")
		kept.MustRun("STATUS")
		sendGC(n, network, kept.ID)
		wantClean(n, dropped, kept.MustRun("STATUS", "CHECK", "DEL"))
	}
}

func TestIPAMThatNeedsTheInterface(t *testing.T) {
	n := newNode(t)
	n.Script("asker", `test $CNI_COMMAND = ADD || exit 0
		nsenter --net=$CNI_NETNS ip link set $CNI_IFNAME up
		nsenter --net=$CNI_NETNS ip link show $CNI_IFNAME >&2 &&
		echo '{"cniVersion":"1.0.0","ips":[{"address":"192.0.2.10/24"}]}'`)
	p := n.NewPod("p", list("net", plugin("macvlan", `"ipam":{"type":"asker"}`))).MustRun("ADD", "CHECK")
	n.Outside.Reaches("p", "192.0.2.10", 80)
	wantClean(n, p.MustRun("DEL"))
}

func TestPodsOfTheReferenceAreDeleted(t *testing.T) {
	n := newNode(t)
	own := n.BinDir
	for i, object := range []string{plugin("macvlan", onUplink), plugin("ptp", leasing(1)), plugin("macvlan", strings.Replace(onUplink, "host-local", "ref-host-local", 1))} {
		n.BinDir = reference
		p := n.NewPod(fmt.Sprint("p", i), list("net", strings.Replace(object, "ref-", "", 1))).MustRun("ADD")
		n.BinDir, p.Network, p.Call.Prev = own, list("net", object), p.Result.Raw
		wantClean(n, p.MustRun("CHECK", "DEL"))
	}
}
