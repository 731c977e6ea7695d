package differential

import "strings"

// behindBridge returns a chain of an IPv4 bridge and another plugin.
func behindBridge(kind string, keys ...string) []string {
	return []string{plugin("bridge", isGateway, hairpin, routed4), plugin(kind, keys...)}
}

func behindDualBridge(kind string, keys ...string) []string {
	return []string{plugin("bridge", isGateway, hairpin, dualStack), plugin(kind, keys...)}
}

const (
	mappings = `"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"},{"hostPort":8080,"containerPort":80,"protocol":"udp"}]`
	ports    = "{" + mappings + "}"
)

func portOn(hostIP string) string {
	return `{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp","hostIP":"` + hostIP + `"}]}`
}

var published = facts{"tcp outside to the port": "c sees 192.0.2.2", "udp loopback to the port": "c sees 10.1.0.1"}

var portmapCases = []scenario{
	{name: "portmap", plugins: behindBridge("portmap"), runtime: ports, traffic: true, want: published},
	{name: "portmap with IPv6", plugins: behindDualBridge("portmap"), runtime: ports, traffic: true, want: facts{"udp IPv6 outside to the port": "c sees 2001:db8::2"}},
	{name: "portmap with no mappings", plugins: behindBridge("portmap")},
	{name: "portmap hostIP", plugins: behindDualBridge("portmap"), runtime: portOn("192.0.2.1"), traffic: true,
		want: facts{"tcp outside to the port": "c sees 192.0.2.2", "tcp loopback to the port": noAnswer, "tcp IPv6 outside to the port": noAnswer}},
	{name: "portmap hostIP of loopback", plugins: behindBridge("portmap"), runtime: portOn("127.0.0.1"), traffic: true, want: facts{"tcp loopback to the port": "c sees 10.1.0.1"}},
	{name: "portmap hostIP of a family", plugins: behindDualBridge("portmap"), runtime: portOn("::"), traffic: true, want: facts{"tcp IPv6 outside to the port": "c sees 2001:db8::2"}},
	{name: "portmap snat", plugins: behindBridge("portmap", `"snat":false`), runtime: ports, traffic: true,
		want: facts{"tcp outside to the port": "c sees 192.0.2.2", "tcp loopback to the port": noAnswer}},
	{name: "portmap markMasqBit", plugins: behindBridge("portmap", `"markMasqBit":5`), runtime: ports, traffic: true, want: published,
		setup: "iptables -t mangle -A POSTROUTING -m mark --mark 0x2000/0x2000 -j DROP"},
	{name: "portmap externalSetMarkChain", plugins: behindBridge("portmap", `"externalSetMarkChain":"MARK-MASQ"`), runtime: ports, traffic: true, want: published,
		setup: "iptables -t nat -N MARK-MASQ; iptables -t nat -A MARK-MASQ -j MARK --or-mark 0x4000; iptables -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE"},
	{name: "portmap conditions", plugins: behindDualBridge("portmap", `"conditionsV4":["!","-s","192.0.2.2"]`, `"conditionsV6":["-s","2001:db8::2"]`), runtime: ports, traffic: true,
		want: facts{"tcp outside to the port": noAnswer, "tcp host to the port": "c sees 192.0.2.1", "tcp IPv6 outside to the port": "c sees 2001:db8::2", "tcp IPv6 host to the port": noAnswer}},
	{name: "portmap with both marks", plugins: behindBridge("portmap", `"markMasqBit":5`, `"externalSetMarkChain":"MARK-MASQ"`), runtime: ports, refused: true},
	{name: "portmap with port 0", plugins: behindBridge("portmap"), runtime: `{"portMappings":[{"hostPort":0,"containerPort":80,"protocol":"tcp"}]}`, refused: true},
	{name: "portmap alone", plugins: one("portmap"), runtime: ports, refused: true},
}

const (
	ingressLimit = `"ingressRate":8000000,"ingressBurst":800000`
	egressLimit  = `"egressRate":16000000,"egressBurst":1600000`
)

var bandwidthCases = []scenario{
	{name: "bandwidth ingress", plugins: behindBridge("bandwidth", ingressLimit), want: facts{"host qdisc <veth> tbf options rate": "1000000"}},
	{name: "bandwidth egress", plugins: behindBridge("bandwidth", egressLimit), want: facts{"host qdisc <ifb> tbf options rate": "2000000"}},
	{name: "bandwidth as a capability", plugins: behindBridge("bandwidth"), runtime: `{"bandwidth":{` + ingressLimit + "," + egressLimit + `}}`},
	{name: "bandwidth in both places", plugins: behindBridge("bandwidth", ingressLimit), runtime: `{"bandwidth":{` + egressLimit + `}}`, want: facts{"host link <ifb>": absent}},
	{name: "bandwidth with no limit", plugins: behindBridge("bandwidth")},
	{name: "bandwidth with a placeholder burst", plugins: behindBridge("bandwidth", `"ingressRate":8000000,"ingressBurst":2147483647`)},
	{name: "bandwidth with no burst", plugins: behindBridge("bandwidth", `"ingressRate":8000000`), refused: true},
	{name: "bandwidth with no rate", plugins: behindBridge("bandwidth", `"egressBurst":800000`), refused: true},
}

const dropForwarded = "iptables -P FORWARD DROP; ip6tables -P FORWARD DROP\n"

var letOut = facts{"tcp container to outside": "outside sees 10.1.0.2", "tcp outside to container": noAnswer}

var firewallCases = []scenario{
	{name: "firewall", setup: dropForwarded, plugins: behindDualBridge("firewall"), traffic: true, want: letOut},
	{name: "firewall backend", setup: dropForwarded, plugins: behindBridge("firewall", `"backend":"iptables"`), traffic: true, want: letOut},
	{name: "firewall iptablesAdminChainName", setup: dropForwarded + "iptables -N MINE; iptables -A MINE -p udp -j DROP", plugins: behindBridge("firewall", `"iptablesAdminChainName":"MINE"`), traffic: true,
		want: facts{"tcp container to outside": "outside sees 10.1.0.2", "udp container to outside": noAnswer}},
	{name: "firewall and a published port", setup: dropForwarded, plugins: append(behindBridge("portmap"), plugin("firewall")), runtime: ports, traffic: true, want: letOut},
	{name: "firewall ingressPolicy open", plugins: behindBridge("firewall", `"ingressPolicy":"open"`), after: visitFromAnotherBridge(true)},
	{name: "firewall ingressPolicy same-bridge", plugins: behindBridge("firewall", `"ingressPolicy":"same-bridge"`), after: visitFromAnotherBridge(false)},
	{name: "firewall with an unknown ingressPolicy", plugins: behindBridge("firewall", `"ingressPolicy":"shut"`), refused: true},
	{name: "firewall at 0.3.1", version: "0.3.1", plugins: behindBridge("firewall"), refused: true},
}

// visitFromAnotherBridge has a container on a twin of the network connect to the first.
func visitFromAnotherBridge(answered bool) func(*side) {
	return func(h *side) {
		twin := strings.NewReplacer(`"name":"net"`, `"name":"twin"`, "10.1.0.", "10.2.0.", `"type":"bridge"`, `"type":"bridge","bridge":"br2"`).Replace(h.conflist())
		visitor := h.NewContainer("visitor")
		h.container.Serve("c", 80)
		call := visitor.Call()
		call.Prev = h.Add(twin, call).Raw
		if answered {
			visitor.Reaches("c", firstAddress, 80)
		} else {
			visitor.CannotReach(firstAddress, 80)
		}
		h.Del(twin, call)
	}
}

var tuningCases = []scenario{
	{name: "tuning sysctl", plugins: behindBridge("tuning", `"sysctl":{"net.core.somaxconn":"500","net/ipv4/conf/eth0/arp_filter":"1"}`), want: facts{"container sysctl core/somaxconn": "500"}},
	{name: "tuning sysctl with IFNAME", plugins: behindBridge("tuning", `"sysctl":{"net.ipv4.conf.IFNAME.arp_filter":"1"}`), want: facts{"container sysctl ipv4/conf/eth0/arp_filter": "1"}},
	{name: "tuning sysctl of several numbers", plugins: behindBridge("tuning", `"sysctl":{"net.ipv4.ip_local_port_range":"2000 3000"}`)},
	{name: "tuning sysctl outside net", plugins: behindBridge("tuning", `"sysctl":{"kernel.no_such_setting":"1"}`), refused: true},
	{name: "tuning the link", plugins: behindBridge("tuning", `"mac":"`+macA+`"`, `"mtu":1400`, `"promisc":true`, `"allmulti":true`, `"dataDir":"/run/backups"`),
		want: facts{"container link eth0 address": macA, "container link eth0 promiscuity": "1"}},
	{name: "tuning with false", plugins: behindBridge("tuning", `"promisc":false`, `"allmulti":false`, `"mtu":0`)},
	{name: "tuning txQLen", plugins: behindBridge("tuning", `"txQLen":7`)},
	{name: "tuning MAC in CNI_ARGS", args: "IgnoreUnknown=1;MAC=" + macB, plugins: []string{plugin("ptp", ipv4), plugin("tuning", `"mac":"`+macA+`"`)}, want: facts{"container link eth0 address": macB}},
	{name: "tuning MAC as a capability", args: "IgnoreUnknown=1;MAC=" + macB, runtime: `{"mac":"` + macC + `"}`, plugins: []string{plugin("ptp", ipv4), plugin("tuning")}, want: facts{"container link eth0 address": macC}},
	{name: "tuning in args", runtime: `{"mac":"` + macC + `"}`, want: facts{"container link eth0 address": macD, "container link eth0 mtu": "1300", "container sysctl core/somaxconn": "600"},
		plugins: behindBridge("tuning", `"mtu":1400`, `"sysctl":{"net.core.somaxconn":"500","net.ipv4.tcp_syncookies":"0"}`,
			`"args":{"cni":{"mac":"`+macD+`","mtu":1300,"promisc":true,"allmulti":true,"sysctl":{"net.core.somaxconn":"600"}}}`)},
}

// mixedCases put some of the reference's plugins into a chain of Cleat's.
func mixedCases() (cases []scenario) {
	for _, theirs := range []string{
		"bridge", "ptp", "host-local", "bridge host-local", "portmap", "portmap firewall", "bandwidth tuning loopback", "bridge host-local bandwidth firewall",
	} {
		link := plugin("bridge", isGateway, hairpin, routed4)
		if theirs == "ptp" {
			link = plugin("ptp", routed4)
		}
		cases = append(cases, scenario{
			name: "mixed with their " + theirs, theirs: strings.Fields(theirs), runtime: ports, traffic: true, want: published,
			plugins: []string{link, plugin("tuning", `"mtu":1400`), plugin("portmap"), plugin("bandwidth", ingressLimit, egressLimit), plugin("firewall"), plugin("loopback")},
		})
	}
	return cases
}
