package plugins

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// refusal is an ADD that must fail with a code, and name a key.
type refusal struct {
	keys string
	code int
	key  string
}

func ipam(keys string) string { return `"ipam":{"type":"host-local",` + keys + "}" }

func runtimeConfig(keys string) string { return `"runtimeConfig":{` + keys + "}" }

func mapping(keys string) string { return runtimeConfig(`"portMappings":[{` + keys + "}]") }

// repeat joins n copies of format, each with the high and low byte of its number.
func repeat(n int, format string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i>>8, i&0xff)
	}
	return strings.Join(items, ",")
}

const subnet = `"subnet":"10.1.0.0/24"`

var refusals = map[string][]refusal{
	"bridge": {
		{`"vlan":4095`, 7, "vlan"},
		{`"vlanTrunk":[{"id":0}]`, 7, "vlanTrunk[0].id"},
		{`"vlanTrunk":[{"id":5},{"minID":5}]`, 7, "vlanTrunk[1]"},
		{`"vlanTrunk":[{"minID":5,"maxID":4}]`, 7, "vlanTrunk[0].maxID"},
		{`"macspoofchk":"yes"`, 6, "macspoofchk"},
		{`"bridge":"sixteen-bytes-xx"`, 7, "bridge"},
		{`"bridge":"../all"`, 7, "bridge"},
		{`"bridge":"all"`, 7, "bridge"},
		{`"bridge":"br%d"`, 7, "bridge"},
		{`"bridge":"br+"`, 7, "bridge"},
		{`"bridge":"a\"\nb"`, 7, "bridge"},
		{`"mtu":-1`, 7, "mtu"},
		{`"mtu":65536`, 7, "mtu"},
		{`"mtu":1279,` + dualStack, 7, "mtu"},
		{`"mtu":"1500"`, 6, "mtu"},
		{`"isGateway":"yes"`, 6, "isGateway"},
		{`"dns":{"nameservers":"10.0.0.1"}`, 6, "dns.nameservers"},
		{`"ipMasq":true,"ipMasqBackend":"pf"`, 7, "ipMasqBackend"},
		{`"hairpinMode":true,"promiscMode":true`, 7, "promiscMode"},
		{`"disableContainerInterface":true,` + ipv4, 7, "disableContainerInterface"},
		{runtimeConfig(`"mac":"01:00:5e:00:00:01"`), 7, "runtimeConfig.mac"},
		{`"args":{"cni":{"mac":"00:00:00:00:00:00"}}`, 7, "args.cni.mac"},
		{`"ipam":"host-local"`, 6, "ipam"},
		{`"ipam":{"type":"absent"}`, 7, "ipam.type"},
		{`"ipam":{"type":"../plugins/host-local"}`, 7, "ipam.type"},
		{`"ipam":{"type":"bridge"}`, 7, "ipam.type"},
		{ipam(`"subnet":"10.1.0.1/24"`), 7, "ipam.subnet"},
		{`"cniVersion":"0.2.0"`, 1, "cniVersion"},
	},
	"ptp": {
		{`"ipam":{` + subnet + "}", 7, "ipam.type"},
	},
	"host-local": {
		{"", 7, "ipam.ranges"},
		{ipam(`"subnet":"10.1.0.0"`), 7, "ipam.subnet"},
		{ipam(`"subnet":"10.1.0.0/32"`), 7, "ipam.subnet"},
		{ipam(`"subnet":"fd01::/128"`), 7, "ipam.subnet"},
		{ipam(`"subnet":"::ffff:10.1.0.0/120"`), 7, "ipam.subnet"},
		{ipam(`"subnet":7`), 6, "ipam.subnet"},
		{ipam(`"gateway":"10.1.0.9"`), 7, "set ipam.subnet"},
		{ipam(subnet + `,"rangeStart":"10.2.0.1"`), 7, "ipam.rangeStart"},
		{ipam(subnet + `,"rangeEnd":"fd01::1"`), 7, "ipam.rangeEnd"},
		{ipam(subnet + `,"rangeStart":"10.1.0.9","rangeEnd":"10.1.0.8"`), 7, "ipam.rangeStart"},
		{ipam(subnet + `,"gateway":"fd01::1"`), 7, "ipam.gateway"},
		{ipam(`"ranges":[[]]`), 7, "ipam.ranges[0]"},
		{ipam(`"ranges":[{` + subnet + `}]`), 6, "ipam.ranges"},
		{ipam(`"ranges":[[{` + subnet + `},{"subnet":"fd01::/64"}]]`), 7, "ipam.ranges[0][1].subnet"},
		{ipam(`"ranges":[[{` + subnet + `}],[{"subnet":"10.0.0.0/8"}]]`), 7, "ipam.ranges[1][0].subnet"},
		{ipam(`"ranges":[[` + repeat(1025, `{"subnet":"10.%d.%d.0/24"}`) + `]]`), 7, "at most 1024 ranges"},
		{ipam(subnet + `,"routes":[{"gw":"10.1.0.1"}]`), 7, "ipam.routes[0].dst"},
		{ipam(subnet + `,"routes":[{"dst":"::/0","gw":"10.1.0.1"}]`), 7, "ipam.routes[0].gw"},
		{ipam(subnet + `,"routes":[{"dst":"::/0","scope":256}]`), 7, "ipam.routes[0].scope"},
		{ipam(subnet + `,"resolvConf":"/run/absent"`), 7, "ipam.resolvConf"},
		{ipam(subnet + `,"resolvConf":"/dev/zero"`), 7, "ipam.resolvConf"},
		{ipv4 + "," + runtimeConfig(`"ips":["10.2.0.1"]`), 7, "runtimeConfig.ips"},
		{ipv4 + "," + runtimeConfig(`"ips":["10.1.0.1"]`), 7, "runtimeConfig.ips"},
		{ipv4 + "," + runtimeConfig(`"ips":["/24"]`), 7, "runtimeConfig.ips"},
		{ipv4 + `,"args":{"cni":{"ips":["10.1.0.8","10.1.0.9"]}}`, 7, "args.cni.ips"},
		{runtimeConfig(`"ipRanges":[[{"subnet":"x"}]]`), 7, "runtimeConfig.ipRanges[0][0].subnet"},
		{`"cniVersion":"0.2.0",` + ipam(subnet+`,"ranges":[[{"subnet":"10.2.0.0/24"}]]`), 1, "cniVersion"},
	},
	"cleat": {
		{"", 11, "subnets"},
		{`"subnets":[]`, 7, "subnets"},
		{`"bridge":"br0"`, 7, "subnets"},
		{`"subnets":"10.1.0.0/24"`, 6, "subnets"},
		{`"subnets":["10.1.0.0/24","10.1.0.0/25"]`, 7, "subnets[1]"},
		{`"subnets":["fd01::/64"],"mtu":1000`, 7, "mtu"},
		{`"subnets":["10.1.0.0/24"],"bridge":"a b"`, 7, "bridge"},
		{`"subnets":["10.1.0.0/24"],"backend":"pf"`, 7, "backend"},
		{`"subnets":["10.1.0.0/24"],` + mapping(`"hostPort":0,"containerPort":80`), 7, "hostPort"},
		{`"subnets":["10.1.0.0/24"],` + runtimeConfig(`"bandwidth":{"egressRate":1}`), 7, "runtimeConfig.bandwidth.egressRate"},
	},
	"bandwidth": {
		{`"prevResult":null`, 7, "prevResult"},
		{`"ingressRate":-1`, 6, "ingressRate"},
		{`"ingressRate":"10M"`, 6, "ingressRate"},
		{`"egressRate":7`, 7, "egressRate"},
		{`"egressBurst":8000`, 7, "egressBurst"},
		{runtimeConfig(`"bandwidth":{"IngressRate":1e30}`), 6, "runtimeConfig.bandwidth.ingressRate"},
	},
	"tuning": {
		{`"prevResult":null`, 7, "prevResult"},
		{`"mac":"zz"`, 7, "mac"},
		{`"mtu":67`, 7, "mtu"},
		{`"mtu":1279,"prevResult":{"ips":[{"address":"fd01::2/64"}]}`, 7, "mtu"},
		{`"txQLen":-1`, 7, "txQLen"},
		{`"args":{"cni":{"mtu":67}}`, 7, "args.cni.mtu"},
		{`"args":{"cni":{"promisc":1}}`, 6, "args.cni.promisc"},
		{`"sysctl":{"net.core.somaxconn":500}`, 6, "sysctl"},
		{`"sysctl":{"absent.key":"1"}`, 7, "absent.key"},
		{`"sysctl":{"netx.key":"1"}`, 7, "netx.key"},
		{`"args":{"cni":{"sysctl":{"absent.key":"1"}}}`, 7, "args.cni.sysctl"},
		{`"sysctl":{"net.core.somaxconn":"1","net.core.somaxconn":"2"}`, 7, "twice"},
		{`"sysctl":{"net.core.somaxconn":"1","net/core/somaxconn":"2"}`, 7, "twice"},
	},
	"loopback": {
		{`"prevResult":{"ips":[{"address":"x"}]}`, 6, "prevResult"},
		{`"prevResult":{"ips":[null]}`, 6, "prevResult"},
		{`"prevResult":{"cniVersion":"9.0.0"}`, 6, "prevResult"},
		{`"prevResult":[]`, 6, "prevResult"},
	},
	"portmap": {
		{`"prevResult":null`, 7, "prevResult"},
		{`"backend":"pf"`, 7, "backend"},
		{`"snat":"no"`, 6, "snat"},
		{`"markMasqBit":32`, 7, "markMasqBit"},
		{`"markMasqBit":1,"externalSetMarkChain":"MARKS"`, 7, "markMasqBit"},
		{`"externalSetMarkChain":"A\n-F"`, 7, "externalSetMarkChain"},
		{`"backend":"nftables","externalSetMarkChain":"MARKS"`, 7, "externalSetMarkChain"},
		{`"backend":"nftables","conditionsV4":["-s","10.0.0.0/8"]`, 7, "conditionsV4"},
		{`"conditionsV4":["-s","10.0.0.0/8\nCOMMIT"]`, 7, "conditionsV4"},
		{`"conditionsV6":["accept;"]`, 7, "conditionsV6"},
		{mapping(`"hostPort":65536,"containerPort":80`), 7, "portMappings[0].hostPort"},
		{mapping(`"hostPort":"80","containerPort":80`), 6, "hostPort"},
		{mapping(`"hostPort":80`), 7, "portMappings[0].containerPort"},
		{mapping(`"hostPort":80,"containerPort":80,"protocol":"icmp"`), 7, "portMappings[0].protocol"},
		{mapping(`"hostPort":80,"containerPort":80,"hostIP":"localhost"`), 7, "portMappings[0].hostIP"},
		{mapping(`"hostPort":80,"containerPort":80},{"hostPort":80,"containerPort":81`), 7, "portMappings[1].hostPort"},
		{runtimeConfig(`"portMappings":[` + repeat(16385, `{"hostPort":80,"containerPort":80,"hostIP":"10.9.%d.%d"}`) + "]"), 7, "limit of 16384"},
	},
	"firewall": {
		{`"prevResult":null`, 7, "prevResult"},
		{`"ingressPolicy":"closed"`, 7, "ingressPolicy"},
		{`"ingressPolicy":"isolated","prevResult":{}`, 7, "ingressPolicy"},
		{`"ingressPolicy":"same-bridge","prevResult":{"interfaces":[{"name":"a -j DROP"}]}`, 7, "prevResult.interfaces[0].name"},
		{`"iptablesAdminChainName":"A -j DROP"`, 7, "iptablesAdminChainName"},
		{`"iptablesAdminChainName":"FORWARD"`, 7, "iptablesAdminChainName"},
		{`"firewalldZone":1`, 6, "firewalldZone"},
	},
}

// stdin returns a plugin's input. A key in keys replaces an earlier one.
func stdin(kind, keys string) []byte {
	const prev = `"prevResult":{"interfaces":[{"name":"cni0"},{"name":"eth0","sandbox":"/run/netns/c1"}],"ips":[{"address":"10.1.0.2/24","interface":1}]}`
	return []byte(plugin(kind, `"cniVersion":"1.0.0","name":"net"`, prev, keys))
}

func TestBadKeys(t *testing.T) {
	t.Parallel()
	for kind, cases := range refusals {
		t.Run(kind, func(t *testing.T) {
			h, c := newHost(t)
			before, inside := h.Snapshot(), c.Sh("ip addr")
			for _, tc := range cases {
				t.Run(tc.key, func(t *testing.T) {
					_, err := h.Exec(kind, "ADD", stdin(kind, tc.keys), c.Call())
					expect.Refused(t, err, tc.code, tc.key)
				})
			}
			expect.Equal(t, "the host", h.Snapshot(), before)
			expect.Equal(t, "the container", c.Sh("ip addr"), inside)
		})
	}
}

func TestBadCalls(t *testing.T) {
	t.Parallel()
	const valid = ipv4 + `,"subnets":["10.1.0.0/24"]`
	for _, kind := range allTypes {
		t.Run(kind, func(t *testing.T) {
			h, c := newHost(t)
			before := h.Snapshot()
			cases := []struct {
				verb, env, keys, raw string
				code                 int
				key                  string
			}{
				{verb: "add", code: 4, key: "CNI_COMMAND"},
				{verb: "STATUS", code: 1, key: "cniVersion"},
				{verb: "GC", code: 1, key: "cniVersion"},
				{verb: "CHECK", env: "CNI_NETNS=", code: 4, key: "CNI_NETNS"},
				{verb: "DEL", env: "CNI_CONTAINERID=", code: 4, key: "CNI_CONTAINERID"},
				{verb: "DEL", keys: `"name":"../net"`, code: 7, key: "name"},
				{env: "CNI_CONTAINERID=../../c1", code: 4, key: "CNI_CONTAINERID"},
				{env: "CNI_CONTAINERID=c1\" -j ACCEPT\n", code: 4, key: "CNI_CONTAINERID"},
				{env: "CNI_CONTAINERID=" + strings.Repeat("a", 1025), code: 4, key: "CNI_CONTAINERID"},
				{env: "CNI_IFNAME=", code: 4, key: "CNI_IFNAME"},
				{env: "CNI_IFNAME=..", code: 4, key: "CNI_IFNAME"},
				{env: "CNI_IFNAME=eth0\r\n", code: 4, key: "CNI_IFNAME"},
				{env: "CNI_IFNAME=sixteen-bytes-xx", code: 4, key: "CNI_IFNAME"},
				{keys: `"cniVersion":"2.0.0"`, code: 1, key: "cniVersion"},
				{keys: `"cniVersion":1.0`, code: 6, key: "cniVersion"},
				{keys: `"name":""`, code: 7, key: "name"},
				{keys: `"name":".."`, code: 7, key: "name"},
				{keys: `"name":"` + strings.Repeat("n", 256) + `"`, code: 7, key: "name"},
				{keys: `"padding":"` + strings.Repeat("x", 4<<20) + `"`, code: 7, key: "4 MiB"},
				{raw: " ", code: 6, key: "JSON"},
				{raw: `{"name":"net",}`, code: 6, key: "JSON"},
				{raw: "\xff\xfe{\x00}\x00", code: 6, key: "UTF-8"},
				{raw: "[]", code: 6, key: "object"},
			}
			for _, tc := range cases {
				h.Env = nil
				if tc.env != "" {
					h.Env = []string{tc.env}
				}
				_, err := h.Exec(kind, cmp.Or(tc.verb, "ADD"), []byte(cmp.Or(tc.raw, string(stdin(kind, valid+","+cmp.Or(tc.keys, `"x":0`))))), c.Call())
				expect.Refused(t, err, tc.code, tc.key)
			}
			expect.Equal(t, "the host", h.Snapshot(), before)
		})
	}
}

func TestBadNamespaceAndArgs(t *testing.T) {
	h, c := newHost(t)
	h.Sh("touch /run/netns/unmounted")
	before := h.Snapshot()
	for _, path := range []string{"/run/netns/absent", "/run/netns/unmounted", "/run", "/proc/self/ns/mnt"} {
		call := nettest.Call{ID: "c1", Netns: path, IfName: "eth0"}
		_, err := h.Chain("ADD", bridge(ipv4), call)
		expect.Refused(t, err, 8, "CNI_NETNS")
		h.Del(bridge(ipv4), call)
	}
	for args, key := range map[string]string{"IP=x": "CNI_ARGS IP", "MAC=x": "CNI_ARGS MAC", "Ip=10.1.0.9": `"Ip"`, "IgnoreUnknown=maybe": "IgnoreUnknown"} {
		_, err := h.Chain("ADD", bridge(ipv4), with(c, args, ""))
		expect.Refused(t, err, 4, key)
	}
	expect.Equal(t, "the host", h.Snapshot(), before)
}
