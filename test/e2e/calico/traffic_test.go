//go:build e2e || vm

package calico

import (
	"fmt"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// elsewhere moves a node to a second subnet, behind the LAN's gateway.
func (n *node) elsewhere() *node {
	n.cluster.Helper()
	n.V4 = strings.Replace(n.V4, "192.0.2.", "198.51.100.", 1)
	lan.Sh("ip addr replace 198.51.100.254/24 dev lan; sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.lan.send_redirects=0")
	n.Sh("ip -4 addr flush dev eth0; ip addr add %s/24 dev eth0; ip route add default via 198.51.100.254", n.V4)
	return n
}

// linkTo names the link by which the node sends to an address.
func (n *node) linkTo(addr string) string {
	return n.Sh("ip -json route get %s | jq -r '.[0].dev'", addr)
}

func (c *cluster) requireEqual(what, got, want string) {
	c.Helper()
	if got != want {
		c.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// awaitRing waits until each pod reaches the next, and the last the first.
func awaitRing(pods []*pod) {
	running.Helper()
	for i, p := range pods {
		p.awaitPath(pods[(i+1)%len(pods)])
	}
}

// requireOnlyNodesSend has a host that is no node send to pods through their nodes' device. route gives it the tunnel for that.
func requireOnlyNodesSend(c *cluster, device string, pods []*pod, route func(host *nettest.Node, to *pod)) {
	c.Helper()
	host := lan.Join("")
	send := func(p *pod) { _, _ = host.Fetch("udp", p.Result.Addr(0), 7, 50*time.Millisecond) }
	var counters []func() int
	for i, p := range pods {
		route(host, p)
		// The check of the reverse path must not be what stops it.
		p.node.Sh("sysctl -qw net/ipv4/conf/%s/rp_filter=2", device)
		counters = append(counters, policytest.End{Namespace: p.Namespace}.Count(7))
		if send(p); counters[i]() > 0 {
			c.Errorf("%s of %s has taken a packet from a host that is no node", device, p.node.name)
		}
	}
	c.create("FelixConfiguration", "default", fmt.Sprintf(`{"externalNodesList": [%q]}`, host.V4+"/32"))
	for i, p := range pods {
		nettest.Eventually(c, "a packet from an external node", func() bool {
			send(p)
			return counters[i]() > 0
		})
	}
}
