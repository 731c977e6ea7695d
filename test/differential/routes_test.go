package differential

// firstInterface gives the container an earlier interface, with a default route in each family.
const firstInterface = `ip -n c link add first type veth peer name other; ip -n c link set other up; ip -n c link set first up
	ip -n c addr add 10.7.0.2/24 dev first; ip -n c route add default via 10.7.0.1
	ip -n c addr add fd07::2/64 dev first nodad; ip -n c route add default via fd07::1`

const defaultLink = "container link of the first route4 main default"

func routes(list string) string {
	return `"ipam":{"type":"host-local","ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[` + list + `]}`
}

var routeCases = []scenario{
	{name: "bridge as a second interface", setup: firstInterface, plugins: one("bridge", isGateway, dualStack),
		want: facts{defaultLink: "eth0", "container route6 main default nexthops 1 dev": "eth0"}},
	{name: "isDefaultGateway as a second interface", setup: firstInterface, plugins: one("bridge", `"isDefaultGateway":true`, ipv4), want: facts{defaultLink: "eth0"}},
	{name: "ptp as a second interface", setup: firstInterface, plugins: one("ptp", routed4), want: facts{defaultLink: "eth0"}},
	{name: "macvlan as a second interface", setup: firstInterface, plugins: one("macvlan", routed4), want: facts{defaultLink: "eth0"}},
	{name: "two gateways for one destination", want: facts{"container route4 main 10.9.0.0/16 eth0 gateway": "10.1.0.9"},
		plugins: one("bridge", routes(`{"dst":"10.9.0.0/16"},{"dst":"10.9.0.0/16","gw":"10.1.0.9"},{"dst":"fd09::/64"},{"dst":"fd09::/64","gw":"fd01::9"}`))},
	{name: "a route to the interface's own subnet", plugins: one("bridge", routes(`{"dst":"10.1.0.0/24"}`)), want: facts{"container route4 main 10.1.0.0/24 eth0 gateway": "10.1.0.1"}},
	{name: "a route of a family with no address", plugins: hostLocal(`"subnet":"10.1.0.0/24","routes":[{"dst":"::/0"}]`)},
	{name: "ptp with a route by a neighbour", plugins: one("ptp", routes(`{"dst":"10.9.0.0/16","gw":"10.1.0.9"},{"dst":"fd09::/64","gw":"fd01::9"}`)),
		want: facts{"container route4 main 10.9.0.0/16 eth0 gateway": "10.1.0.9", "container route6 main fd09::/64 eth0 gateway": "fd01::9"}},
	{name: "ptp with a route by a stranger", plugins: one("ptp", routes(`{"dst":"10.9.0.0/16","gw":"10.8.0.9"}`)), refused: true},
}

// formCases are unusual ways to write a file, which the reference takes.
var formCases = []scenario{
	{name: "bridge with an ipam of no type", plugins: one("bridge", isGateway, ipMasq, `"ipam":{"subnet":"10.1.0.0/24"}`), want: first(absent)},
	{name: "macvlan with an ipam of an empty type", plugins: one("macvlan", `"ipam":{"type":"","ranges":[[{"subnet":"10.1.0.0/24"}]]}`), want: first(absent)},
	{name: "ptp with an empty dns list", plugins: one("ptp", `"dns":{"search":[]}`, ipamDNS), want: facts{"result dns nameservers 0": absent}},
	{name: "ptp with an empty dns", plugins: one("ptp", `"dns":{"nameservers":null}`, ipamDNS), want: facts{"result dns nameservers 0": "10.9.9.9"}},
	{name: "bridge with another plugin's args", plugins: one("bridge", ipv4, `"args":{"cni":{"promisc":"on","mtu":"9000"}}`)},
	{name: "static with halves of subnets", plugins: static(`,"addresses":[{"address":"10.1.0.0/31","gateway":"10.1.0.1"},{"address":"fd01::/127"},{"address":"10.2.0.5/32"}],"routes":[{"dst":"0.0.0.0/0"}]`),
		want: facts{"container route4 main default eth0 gateway": "10.1.0.1"}},
	{name: "macvlan with no carrier", setup: "ip link add spare up type veth peer name unplugged", plugins: one("macvlan", `"master":"spare"`, routed4),
		want: facts{"container route4 main default eth0 flags 0": "linkdown"}},
}
