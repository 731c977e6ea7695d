package firewall

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// driver is a way to make a host use one.
type driver struct {
	name string
	// setup is a script, and backend is for the configuration.
	setup, backend string
	// variant is the back end of iptables that the host's other programs use.
	variant string
}

var (
	nft         = driver{name: "nft", variant: "nft"}
	legacy      = driver{name: "iptables-legacy", variant: "legacy", setup: "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT"}
	iptablesNFT = driver{name: "iptables-nft", variant: "nft", backend: "iptables"}

	drivers = []driver{nft, legacy, iptablesNFT}
)

// host has an uplink to a machine that serves port 80 as "outside".
type host struct {
	*nettest.Node
	t      *testing.T
	driver driver
}

func newHost(t *testing.T, d driver) *host {
	t.Helper()
	h := &host{Node: nettest.NewNode(t, nettest.Plugins), t: t, driver: d}
	h.Outside.Serve("outside", 80)
	if d.setup != "" {
		h.Sh("%s", d.setup)
	}
	return h
}

func parallel(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}

// onEachDriver runs a test on a new host for each driver.
func onEachDriver(t *testing.T, test func(*testing.T, *host)) {
	t.Parallel()
	for _, d := range drivers {
		parallel(t, d.name, func(t *testing.T) { test(t, newHost(t, d)) })
	}
}

// inEachCase is onEachDriver for each row of a table.
func inEachCase[T any](t *testing.T, cases map[string]T, test func(*testing.T, *host, T)) {
	t.Parallel()
	for name, row := range cases {
		t.Run(name, func(t *testing.T) { onEachDriver(t, func(t *testing.T, h *host) { test(t, h, row) }) })
	}
}

// iptables runs commands in the host's back end, for both families.
func (h *host) iptables(commands ...string) {
	h.t.Helper()
	for _, f := range dualStack {
		h.iptablesFor(f, commands...)
	}
}

func (h *host) iptablesFor(f family, commands ...string) {
	h.t.Helper()
	program := f.iptables + "-" + h.driver.variant + " "
	h.Sh("%s", program+strings.Join(commands, "\n"+program))
}

func (h *host) bridgeNetfilter(on bool) {
	h.t.Helper()
	h.Sh("echo %d | tee /proc/sys/net/bridge/bridge-nf-call-iptables /proc/sys/net/bridge/bridge-nf-call-ip6tables", map[bool]int{true: 1}[on])
}

var bridgeNetfilter = map[string]bool{"br_netfilter on": true, "br_netfilter off": false}

// addAddress gives a link an address, and no route with it.
func addAddress(n *nettest.Namespace, link, address string) {
	if strings.Contains(address, ":") {
		address += " nodad preferred_lft 0" // It is never picked as a source.
	}
	n.Sh("ip addr add %s dev %s", address, link)
}

// routeFromOutside lets the machine outside send to a network's own addresses.
func (h *host) routeFromOutside(n network) {
	h.t.Helper()
	for _, f := range n.stack() {
		h.Outside.Sh("ip route add %s via %s", n.subnet(f), f.host)
	}
}

// flush empties the whole firewall, as a reload does.
func (h *host) flush() {
	h.t.Helper()
	h.Sh(`nft flush ruleset
		for tool in iptables-legacy ip6tables-legacy; do
			for table in $($tool-save | sed -n 's/^\*//p'); do $tool -t $table -F; $tool -t $table -X; done
		done
		%s`, h.driver.setup)
}

// holders lists the drivers that have anything of Cleat's in the kernel.
func (h *host) holders() []string {
	h.t.Helper()
	return strings.Fields(h.Sh(`
		if nft list tables | grep -q cleat; then echo nft; fi
		for tool in legacy nft; do
			if { iptables-$tool-save; ip6tables-$tool-save; } | grep -qi cleat; then echo iptables-$tool; fi
		done`))
}

func (h *host) wantRulesIn(want ...driver) {
	h.t.Helper()
	if got := h.holders(); !slices.EqualFunc(got, want, func(name string, d driver) bool { return name == d.name }) {
		h.t.Fatalf("Cleat has rules in %v, want %v\n%s", got, want, h.Rules())
	}
}

func (h *host) wantNothingLeft() {
	h.t.Helper()
	h.wantRulesIn()
	if left := h.Sh(`grep -l 1 /proc/sys/net/ipv4/conf/*/route_localnet || true
		find /var/lib/cni/cleat -type l -o -type f -path '*/localnet/*' || true`); left != "" {
		h.t.Fatalf("left behind:\n%s", left)
	}
}

var translation = regexp.MustCompile(`(?:tcp|udp) \. (\d+) comment "\S+" : ([0-9a-f]+[.:][0-9a-f.:]+)|--dport (\d+) .*--to-destination \[?([0-9a-f.:]+)\]?:80`)

// targets returns, by host port, the address of each rule that translates it.
func (h *host) targets() map[int][]string {
	h.t.Helper()
	listing := h.Sh(`nft list table inet cleat 2>/dev/null || true
		for tool in legacy nft; do iptables-$tool-save; ip6tables-$tool-save; done`)
	targets := map[int][]string{}
	for _, match := range translation.FindAllStringSubmatch(listing, -1) {
		port, _ := strconv.Atoi(match[1] + match[3])
		targets[port] = append(targets[port], match[2]+match[4])
		slices.Sort(targets[port])
	}
	return targets
}

// wantMapped checks that a port has one rule for each address of the holder, and no other.
func (h *host) wantMapped(port int, holder *pod) {
	h.t.Helper()
	var want []string
	if holder != nil {
		for _, f := range holder.network.stack() {
			want = append(want, holder.addr(f))
		}
	}
	if got := h.targets()[port]; !slices.Equal(got, want) {
		h.t.Fatalf("port %d leads to %v, want %v", port, got, want)
	}
}

func (h *host) wantEvent(text string) {
	h.t.Helper()
	if events := h.Cleat("events"); !strings.Contains(events, text) {
		h.t.Fatalf("no event says %q:\n%s", text, events)
	}
}

func (h *host) wantNoEvent(text string) {
	h.t.Helper()
	if events := h.Cleat("events"); strings.Contains(events, text) {
		h.t.Fatalf("an event says %q:\n%s", text, events)
	}
}

func wantSource(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("the server saw the source %s, want %s", got, want)
	}
}
