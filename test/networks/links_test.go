package networks

import (
	"errors"
	"fmt"
	"strings"
	"testing"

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
		p := n.pod(id, network).must("ADD")
		says(t, p.Sh("ip addr show eth0"), "!tentative")
		if id == "new" {
			nettest.Eventually(t, "the neighbour to learn the new address", func() bool {
				return strings.Count(n.outside.Sh("ip neigh show 192.0.2.10; ip neigh show 2001:db8::10"), p.result.Interfaces[0].Mac) == 2
			})
		}
		n.outside.Reaches(id, "192.0.2.10", 80)
		n.outside.Reaches(id, "2001:db8::10", 80)
		n.isClean(p.must("DEL"))
	}
}

func TestMacvlanRefusesADuplicate(t *testing.T) {
	n := newNode(t)
	n.outside.Sh("ip addr add 2001:db8::10/64 dev eth0 nodad")
	p := n.pod("p", list("net", plugin("macvlan", fixed)))
	refused(t, p.try("ADD"), 999, "another machine", "2001:db8::10")
	n.isClean(p)
}

func TestMacvlanKeysThatTheReferenceLacks(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", list("net", plugin("macvlan", `"master":"inner","linkInContainer":true,"bcqueuelen":2345`, onUplink)))
	p.Sh("ip link add inner up type veth peer name far; ip link set far up")
	says(t, p.must("ADD", "CHECK").Sh("ip -details link show eth0"), "eth0@inner", "bcqueuelen 2345")
	equal(t, "links", p.must("DEL").links(), "far inner lo")
	n.isClean()
}

func TestPtp(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"nftables", "iptables"} {
		t.Run(backend, func(t *testing.T) {
			n := newNode(t)
			n.outside.Serve("outside", 80)
			network := list("net", plugin("ptp", dualStack, `"ipMasq":true,"ipMasqBackend":"`+backend+`"`), plugin("portmap"), plugin("bandwidth"))
			n.pod("first", network).wanting(1).must("ADD", "DEL")
			n.clean = n.state()
			a, b := n.pod("a", network).wanting(8080).must("ADD"), n.pod("b", network).must("ADD")
			says(t, b.Sh("ip addr show eth0")+n.Sh("ip addr"), "!tentative")
			for i, far := range [][2]string{{nettest.OutsideV4, nettest.HostV4}, {nettest.OutsideV6, nettest.HostV6}} {
				equal(t, "the source outside", a.Reaches("outside", far[0], 80), far[1])
				equal(t, "the source in the subnet", a.Reaches("b", b.result.Addr(i), 80), a.result.Addr(i))
				n.outside.Reaches("a", far[1], 8080)
			}
			a.must("CHECK", "DEL")
			n.Reaches("b", b.result.Addr(0), 80)
			n.Reaches("b", b.result.Addr(1), 80)
			n.isClean(a, b.must("CHECK", "DEL"))
		})
	}
}

// eachLink runs a test with both plugins, above Cleat's IPAM and above a third party.
func eachLink(t *testing.T, test func(t *testing.T, n *node, network string)) {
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
	eachLink(t, func(t *testing.T, n *node, network string) {
		other := n.pod("other", network).must("ADD", "CHECK")
		n.clean = n.state()

		p := n.pod("empty", network).must("ADD")
		p.call.Netns = ""
		n.isClean(p.must("DEL", "DEL"))

		p = n.pod("gone", network).must("ADD")
		n.Kill(p.Container)
		p.must("DEL", "DEL")
		n.isClean()

		p = n.pod("unpinned", network).must("ADD")
		p.Unpin()
		n.isClean(p.must("DEL", "DEL"))

		p = n.pod("renamed", network).must("ADD", "ADD")
		p.Sh("ip link set eth0 down; ip link set eth0 name lan")
		n.isClean(p.must("DEL"))

		p = n.pod("reused", network).must("ADD")
		p.Unpin()
		n.Sh("ln -s %s %s", other.Path, p.Path)
		n.isClean(p.must("DEL", "DEL"))
		equal(t, "the other's links", other.must("CHECK").links(), "eth0 lo")
	})
}

func TestDelWithATornRecord(t *testing.T) {
	eachLink(t, func(_ *testing.T, n *node, network string) {
		p := n.pod("p", network).must("ADD")
		n.Sh("truncate -s 10 /var/lib/cni/cleat/attachments/*")
		n.isClean(p.must("DEL"))
	})
}

func TestCheckFindsDamage(t *testing.T) {
	eachLink(t, func(t *testing.T, n *node, network string) {
		for damage, why := range map[string]string{
			"ip link del eth0": "eth0", "ip addr flush dev eth0": "address", "ip route del default": "route",
			"ip link set eth0 address 02:00:00:00:00:09": "", "rm /var/lib/cni/networks/net/10.*": "",
		} {
			p := n.pod("p", network).must("ADD")
			p.Sh("%s", damage)
			if err := p.try("CHECK"); why != "" {
				refused(t, err, 999, why)
			} else if _, passed := errors.AsType[*nettest.Drift](err); !passed {
				t.Errorf("after %q: got %v, want CHECK to succeed and to tell of it", damage, err)
			}
			n.isClean(p.must("DEL"))
			p.Destroy()
		}
	})
}

func TestStatusAndGCOfLinks(t *testing.T) {
	n := newNode(t)
	refused(t, n.pod("p", listAt("1.1.0", "net", plugin("macvlan", `"master":"eth7"`))).try("STATUS"), 50, "eth7")
	for _, kind := range []string{"macvlan", "ptp"} {
		network := listAt("1.1.0", kind, plugin(kind, `"ipam":{"type":"host-local","subnet":"10.1.0.0/29","rangeEnd":"10.1.0.3"}`))
		kept, dropped := n.pod(kind+"-kept", network).must("STATUS", "ADD"), n.pod(kind+"-dropped", network).must("ADD")
		kept.must("STATUS")
		n.gc(network, kept.ID)
		n.isClean(dropped, kept.must("STATUS", "CHECK", "DEL"))
	}
}

func TestIPAMThatNeedsTheInterface(t *testing.T) {
	n := newNode(t)
	n.Script("asker", `test $CNI_COMMAND = ADD || exit 0
		nsenter --net=$CNI_NETNS ip link set $CNI_IFNAME up
		nsenter --net=$CNI_NETNS ip link show $CNI_IFNAME >&2 &&
		echo '{"cniVersion":"1.0.0","ips":[{"address":"192.0.2.10/24"}]}'`)
	p := n.pod("p", list("net", plugin("macvlan", `"ipam":{"type":"asker"}`))).must("ADD", "CHECK")
	n.outside.Reaches("p", "192.0.2.10", 80)
	n.isClean(p.must("DEL"))
}

func TestPodsOfTheReferenceAreDeleted(t *testing.T) {
	n := newNode(t)
	own := n.BinDir
	for i, object := range []string{plugin("macvlan", onUplink), plugin("ptp", leasing(1)), plugin("macvlan", strings.Replace(onUplink, "host-local", "ref-host-local", 1))} {
		n.BinDir = reference
		p := n.pod(fmt.Sprint("p", i), list("net", strings.Replace(object, "ref-", "", 1))).must("ADD")
		n.BinDir, p.network, p.call.Prev = own, list("net", object), p.result.Raw
		n.isClean(p.must("CHECK", "DEL"))
	}
}
