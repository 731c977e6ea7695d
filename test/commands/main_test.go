// Package commands tests the operator's commands, switching to and from the
// reference plugins, and the iptables wrapper.
package commands

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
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

// newNode returns a node whose runtime has the usual directories and one network, and on which nothing is installed.
// backend is the one that the node's iptables is for.
func newNode(t *testing.T, network, backend string) *nettest.Node {
	t.Helper()
	n := nettest.NewNode(t, "/opt/cni/bin")
	n.Network = network
	n.PrivateEtc()
	n.Sh(`mount -t tmpfs opt /opt; mkdir -p /opt/cni/bin /etc/cni/net.d`)
	n.Must(func() (err error) {
		for _, name := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"} {
			link := "/etc/alternatives/" + name
			err = errors.Join(err, os.RemoveAll(link), os.Symlink("/usr/sbin/xtables-"+backend+"-multi", link))
		}
		return err
	})
	n.Sh("iptables -t mangle -N KUBE-IPTABLES-HINT")
	n.WriteFile("/etc/cni/net.d/10-web.conflist", network)
	return n
}

func installed(t *testing.T, network, backend string) *nettest.Node {
	t.Helper()
	n := newNode(t, network, backend)
	runCleat(n, 0, "install")
	return n
}

func onEachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	t.Parallel()
	for _, backend := range []string{"nft", "legacy"} {
		t.Run(backend, func(t *testing.T) { t.Parallel(); test(t, backend) })
	}
}

// runScript runs a script, and returns all that it printed.
func runScript(n *nettest.Node, want int, script string) string {
	n.T.Helper()
	out, err := n.Try("exec 2>&1; " + script)
	got := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	} else if err != nil {
		n.T.Fatalf("%v", err)
	}
	if got != want {
		n.T.Fatalf("%s: exit status %d, want %d:\n%s", script, got, want, out)
	}
	return out
}

// runCleat runs the operator's own copy of the program, and checks its exit status and some of its words.
func runCleat(n *nettest.Node, status int, args string, words ...string) string {
	n.T.Helper()
	out := runScript(n, status, nettest.Plugins+"/cleat "+args)
	expect.Contains(n.T, out, words...)
	return out
}

// newPod makes a sandbox of a pod in the namespace shop, which asks for rate limits and these host ports.
func newPod(n *nettest.Node, id string, ports ...int) *nettest.Pod {
	n.T.Helper()
	return n.NewPod(id, n.Network).SandboxOf("shop", "pod-"+id, "uid-"+id).Publish(ports...).
		Ask(`{"bandwidth": {"ingressRate": 80000000, "ingressBurst": 8000000, "egressRate": 80000000, "egressBurst": 8000000}}`)
}

func startPod(n *nettest.Node, id string, ports ...int) *nettest.Pod {
	n.T.Helper()
	return newPod(n, id, ports...).MustRun("ADD")
}

// factsOf is a snapshot without the chains that iptables makes by itself and never removes.
func factsOf(n *nettest.Node) []string {
	return slices.DeleteFunc(n.Snapshot(), func(fact string) bool {
		return fact == "" || fact == "}" || fact == "COMMIT" || strings.HasPrefix(fact, "*") || strings.HasSuffix(fact, " ACCEPT") && fact[0] == ':' ||
			strings.HasPrefix(fact, "table ip") || strings.HasPrefix(fact, "type ") && strings.HasSuffix(fact, "policy accept;") ||
			slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, strings.TrimSuffix(strings.TrimPrefix(fact, "chain "), " {"))
	})
}

// wantUntouched fails the test if fn changes the host, or any file of Cleat's or the runtime's.
func wantUntouched(n *nettest.Node, fn func()) {
	n.T.Helper()
	files := func() string {
		return n.Sh("find /run /var/lib /opt /etc/cni ! -path '/run/netns/*' ! -name xtables.lock ! -path /run -printf '%%p %%s %%T@\\n' | sort")
	}
	before, listed := n.Snapshot(), files()
	fn()
	n.Unchanged(before)
	if now := files(); now != listed {
		n.T.Fatalf("the files changed from:\n%s\nto:\n%s", listed, now)
	}
}
