package differential

func hostLocal(keys string, others ...string) []string {
	return one("bridge", append(others, `"ipam":{"type":"host-local",`+keys+`}`)...)
}

const twoSets = `"ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"10.2.0.0/24"}]]`

func first(address string) facts { return facts{"result ips 0 address": address} }

var hostLocalCases = []scenario{
	{name: "host-local range", plugins: hostLocal(`"subnet":"10.1.0.0/24","rangeStart":"10.1.0.20","rangeEnd":"10.1.0.29","gateway":"10.1.0.20"`, isGateway), want: first("10.1.0.21/24")},
	{name: "host-local ranges", plugins: hostLocal(`"ranges":[[{"subnet":"10.1.0.0/24","rangeStart":"10.1.0.9","rangeEnd":"10.1.0.9","gateway":"10.1.0.254"},{"subnet":"10.3.0.0/24"}],[{"subnet":"fd01::/120","rangeStart":"fd01::f0"}]]`), want: first("10.1.0.9/24")},
	{name: "host-local in both forms", plugins: hostLocal(`"subnet":"10.4.0.0/30",` + twoSets), want: first("10.4.0.2/30")},
	{name: "host-local with stray range keys", plugins: hostLocal(`"rangeStart":"10.1.0.50",` + twoSets), want: first("10.1.0.2/24")},
	{name: "host-local routes", plugins: hostLocal(`"subnet":"10.1.0.0/24","routes":[{"dst":"10.8.0.0/16"},{"dst":"10.9.0.0/16","gw":"10.1.0.9"}]`), want: facts{"container route4 main 10.9.0.0/16 eth0 gateway": "10.1.0.9"}},
	{name: "host-local resolvConf", setup: `printf '# note\nnameserver 10.9.9.9\nnameserver fd09::9\ndomain a.test\nsearch b.test c.test\noptions ndots:2 rotate\n' >/run/resolv.conf`,
		plugins: one("ptp", `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","resolvConf":"/run/resolv.conf"}`), want: facts{"result dns options 1": "rotate"}},
	{name: "host-local dataDir", plugins: hostLocal(`"subnet":"10.1.0.0/24","dataDir":"/var/lib/leases"`), want: facts{"file /leases/net/10.1.0.2": `"c\r\neth0"`}},
	{name: "host-local goes round", setup: "mkdir -p /var/lib/cni/networks/net; printf 10.1.0.254 >/var/lib/cni/networks/net/last_reserved_ip.0", plugins: one("bridge", ipv4), want: first("10.1.0.2/24")},
	{name: "host-local goes on", setup: "mkdir -p /var/lib/cni/networks/net; printf 10.1.0.77 >/var/lib/cni/networks/net/last_reserved_ip.0", plugins: one("bridge", ipv4), want: first("10.1.0.78/24")},
	{name: "host-local IP in CNI_ARGS", args: "IgnoreUnknown=1;IP=10.1.0.7", plugins: hostLocal(twoSets), want: first("10.1.0.7/24")},
	{name: "host-local ips in args", plugins: hostLocal(twoSets, `"args":{"cni":{"ips":["10.2.0.8","10.1.0.7/16"]}}`), want: first("10.1.0.7/24")},
	{name: "host-local ips as a capability", runtime: `{"ips":["10.1.0.7/24"]}`, plugins: hostLocal(twoSets, `"args":{"cni":{"ips":["10.2.0.8"]}}`), want: first("10.1.0.7/24")},
	{name: "host-local ipRanges", runtime: `{"ipRanges":[[{"subnet":"10.5.0.0/24"}]]}`, plugins: hostLocal(twoSets), want: first("10.5.0.2/24")},
	{name: "host-local asked for the gateway", runtime: `{"ips":["10.1.0.1/24"]}`, plugins: one("bridge", ipv4), refused: true},
	{name: "host-local asked for a stranger", runtime: `{"ips":["10.6.0.1/24"]}`, plugins: one("bridge", ipv4), refused: true},
	{name: "host-local with host bits", plugins: hostLocal(`"subnet":"10.1.0.5/24"`), refused: true},
	{name: "host-local with a /31", plugins: hostLocal(`"subnet":"10.1.0.0/31"`), refused: true},
	{name: "host-local with too small a subnet", plugins: hostLocal(`"subnet":"10.1.0.0/32"`), refused: true},
	{name: "host-local with an overlap", plugins: hostLocal(`"subnet":"10.1.0.0/16",` + twoSets), refused: true},
	{name: "host-local with two sets at 0.2.0", version: "0.2.0", plugins: hostLocal(twoSets), refused: true},
}

func static(keys string, others ...string) []string {
	return one("macvlan", append(others, `"ipam":{"type":"static"`+keys+`}`)...)
}

const fixed = `,"addresses":[{"address":"10.1.0.5/24","gateway":"10.1.0.254"}]`

var staticCases = []scenario{
	{name: "static", plugins: static(`,"addresses":[{"address":"10.1.0.5/24","gateway":"10.1.0.254"},{"address":"fd01::5/64"},{"address":"10.2.0.5/16"}],"routes":[{"dst":"0.0.0.0/0"},{"dst":"10.9.0.0/16","gw":"10.2.0.1"}]`), want: first("10.1.0.5/24")},
	{name: "static at 0.2.0", version: "0.2.0", plugins: static(fixed)},
	{name: "static at 0.2.0 with IPv6 in CNI_ARGS", version: "0.2.0", args: "IgnoreUnknown=1;IP=fd01::5/64", plugins: static(fixed), want: facts{"result ip6 ip": "fd01::5/64"}},
	{name: "static at 0.3.1", version: "0.3.1", want: facts{"result ips 2 version": "6"},
		plugins: static(`,"addresses":[{"address":"10.1.0.5/24"},{"address":"10.1.0.6/24"},{"address":"fd01::5/64","gateway":"fd01::1"}],"routes":[{"dst":"::/0"}]`)},
	{name: "static with no gateway", plugins: static(`,"addresses":[{"address":"10.1.0.5/24"}],"routes":[{"dst":"10.9.0.0/16"}]`)},
	{name: "static under a gateway bridge", plugins: one("bridge", `"isDefaultGateway":true`, `"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24"}]}`), want: facts{"result ips 0 gateway": "10.1.0.1"}},
	{name: "static in CNI_ARGS", args: "IgnoreUnknown=1;IP=10.2.0.5/24,10.3.0.5/24;GATEWAY=10.3.0.1", plugins: static(fixed), want: facts{"result ips 2 gateway": "10.3.0.1"}},
	{name: "static in CNI_ARGS with two families", args: "IgnoreUnknown=1;IP=10.2.0.5/24,fd01::5/64;GATEWAY=10.2.0.1,fd01::1,10.1.0.9", plugins: static(fixed),
		want: facts{"result ips 0 gateway": "10.1.0.254", "result ips 2 gateway": "fd01::1"}},
	{name: "static in args", args: "IgnoreUnknown=1;IP=10.4.0.5/24", plugins: static(fixed, `"args":{"cni":{"ips":["10.2.0.5/24"]}}`), want: first("10.2.0.5/24")},
	{name: "static as a capability", runtime: `{"ips":["10.3.0.5/24","fd01::5/64"]}`, plugins: static(fixed, `"args":{"cni":{"ips":["10.2.0.5/24"]}}`), want: first("10.3.0.5/24")},
	{name: "static with no prefix length", plugins: static(`,"addresses":[{"address":"10.1.0.5"}]`), refused: true},
	{name: "static with no address", plugins: static(""), refused: true},
}
