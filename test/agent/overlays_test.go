package agent

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	secondFile   = "/run/flannel/second.env"
	secondHealth = "127.0.0.1:8082"
)

var (
	secondFlags   = []string{"--etcd-prefix=/second", "--subnet-file=" + secondFile}
	secondNetwork = conflist("second", `{"type": "flannel", "subnetFile": "`+secondFile+`", "delegate": {"bridge": "cni1", "isDefaultGateway": true}}`)
)

func (s *site) configureSecond(network, backend string) {
	s.Etcdctl(fmt.Sprintf(`put /second/config '{"Network": %q, "Backend": {%s}}'`, network, backend))
}

// startSecond starts the agent of the node's second overlay.
func (n *node) startSecond(flags ...string) *nettest.Daemon {
	n.t.Helper()
	agent := n.StartAgent(slices.Concat([]string{"--etcd-endpoints=" + nettest.EtcdURL, "--cni-conf-dir=" + confDir, "--healthz-port=8082"}, secondFlags, flags)...)
	n.t.Cleanup(func() {
		if n.t.Failed() {
			n.t.Logf("the second cleatd on %s:\n%s", n.V4, agent.Log())
		}
	})
	return agent.Daemon
}

func (n *node) upSecond(flags ...string) *nettest.Daemon {
	n.t.Helper()
	agent := n.startSecond(flags...)
	nettest.Eventually(n.t, "the second agent", func() bool {
		status, _ := n.Get(secondHealth, "/readyz")
		return status == http.StatusOK
	})
	return agent
}

func TestTwoOverlays(t *testing.T) {
	type row struct{ first, second, driver string }
	each(t, map[string]row{
		"vxlan":     {vxlan, vxlan + `, "VNI": 2`, "nft"},
		"host-gw":   {hostGW, hostGW, "iptables-legacy"},
		"udp":       {udp, udp + `, "Port": 8286`, "nft"},
		"wireguard": {wireguard, wireguard + `, "ListenPort": 51830`, "iptables-nft"},
	}, func(t *testing.T, r row) {
		s := newSite(t, ipv4(r.first))
		s.configureSecond("10.6.0.0/16", r.second)
		a, b := s.node(), s.node()
		drivers[r.driver](a)
		// The order of starting decides nothing.
		second := a.upSecond("--ip-masq")
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		b.upSecond("--ip-masq")
		one, two := [2]*nettest.Pod{a.pod("one", routed), b.pod("one", bridged)}, [2]*nettest.Pod{a.pod("two", secondNetwork), b.pod("two", secondNetwork)}
		expect.Contains(t, one[0].Result.Addr(0)+" "+one[1].Result.Addr(0), "10.244.", " 10.244.")
		expect.Contains(t, two[0].Result.Addr(0)+" "+two[1].Result.Addr(0), "10.6.", " 10.6.")
		work := func(pairs ...[2]*nettest.Pod) {
			t.Helper()
			for _, pair := range pairs {
				awaitPath(pair[0], pair[1])
				wantMasquerade(pair[0])
			}
		}
		work(one, two)
		expect.Equal(t, "nodes", len(a.peers()), 4)
		expect.Contains(t, a.Cleat("peers"), "OVERLAY", secondFile, "/run/flannel/subnet.env")
		expect.Contains(t, a.findings("peers"), "ok: the overlay of "+secondFile, "ok: the overlay of /run/flannel/subnet.env")
		_, metrics := a.Get(secondHealth, "/metrics")
		expect.Contains(t, metrics, `cleat_peers{state="routed"} 1`)

		// Neither takes the other's for its own.
		before := a.state()
		a.restart()
		expect.Equal(t, "the second agent's exit code", second.Stop(), 0)
		expect.Contains(t, a.findings("agent"), "problem: the overlay of "+secondFile+": this host has joined a cluster, but its agent is not running")
		a.Sh("mv /run/cleat /run/gone")
		a.awaitThat("ls /run/cleat/node*.json")
		second = a.upSecond("--ip-masq")
		work(one, two)
		expect.Equal(t, "changes", difference(before, a.state()), "")
		expect.Lacks(t, second.Log()+a.agent.Log(), "event=restore", "level=ERROR")

		// Whichever agent is left keeps the host.
		a.stop()
		dead := a.pod("dead", secondNetwork)
		a.Kill(dead.Container)
		nettest.Eventually(t, "the dead pod's lease to go", func() bool { return len(a.Leases("second")) == 1 })
		a.Sh("nft flush ruleset; iptables-legacy -w -t nat -F")
		nettest.Eventually(t, "the rules", func() bool { return strings.Count(strings.ToLower(a.Rules()), "random") == 4 })
		work(two)
		wantMasquerade(one[0])
	})
}

func TestOverlaysAreUninstalledInAnyOrder(t *testing.T) {
	each(t, map[string]bool{"the first first": true, "the second first": false}, func(t *testing.T, firstFirst bool) {
		s := newSite(t, ipv4(vxlan))
		s.configureSecond("10.6.0.0/16", hostGW)
		a, b, bin := s.node(), s.node(), t.TempDir()
		before := a.settled()
		a.Cleat("install --bin-dir " + bin)
		a.BinDir = bin
		meet(a.start("--ip-masq", "--write-conflist"), b.start())
		second := a.upSecond("--ip-masq")
		b.upSecond()
		gone, network, other := "10.6.", bridged, b.pod("far", bridged)
		if firstFirst {
			gone, network, other = "10.244.", secondNetwork, b.pod("farther", secondNetwork)
		}
		p := a.pod("p", network)
		awaitPath(p, other)
		remove := func(first bool) {
			t.Helper()
			if first {
				a.stop()
				a.up("--uninstall")
			} else {
				second.Stop()
				second = a.upSecond("--uninstall")
			}
		}

		end := startStream(p, other)
		// An uninstaller that starts again still leaves the other overlay.
		for range 2 {
			remove(firstFirst)
			expect.Lacks(t, a.settled()+a.Cleat("peers"), gone)
			expect.Equal(t, "the conflist stays", a.holds("ls %s/10-cleat.conflist", confDir), !firstFirst)
		}
		end()
		wantMasquerade(p)
		a.pod("late", network).TalksTo(other)

		remove(!firstFirst)
		expect.Equal(t, "changes", difference(before, a.settled()), "")
		expect.Equal(t, "the plugins", a.Sh("ls -A %s", bin), "")
	})
}

func TestOverlaysThatClash(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n := s.node().up("--ip-masq")
	before := n.state()
	for flag, why := range map[string]string{
		"--subnet-file=/run/flannel/subnet.env": "another cleatd is running",
		"--etcd-prefix=/coreos.com/network":     "another cleatd is running",
		"--ip-masq":                             "flannel.1 belongs to another overlay",
	} {
		s.configureSecond("10.6.0.0/16", vxlan)
		second := n.startSecond(flag)
		expect.Equal(t, "the exit code with "+flag, second.Wait(), 1)
		expect.Contains(t, second.Log(), why)
	}
	s.configureSecond("10.244.128.0/17", hostGW)
	n.startSecond()
	nettest.Eventually(t, "the refusal", func() bool {
		_, why := n.Get(secondHealth, "/readyz")
		return strings.Contains(why, "another overlay of this host has 10.244.0.0/16")
	})
	expect.Equal(t, "changes", difference(before, n.state()), "")
}

func TestTypeCleatKeepsItsOverlayThroughAReboot(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	s.configureSecond("10.6.0.0/16", hostGW)
	n := s.node()
	// A host's only overlay is the one, whatever its file is.
	second := n.upSecond()
	expect.Contains(t, n.pod("alone", routed).Result.Addr(0), "10.6.")
	n.up().stop()
	second.Stop()

	n.Reboot()
	n.Plug()
	n.upSecond()
	expect.Refused(t, n.newPod("early", routed).Run("ADD"), tryAgainLater, "subnet")
	expect.Contains(t, n.up().pod("p", routed).Result.Addr(0), "10.244.")
}
