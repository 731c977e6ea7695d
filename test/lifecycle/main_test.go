// Package lifecycle tests what becomes of attachments when DEL is late, lacks its
// inputs or never comes, and when calls fail, die or race.
package lifecycle

import (
	"errors"
	"fmt"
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

// node is a host with one network, and its state before the test.
type node struct {
	*nettest.Host
	t       *testing.T
	network string
	legacy  bool
	outside *nettest.Container
	clean   []string
}

func newNode(t *testing.T, network string, legacy bool, env ...string) *node {
	t.Helper()
	n := &node{Host: nettest.NewHost(t, nettest.Plugins), t: t, network: network, legacy: legacy}
	n.Env = env
	n.prepare()
	// What a network shares, such as its bridge, comes with the first container.
	first := n.start("first", 1)
	n.Del(network, first.call)
	first.Destroy()
	n.clean = n.Snapshot()
	return n
}

func (n *node) prepare() {
	if n.legacy {
		n.Sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT")
	}
	n.outside = n.Uplink()
}

func (n *node) reboot() {
	n.Reboot()
	n.prepare()
}

// everywhere runs a test with both kinds of network and both drivers.
func everywhere(t *testing.T, test func(*testing.T, *node)) {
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

type pod struct {
	*nettest.Container
	call   nettest.Call
	result nettest.Result
	port   int
}

// newPod makes a container that wants a host port and a rate limit.
func (n *node) newPod(id string, port int) *pod {
	n.t.Helper()
	p := &pod{Container: n.NewContainer(id), port: port}
	p.call = p.Call()
	p.call.Runtime = fmt.Sprintf(`{"portMappings": [{"hostPort": %d, "containerPort": 80, "protocol": "tcp"}],
		"bandwidth": {"ingressRate": 100000000, "egressRate": 100000000}}`, port)
	p.Serve(id, 80)
	return p
}

func (n *node) start(id string, port int) *pod {
	n.t.Helper()
	p := n.newPod(id, port)
	p.result = n.Add(n.network, p.call)
	return p
}

// serves fails the test unless each pod answers on its host port.
func (n *node) serves(pods ...*pod) {
	n.t.Helper()
	for _, p := range pods {
		n.outside.Reaches(p.ID, nettest.HostV4, p.port)
	}
}

// finish deletes the pods, and fails the test unless that leaves the node clean.
func (n *node) finish(pods ...*pod) {
	n.t.Helper()
	for _, p := range pods {
		n.Del(n.network, p.call)
	}
	n.Unchanged(n.clean)
}

func (n *node) hasStates(want map[string]string) {
	n.t.Helper()
	if got := n.States(); !maps.Equal(got, want) {
		n.t.Fatalf("cleat ps: got %v, want %v\n%s", got, want, n.Cleat("events"))
	}
}

// gc sends GC with a list, or with none if it is empty.
func (n *node) gc(keep string) {
	n.t.Helper()
	var call nettest.Call
	if keep != "" {
		call.Extra = `{"cni.dev/valid-attachments": ` + keep + `}`
	}
	if _, err := n.Chain("GC", n.network, call); err != nil {
		n.t.Fatal(err)
	}
}

func keeping(ids ...string) string {
	entries := make([]string, len(ids))
	for i, id := range ids {
		entries[i] = fmt.Sprintf(`{"containerID": %q, "ifname": "eth0"}`, id)
	}
	return "[" + strings.Join(entries, ",") + "]"
}

// logged fails the test unless the log has such an event, with these words.
func (n *node) logged(kind, id, words string) {
	n.t.Helper()
	for _, event := range n.Events(kind) {
		if event.ContainerID == id && strings.Contains(event.Detail, words) {
			return
		}
	}
	n.t.Fatalf("no %s of %q with %q in:\n%s", kind, id, words, n.Cleat("events"))
}

// refused fails the test unless err is a plugin's answer with this code and these words.
func refused(t *testing.T, err error, code int, words ...string) {
	t.Helper()
	answer, ok := errors.AsType[*nettest.Error](err)
	if !ok || answer.Code != code {
		t.Fatalf("got %v, want code %d", err, code)
	}
	for _, word := range words {
		if !strings.Contains(answer.Msg, word) {
			t.Fatalf("got %v, want it to say %q", err, word)
		}
	}
}
