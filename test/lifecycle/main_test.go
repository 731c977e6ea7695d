// Package lifecycle tests what becomes of attachments when DEL is late, lacks its
// inputs or never comes, and when calls fail, die or race.
package lifecycle

import (
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }

const capabilities = `"capabilities": {"portMappings": true, "bandwidth": true}`

func list(plugins ...string) string {
	return `{"cniVersion": "1.1.0", "name": "web", "plugins": [` + strings.Join(plugins, ",") + `]}`
}

// Both networks have five IPv4 addresses to give, and use every kind of part.
var (
	native = list(`{"type": "cleat", "bridge": "br0", "subnets": ["10.89.0.0/29", "fd00:89::/64"], ` + capabilities + `}`)
	chain  = list(`{"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.0.0/29"}], [{"subnet": "fd00:89::/64"}]]}}`,
		`{"type": "portmap", `+capabilities+`}`, `{"type": "bandwidth", `+capabilities+`}`,
		`{"type": "firewall"}`, `{"type": "tuning", "txQLen": 500}`)
)

// newNode returns a node on which the network has been used once, and so has what its pods share, such as its bridge.
func newNode(t *testing.T, network string, legacy bool, env ...string) *nettest.Node {
	t.Helper()
	n := freshNode(t, network, legacy)
	n.Env = env
	startPod(n, "first", 1).MustRun("DEL").Destroy()
	n.Clean = n.Snapshot()
	return n
}

func freshNode(t *testing.T, network string, legacy bool) *nettest.Node {
	t.Helper()
	n := nettest.NewNode(t, nettest.Plugins)
	if n.Network = network; legacy {
		n.UseLegacyIPTables()
	}
	return n
}

// everywhere runs a test with both kinds of network and both drivers.
func everywhere(t *testing.T, test func(*testing.T, *nettest.Node)) {
	t.Parallel()
	for name, network := range map[string]string{"chain": chain, "native": native} {
		for _, driver := range []string{"nft", "iptables"} {
			t.Run(name+"/"+driver, func(t *testing.T) {
				t.Parallel()
				test(t, newNode(t, network, driver == "iptables"))
			})
		}
	}
}

// newPod makes a pod that asks for a host port and a rate limit.
func newPod(n *nettest.Node, id string, port int) *nettest.Pod {
	n.T.Helper()
	return n.NewPod(id, n.Network).Publish(port).Ask(`{"bandwidth": {"ingressRate": 100000000, "egressRate": 100000000}}`)
}

func startPod(n *nettest.Node, id string, port int) *nettest.Pod {
	n.T.Helper()
	return newPod(n, id, port).MustRun("ADD")
}

func wantStates(n *nettest.Node, want map[string]string) {
	n.T.Helper()
	if got := n.States(); !maps.Equal(got, want) {
		n.T.Fatalf("cleat ps: got %v, want %v\n%s", got, want, n.Cleat("events"))
	}
}

// wantEvent fails the test unless the log has such an event, with these words.
func wantEvent(n *nettest.Node, kind, id, words string) {
	n.T.Helper()
	for _, event := range n.Events(kind) {
		if event.ContainerID == id && strings.Contains(event.Detail, words) {
			return
		}
	}
	n.T.Fatalf("no %s of %q with %q in:\n%s", kind, id, words, n.Cleat("events"))
}
