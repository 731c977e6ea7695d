package agent

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// lowSubnets leaves 10.244.10.0/24 and above to the peers that a test makes up.
func lowSubnets(backend string) string {
	return `{"Network": "10.244.0.0/16", "SubnetMax": "10.244.9.0", "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "IPv6SubnetMax": "fd00:244:0:9::", "Backend": {` + backend + `}}`
}

// putHostGW publishes a peer whose subnets and addresses all end in number.
func (s *site) putHostGW(number int) {
	s.t.Helper()
	s.put(hostGWKey(number), fmt.Sprintf(`{"PublicIP":"192.0.2.%d","PublicIPv6":"2001:db8::%[1]d","BackendType":"host-gw"}`, number))
}

func hostGWKey(number int) string { return fmt.Sprintf("10.244.%d.0-24&fd00:244:0:%[1]d::-64", number) }

func (n *node) awaitPeers(routed, refused int) {
	n.t.Helper()
	n.awaitMetric(`cleat_peers{state="refused"}`, refused)
	n.awaitMetric(`cleat_peers{state="routed"}`, routed)
}

func TestEntryThatTheKernelRefusesCostsOnlyItsPeer(t *testing.T) {
	t.Parallel()
	s := newSite(t, lowSubnets(hostGW))
	const broadcast = `{"PublicIP":"192.0.2.255","BackendType":"host-gw"}`
	s.putHostGW(10)
	s.put("10.244.11.0-24", broadcast)
	s.putHostGW(12)
	n := s.node().up()
	n.awaitPeers(2, 1)
	expect.Contains(t, n.Cleat("peers"), "refused: add the route 10.244.11.0/24 via 192.0.2.255")

	s.put("10.244.13.0-24", broadcast)
	n.awaitPeers(2, 2)
	s.put("10.244.11.0-24", `{"PublicIP":"192.0.2.11","BackendType":"host-gw"}`)
	n.awaitPeers(3, 1)
	expect.Equal(t, "routes", n.Sh("ip route show proto 204 | cut -d' ' -f3 | xargs"), "192.0.2.10 192.0.2.11 192.0.2.12")
	expect.Equal(t, "failed rounds", n.agent.Metric(`cleat_sync_failures_total{job="routes"}`), 0)
}

func TestForeignRoutesStay(t *testing.T) {
	t.Parallel()
	s := newSite(t, lowSubnets(hostGW))
	n := s.node()
	// The last two are as flanneld makes them.
	n.Sh(`ip link add vpn up type veth peer name other; ip link set other up
		ip route add 10.244.10.0/24 via 192.0.2.254 proto static; ip route add fd00:244:0:11::/64 via 2001:db8::fe proto static
		ip route add 10.244.12.0/24 dev vpn; ip route add blackhole 10.244.13.0/24; ip route add fd00:244:0:14::/64 via 2001:db8::fe proto bird
		ip route add 10.244.15.0/24 via 192.0.2.99; ip route add fd00:244:0:15::/64 via 2001:db8::15`)
	foreign := func() string {
		return n.Sh(`{ ip route; ip -6 route; } | grep -E 'static|bird|nexthop|blackhole|^10.*vpn'`)
	}
	before := foreign()
	for _, number := range []int{10, 11, 12, 13, 15, 16} {
		s.putHostGW(number)
	}
	n.up().awaitPeers(2, 4)
	s.putHostGW(14)
	n.awaitPeers(2, 5)
	expect.Equal(t, "changes to foreign routes", difference(before, foreign()), "")
	expect.Contains(t, n.Cleat("peers"), "refused: the host has another route to 10.244.10.0/24", "refused: the host has another route to fd00:244:0:14::/64")
	expect.Contains(t, n.Sh("ip route show proto 204; ip -6 route show proto 204"), "10.244.15.0/24 via 192.0.2.15", "fd00:244:0:15::/64")

	// One that comes later, in front of Cleat's, outlasts a change of the peer's address.
	n.Sh("ip route prepend 10.244.16.0/24 via 192.0.2.254 proto static")
	n.awaitPeers(1, 6)
	before = foreign()
	s.put(hostGWKey(16), `{"PublicIP":"192.0.2.116","PublicIPv6":"2001:db8::116","BackendType":"host-gw"}`)
	n.awaitThat("ip -6 route | grep 2001:db8::116")
	expect.Equal(t, "changes to foreign routes", difference(before, foreign()), "")

	n.Sh("ip route del 10.244.10.0/24; ip route del fd00:244:0:11::/64")
	n.awaitPeers(3, 4)

	n.stop()
	n.Sh("ip route prepend 10.244.15.0/24 via 192.0.2.254 proto static; ip route append fd00:244:0:15::/64 via 2001:db8::fe proto static")
	n.BinDir = t.TempDir()
	n.up("--uninstall", "--handover")
	expect.Contains(t, foreign(), "10.244.15.0/24 via 192.0.2.254 dev eth0 proto static", "via 2001:db8::fe", "10.244.16.0/24 via 192.0.2.254")
	expect.Contains(t, n.Sh("ip route show proto boot; ip -6 route show proto boot"), "10.244.10.0/24 via 192.0.2.10", "fd00:244:0:11::/64 via 2001:db8::11")
	expect.Contains(t, n.Sh("ip -6 route show fd00:244:0:15::/64"), "via 2001:db8::fe")
	expect.Lacks(t, n.Sh("ip route; ip -6 route"), "proto 204")
}

func TestSegmentRouteIsFollowed(t *testing.T) {
	t.Parallel()
	s := newSite(t, lowSubnets(hostGW))
	s.put("10.244.10.0-24", `{"PublicIP":"203.0.113.10","BackendType":"host-gw"}`)
	n := s.node().up()
	// So many changes fit into one wait only if events trigger them.
	changes := 0
	nettest.Eventually(t, "the peer's route to follow that of its segment", func() bool {
		if routed := changes%2 == 1; n.holds("ip route | grep 10.244.10.0") == routed {
			if changes == 2*outrunsSlowTimer {
				return true
			}
			n.Sh("ip route %s 203.0.113.0/24 dev eth0 proto dhcp metric 100", map[bool]string{false: "add", true: "del"}[routed])
			changes++
		}
		return false
	})
	n.awaitPeers(0, 1)
}

func TestCloneDoesNotCutOffTheOriginal(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "wireguard": wireguard}, func(t *testing.T, backend string) {
		s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMax": "10.244.9.0", "Backend": {`+backend+`}}`)
		a, b := s.pair()
		near, far := a.pod("near", routed), b.pod("far", routed)
		s.put("10.244.10.0-24", strings.Replace(string(s.keys()[b.key()].Value), b.V4, "192.0.2.10", 1))
		a.awaitPeers(1, 1)
		if backend == vxlan {
			a.restart()
		}
		for _, peer := range a.peers() {
			expect.Equal(t, peer.Name+" is refused for a clash", strings.Contains(peer.Reason, "clashes with another node's"), peer.Name == "192.0.2.10")
		}
		near.TalksTo(far)

		b.stop()
		s.remove(b.key())
		a.awaitPeers(1, 0)
	})
}
