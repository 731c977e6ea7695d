package agent

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

var everyBackend = map[string]string{
	"vxlan": dualStack(vxlan), "direct": dualStack(vxlan + `, "DirectRouting": true`), "host-gw": dualStack(hostGW), "udp": ipv4(udp), "wireguard": dualStack(wireguard),
}

// deadEnd gives the node a link that leads nowhere.
const deadEnd = `ip link add dead mtu 1400 up type veth peer name end; ip link set end up
	ip addr add 198.51.100.1/24 dev dead; ip addr add 2001:db8:d::1/64 dev dead nodad`

func TestFloatingAddressIsNeverTheNodes(t *testing.T) {
	each(t, map[string][]string{"guessed": nil, "by the link's name": {"--iface=eth0"}}, func(t *testing.T, flags []string) {
		s := newSite(t, dualStack(vxlan))
		a, b := s.node(), s.node()
		// The kernel lists these first, and takes the newest IPv6 address as its source.
		a.Sh("ip addr add 192.0.2.200/32 dev eth0; ip addr add 2001:db8::200/128 dev eth0 nodad; ip addr del %[1]s/24 dev eth0; ip addr add %[1]s/24 dev eth0", a.V4)
		meet(a.start(flags...), b.start())
		near, far := a.pod("near", routed), b.pod("far", routed)
		published := s.keys()[a.key()]
		expect.Contains(t, string(published.Value), `"PublicIP":"`+a.V4+`"`, `"PublicIPv6":"`+a.V6+`"`)

		a.Sh("ip addr del %s/24 dev eth0", a.V4)
		a.awaitUnready("the node's address " + a.V4 + " is gone")
		a.Sh("ip addr add %s/24 dev eth0", a.V4)
		a.agent.Await()
		awaitPath(far, near)
		expect.Equal(t, "the key's revision", s.keys()[a.key()].Revision, published.Revision)
	})
}

func TestNodeGoesBackToItsAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n := s.node()
	// The default route names the source, which is not the link's first address.
	n.Sh("echo 1 >/proc/sys/net/ipv4/conf/eth0/promote_secondaries; ip addr add 192.0.2.100/24 dev eth0; ip route replace default via %s src 192.0.2.100", outside[0])
	n.up()
	publishes := func(address string) {
		t.Helper()
		nettest.Eventually(t, address+" in the key", func() bool { return strings.Contains(string(s.keys()[n.key()].Value), `"`+address+`"`) })
	}
	publishes("192.0.2.100")
	n.Sh("ip addr del 192.0.2.100/24 dev eth0; ip route replace default via %s", outside[0])
	publishes(n.V4)
	n.Sh("ip addr add 192.0.2.100/24 dev eth0")
	publishes("192.0.2.100")

	// What it has published stays through a restart, whatever the kernel would choose.
	n.restart()
	expect.Contains(t, n.Sh("ip -d link show flannel.1"), "local 192.0.2.100 ")
}

func TestPolicyRouting(t *testing.T) {
	t.Parallel()
	// In each, $ip is the program for a family, $own the node's address, $lan its segment and $gateway the router.
	const table = "$ip route add $lan dev eth0 table 100; $ip route add default via $gateway dev eth0 onlink table 100"
	few := map[string]string{"vxlan": everyBackend["vxlan"], "host-gw": everyBackend["host-gw"]}
	for name, row := range map[string]struct {
		script, flags string
		backends      map[string]string
	}{
		"all by another table": {table + "; $ip route del default; $ip rule add pref 100 lookup 100", "", few},
		"only by source":       {table + "; $ip route del default; $ip route del $lan; $ip rule add pref 100 from $own lookup 100", "", few},
		"two uplinks":          {table + "; $ip route replace default via $dead; $ip route del $lan; $ip rule add pref 100 from $own lookup 100", "--iface=eth0", everyBackend},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, row.backends, func(t *testing.T, netConf string) {
				s := newSite(t, netConf)
				a, b := s.node(), s.node()
				a.Sh(deadEnd)
				for i, variables := range []string{"ip='ip -4' lan=192.0.2.0/24 dead=198.51.100.2", "ip='ip -6' lan=2001:db8::/64 dead=2001:db8:d::2"} {
					a.Sh("%s own=%s gateway=%s; %s; $ip route add $gateway dev eth0 table 101; $ip rule add pref 200 to $gateway lookup 101", variables, a.Addresses()[i], outside[i], row.script)
				}
				const rules = "ip rule; ip -6 rule"
				before := a.Sh(rules)
				meet(a.start(append(strings.Fields(row.flags), "--ip-masq")...), b.start("--ip-masq"))
				near, beside, far := a.pod("near", routed), a.pod("beside", bridged), b.pod("far", routed)
				a.Serve("host", 7000)
				awaitPath(near, far)
				far.TalksTo(beside)
				near.TalksTo(beside)
				for i := range near.Result.IPs {
					near.Reaches("host", a.Addresses()[i], 7000)
					a.Reaches("near", near.Result.Addr(i), 80)
				}
				expect.Contains(t, string(s.keys()[a.key()].Value), a.V4)
				expect.Lacks(t, a.findings("peers"), "problem")

				a.Sh("ip rule del pref 99")
				a.awaitThat("ip rule | grep ^99:")
				near.Reaches("host", a.V4, 7000)
				a.stop()
				a.Cleat("uninstall --force --bin-dir " + t.TempDir() + " --conf-dir " + confDir)
				expect.Equal(t, "the rules after uninstalling", a.Sh(rules), before)
			})
		})
	}
}

func TestRoutingRulesComeAndGo(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node()
	// Neither a table with no way to the pods nor a rule for marked packets calls for any.
	n.Sh(`ip route add 100.64.0.0/10 via %[1]s table 52; ip rule add pref 5270 lookup 52
		ip route add default via %[1]s table 53; ip rule add pref 5000 fwmark 1 lookup 53`, outside[0])
	n.up()
	expect.Lacks(t, n.Sh("ip rule"), "proto 204")

	// A VPN takes all traffic but the segment's, and the node keeps its address.
	n.Sh("ip tuntap add vpn mode tun; ip addr add 100.100.0.1/32 dev vpn; ip link set vpn up; ip route add throw 192.0.2.0/24 table 52; ip route add default dev vpn table 52")
	n.awaitThat("ip rule | grep '^5269:.*to 10.244.0.0/16 lookup main'")
	n.Sh("ip route add 10.0.0.0/8 via %s dev eth0", outside[0])
	expect.Contains(t, n.Sh("ip route get 10.244.255.1"), "dev vpn")
	n.stop()
	n.site.remove(n.key())
	expect.Contains(t, n.up().Sh("ip -d link show flannel.1"), "local "+n.V4)
	n.Sh("ip link del vpn; ip rule del pref 5000")
	n.awaitThat("! ip rule | grep 'proto 204'")

	// A rule changes the way of only those packets that the next one would take.
	p := n.pod("p", routed)
	n.Sh("ip addr add 203.0.113.1/32 dev lo; ip rule add pref 200 fwmark 1 lookup 53; ip rule add pref 100 from %s lookup 53; ip rule add pref 110 from 203.0.113.1 lookup 53", n.V4)
	for _, from := range []string{n.V4, "203.0.113.1"} {
		n.awaitThat("ip route get %s from %s | grep %s", p.Result.Addr(0), from, vethOf(p))
	}
	expect.Contains(t, n.Sh("ip route get %s mark 1", p.Result.Addr(0)), "table 53")
	n.Sh("ip rule add pref 300 not to 192.0.2.0/24 lookup 53")
	n.awaitThat("ip route get %s | grep %s", p.Result.Addr(0), vethOf(p))
}

func TestPeersOnTwoUplinks(t *testing.T) {
	each(t, everyBackend, func(t *testing.T, netConf string) {
		s := newSite(t, netConf)
		a, b, c := s.node(), s.node(), s.node()
		// c is on a second segment, on which only a is too.
		a.Sh("ip link add eth1 up type veth peer name eth1 netns %s; ip addr add 203.0.113.1/24 dev eth1; ip addr add 2001:db8:e::1/64 dev eth1 nodad", c.Path())
		c.Sh(`ip link set eth1 up; ip addr add 203.0.113.3/24 dev eth1; ip addr add 2001:db8:e::3/64 dev eth1 nodad
			ip route add %s dev eth1; ip route add %s dev eth1`, a.V4, a.V6)
		a.Sh("sysctl -w net.ipv6.conf.all.forwarding=1 net.ipv6.conf.eth1.proxy_ndp=1 net.ipv6.neigh.eth1.proxy_delay=0; ip neigh add proxy %s dev eth1", a.V6)
		a.start()
		b.start()
		c.start("--iface=eth1")
		for _, n := range []*node{a, b, c} {
			n.agent.Await()
		}
		a.awaitPeers(2, 0)
		near := a.pod("near", routed)
		awaitPath(near, b.pod("b", routed))
		if strings.Contains(netConf, hostGW) || strings.Contains(netConf, "Direct") {
			expect.Contains(t, a.Sh("ip route show %s", c.subnet()), "via 203.0.113.3 dev eth1")
		}
		awaitPath(near, c.pod("c", routed))
	})
}

func TestLinkIsTheOneThatLeadsToThePeers(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.node(), s.node()
	a.Sh(deadEnd + "; ip addr add 203.0.113.1/32 dev lo; ip route replace default via 198.51.100.2")
	b.Sh("ip route add 203.0.113.1 via %s", a.V4)
	a.up("--public-ip=203.0.113.1")
	expect.Equal(t, "the MTU with no peer", a.env().MTU, 1350)
	meet(a, b.start())
	nettest.Eventually(t, "the MTU of eth0", func() bool { return a.env().MTU == 1450 })
	expect.Contains(t, a.Sh("ip -d link show flannel.1"), "mtu 1450", "dev eth0")
	a.pod("a", routed).TalksTo(b.pod("b", routed))
}
