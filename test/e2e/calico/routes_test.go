//go:build e2e

package calico

import (
	"strconv"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// TestTunnels has two nodes in one subnet, one of them with a strict iptables-legacy, and a third behind a router, whose
// iptables-nft gets denials later.
func TestTunnels(t *testing.T) {
	c := newCluster(t)
	pool := c.create("IPPool", "four", `{"cidr": "10.10.0.0/16", "vxlanMode": "CrossSubnet", "natOutgoing": true}`)
	c.create("IPPool", "six", `{"cidr": "fd00:10::/64", "vxlanMode": "Always"}`)
	c.add(daemonSets, "calico-node", calicoNodeWith(`{"name": "CALICO_NETWORKING_BACKEND", "value": "vxlan"}`))
	near, strict, far := c.newNode(nil), c.newNode(nil), c.newNode(nil).elsewhere()
	strict.UseLegacyIPTables()
	strict.Sh(`for tool in iptables-legacy ip6tables-legacy; do
			$tool -A INPUT -i lo -j ACCEPT; $tool -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT; $tool -P INPUT DROP; $tool -P FORWARD DROP
			$tool -A OUTPUT -p udp --dport 4789 -j DROP
		done; ip6tables-legacy -A INPUT -p icmpv6 -j ACCEPT; iptables-legacy -A INPUT -p icmp -j ACCEPT`)
	c.create("FelixConfiguration", "node."+near.name, `{"featureDetectOverride": "SNATFullyRandom=true, ChecksumOffloadBroken=true"}`)
	nodes := []*node{near, strict, far}
	for _, n := range nodes {
		n.Sh("sysctl -qw net.ipv4.conf.all.rp_filter=1 net.ipv4.ip_forward=0")
		n.launch()
	}
	c.requireEqual("forwarding, with no pod", near.await().Sh("sysctl -n net.ipv4.ip_forward net.ipv6.conf.all.forwarding"), "1\n1")
	var pods []*pod
	for _, n := range nodes {
		pods = append(pods, n.await().newPod(nil).run())
	}
	awaitRing(pods)
	c.requireEqual("the published address", far.annotation("IPv4Address"), far.V4+"/24")
	c.requireEqual("the way within the subnet", near.linkTo(pods[1].Result.Addr(0)), "eth0")
	c.requireEqual("the way to another subnet", near.linkTo(pods[2].Result.Addr(0)), "vxlan.calico")
	c.requireEqual("the way with Always", near.linkTo(pods[1].Result.Addr(1)), "vxlan-v6.calico")
	c.requireEqual("the pods' MTU", pods[0].Sh("ip -json link show eth0 | jq '.[0].mtu'"), "1430")
	c.requireEqual("the doctor's findings", near.Cleat("doctor --bin-dir "+near.BinDir+` --json | jq -r '.. | objects | select(.level == "problem" or .topic == "peers").message'`),
		"full-size packets reach 2 other nodes over calico/vxlan")

	// VXLAN needs no mesh, but a calico-node that runs BIRD does.
	speaksBGP := func() bool { return near.Sh("ss -Htln sport = :179") != "" }
	c.requireEqual("the BGP port is open", strconv.FormatBool(speaksBGP()), "false")
	must(server.Delete(daemonSets + "/calico-node"))
	c.add(daemonSets, "calico-node", strings.Replace(calicoNodeWith(`{"name": "IP"}`), `"env"`,
		`"readinessProbe": {"exec": {"command": ["/bin/calico-node", "-felix-ready", "-bird-ready"]}}, "env"`, 1))
	nettest.Eventually(t, "the mesh to start", speaksBGP)
	must(server.Delete(daemonSets + "/calico-node"))
	nettest.Eventually(t, "the mesh to end", func() bool { return !speaksBGP() })

	lan.ServeAt("gateway", nettest.LANV4+":8080")
	for _, p := range pods[:2] {
		c.requireEqual("the source that leaves the pools", p.Reaches("gateway", nettest.LANV4, 8080), p.node.V4)
		// A Service's address is translated after the host has picked its source.
		p.node.Sh(`nft 'add table ip proxy; add chain ip proxy out { type nat hook output priority -100; }
			add rule ip proxy out ip daddr 10.96.0.80 dnat to %s'`, pods[2].Result.Addr(0))
		c.requireEqual("the host's source in the tunnel", p.node.Reaches(pods[2].ID, "10.96.0.80", 80), p.node.annotation("IPv4VXLANTunnelAddr"))
		p.node.Serve("host", 8080)
		p.Reaches("host", p.node.V4, 8080)
	}

	requireOnlyNodesSend(c, "vxlan.calico", pods[:2], func(host *nettest.Node, p *pod) {
		host.Sh(`ip link show tunnel || ip link add tunnel up type vxlan id 4096 dstport 4789 dev eth0
			ip route add %[1]s dev tunnel; ip neigh add %[1]s lladdr %[2]s dev tunnel; bridge fdb add %[2]s dst %[3]s dev tunnel`,
			p.Result.Addr(0), p.node.Sh("ip -json link show vxlan.calico | jq -r '.[0].address'"), p.node.V4)
	})

	c.change(pool, `{"vxlanMode": "Always"}`)
	nettest.Eventually(t, "the tunnel within the subnet", func() bool {
		return near.linkTo(pods[1].Result.Addr(0)) == "vxlan.calico" && strict.linkTo(pods[0].Result.Addr(0)) == "vxlan.calico"
	})
	far.Sh("iptables-nft -A INPUT -p udp -j DROP; iptables-nft -A INPUT -i cali+ -j DROP; iptables-nft -A OUTPUT -p udp -j DROP")
	near.Sh("ip link del vxlan.calico; ip -6 neigh flush dev vxlan-v6.calico nud permanent; nft flush ruleset")
	strict.Sh("ip route flush proto 204; ip addr flush dev vxlan.calico")
	awaitRing(pods)
	far.Serve("host", 8080)
	pods[2].Reaches("host", far.V4, 8080)
	near.Must(func() error {
		on, err := link.ChecksumOffload("vxlan.calico")
		c.requireEqual("the checksum offload of a new device", strconv.FormatBool(on), "false")
		return err
	})

	// Beside kube-proxy's nftables mode, Felix leaves pods to the host's rules unless it is told to use iptables.
	acceptsPods := func() bool { return strings.Contains(strict.Sh("iptables-legacy -S"), "-i cali+") }
	strict.Sh("nft 'add table ip6 kube-proxy; add chain ip6 kube-proxy services'")
	nettest.Eventually(t, "the accept for pods to go", func() bool { return !acceptsPods() })
	c.create("FelixConfiguration", "node."+strict.name, `{"nftablesMode": "Disabled"}`)
	nettest.Eventually(t, "the accept for pods to come back", acceptsPods)

	// On a kernel that lacks IPIP, such a pool must cost the others nothing.
	ipip := c.create("IPPool", "ipip", `{"cidr": "10.11.0.0/16", "ipipMode": "Always", "nodeSelector": "!all()"}`)
	c.change(pool, `{"vxlanMode": "CrossSubnet"}`)
	nettest.Eventually(t, "the direct route", func() bool { return near.linkTo(pods[1].Result.Addr(0)) == "eth0" })
	must(server.Delete(ipip))
	c.change(pool, `{"vxlanMode": "Always"}`)
	nettest.Eventually(t, "the tunnel again", func() bool { return near.linkTo(pods[1].Result.Addr(0)) == "vxlan.calico" })
	for _, n := range nodes {
		n.await()
	}
	awaitRing(pods)

	// The next agent repairs from its cache while the API server is out of reach.
	near.agent.Stop()
	near.Sh("ip route add prohibit %s/32; ip link del vxlan.calico", nettest.LANV4)
	near.launch()
	awaitRing(pods)
	near.Sh("ip route del prohibit %s/32", nettest.LANV4)
	near.await()

	must(server.Delete(far.path()))
	nettest.Eventually(t, "the end of the routes to a deleted node", func() bool { return near.linkTo(pods[2].Result.Addr(0)) == "eth0" })
}
