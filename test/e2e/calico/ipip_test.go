//go:build vm

package calico

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// TestIPIP needs the second kernel, which has the module ipip.
func TestIPIP(t *testing.T) {
	c := newCluster(t)
	pool := c.create("IPPool", "four", `{"cidr": "10.10.0.0/16", "ipipMode": "CrossSubnet", "natOutgoing": true}`)
	nodes := []*node{c.newNode(nil), c.newNode(nil), c.newNode(nil).elsewhere()}
	nodes[1].UseLegacyIPTables()
	for _, n := range nodes {
		n.Sh("sysctl -qw net.ipv4.conf.all.rp_filter=1")
		n.launch()
	}
	var pods []*pod
	for _, n := range nodes {
		pods = append(pods, n.await().newPod(nil).run())
	}
	near := nodes[0]
	awaitRing(pods)
	c.requireEqual("the way within the subnet", near.linkTo(pods[1].Result.Addr(0)), "eth0")
	c.requireEqual("the way to another subnet", near.linkTo(pods[2].Result.Addr(0)), "tunl0")
	c.requireEqual("the pods' MTU", pods[0].Sh("ip -json link show eth0 | jq '.[0].mtu'"), "1480")
	c.requireEqual("the host's source", near.Reaches(pods[2].ID, pods[2].Result.Addr(0), 80), near.annotation("IPv4IPIPTunnelAddr"))

	requireOnlyNodesSend(c, "tunl0", pods[:2], func(host *nettest.Node, p *pod) {
		host.Sh("ip link set tunl0 up; ip route add %s via %s dev tunl0 onlink", p.Result.Addr(0), p.node.V4)
	})

	c.change(pool, `{"ipipMode": "Always"}`)
	nettest.Eventually(t, "the tunnel within the subnet", func() bool { return near.linkTo(pods[1].Result.Addr(0)) == "tunl0" })
	near.Sh("ip link set tunl0 down; ip addr flush dev tunl0")
	awaitRing(pods)

	// Calico's way from IPIP to VXLAN is to change the pool.
	c.change(pool, `{"ipipMode": "Never", "vxlanMode": "Always"}`)
	nettest.Eventually(t, "VXLAN, and tunl0 as the kernel makes it", func() bool {
		return near.linkTo(pods[1].Result.Addr(0)) == "vxlan.calico" && strings.Fields(near.Sh("ip -brief addr show tunl0"))[1] == "DOWN"
	})
	c.requireEqual("the addresses of tunl0", near.Sh("ip -json addr show tunl0 | jq '.[0].addr_info | length'"), "0")
	awaitRing(pods)
}
