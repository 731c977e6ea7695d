package networks

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/nettest"
)

// Addresses on the uplink, and behind the node.
const (
	onUplink = `"ipam":{"type":"host-local","ranges":[[{"subnet":"192.0.2.0/24","rangeStart":"192.0.2.10","gateway":"192.0.2.2"}]],"routes":[{"dst":"0.0.0.0/0"}]}`
	fixed    = `"ipam":{"type":"static","addresses":[{"address":"192.0.2.10/24","gateway":"192.0.2.2"},{"address":"2001:db8::10/64","gateway":"2001:db8::2"}],
		"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"},{"dst":"10.7.0.0/16","gw":"192.0.2.7"}]}`
	dualStack = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]}`
	dns       = `"dns":{"nameservers":["192.0.2.53"],"domain":"a.example","search":["b.example"],"options":["ndots:2"]}`
)

var (
	random = regexp.MustCompile(`veth[0-9a-f]+|([0-9a-f]{2}:){5}[0-9a-f]{2}|"index":\d+|@if\d+|@eth\d`)
	// The reference ptp names the source of its two routes, which is the only address anyway.
	routeNoise = regexp.MustCompile(` (src \S+|proto kernel|scope link)| +(?m:$)`)
)

// portrait is what a user can see of a pod, without what is random.
func (p *pod) portrait() string {
	inside := p.Sh(`jq -S 'del(.dns | select(. == {}))' <<'END'
%s
END
		ip -json -details link show eth0 | jq '.[0] | {mtu, flags, linkinfo: (.linkinfo | del(.info_data.usedbcqueuelen))}'
		ip -oneline addr show eth0 scope global | awk '{print $4}'
		{ ip route; ip -6 route; } | sed '/^fe80/d' | sort`, p.result.Raw)
	return routeNoise.ReplaceAllString(random.ReplaceAllString(inside, "*"), "")
}

func TestSameAsTheReference(t *testing.T) {
	t.Parallel()
	for name, r := range map[string]struct{ version, plugin, args, runtime, mac string }{
		"macvlan":             {plugin: plugin("macvlan", onUplink, dns)},
		"macvlan, dual stack": {plugin: plugin("macvlan", `"master":"uplink","mtu":1400`, fixed)},
		"macvlan, no ipam":    {plugin: plugin("macvlan", `"mode":"vepa","mac":"02:00:00:00:00:01"`), mac: "02:00:00:00:00:01"},
		"macvlan, private":    {plugin: plugin("macvlan", `"mode":"private","mac":"02:00:00:00:00:01"`), args: "MAC=02:00:00:00:00:02", mac: "02:00:00:00:00:02"},
		"macvlan, capability": {plugin: plugin("macvlan"), args: "MAC=02:00:00:00:00:02", runtime: `{"mac":"02:00:00:00:00:03"}`, mac: "02:00:00:00:00:03"},
		"macvlan, passthru":   {plugin: plugin("macvlan", `"mode":"passthru"`, onUplink)},
		"macvlan, 0.2.0":      {version: "0.2.0", plugin: plugin("macvlan", onUplink)},
		"ptp":                 {plugin: plugin("ptp", `"mtu":1400`, dualStack, dns)},
		"ptp, static":         {version: "0.3.1", plugin: plugin("ptp", `"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24","gateway":"10.1.0.1"}],`+dns+`}`)},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			if r.version == "" {
				r.version = "1.0.0"
			}
			var portraits []string
			for _, n.BinDir = range []string{reference, n.BinDir} {
				p := n.pod("p", listAt(r.version, "net", r.plugin))
				p.call.Args, p.call.Runtime = r.args, r.runtime
				portraits = append(portraits, p.must("ADD").portrait())
				says(t, p.Sh("ip link show eth0"), r.mac)
				if r.version == "1.0.0" && n.BinDir != reference {
					p.must("CHECK")
				}
				p.must("DEL", "DEL")
				equal(t, "links", p.links(), "lo")
				p.Destroy()
				n.Sh("rm -f /var/lib/cni/networks/net/last_reserved_ip.*")
			}
			equal(t, "the pod", portraits[1], portraits[0])
			n.isClean()
		})
	}
}

func TestStaticAnswersAsTheReference(t *testing.T) {
	n := newNode(t)
	const one = `"addresses":[{"address":"10.1.0.5/24","gateway":"10.1.0.1"}]`
	for _, r := range []struct{ version, ipam, keys, args string }{
		{"1.0.0", one + `,"routes":[{"dst":"0.0.0.0/0"},{"dst":"10.2.0.0/16","gw":"10.1.0.9"}],` + dns, "", ""},
		{"0.3.1", `"addresses":[{"address":"10.1.0.5/24"},{"address":"10.1.0.6/24"},{"address":"fd01::5/64","gateway":"fd01::1"}]`, "", ""},
		{"0.2.0", one, "", "IP=fd01::5/64"},
		{"1.0.0", one, "", "IP=10.2.0.5/24,fd01::5/64;GATEWAY=10.2.0.1,fd01::1,10.1.0.9"},
		{"1.0.0", one, `,"args":{"cni":{"ips":["10.3.0.5/24"]}}`, "IP=10.2.0.5/24"},
		{"1.0.0", one, `,"args":{"cni":{"ips":["10.3.0.5/24"]}},"runtimeConfig":{"ips":["10.4.0.5/24","fd01::5/64"]}`, ""},
	} {
		conf := fmt.Sprintf(`{"cniVersion":%q,"name":"net","type":"macvlan","ipam":{"type":"static",%s}%s}`, r.version, r.ipam, r.keys)
		var answers []string
		for _, name := range []string{"ref-static", "static"} {
			out, err := n.Exec(name, "ADD", []byte(conf), nettest.Call{ID: "p", Netns: n.outside.Path, IfName: "eth9", Args: r.args})
			if err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			answers = append(answers, n.Sh(`echo '%s' | jq -S 'del(.dns | select(. == {}))'`, out))
		}
		equal(t, conf, answers[1], answers[0])
	}
	n.isClean()
}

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
			"ip link set eth0 address 02:00:00:00:00:09": "MAC", "rm /var/lib/cni/networks/net/10.*": "",
		} {
			p := n.pod("p", network).must("ADD")
			p.Sh("%s", damage)
			refused(t, p.try("CHECK"), 999, why)
			n.isClean(p.must("DEL"))
			p.Destroy()
		}
	})
}

func TestStatusAndGCOfLinks(t *testing.T) {
	n := newNode(t)
	for _, kind := range []string{"macvlan", "ptp"} {
		network := listAt("1.1.0", kind, plugin(kind, `"ipam":{"type":"host-local","subnet":"10.1.0.0/29","rangeEnd":"10.1.0.3"}`))
		kept, dropped := n.pod(kind+"-kept", network).must("STATUS", "ADD"), n.pod(kind+"-dropped", network).must("ADD")
		refused(t, kept.try("STATUS"), 50, "10.1.0.3")
		n.gc(network, kept.ID)
		n.isClean(dropped, kept.must("STATUS", "CHECK", "DEL"))
	}
	refused(t, n.pod("p", listAt("1.1.0", "net", plugin("macvlan", `"master":"eth7"`))).try("STATUS"), 50, "eth7")
}

func TestIPAMThatNeedsTheInterface(t *testing.T) {
	n := newNode(t)
	n.script("asker", `test $CNI_COMMAND = ADD || exit 0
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
