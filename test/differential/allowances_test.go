package differential

import "regexp"

// allowance is an intended difference.
type allowance struct {
	// name is that of its row in docs/reference/compatibility.md, or on the plugin's own page.
	name string
	// example is a scenario that must show it.
	example string
	// when matches the scenarios that may show it, and lines matches "after VERB: fact: theirs => ours".
	when, lines *regexp.Regexp
}

func allow(name, example, when, lines string) allowance {
	return allowance{name, example, regexp.MustCompile("(?s)" + when), regexp.MustCompile("^after (" + lines + ")$")}
}

// allowed returns the name of the allowance for a line, if there is one.
func allowed(s scenario, line string) string {
	for _, a := range allowances {
		if a.lines.MatchString(line) && a.when.MatchString(s.String()) {
			return a.name
		}
	}
	return ""
}

const (
	onVeth = `"type":"(bridge|ptp)"`
	onPTP  = `"type":"ptp"`
	// gatewayPort is the bridge's end of a VLAN's gateway, cni0.7.
	gatewayPort = `<peer of cni0\.7>`
	// lacked and lost end a line about a fact that only Cleat has, and only the reference.
	lacked, lost = `: \(none\) => .*`, `: .* => \(none\)`
	accepted     = `ADD: ADD: refused with \d+ => ok`
)

var allowances = []allowance{
	allow("empty-dns", "bridge", ``, `ADD: result dns: \{\} => \(none\)`),
	allow("ipam-dns", "macvlan with IPAM's dns", `"type":"(bridge|macvlan|ipvlan|vlan|host-device)".*"ipam":\{.*"dns"`, `ADD: result dns nameservers 0: \(none\) => 10.9.9.9`),
	allow("loopback-shape", "loopback at 0.2.0", `"cniVersion":"0\.[^"]*","name":"net","plugins":\[\{"type":"loopback"`,
		`ADD: result (interfaces|ips) \d \w+`+lost+`|ADD: result (ip[46] ip|ips \d version)`+lacked),
	allow("error-codes", "bridge that is none", ``, `a failed ADD: ADD: refused with 999 => refused with (1|4|7|11)`),
	allow("failed-add", "bridge with another address", ``, `a failed ADD: (lease|container link) \S+: left => \(none\)`),
	allow("add-again", "ADD again", ``, `DEL: second ADD: refused with 999 => ok`),
	allow("del-rules", "DEL with no runtimeConfig", `^DEL with no `, `DEL: host rules with the address: some => \(none\)`),
	allow("del-macvlan", "DEL with no path to a macvlan", `^DEL with no path`,
		`DEL: container (link eth0|address eth0 \S+|route4 main \S+ eth0)`+lost+`|DEL: host link uplink promiscuity: 1 => 0`),
	allow("status", "STATUS", ``, `DEL: STATUS: refused with 4 => ok`),
	allow("versions", "firewall at 0.3.1", `"cniVersion":"0\.[123].*"type":"firewall"`, accepted),
	allow("others-args", "bridge with its IPAM's argument", `CNI_ARGS=IP=`, accepted),
	allow("newer-keys", "tuning txQLen", `"txQLen":7`, `ADD: container link eth0 txqlen: \S+ => 7`),

	allow("no-dad", "ptp ipMasq", onVeth, `ADD: \w+ sysctl ipv6/conf/\S+/accept_dad: 1 => 0|\w+: \w+ address \S+ \S+ nodad: \(none\) => true`),
	allow("keep-addresses", "macvlan with IPv6", `fd0`, `ADD: container sysctl ipv6/conf/\w+/keep_addr_on_down: 0 => 1`),
	allow("announce", "macvlan with IPv6", ``, `ADD: container sysctl ipv[46]/conf/\w+/(ndisc|arp)_notify: 0 => 1`),
	allow("route-metrics", "bridge with a route's mtu", `"advmss"`,
		`ADD: result routes 0 (mtu|advmss)`+lacked+`|ADD: container route4 main 10.2.0.0/16 eth0 metrics 0 (mtu|advmss)`+lacked),
	allow("marks", "bridge", ``, `\w+: \w+ link (\S+|`+gatewayPort+`) ifalias: \(none\) => cleat .*`),
	allow("txqlen", "bridge", ``, `\w+: \w+ link (\w+|<veth>|cni0\.7|`+gatewayPort+`) txqlen: \(none\) => 1000|ADD: host link <ifb> txqlen: \(none\) => 32`),
	allow("one-queue", "bridge", onVeth, `\w+: \w+ link (\w+|<veth>) num_[rt]x_queues: \d+ => 1`),
	allow("port-ipv6", "bridge", onVeth, `ADD: host sysctl ipv6/conf/(<veth>|`+gatewayPort+`)/disable_ipv6: 0 => 1`),
	allow("bridge-mac", "bridge", `"type":"bridge"`,
		`ADD: (host link \w+ address|result interfaces 0 mac): <MAC of host (<veth>|`+gatewayPort+`)> => <MAC of host (cni0|br7)>|DEL: host link \w+ address: (00:00:00:00:00:00|<MAC of host `+gatewayPort+`>) => <MAC of host (cni0|br7)>`),
	allow("default-route", "bridge isDefaultGateway beside a default route", `"isDefaultGateway":true.*\{"dst":"0.0.0.0/0"\}`, accepted),
	allow("half-subnet", "host-local with a /31", `"subnet":"[^"]+/(31|127)"`, accepted),
	allow("ptp-routes", "ptp ipMasq", onPTP,
		`ADD: \w+ address \S+ \S+ noprefixroute: \(none\) => true|ADD: host route4 main \S+ <veth> scope: host => link|ADD: host route6 main \S+ <veth>`+lost),
	allow("ptp-source", "ptp", onPTP, `ADD: container route[46] \w+ \S+ eth0 prefsrc`+lost),
	allow("default-vlan", "bridge vlan with a gateway", `"vlan":7,"isGateway"`, `\w+: host port <(veth|peer of cni0.7)> vlans .*`),
	allow("gateway-ra", "bridge vlan with a gateway", `"vlan":7,"isGateway"`, `ADD: host sysctl ipv6/conf/cni0\.7/accept_ra: 1 => 0`),
	allow("foreign-bridge", "bridge forceAddress", `ip link add cni0 mtu 1300`,
		`\w+: host (link cni0 mtu|sysctl ipv6/conf/cni0/mtu): 1[45]00 => 1300|ADD: (container|host) (link (eth0|<veth>) mtu|sysctl ipv6/conf/(eth0|<veth>)/mtu): 1500 => 1300`),
	allow("uplink-ra", "ptp ipMasq", `fd0`, `\w+: host sysctl ipv6/conf/\w+/accept_ra: 1 => 2`),
	allow("vrf-routes", "vrf", `"type":"vrf"`, `ADD: container (route4 1 default eth0|link of the first route4 1 default)`+lacked),
	allow("device-state", "host-device that was in use", `"type":"host-device"`,
		`DEL: host link spare (ifalias: spare => (mine|\(none\))|flags: .* => .* UP LOWER_UP\]|operstate: DOWN => UP|qdisc: noop => noqueue)|DEL: host (address spare|route4 main) 10.7.0.*`+lacked),
	allow("device-result", "host-device in user space", `"DPDKMode"|"pciBusID":"0000:3b:00.2"`, `ADD: result interfaces 0 (name|sandbox)`+lacked),
	allow("sbr-families", "sbr with two families", `"type":"sbr"`, `ADD: container route6 100 fd01::/64 eth0`+lost),
	allow("pod-name", "dhcp for a pod", `"type":"dhcp".*K8S_POD_NAME=web`, `DEL: the server's lease: 192.0.2.50 \* 00:63:2f:6e:65:74:2f:65:74:68:30 => 192.0.2.50 web 00:63:2f:6e:65:74:2f:65:74:68:30`),
	allow("localnet-filter", "portmap", `"portMappings":\[|"type":"(bridge|flannel)"`, `ADD: host qdisc <veth> (clsact|ingress)\b.*|[\w ]+: host qdisc (cni0|br\d)\S* clsact\b.*`),
	allow("localnet", "portmap hostIP", `"portMappings":\[`, `ADD: host sysctl ipv4/conf/\w+/route_localnet: 1 => 0`),
	allow("published-ports", "firewall and a published port", `"type":"portmap".*"type":"firewall".*FORWARD DROP`, `ADD: (tcp|udp) outside to the port: no answer => c sees 192.0.2.2`),
	allow("missing-burst", "bandwidth with no burst", `"ingressRate":\d+\}`, accepted),
	allow("placeholder-burst", "bandwidth with a placeholder burst", `Burst":2147483647`, `ADD: host qdisc <veth> tbf options (burst: \d+ => 50000|lat: 25001 => 25000)`),

	allow("check-no-ipam", "bridge without ipam", ``, `ADD: CHECK \d: bridge: code 999: no plugin name provided => ok`),
	allow("check-routes", "host-local routes", ``, `ADD: CHECK \d: \w+: code 999: Expected Route .* GW:<nil>\} not found in routing table => ok|`+
		`ADD: CHECK 0: \w+: code 999: Failed to find Gateway \S+ for interface eth0 => ok`),
	allow("check-master", "ipvlan", `"type":"ipvlan"`, `ADD: CHECK 0: ipvlan: code 999: failed to lookup master "": Link not found => ok`),
	allow("check-portmap", "portmap", ``, `ADD: CHECK \d: portmap: code 999: could not check ipv[46] dnat: .* => ok`),
	allow("check-bandwidth", "bandwidth with no limit", ``, `ADD: CHECK \d: bandwidth: .* panic: .* nil pointer dereference => ok`),
	allow("check-tuning", "tuning sysctl of several numbers", ``, `ADD: CHECK \d: tuning: code 999: Error: Tuning configured value of \S+ is 2000 3000, current value is 2000\t3000 => ok|`+
		`ADD: CHECK \d: tuning: code 999: open \S+/IFNAME/\S+ no such file or directory => ok`),
}
