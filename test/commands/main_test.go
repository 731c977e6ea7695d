// Package commands tests the operator's commands, switching to and from the
// reference plugins, and the iptables wrapper.
package commands

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) { os.Exit(nettest.Main(m.Run)) }

const (
	reference    = "/usr/lib/cni"
	capabilities = `"capabilities": {"portMappings": true, "bandwidth": true}`

	native = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
		{"type": "cleat", "bridge": "br0", "subnets": ["10.89.0.0/28", "fd00:89::/64"], ` + capabilities + `}]}`
	// chain runs on Cleat's plugins and on the reference's.
	chain = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
		{"type": "bridge", "bridge": "br0", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true,
		 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.89.0.0/28"}], [{"subnet": "fd00:89::/64"}]]}},
		{"type": "portmap", ` + capabilities + `}, {"type": "bandwidth", ` + capabilities + `},
		{"type": "firewall"}, {"type": "tuning", "mtu": 1400}]}`
)

// node is a host whose runtime has the usual directories, and one network.
type node struct {
	*nettest.Host
	t       *testing.T
	network string
	outside *nettest.Container
}

// newNode installs nothing. backend is the one that the host's iptables is for.
func newNode(t *testing.T, network, backend string) *node {
	t.Helper()
	n := &node{Host: nettest.NewHost(t, "/opt/cni/bin"), t: t, network: network}
	n.PrivateEtc()
	n.Sh("mount -t tmpfs opt /opt; mkdir -p /opt/cni/bin /etc/cni/net.d")
	for _, name := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"} {
		n.Sh("ln -sf /usr/sbin/xtables-%s-multi /etc/alternatives/%s", backend, name)
	}
	n.Sh("iptables -t mangle -N KUBE-IPTABLES-HINT")
	n.outside = n.Uplink()
	n.write("/etc/cni/net.d/10-web.conflist", network)
	return n
}

func installed(t *testing.T, network, backend string) *node {
	t.Helper()
	n := newNode(t, network, backend)
	n.cleat(0, "install")
	return n
}

func onEachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	t.Parallel()
	for _, backend := range []string{"nft", "legacy"} {
		t.Run(backend, func(t *testing.T) { t.Parallel(); test(t, backend) })
	}
}

func (n *node) write(path, text string) { n.Sh("cat >%s <<'END'\n%s\nEND", path, text) }

// exits runs a script, and returns all that it printed.
func (n *node) exits(want int, script string) string {
	n.t.Helper()
	out, err := n.Try("exec 2>&1; " + script)
	got := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	} else if err != nil {
		n.t.Fatal(err)
	}
	if got != want {
		n.t.Fatalf("%s: exit status %d, want %d:\n%s", script, got, want, out)
	}
	return out
}

// cleat runs the operator's own copy of the program, and checks its exit status and some of its words.
func (n *node) cleat(status int, args string, words ...string) string {
	n.t.Helper()
	out := n.exits(status, nettest.Plugins+"/cleat "+args)
	says(n.t, out, words...)
	return out
}

// says fails the test unless text has each of the words, and none of those that start with "!".
func says(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if word, unwanted := strings.CutPrefix(word, "!"); strings.Contains(text, word) == unwanted {
			t.Fatalf("has %q: %t, want %t:\n%s", word, unwanted, !unwanted, text)
		}
	}
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v:\n%s", err, text)
	}
	return value
}

type pod struct {
	*nettest.Container
	call   nettest.Call
	result nettest.Result
	ports  []int
}

func (n *node) newPod(id string, ports ...int) *pod {
	p := &pod{Container: n.NewContainer(id), ports: ports}
	p.Serve(id, 80)
	p.call = p.Call().Publish(ports...)
	p.call.Args = fmt.Sprintf("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=pod-%s;K8S_POD_UID=uid-%[1]s", id)
	p.call.Runtime = strings.TrimSuffix(p.call.Runtime, "}") +
		`, "bandwidth": {"ingressRate": 80000000, "ingressBurst": 8000000, "egressRate": 80000000, "egressBurst": 8000000}}`
	return p
}

func (n *node) start(id string, ports ...int) *pod {
	n.t.Helper()
	p := n.newPod(id, ports...)
	p.result = n.Add(n.network, p.call)
	return p
}

func (n *node) serves(pods ...*pod) {
	n.t.Helper()
	for _, p := range pods {
		for _, port := range p.ports {
			n.outside.Reaches(p.ID, nettest.HostV4, port)
		}
	}
}

// facts is a snapshot without the chains that iptables makes by itself and never removes.
func (n *node) facts() []string {
	return slices.DeleteFunc(n.Snapshot(), func(fact string) bool {
		return fact == "" || fact == "}" || fact == "COMMIT" || strings.HasPrefix(fact, "*") || strings.HasSuffix(fact, " ACCEPT") && fact[0] == ':' ||
			strings.HasPrefix(fact, "table ip") || strings.HasPrefix(fact, "type ") && strings.HasSuffix(fact, "policy accept;") ||
			slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, strings.TrimSuffix(strings.TrimPrefix(fact, "chain "), " {"))
	})
}

// untouched fails the test if fn changes the host, or any file of Cleat's or the runtime's.
func (n *node) untouched(fn func()) {
	n.t.Helper()
	files := func() string {
		return n.Sh("find /run /var/lib /opt /etc/cni ! -path '/run/netns/*' ! -name xtables.lock ! -path /run -printf '%%p %%s %%T@\\n' | sort")
	}
	before, listed := n.Snapshot(), files()
	fn()
	n.Unchanged(before)
	if now := files(); now != listed {
		n.t.Fatalf("the files changed from:\n%s\nto:\n%s", listed, now)
	}
}
