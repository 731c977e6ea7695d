// Package recovery tests, through the built programs, that the living are kept and
// the dead are removed, whoever made them and whatever has happened to the files.
package recovery

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }

const (
	stateDir = "/var/lib/cni"
	records  = stateDir + "/cleat/attachments"
	leases   = stateDir + "/networks/web"
	confDir  = "/var/lib/net.d"
)

// maker says whose plugins attach a pod. All other calls go to Cleat's.
type maker string

const cleat, reference maker = "cleat", "reference"

// kind is the type of the plugin that makes a network's links.
type kind string

const bridge, ptp, macvlan kind = "bridge", "ptp", "macvlan"

const capabilities = `"capabilities": {"portMappings": true, "bandwidth": true, "ips": true}`

func list(plugins ...string) string {
	return `{"cniVersion": "1.0.0", "name": "web", "plugins": [` + strings.Join(plugins, ", ") + `]}`
}

func chained(plugin string) string { return fmt.Sprintf(`{"type": %q, %s}`, plugin, capabilities) }

// first returns a network's first plugin, with a range that ends at each of the addresses, and with these other keys.
func (k kind) first(ends []netip.Addr, keys ...string) string {
	var ranges, routes []string
	for _, end := range ends {
		subnet, all := "10.89.0.0/24", "0.0.0.0/0"
		if end.Is6() {
			subnet, all = "fd00:89::/64", "::/0"
		}
		ranges, routes = append(ranges, fmt.Sprintf(`[{"subnet": %q, "rangeEnd": %q}]`, subnet, end)), append(routes, fmt.Sprintf(`{"dst": %q}`, all))
	}
	own := map[kind]string{
		bridge:  `"bridge": "br0", "isGateway": true, "ipMasq": true`,
		ptp:     `"ipMasq": true`,
		macvlan: `"master": "uplink"`,
	}[k]
	return fmt.Sprintf(`{"type": %q, %s, "ipam": {"type": "host-local", "ranges": [%s], "routes": [%s]}}`,
		k, strings.Join(append(keys, own, capabilities), ", "), strings.Join(ranges, ", "), strings.Join(routes, ", "))
}

// network returns a configuration list with room for size pods. keys go to its first plugin.
func (k kind) network(size int, keys ...string) string {
	first := k.first(addresses(size-1), keys...)
	if k == macvlan {
		return list(first)
	}
	return list(first, chained("portmap"), chained("bandwidth"), chained("firewall"))
}

// addresses returns the ith pair of the ranges.
func addresses(i int) []netip.Addr {
	return []netip.Addr{netip.MustParseAddr(fmt.Sprint("10.89.0.", i+2)), netip.MustParseAddr(fmt.Sprintf("fd00:89::%x", i+2))}
}

// node is the kit's, with the kind of its one network.
type node struct {
	*nettest.Node
	t    *testing.T
	kind kind
}

var drivers = []string{"nft", "iptables"}

func newNode(t *testing.T, driver string, k kind, size int, keys ...string) *node {
	t.Helper()
	n := &node{nettest.NewNode(t, nettest.Plugins), t, k}
	n.Network = k.network(size, keys...)
	n.SkipDAD()
	n.Outside.Serve("outside", 80)
	n.Sh("mkdir %s %s; echo '%s' >%[1]s/web.conflist", confDir, stateDir, n.Network)
	t.Cleanup(func() {
		if t.Failed() {
			events, _ := n.command("events | grep -vE '  (add|del|failure)  ' | uniq | tail -n 10")
			t.Logf("the last events, but for plain calls:\n%s", events)
		}
	})
	if driver == "iptables" {
		n.UseLegacyIPTables()
	}
	if k == macvlan {
		n.Outside.Sh("ip addr add 10.89.0.1/24 dev eth0; ip addr add fd00:89::1/64 dev eth0 nodad")
	}
	return n
}

// prime has each maker attach and delete a pod, for what a network shares, and then takes the clean snapshot.
func (n *node) prime(makers ...maker) {
	n.t.Helper()
	for _, by := range makers {
		p := n.start(by, n.newPod("first", 0))
		n.as(by, func() { n.Del(n.Network, p.Call) })
		n.kill(p)
	}
	n.Clean = n.Snapshot()
}

func (n *node) as(by maker, calls func()) {
	if by == reference {
		n.BinDir = nettest.Reference
		defer func() { n.BinDir = nettest.Plugins }()
	}
	calls()
}

func (n *node) gc() (string, error) { return n.command("gc --conf-dir " + confDir) }

func (n *node) command(args string) (string, error) {
	return n.Try("exec " + nettest.Plugins + "/cleat " + args)
}

// succeeds fails the test, and goes on, unless a command has succeeded.
func (n *node) succeeds(out string, err error) {
	n.t.Helper()
	if err != nil {
		n.t.Errorf("%v\n%s", err, out)
	}
}

// ageLeases dates the leases back, so that none is kept only for being new.
func (n *node) ageLeases() { n.Sh("touch -c -d '1 hour ago' %s/*", leases) }
