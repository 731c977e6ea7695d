package lifecycle

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func delegating(ipam string) string {
	return strings.Replace(list(`{"type": "bridge", "bridge": "br0", "ipam": {"type": "`+ipam+`", "subnet": "10.89.0.0/29"}}`), "1.1.0", "1.0.0", 1)
}

// daemon runs a program on the node until the test ends.
func (n *node) daemon(name string, args ...string) {
	cmd := exec.Command(name, args...)
	n.Must(cmd.Start)
	n.t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
}

func TestIPAMThatNeedsTheInterface(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins("dhcp")
	n.Sh(`printf 'interface br0\nstart 10.89.0.5\nend 10.89.0.6\noption subnet 255.255.255.248\nlease_file /run/leases\n' >/run/udhcpd.conf
		touch /run/leases`)
	n.daemon("busybox", "udhcpd", "-f", "-a", "0", "/run/udhcpd.conf")
	n.daemon("/usr/lib/cni/dhcp", "daemon")
	nettest.Eventually(t, "the daemon", func() bool { _, err := n.Try("test -S /run/cni/dhcp.sock"); return err == nil })

	n.network = delegating("dhcp")
	p := n.start("a", 0)
	n.Reaches("a", p.result.Addr(0), 80)
	n.finish(p)
}

func TestIPAMThatCrashesBlocksNoDel(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins()
	n.Script("crasher", "exit 2")
	p := n.newPod("a", 0)
	if _, err := n.Chain("ADD", delegating("crasher"), p.call); err == nil {
		t.Fatal("ADD succeeded")
	}
	n.Unchanged(n.clean)
}

func TestIPAMThatFailsDel(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins()
	n.Script("flaky", `test $CNI_COMMAND = ADD || { echo >>/run/dels; exit 1; }
		echo '{"cniVersion": "1.0.0", "ips": [{"address": "10.89.0.6/29"}]}'`)
	p := n.newPod("a", 0)
	n.Add(delegating("flaky"), p.call)
	n.Kill(p.Container)

	// Other containers' ADDs do not keep waiting for it.
	for _, id := range []string{"b", "c", "d"} {
		n.Del(native, n.start(id, 8080).call)
	}
	if calls := n.Sh("wc -l </run/dels"); calls != "1" {
		t.Errorf("it was asked %s times, want once", calls)
	}
	_, err := n.Chain("DEL", delegating("flaky"), p.call)
	refused(t, err, 999, "cleat gc --force a")

	// With the plugin uninstalled DEL succeeds, and the record waits for it.
	n.Sh("rm %s/flaky", n.BinDir)
	n.Del(delegating("flaky"), p.call)
	n.hasStates(map[string]string{"a": "dead"})
	n.Cleat("gc --force a")
	n.Unchanged(n.clean)
}

func TestBehindAnotherMakersLink(t *testing.T) {
	t.Parallel()
	n := newNode(t, native, false)
	n.WithPlugins("ptp")
	n.network = strings.NewReplacer("10.89.", "10.90.", `"web"`, `"routed"`,
		`{"type": "portmap"`, `{"type": "bandwidth", `+capabilities+`}, {"type": "portmap"`).Replace(routed)
	n.network = strings.TrimSuffix(n.network, "]}") + `, {"type": "portmap"}]}`
	p := n.start("a", 8080)
	n.serves(p) // The second portmap, which has no ports, leaves the first one's.

	// If host-local took a repeat, ptp would fail on the interface and free the lease.
	_, err := n.Chain("ADD", n.network, p.call)
	refused(t, err, 999, "duplicate allocation")
	if len(n.Leases("routed")) != 1 {
		t.Fatal("the lease is gone")
	}

	// With no ports and a torn record, only the ifb's traffic shows that it lives.
	quiet := n.newPod("b", 0)
	quiet.call.Runtime = `{"bandwidth": {"egressRate": 100000000}}`
	quiet.result = n.Add(n.network, quiet.call)
	n.Tear("empty", "/var/lib/cni/cleat/attachments/*")
	n.Cleat("gc")
	n.Reaches("b", quiet.result.Addr(0), 80)
	n.serves(p)
}

func TestIDThatTheReferenceLeftBehind(t *testing.T) {
	t.Parallel()
	n := newNode(t, strings.Replace(chain, "1.1.0", "1.0.0", 1), false)
	n.BinDir = "/usr/lib/cni"
	old := n.newPod("a", 8080)
	old.call = old.call.Publish(8080)
	n.Add(n.network, old.call)
	n.Kill(old.Container)

	n.BinDir = nettest.Plugins
	again := n.start("a", 8080)
	n.serves(again)
	n.Del(n.network, again.call)
	if rules := n.Sh("iptables-save; ip6tables-save"); len(n.Leases("web")) > 0 || strings.Contains(rules, "10.89.0.") || strings.Contains(rules, "fd00:89") {
		t.Errorf("left over: leases %v, rules:\n%s", n.Leases("web"), rules)
	}
}
