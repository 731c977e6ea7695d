package commands

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func (n *node) plugins() string { return n.Sh("cd /opt/cni/bin; ls -A; md5sum * 2>/dev/null || true") }

func TestInstall(t *testing.T) {
	t.Parallel()
	n := newNode(t, chain, "nft")
	n.cleat(0, "install --bin-dir /opt/new/bin")
	says(t, n.Sh("ls -A /opt/new/bin | xargs"),
		".cleat-plugins bandwidth bridge calico calico-ipam cleat dhcp dummy firewall flannel host-device host-local ipvlan loopback macvlan multus multus-shim "+
			"ocicnitool portmap ptp sbr static tap tuning vlan vrf whereabouts", "!iptables", "!draft")
	n.exits(0, "/opt/new/bin/cleat install --bin-dir /opt/new/bin")

	n.Sh("cp %[1]s/bridge %[1]s/ptp /opt/cni/bin; ln -s %[1]s/portmap /opt/cni/bin", reference)
	theirs := n.plugins()
	n.untouched(func() { n.cleat(1, "install", "bridge, portmap", "--replace") })
	for range 2 {
		n.cleat(0, "install --replace")
	}
	n.Sh("cmp /opt/cni/bin/.cleat-replaced/bridge %s/bridge; cmp /opt/cni/bin/bridge /opt/cni/bin/cleat", reference)
	n.cleat(0, "uninstall", "put back /opt/cni/bin/bridge", "put back /opt/cni/bin/portmap")
	if diff := cmp.Diff(theirs, n.plugins()); diff != "" {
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
				before := n.facts()
				n.cleat(0, "install")
				n.serves(n.start("a", 8080), n.start("b", 8081))
				n.cleat(0, "run -p 9000:80 true")
				if loss == "" {
					n.Add(`{"cniVersion": "1.0.0", "name": "guest", "plugins": [
						{"type": "cleat", "bridge": "theirs", "subnets": ["10.90.0.0/24"]}]}`, n.newPod("c").call)
				}
				n.Sh("%s", loss)

				n.untouched(func() {
					n.cleat(1, "uninstall", "still attached", "--handover", "--force")
					n.cleat(0, "uninstall --dry-run", "would delete bridge br0", "would remove Cleat's rules", "would refuse")
				})
				out := n.cleat(0, "uninstall --force")
				if loss == "" {
					says(t, out, "keep net.ipv4.ip_forward=1")
				}
				if diff := cmp.Diff(before, n.facts()); diff != "" || n.plugins() != "" {
					t.Errorf("plugins left: %q; the host (-before +after):\n%s", n.plugins(), diff)
				}
				n.exits(1, "test -e /run/cleat -o -e /var/lib/cni/cleat")
				n.untouched(func() { n.cleat(0, "uninstall", "Nothing of Cleat's") })
			})
		}
	})
}

func TestUninstallIsNotHeldUpByTheDead(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.Kill(n.start("a", 8080).Container)
	n.Sh("ip link add lodger master br0 type veth peer name other; touch /var/lib/cni/cleat/notes.txt")
	n.cleat(0, "uninstall --json", "keep bridge br0, which lodger")
	says(t, n.Sh("ls /var/lib/cni/cleat; ip link show br0; nft list tables"), "notes.txt", "!attachments", "!cleat\n")
}

func TestABundleFromTheImageSaysWhereItIs(t *testing.T) {
	t.Parallel()
	n := installed(t, native, "nft")
	n.Sh("mkdir /run/host; mount --rbind / /run/host")
	says(t, n.exits(0, "CLEAT_HOST_ROOT=/run/host /opt/cni/bin/cleat doctor --bundle /run/report.tar.gz"), "Wrote /run/report.tar.gz on the node")
}
