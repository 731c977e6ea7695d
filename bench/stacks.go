package main

// maker says whose programs a stack runs.
type maker int

const (
	cleat maker = iota
	reference
	netavark
)

// backend is where a host keeps its firewall rules, as iptables names it.
type backend string

const (
	nft    backend = "nft"
	legacy backend = "legacy"
)

type verb string

const (
	add verb = "ADD"
	del verb = "DEL"
)

var verbs = []verb{add, del}

// cell is a column of the report: a verb, beside so many standing pods.
type cell struct {
	verb verb
	size int
}

// stack is one way to do the job: a bridge, masquerade, an address and two TCP host ports.
type stack struct {
	name, title string
	maker       maker
	backend     backend
	driver      driver
	// targets are in times faster than the fastest peer.
	targets map[cell]float64
	// burstTarget is the same for many ADDs at once.
	burstTarget float64
	// versus names the reference plugins' stack that uses the same iptables.
	versus string
}

func (s stack) peer() bool { return s.maker != cleat }

// The stacks that start iptables take minutes to reach more pods than this.
const slowLimit = 250

func (s stack) reaches(size int) bool { return size <= slowLimit || s.targets != nil }

var stacks = []stack{
	{
		name: "chain", title: "Cleat, `bridge` + `portmap`", maker: cleat, backend: nft, driver: bridgeChain,
		targets: map[cell]float64{{add, 1}: 2.5, {add, 250}: 12, {del, 1}: 3.5, {del, 250}: 9}, burstTarget: 2,
	},
	{
		name: "native", title: "Cleat, native `cleat`", maker: cleat, backend: nft, driver: nativeChain,
		targets: map[cell]float64{{add, 1}: 5, {add, 250}: 25, {del, 1}: 6, {del, 250}: 15}, burstTarget: 4,
	},
	{name: "chain-legacy", title: "Cleat, `bridge` + `portmap`, iptables-legacy", maker: cleat, backend: legacy, driver: bridgeChain, versus: "reference-legacy"},
	{name: "chain-iptables", title: "Cleat, `bridge` + `portmap`, iptables-nft", maker: cleat, backend: nft, driver: iptablesChain, versus: "reference-nft"},
	{name: "reference-nft", title: "Reference plugins, iptables-nft", maker: reference, backend: nft, driver: bridgeChain},
	{name: "reference-legacy", title: "Reference plugins, iptables-legacy", maker: reference, backend: legacy, driver: bridgeChain},
	{name: "netavark", title: "netavark, nftables (does no IPAM)", maker: netavark, backend: nft, driver: netavarkDriver{}},
}

func stackNames() []string {
	var names []string
	for _, s := range stacks {
		names = append(names, s.name)
	}
	return names
}
