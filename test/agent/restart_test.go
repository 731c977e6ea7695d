package agent

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestRestartDropsNoPacket(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "host-gw": hostGW}, func(t *testing.T, backend string) {
		s := newSite(t, dualStack(backend))
		a, b := s.node(), s.node()
		a.iptables("nft", "-P FORWARD DROP")
		b.iptables("legacy", kubeletHint, "-P FORWARD DROP")
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		near, far := a.pod("near", bridged, 8080), b.pod("far", routed, 8080)
		end := startStream(near, far)
		for _, n := range []*node{a, b} {
			before := n.state()
			n.restart()
			n.agent.Kill()
			n.up(n.flags...)
			expect.Equal(t, "what changed", difference(before, n.state()), "")
			expect.Equal(t, "entries written", n.agent.Metric("cleat_overlay_changes_total"), 0)
			expect.Equal(t, "repairs", len(n.Events("restore")), 0)
		}
		end()
		wantPublished(near, 8080)
		wantPublished(far, 8080)
	})
}

func TestTrafficResumesAfterARestart(t *testing.T) {
	each(t, map[string]string{"udp": ipv4(udp), "wireguard": dualStack(wireguard)}, func(t *testing.T, netConf string) {
		a, b := newSite(t, netConf).pair()
		near, far := a.pod("near", bridged), b.pod("far", routed)
		near.TalksTo(far)
		a.restart()
		awaitPath(far, near)
		b.agent.Kill()
		b.up(b.flags...)
		awaitPath(near, far)
	})
}

func TestRebootKeepsSubnetAndMACs(t *testing.T) {
	t.Parallel()
	a, b := newSite(t, dualStack(vxlan)).pair()
	a.pod("old", bridged)
	identity := func() string { return a.key() + " " + a.mac("flannel.1") + " " + a.mac("flannel-v6.1") }
	before := identity()
	a.stop()
	a.Reboot()
	a.Plug()
	a.up(a.flags...)
	expect.Equal(t, "the subnets and MAC addresses", identity(), before)
	a.pod("new", bridged).TalksTo(b.pod("far", routed))
	nettest.Eventually(t, "the end of the old pod's leases", func() bool { return len(a.Leases("cbr0")) == 2 })
}

func TestPeersFollowARebuiltNode(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "wireguard": wireguard}, func(t *testing.T, backend string) {
		s := newSite(t, dualStack(backend))
		a, b := s.pair()
		far, key := b.pod("far", routed), a.key()
		old := s.keys()[key]
		a.stop()
		// Only the subnet is kept, so the node makes up new MAC addresses and keys.
		s.put(key, `{"PublicIP":"192.0.2.1"}`)
		a.Reboot()
		a.Plug()
		a.up(a.flags...)
		if now := s.keys()[key]; len(now.Value) != len(old.Value) || string(now.Value) == string(old.Value) {
			t.Errorf("the node publishes %s, and before it published %s", now.Value, old.Value)
		}
		awaitPath(far, a.pod("new", routed))
		if backend == vxlan {
			expect.Equal(t, "forwarding entries", b.Sh("bridge fdb | grep -c ' dst '"), "2")
		}
	})
}

func TestRestartAtAnotherAddressKeepsTheSubnet(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "host-gw": hostGW, "wireguard": wireguard}, func(t *testing.T, backend string) {
		s := newSite(t, ipv4(backend))
		a, b := s.pair()
		near, far, name := a.pod("near", bridged), b.pod("far", routed), a.key()
		a.stop()
		a.renumber("192.0.2.101")
		a.up(a.flags...)
		expect.Equal(t, "the subnet", a.key(), name)
		expect.Equal(t, "keys", len(s.keys()), 2)
		awaitPath(near, far)
	})
}

func (n *node) renumber(address string) {
	n.t.Helper()
	n.V4 = address
	n.Sh("ip -4 addr flush dev eth0; ip addr add %s/24 dev eth0; ip route add default via %s", n.V4, outside[0])
}

func TestFormerKeyAfterARestartAtAnotherAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMax": "10.244.9.0", "Backend": {"Type": "vxlan"}}`)
	n := s.node().up()
	first := n.key()

	// A clone has the MAC address and subnet.env of a host that still runs.
	n.stop()
	s.Etcdctl("put /coreos.com/network/cleat/present/" + n.V4 + " 'another original'")
	original := string(s.keys()[first].Value)
	n.renumber("192.0.2.101")
	n.up()
	expect.Equal(t, "the original's key", string(s.keys()[first].Value), original)
	expect.Equal(t, "keys", len(s.keys()), 2)

	// The address has a reservation, so the node's former key would only clash with it.
	n.stop()
	s.remove(first)
	s.put(first, `{"PublicIP":"192.0.2.102"}`)
	n.renumber("192.0.2.102")
	n.up()
	expect.Equal(t, "the subnet", n.key(), first)
	expect.Equal(t, "keys", len(s.keys()), 1)
}

func TestSubnetLostWhileStopped(t *testing.T) {
	t.Parallel()
	s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMin": "10.244.1.0", "SubnetMax": "10.244.1.0", "Backend": {"Type": "host-gw"}}`)
	n := s.node().up("--ip-masq")
	old := n.pod("old", routed)
	n.stop()
	s.put("10.244.1.0-24", `{"PublicIP":"192.0.2.77","BackendType":"host-gw"}`)
	n.start(n.flags...).awaitUnready("are taken")
	n.awaitThat("test ! -e /run/flannel/subnet.env && jq -e '.subnets == null' /run/cleat/node.json")
	expect.Refused(t, n.newPod("routed", routed).Run("ADD"), tryAgainLater, "subnet")
	expect.Refused(t, n.newPod("bridged", bridged).Run("ADD"), tryAgainLater, "subnet")
	wantMasquerade(old)

	s.remove("10.244.1.0-24")
	n.agent.Await()
	wantMasquerade(n.pod("new", routed))
}
