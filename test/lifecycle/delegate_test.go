package lifecycle

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func delegating(ipam string) string {
	return strings.Replace(list(`{"type": "bridge", "bridge": "br0", "ipam": {"type": "`+ipam+`", "subnet": "10.89.0.0/29"}}`), "1.1.0", "1.0.0", 1)
}

// startDaemon runs a program on the node until the test ends.
func startDaemon(n *nettest.Node, name string, args ...string) {
	cmd := exec.Command(name, args...)
	n.Must(cmd.Start)
	n.T.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

func TestIPAMThatNeedsTheInterface(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins("dhcp")
	n.Sh(`printf 'interface br0\nstart 10.89.0.5\nend 10.89.0.6\noption subnet 255.255.255.248\nlease_file /run/leases\n' >/run/udhcpd.conf
		touch /run/leases`)
	startDaemon(n, "busybox", "udhcpd", "-f", "-a", "0", "/run/udhcpd.conf")
	startDaemon(n, "/usr/lib/cni/dhcp", "daemon")
	nettest.Eventually(t, "the daemon", func() bool { _, err := n.Try("test -S /run/cni/dhcp.sock"); return err == nil })

	n.Network = delegating("dhcp")
	p := startPod(n, "a", 0)
	n.Reaches("a", p.Result.Addr(0), 80)
	n.Finish(p)
}

func TestIPAMThatCrashesBlocksNoDel(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins()
	n.Script("crasher", "exit 2")
	p := newPod(n, "a", 0)
	if _, err := n.Chain("ADD", delegating("crasher"), p.Call); err == nil {
		t.Fatal("ADD succeeded")
	}
	n.Unchanged(n.Clean)
}

func TestIPAMThatFailsDel(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins()
	n.Script("flaky", `test $CNI_COMMAND = ADD || { echo >>/run/dels; exit 1; }
		echo '{"cniVersion": "1.0.0", "ips": [{"address": "10.89.0.6/29"}]}'`)
	p := newPod(n, "a", 0)
	n.Add(delegating("flaky"), p.Call)
	n.Kill(p.Container)

	// Other containers' ADDs do not keep waiting for it.
	for _, id := range []string{"b", "c", "d"} {
		n.Del(native, startPod(n, id, 8080).Call)
	}
	if calls := n.Sh("wc -l </run/dels"); calls != "1" {
		t.Errorf("it was asked %s times, want once", calls)
	}
	_, err := n.Chain("DEL", delegating("flaky"), p.Call)
	expect.Refused(t, err, 999, "cleat gc --force a")

	// With the plugin uninstalled DEL succeeds, and the record waits for it.
	n.Sh("rm %s/flaky", n.BinDir)
	n.Del(delegating("flaky"), p.Call)
	wantStates(n, map[string]string{"a": "dead"})
	n.Cleat("gc --force a")
	n.Unchanged(n.Clean)
}

func TestBehindAnotherMakersLink(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins("ptp")
	n.Network = strings.NewReplacer("10.89.", "10.90.", `"web"`, `"routed"`,
		`{"type": "portmap"`, `{"type": "bandwidth", `+capabilities+`}, {"type": "portmap"`).Replace(routed)
	n.Network = strings.TrimSuffix(n.Network, "]}") + `, {"type": "portmap"}]}`
	p := startPod(n, "a", 8080)
	n.Serves(p) // The second portmap, which has no ports, leaves the first one's.

	// If host-local took a repeat, ptp would fail on the interface and free the lease.
	_, err := n.Chain("ADD", n.Network, p.Call)
	expect.Refused(t, err, 999, "duplicate allocation")
	if len(n.Leases("routed")) != 1 {
		t.Fatal("the lease is gone")
	}

	// With no ports and a corrupt record, only the ifb's traffic shows that it lives.
	quiet := newPod(n, "b", 0)
	quiet.Call.Runtime = `{"bandwidth": {"egressRate": 100000000}}`
	quiet.Result = n.Add(n.Network, quiet.Call)
	n.Corrupt("empty", "/var/lib/cni/cleat/attachments/*")
	n.Cleat("gc")
	n.Reaches("b", quiet.Result.Addr(0), 80)
	n.Serves(p)
}

func TestIDThatTheReferenceLeftBehind(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(chain, "1.1.0", "1.0.0", 1), false)
	n.BinDir = "/usr/lib/cni"
	old := newPod(n, "a", 8080)
	old.Call = old.Call.Publish(8080)
	n.Add(n.Network, old.Call)
	n.Kill(old.Container)

	n.BinDir = nettest.Plugins
	again := startPod(n, "a", 8080)
	n.Serves(again)
	n.Del(n.Network, again.Call)
	if rules := n.Sh("iptables-save; ip6tables-save"); len(n.Leases("web")) > 0 || strings.Contains(rules, "10.89.0.") || strings.Contains(rules, "fd00:89") {
		t.Errorf("left over: leases %v, rules:\n%s", n.Leases("web"), rules)
	}
}
