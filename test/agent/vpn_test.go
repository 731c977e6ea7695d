package agent

import "testing"

func TestAgentFollowsAVPN(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node().up()
	p := n.pod("p", conflist("local", `{"type": "cleat", "subnets": ["10.89.0.0/24", "fd89::/64"]}`))
	n.Sh("ip route add blackhole default table 52; ip -6 route add blackhole default table 52")
	n.Sh("ip route add throw 192.0.2.0/24 table 52; ip rule add pref 5270 lookup 52; ip -6 rule add pref 5270 lookup 52")
	for i := range p.Result.IPs {
		n.awaitThat("ip route get %s | grep cleat", p.Result.Addr(i))
		n.Reaches("p", p.Result.Addr(i), 80)
	}
	n.Sh("ip rule del pref 5270; ip -6 rule del pref 5270")
	n.awaitThat("! { ip rule; ip -6 rule; } | grep ^5269")
}
