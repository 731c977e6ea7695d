package agent

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// settled lists the host as a snapshot does, but for the empty tables that iptables cannot remove.
func (n *node) settled() string {
	n.t.Helper()
	var facts []string
	for _, fact := range n.Snapshot() {
		if !strings.HasSuffix(fact, " ACCEPT") && !strings.HasPrefix(fact, "*") && fact != "COMMIT" && fact != "" || strings.HasPrefix(fact, "-A") {
			facts = append(facts, fact)
		}
	}
	return strings.Join(append(facts, strings.Fields(n.Sh("find /run/flannel %s -type f 2>/dev/null || true", confDir))...), "\n")
}

func TestBackEndSwitchLeavesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.pair()
	near, far := a.pod("near", bridged), b.pod("far", routed)
	for _, r := range [][2]string{{hostGW, "eth0"}, {vxlan + `, "VNI": 2`, "flannel.2"}, {wireguard, "flannel-wg"}, {udp, "flannel0"}, {vxlan, "flannel.1"}, {hostGW, "eth0"}} {
		s.Configure(ipv4(r[0]))
		a.restart()
		b.restart()
		a.awaitMetric("cleat_backend_changing", 0)
		b.awaitMetric("cleat_backend_changing", 0)
		meet(a, b)
		awaitPath(near, far)
		expect.Equal(t, r[0]+": the links of the overlay's routes", a.Sh("ip route show proto 204 | grep -o 'dev [^ ]*'"), "dev "+r[1])
		expect.Equal(t, r[0]+": the devices", a.Sh("ls /proc/sys/net/ipv4/conf | grep flannel || echo eth0"), r[1])
		nettest.Eventually(t, r[0]+": rules for VXLAN's port only with vxlan", func() bool {
			return strings.Contains(a.Rules(), "8472") == strings.HasPrefix(r[0], vxlan)
		})
	}
}

func TestUninstall(t *testing.T) {
	type row struct {
		netConf, variant string
		killed, amnesia  bool
	}
	each(t, map[string]row{
		"vxlan":             {netConf: dualStack(vxlan), variant: "nft"},
		"host-gw, killed":   {netConf: dualStack(hostGW), variant: "legacy", killed: true},
		"wireguard, killed": {netConf: dualStack(wireguard), variant: "nft", killed: true},
		"udp":               {netConf: ipv4(udp), variant: "legacy"},
		"state lost":        {netConf: dualStack(vxlan + `, "DirectRouting": true`), variant: "legacy", killed: true, amnesia: true},
	}, func(t *testing.T, r row) {
		s := newSite(t, r.netConf)
		n, bin := s.node(), t.TempDir()
		n.iptables(r.variant, "-P FORWARD DROP", "-t nat -A POSTROUTING -o other -j MASQUERADE", "-A INPUT -p tcp --dport 25 -j REJECT")
		n.Sh("ip route add 203.0.113.0/24 via 192.0.2.254; ip link add theirs type vxlan id 99 dstport 4789; cp /usr/lib/cni/loopback %s", bin)
		before := n.settled()
		n.Cleat("install --replace --bin-dir " + bin)
		program := n.BinDir + "/cleat uninstall --bin-dir " + bin + " --conf-dir " + confDir
		n.BinDir = bin
		meet(n.start("--ip-masq", "--write-conflist", "--ip-blackhole-route"), s.node().start())
		n.limited("bridged", bridged, 8080)
		n.limited("routed", routed, 8082)

		_, err := n.Try(program + " --force")
		expect.Contains(t, fmt.Sprint(err), "cleatd is running")
		if r.killed {
			n.agent.Kill()
		} else {
			n.stop()
		}
		if r.amnesia {
			n.Sh("rm -r /var/lib/cni/cleat /run/cleat")
		}
		installed := n.settled()
		expect.Contains(t, n.Sh("%s --force --dry-run", program), "would remove "+confDir+"/10-cleat.conflist")
		expect.Equal(t, "what the plan changed", difference(installed, n.settled()), "")

		if report := n.Sh("%s --force", program); !r.amnesia {
			expect.Contains(t, report, "ip_forward")
		}
		for change := range strings.Lines(difference(before, n.settled())) {
			// Files in Flannel's and host-local's formats have no room for a mark.
			if !r.amnesia || !strings.HasPrefix(change, "+ /") {
				t.Errorf("the host differs by %s", change)
			}
		}
		expect.Contains(t, n.Sh("%s", program), "Nothing of Cleat's is here")
		expect.Equal(t, "the plugins", n.Sh("cmp %[1]s/loopback /usr/lib/cni/loopback; ls -A %[1]s", bin), "loopback")
	})
}

func TestAgentUninstalls(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(vxlan))
	n, bin := s.node(), t.TempDir()
	before := n.settled()
	n.Cleat("install --bin-dir " + bin)
	n.BinDir = bin
	n.up("--ip-masq", "--write-conflist")
	n.limited("bridged", bridged, 8080)
	n.limited("routed", routed, 8082)
	for range 2 {
		n.stop()
		n.up("--uninstall")
		expect.Equal(t, "changes", difference(before, n.settled()), "")
		expect.Equal(t, "the plugins", n.Sh("ls -A %s", bin), "")
	}
}

func TestHandoverKeepsPodsRunning(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n, peer, bin := s.node(), s.node(), t.TempDir()
	n.Sh("cp /usr/lib/cni/bridge %s", bin)
	n.Cleat("install --replace --bin-dir " + bin)
	n.BinDir = bin
	meet(n.start("--ip-masq"), peer.start("--ip-masq"))
	p, far := n.pod("p", bridged, 8080), peer.pod("far", routed)
	end := startStream(p, far)
	n.stop()
	n.start("--uninstall", "--handover").awaitUnready("the end of the pods that Cleat attached")
	end()
	n.Sh("cmp %s/bridge /usr/lib/cni/bridge", bin)
	n.heals("firewall", 1, "nft flush ruleset")
	wantMasquerade(p)
	wantPublished(p, 8080)

	p.Destroy()
	n.agent.Await()
	expect.Lacks(t, strings.ToLower(n.Rules()+n.Sh("ip link show flannel.1; ls -A %s", bin)), "cleat")
	expect.Contains(t, n.Sh("ip route; cat /run/flannel/subnet.env"), peer.subnet().String(), "FLANNEL_SUBNET")
}
