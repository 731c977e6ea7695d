package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestBridgeKeys(t *testing.T) {
	t.Parallel()
	const forwarding = "cat /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding"
	for name, tc := range map[string]struct {
		before, keys    string
		host, container facts
	}{
		"defaults": {keys: ipv4,
			host: facts{
				"ip -d link show cni0": ",UP.*promiscuity 0", "ip addr show cni0 scope global": "^$", forwarding: "^0\n0$",
				"ip -d link show " + port: "master cni0.*hairpin off.*isolated off", "nft list ruleset": "^$",
				"cd /proc/sys/net/ipv6/conf; cat cni0/accept_ra " + port + "/accept_ra": "^0\n0$",
			},
			container: facts{"ip addr show eth0": "mtu 1500.*state UP.*inet 10.1.0.2/24", "ip route show default": "^$", "cat /proc/sys/net/ipv4/conf/eth0/arp_notify": "1"}},
		"bridge":             {keys: `"bridge":"br-é.1",` + ipv4, host: facts{"ip link show " + port: "master br-é.1"}},
		"an existing bridge": {before: "ip link add cni0 type bridge", keys: isGateway + "," + ipv4, host: facts{"ip addr show cni0": "LOWER_UP.*10.1.0.1/24"}},
		"no ipam":            {keys: `"isGateway":true,"ipMasq":true`, container: facts{"ip link show eth0": "state UP", "ip addr show eth0 scope global": "^$"}},
		"empty ipam":         {keys: `"ipam":{}`, container: facts{"ip link show eth0": "state UP"}},
		"isGateway": {keys: isGateway + "," + ipv4,
			host: facts{"ip addr show cni0": "inet 10.1.0.1/24", forwarding: "^1\n0$"}, container: facts{"ip route show default": "^$"}},
		"isGateway, IPv6": {keys: isGateway + "," + ipv6,
			host:      facts{"ip addr show cni0": "inet6 fd01::1/64", forwarding: "^0\n1$"},
			container: facts{"cd /proc/sys/net/ipv6/conf/eth0; cat keep_addr_on_down accept_dad": "^1\n0$"}},
		"isDefaultGateway": {keys: defaultGateway + "," + dualStack,
			host: facts{forwarding: "^1\n1$"}, container: facts{"ip route": "default via 10.1.0.1 ", "ip -6 route": "default via fd01::1 "}},
		"isDefaultGateway yields to IPAM's route": {
			keys:      defaultGateway + `,"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.9"}]}`,
			container: facts{"ip route show default": "^default via 10.1.0.9 dev eth0$"}},
		"isDefaultGateway beside a route with no gw": {
			keys:      defaultGateway + `,"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]}`,
			container: facts{"ip route show default": "^default via 10.1.0.1 dev eth0$", "ip -6 route show default": "^default via fd01::1 [^\n]*$"}},
		"forceAddress": {before: "ip link add cni0 type bridge; for a in 10.9.0.1/24 fd01::9/64 fd09::1/64; do ip addr add $a dev cni0; done",
			keys: `"forceAddress":true,` + isGateway + "," + dualStack,
			host: facts{"ip -o addr show cni0 scope global | awk '{print $4}' | sort": "^10.1.0.1/24\nfd01::1/64\nfd09::1/64$"}},
		"mtu": {keys: `"mtu":9000,` + ipv4,
			host: facts{"ip link show cni0": "mtu 9000", "ip link show " + port: "mtu 9000"}, container: facts{"ip link show eth0": "mtu 9000"}},
		"hairpinMode":               {keys: `"hairpinMode":true`, host: facts{"ip -d link show " + port: "hairpin on"}},
		"promiscMode":               {keys: `"promiscMode":true`, host: facts{"ip link show cni0": "PROMISC"}},
		"portIsolation":             {keys: `"portIsolation":true`, host: facts{"ip -d link show " + port: "isolated on"}},
		"disableContainerInterface": {keys: `"disableContainerInterface":true`, container: facts{"ip link show eth0": "<BROADCAST,MULTICAST>"}},
		"enabledad": {keys: `"enabledad":true,"hairpinMode":true,` + ipv6,
			container: facts{"cd /proc/sys/net/ipv6/conf/eth0; cat accept_dad enhanced_dad": "^1\n1$", "ip -oneline addr show tentative": "^$"}},
		"VLAN keys that ask for nothing": {keys: `"vlan":0,"vlanTrunk":[],"preserveDefaultVlan":false,"macspoofchk":false`},
		"unknown keys":                   {keys: `"colour":["blue"],"cni.dev/later":1`},
		"routes": {
			keys: isGateway + `,"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[
				{"dst":"10.2.0.0/16"},{"dst":"10.3.0.0/16","gw":"10.1.0.7","priority":5,"mtu":1400,"advmss":1300},{"dst":"10.4.0.0/16","table":1000},
				{"dst":"10.5.0.0/16","scope":253},{"dst":"10.6.0.0/16","gw":"0.0.0.0"},{"dst":"10.7.7.7/16"},{"dst":"fd02::/64"},{"dst":"fd03::/64","gw":"::"}]}`,
			container: facts{
				"ip route": "10.2.0.0/16 via 10.1.0.1 .*10.3.0.0/16 via 10.1.0.7 dev eth0 metric 5 mtu 1400 advmss 1300.*" +
					"10.5.0.0/16 dev eth0 scope link.*10.6.0.0/16 dev eth0.*10.7.0.0/16 via",
				"ip route show table 1000": "^10.4.0.0/16 via 10.1.0.1", "ip -6 route": "fd02::/64 via fd01::1 .*fd03::/64 dev eth0",
			}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh("%s", tc.before)
			conf := chainAt("1.1.0", plugin("bridge", tc.keys))
			addChecked(t, h, conf, c.Call())
			tc.host.holdIn(t, h.Namespace)
			tc.container.holdIn(t, c.Namespace)
			h.Del(conf, c.Call())
			wantNoAttachments(t, h)
		})
	}
}

func TestBridgeMAC(t *testing.T) {
	h, c := newHost(t)
	const inArgs = `"args":{"cni":{"mac":"02:00:00:00:00:02"}}`
	for _, tc := range []struct{ keys, runtime, want string }{
		{"", "", "02:00:00:00:00:0a"},
		{inArgs, "", "02:00:00:00:00:02"},
		{inArgs, `{"mac":"02-00-00-00-00-03"}`, "02:00:00:00:00:03"},
	} {
		added := addChecked(t, h, bridge(tc.keys), with(c, "MAC=02:00:00:00:00:0A", tc.runtime))
		expect.Equal(t, "the result's MAC address", added.Interfaces[2].Mac, tc.want)
		facts{"ip link show eth0": tc.want}.holdIn(t, c.Namespace)
	}
}

func TestMasquerade(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"default": "", "nftables": `"ipMasqBackend":"nftables"`, "iptables": `"ipMasqBackend":"iptables"`} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Uplink().Serve("outside", 80)
			conf, neighbour := bridge(defaultGateway, `"ipMasq":true`, dualStack, keys), h.NewContainer("c2")
			addChecked(t, h, conf, c.Call())
			h.Add(conf, neighbour.Call())
			neighbour.Serve("c2", 80)
			expect.Equal(t, "sources", []string{
				c.Reaches("outside", nettest.OutsideV4, 80), c.Reaches("outside", nettest.OutsideV6, 80),
				c.Reaches("c2", "10.1.0.3", 80), c.Reaches("c2", "fd01::3", 80),
			}, []string{nettest.HostV4, nettest.HostV6, "10.1.0.2", "fd01::2"})
			expect.Equal(t, "Cleat has its own table", h.Sh("nft list tables | grep -c cleat || true") == "1", name != "iptables")

			// The rules go although the addresses can no longer be read from the link.
			c.Sh("ip link del eth0")
			neighbour.Destroy()
			h.Del(conf, c.Call())
			h.Del(conf, neighbour.Call())
			facts{"nft list ruleset | grep -E '10.1.0.[23]|fd01::[23]' || true": "^$"}.holdIn(t, h.Namespace)
		})
	}
}

func TestPortIsolation(t *testing.T) {
	h, c := newHost(t)
	conf, neighbour := bridge(isGateway, ipv4, `"portIsolation":true`), h.NewContainer("c2")
	h.Add(conf, c.Call())
	h.Add(conf, neighbour.Call())
	neighbour.Serve("c2", 80)
	h.Reaches("c2", "10.1.0.3", 80)
	c.CannotReach("10.1.0.3", 80)
}

func TestBridgeKeepsItsMAC(t *testing.T) {
	h, c := newHost(t)
	conf, second := bridge(ipv4), h.NewContainer("c2")
	first := h.Add(conf, c.Call())
	h.Del(conf, c.Call())
	expect.Equal(t, "the bridge", h.Add(conf, second.Call()).Interfaces[0], first.Interfaces[0])
}

func TestGatewaysOfOneSetShareTheBridge(t *testing.T) {
	h, c := newHost(t)
	conf := bridge(isGateway, `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/30"},{"subnet":"10.2.0.0/30"}]]}`)
	first := h.Add(conf, c.Call())
	expect.Equal(t, "the second address", h.Add(conf, h.NewContainer("c2").Call()).Addr(0), "10.2.0.2")
	expect.Equal(t, "CHECK of the first", check(h, conf, c.Call(), first), nil)
}

func TestFailedAddLeavesNothing(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		before, keys string
		code         int
		text         string
	}{
		"not a bridge":         {"ip tuntap add cni0 mode tap", ipv4, 7, "not a bridge"},
		"another IPv4 address": {"ip link add cni0 type bridge; ip addr add 10.9.0.1/24 dev cni0", ipv4, 7, "forceAddress"},
		"overlapping IPv6":     {"ip link add cni0 type bridge; ip addr add fd01::9/48 dev cni0", ipv6, 7, "forceAddress"},
		"the name is taken":    {"ip netns exec c1 ip link add eth0 type bridge", ipv4, 999, "CNI_IFNAME"},
		"an unreachable gw":    {"", `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"10.2.0.0/16","gw":"10.9.9.9"}]}`, 999, "10.9.9.9"},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh("%s", tc.before)
			links := c.Sh("ip -brief link")
			_, err := h.Chain("ADD", bridge(isGateway, tc.keys), c.Call())
			expect.Refused(t, err, tc.code, tc.text)
			facts{"ip -brief link show type veth": "^$", "find /var/lib -path '*/attachments/*'": "^$"}.holdIn(t, h.Namespace)
			expect.Equal(t, "leases", len(h.Leases("net")), 0)
			h.Del(bridge(isGateway, tc.keys), c.Call())
			expect.Equal(t, "the container's links", c.Sh("ip -brief link"), links)
		})
	}
}
