package commands

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func pluginsOf(n *nettest.Node) string {
	return n.Sh("cd /opt/cni/bin; ls -A; md5sum * 2>/dev/null || true")
}

func TestInstall(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, "nft")
	runCleat(n, 0, "install --bin-dir /opt/new/bin")
	expect.Contains(t, n.Sh("ls -A /opt/new/bin | xargs"),
		".cleat-plugins bandwidth bridge calico calico-ipam cleat dhcp dummy firewall flannel host-device host-local ipvlan loopback macvlan multus multus-shim "+
			"ocicnitool portmap ptp sbr static tap tuning vlan vrf whereabouts", "!iptables", "!draft")
	runScript(n, 0, "/opt/new/bin/cleat install --bin-dir /opt/new/bin")

	n.Sh("cp %[1]s/bridge %[1]s/ptp /opt/cni/bin; ln -s %[1]s/portmap /opt/cni/bin", reference)
	theirs := pluginsOf(n)
	wantUntouched(n, func() { runCleat(n, 1, "install", "bridge, portmap", "--replace", "every other plugin") })
	for range 2 {
		runCleat(n, 0, "install --replace")
	}
	n.Sh("cmp /opt/cni/bin/.cleat-replaced/bridge %s/bridge; cmp /opt/cni/bin/bridge /opt/cni/bin/cleat", reference)
	runCleat(n, 0, "uninstall", "put back /opt/cni/bin/bridge", "put back /opt/cni/bin/portmap")
	if diff := cmp.Diff(theirs, pluginsOf(n)); diff != "" {
		t.Error(diff)
	}
}

func TestUninstall(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		for name, loss := range map[string]string{"whole": "", "ledger lost": "rm -r /var/lib/cni/cleat /var/lib/cni/networks /run/cleat"} {
			t.Run(name, func(t *testing.T) {
				n := newNode(t, chain, backend)
				n.Sh(`iptables -P FORWARD DROP; iptables -t nat -A POSTROUTING -s 172.16.0.0/16 -j MASQUERADE
					nft add table inet house; ip route add 172.16.0.0/16 via 192.0.2.2; ip link add theirs type bridge`)
				before := factsOf(n)
				runCleat(n, 0, "install")
				n.Serves(startPod(n, "a", 8080), startPod(n, "b", 8081))
				runCleat(n, 0, "run -p 9000:80 true")
				if loss == "" {
					n.Add(`{"cniVersion": "1.0.0", "name": "guest", "plugins": [
						{"type": "cleat", "bridge": "theirs", "subnets": ["10.90.0.0/24"]}]}`, newPod(n, "c").Call)
				}
				n.Sh("%s", loss)

				wantUntouched(n, func() {
					runCleat(n, 1, "uninstall", "still attached", "--handover", "--force")
					runCleat(n, 0, "uninstall --dry-run", "would delete bridge br0", "would remove Cleat's rules", "would refuse")
				})
				out := runCleat(n, 0, "uninstall --force")
				if loss == "" {
					expect.Contains(t, out, "keep net.ipv4.ip_forward=1")
				}
				if diff := cmp.Diff(before, factsOf(n)); diff != "" || pluginsOf(n) != "" {
					t.Errorf("plugins left: %q; the host (-before +after):\n%s", pluginsOf(n), diff)
				}
				runScript(n, 1, "test -e /run/cleat -o -e /var/lib/cni/cleat")
				wantUntouched(n, func() { runCleat(n, 0, "uninstall", "Nothing of Cleat's") })
			})
		}
	})
}

func TestUninstallIsNotHeldUpByTheDead(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.Kill(startPod(n, "a", 8080).Container)
	n.Sh("ip link add lodger master br0 type veth peer name other; touch /var/lib/cni/cleat/notes.txt")
	runCleat(n, 0, "uninstall --json", "keep bridge br0, which lodger")
	expect.Contains(t, n.Sh("ls /var/lib/cni/cleat; ip link show br0; nft list tables"), "notes.txt", "!attachments", "!cleat\n")
}

func TestABundleFromTheImageSaysWhereItIs(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.Sh("mkdir /run/host; mount --rbind / /run/host")
	expect.Contains(t, runScript(n, 0, "CLEAT_HOST_ROOT=/run/host /opt/cni/bin/cleat doctor --bundle /run/report.tar.gz"), "Wrote /run/report.tar.gz on the node")
}
