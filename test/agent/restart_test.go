package agent

import "testing"

func TestRestartDropsNoPacket(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "host-gw": hostGW}, func(t *testing.T, backend string) {
		s := newSite(t, dualStack(backend))
		a, b := s.node(), s.node()
		a.iptables("nft", "-P FORWARD DROP")
		b.iptables("legacy", kubeletHint, "-P FORWARD DROP")
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		near, far := a.pod("near", bridged, 8080), b.pod("far", routed, 8080)
		end := near.stream(far)
		for _, n := range []*node{a, b} {
			before := n.state()
			n.restart()
			n.agent.Kill()
			n.up(n.flags...)
			wantEqual(t, "what changed", difference(before, n.state()), "")
			wantEqual(t, "entries written", n.agent.Metric("cleat_overlay_changes_total"), 0)
			wantEqual(t, "repairs", len(n.Events("restore")), 0)
		}
		end()
		near.isPublished(8080)
		far.isPublished(8080)
	})
}

func TestTrafficResumesAfterARestart(t *testing.T) {
	each(t, map[string]string{"udp": ipv4(udp), "wireguard": dualStack(wireguard)}, func(t *testing.T, netConf string) {
		a, b := newSite(t, netConf).pair()
		near, far := a.pod("near", bridged), b.pod("far", routed)
		near.talksTo(far)
		a.restart()
		far.awaitPath(near)
		b.agent.Kill()
		b.up(b.flags...)
		near.awaitPath(far)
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
	wantEqual(t, "the subnets and MAC addresses", identity(), before)
	a.pod("new", bridged).talksTo(b.pod("far", routed))
	await(t, "the end of the old pod's leases", func() bool { return len(a.Leases("cbr0")) == 2 })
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
		far.awaitPath(a.pod("new", routed))
		if backend == vxlan {
			wantEqual(t, "forwarding entries", b.Sh("bridge fdb | grep -c ' dst '"), "2")
		}
	})
}
