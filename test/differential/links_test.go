package differential

// The ipam keys of most scenarios.
const (
	ipv4      = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24"}`
	ipv6      = `"ipam":{"type":"host-local","subnet":"fd01::/64"}`
	routed4   = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"0.0.0.0/0"}]}`
	dualStack = `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]}`
)

const (
	isGateway = `"isGateway":true`
	ipMasq    = `"ipMasq":true`
	hairpin   = `"hairpinMode":true`
	dns       = `"dns":{"nameservers":["10.1.0.53","fd01::53"],"domain":"example.test","search":["a.test","b.test"],"options":["ndots:2"]}`
	// ipamDNS gives an address, and name servers of its own.
	ipamDNS = `"ipam":{"type":"static","addresses":[{"address":"10.1.0.2/24","gateway":"10.1.0.1"}],"dns":{"nameservers":["10.9.9.9"]}}`

	macA, macB, macC, macD = "02:00:00:00:00:0a", "02:00:00:00:00:0b", "02:00:00:00:00:0c", "02:00:00:00:00:0d"

	// oldBridge is there before the first container, with another address.
	oldBridge = "ip link add cni0 mtu 1300 type bridge; ip addr add 10.7.0.1/24 dev cni0"
)

var bridgeCases = []scenario{
	{name: "bridge", plugins: one("bridge", ipv4), want: facts{"host link <veth> master": "cni0"}},
	{name: "bridge without ipam", plugins: one("bridge"), want: facts{"container link eth0 mtu": "1500"}},
	{name: "bridge at 0.1.0", version: "0.1.0", plugins: one("bridge", isGateway, routed4, dns), want: facts{"result ip4 ip": "10.1.0.2/24"}},
	{name: "bridge at 0.2.0", version: "0.2.0", plugins: one("bridge", isGateway, dualStack), want: facts{"result ip6 gateway": "fd01::1"}},
	{name: "bridge at 0.3.0", version: "0.3.0", plugins: one("bridge", isGateway, routed4), want: facts{"result ips 0 version": "4"}},
	{name: "bridge at 0.3.1", version: "0.3.1", plugins: one("bridge", isGateway, routed4)},
	{name: "bridge at 0.4.0", version: "0.4.0", plugins: one("bridge", isGateway, routed4)},
	{name: "bridge name and mtu", plugins: one("bridge", `"bridge":"br7"`, `"mtu":1400`, ipv4), want: facts{"host link br7 mtu": "1400"}},
	{name: "bridge isGateway", plugins: one("bridge", isGateway, dualStack), traffic: true, want: facts{"tcp container to outside": "outside sees 10.1.0.2"}},
	{name: "bridge isDefaultGateway", plugins: one("bridge", `"isDefaultGateway":true`, ipv4), want: facts{"result routes 0 gw": "10.1.0.1"}},
	{name: "bridge isDefaultGateway for IPv6", plugins: one("bridge", `"isDefaultGateway":true`, ipv6), want: facts{"result routes 0 dst": "::/0"}},
	{name: "bridge isDefaultGateway beside a default route", plugins: one("bridge", `"isDefaultGateway":true`, routed4), refused: true},
	{name: "bridge isDefaultGateway beside another gateway", plugins: one("bridge", `"isDefaultGateway":true`,
		`"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.9"}]}`), want: facts{"result routes 1 dst": absent}},
	{name: "bridge ipMasq", plugins: one("bridge", isGateway, ipMasq, dualStack), traffic: true,
		want: facts{"tcp container to outside": "outside sees 192.0.2.1", "udp IPv6 container to outside": "outside sees 2001:db8::1"}},
	{name: "bridge forceAddress", setup: oldBridge, plugins: one("bridge", isGateway, `"forceAddress":true`, ipv4), want: facts{"host address cni0 10.7.0.1": absent}},
	{name: "bridge with another address", setup: oldBridge, plugins: one("bridge", isGateway, ipv4), refused: true},
	{name: "bridge that exists", setup: oldBridge, plugins: one("bridge", `"mtu":1400`, ipv4)},
	{name: "bridge that is none", plugins: one("bridge", `"bridge":"uplink"`, ipv4), refused: true},
	{name: "bridge hairpinMode", plugins: one("bridge", hairpin, dualStack), want: facts{"host link <veth> linkinfo info_slave_data hairpin": "true"}},
	{name: "bridge promiscMode", plugins: one("bridge", `"promiscMode":true`, ipv4), want: facts{"host link cni0 promiscuity": "1"}},
	{name: "bridge hairpinMode and promiscMode", plugins: one("bridge", hairpin, `"promiscMode":true`, ipv4), refused: true},
	{name: "bridge enabledad", plugins: one("bridge", `"enabledad":true`, hairpin, ipv6), want: facts{"container sysctl ipv6/conf/eth0/accept_dad": "1"}},
	{name: "bridge macspoofchk", plugins: one("bridge", isGateway, `"macspoofchk":true`, routed4), after: func(h *side) {
		h.Serve("host", 80)
		h.container.Reaches("host", "10.1.0.1", 80)
		h.container.Sh("ip link set eth0 address %s", macD)
		h.Sh("ip neigh flush all")
		h.container.CannotReach("10.1.0.1", 80)
	}},
	{name: "bridge dns", plugins: one("bridge", dns, ipamDNS), want: facts{"result dns nameservers 0": "10.1.0.53"}},
	{name: "bridge with IPAM's dns", plugins: one("bridge", ipamDNS)},
	{name: "bridge MAC in CNI_ARGS", args: "IgnoreUnknown=1;MAC=" + macA, plugins: one("bridge", ipv4), want: facts{"container link eth0 address": macA}},
	{name: "bridge MAC in args", args: "IgnoreUnknown=1;MAC=" + macA, plugins: one("bridge", ipv4, `"args":{"cni":{"mac":"`+macB+`"}}`), want: facts{"container link eth0 address": macB}},
	{name: "bridge MAC as a capability", runtime: `{"mac":"` + macC + `"}`, plugins: one("bridge", ipv4, `"args":{"cni":{"mac":"`+macB+`"}}`), want: facts{"container link eth0 address": macC}},
	{name: "bridge with an unknown argument", args: "COLOUR=red", plugins: one("bridge", ipv4), refused: true},
	{name: "bridge with its IPAM's argument", args: "IP=10.1.0.7", plugins: one("bridge", ipv4), refused: true},
	{name: "bridge with a route's mtu", plugins: one("bridge", `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"10.2.0.0/16","mtu":1300,"advmss":1200}]}`)},
}

var ptpCases = []scenario{
	{name: "ptp", plugins: one("ptp", routed4), traffic: true, want: facts{"tcp outside to container": "c sees 192.0.2.2"}},
	{name: "ptp at 0.2.0", version: "0.2.0", plugins: one("ptp", routed4)},
	{name: "ptp ipMasq", plugins: one("ptp", ipMasq, dualStack), traffic: true, want: facts{"tcp IPv6 container to outside": "outside sees 2001:db8::1"}},
	{name: "ptp mtu and dns", plugins: one("ptp", `"mtu":1400`, dns, ipamDNS), want: facts{"container link eth0 mtu": "1400"}},
	{name: "ptp with IPAM's dns", plugins: one("ptp", ipamDNS), want: facts{"result dns nameservers 0": "10.9.9.9"}},
	{name: "ptp without ipam", plugins: one("ptp"), refused: true},
}

var macvlanCases = []scenario{
	{name: "macvlan", plugins: one("macvlan", routed4), want: facts{"container link eth0 linkinfo info_data mode": "bridge"}},
	{name: "macvlan without ipam", plugins: one("macvlan", `"master":"uplink"`)},
	{name: "macvlan with IPv6", plugins: one("macvlan", `"master":"uplink"`, dualStack)},
	{name: "macvlan private", plugins: one("macvlan", `"mode":"private"`, `"mtu":1400`, ipv4), want: facts{"container link eth0 mtu": "1400"}},
	{name: "macvlan vepa", plugins: one("macvlan", `"mode":"vepa"`, dns, ipamDNS)},
	{name: "macvlan passthru", plugins: one("macvlan", `"mode":"passthru"`, ipv4)},
	{name: "macvlan with IPAM's dns", plugins: one("macvlan", ipamDNS)},
	{name: "macvlan mac", plugins: one("macvlan", `"mac":"`+macA+`"`, ipv4), want: facts{"container link eth0 address": macA}},
	{name: "macvlan MAC in CNI_ARGS", args: "IgnoreUnknown=1;MAC=" + macB, plugins: one("macvlan", `"mac":"`+macA+`"`, ipv4), want: facts{"container link eth0 address": macB}},
	{name: "macvlan MAC as a capability", args: "IgnoreUnknown=1;MAC=" + macB, runtime: `{"mac":"` + macC + `"}`, plugins: one("macvlan", ipv4), want: facts{"container link eth0 address": macC}},
	{name: "macvlan with an unknown mode", plugins: one("macvlan", `"mode":"source"`, ipv4), refused: true},
	{name: "macvlan above its master's mtu", plugins: one("macvlan", `"mtu":9000`, ipv4), refused: true},
	{name: "macvlan with no such master", plugins: one("macvlan", `"master":"eth9"`, ipv4), refused: true},
}

var loopbackCases = []scenario{
	{name: "loopback", plugins: one("loopback"), want: facts{"result ips 0 address": "127.0.0.1/8"}},
	{name: "loopback at 0.2.0", version: "0.2.0", plugins: one("loopback")},
	{name: "loopback at 0.4.0", version: "0.4.0", plugins: one("loopback")},
	{name: "loopback in a chain", plugins: behindBridge("loopback")},
	{name: "loopback with another address", setup: "ip -n c addr add 10.1.0.9/32 dev lo", plugins: one("loopback"), refused: true},
}

// lifeCases depart from the usual order of calls.
var lifeCases = []scenario{
	{name: "ADD again", plugins: one("bridge", ipv4), after: func(h *side) { h.run("second ADD", "ADD") }},
	{name: "DEL again", plugins: behindBridge("portmap"), runtime: ports, after: func(h *side) { h.run("first DEL", "DEL") }},
	{name: "DEL with no runtimeConfig", plugins: behindBridge("portmap"), runtime: ports, after: func(h *side) { h.call.Runtime = "" }},
	{name: "DEL with no namespace", plugins: one("ptp", ipMasq, ipv4), after: func(h *side) {
		h.container.Destroy()
		h.container = nil
	}},
	{name: "DEL with no path to a macvlan", plugins: one("macvlan", ipv4), after: func(h *side) { h.call.Netns = "" }},
	{name: "STATUS", plugins: one("bridge", ipv4), after: func(h *side) {
		h.version = "1.1.0"
		h.run("STATUS", "STATUS")
		h.version = ""
	}},
}
