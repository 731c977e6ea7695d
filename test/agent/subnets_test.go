package agent

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// few has three subnets of each family for nodes to take.
const few = `{"Network": "10.244.0.0/22", "EnableIPv6": true, "IPv6Network": "fd00:244::/62", "Backend": {"Type": "host-gw"}}`

func TestConcurrentJoinsGetDistinctSubnets(t *testing.T) {
	const room = 7
	each(t, map[string]string{
		"IPv4": `{"Network": "10.244.0.0/21", "Backend": {"Type": "host-gw"}}`,
		// With many IPv4 subnets, the race is for those of IPv6 alone.
		"dual stack": `{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/61", "Backend": {"Type": "host-gw"}}`,
	}, func(t *testing.T, netConf string) {
		s := newSite(t, netConf)
		nodes := make([]*node, room)
		for i := range nodes {
			nodes[i] = s.node()
		}
		for _, n := range nodes {
			n.start()
		}
		meet(nodes...)
		holders := map[netip.Prefix]string{}
		for _, n := range nodes {
			for _, subnet := range n.env().Subnets {
				expect.Equal(t, "the other holder of "+subnet.String(), holders[subnet], "")
				holders[subnet] = n.V4
			}
		}
		expect.Equal(t, "keys", len(s.keys()), room)

		extra := s.node().start()
		extra.awaitUnready("are taken; remove the keys of nodes that are gone")
		nodes[0].stop()
		s.remove(nodes[0].key())
		extra.agent.Await()
		expect.Equal(t, "the subnet that was freed", extra.env().Subnets[len(extra.env().Subnets)-1], nodes[0].env().Subnets[len(extra.env().Subnets)-1])
	})
}

func TestReservationStaysOne(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	s.put("10.244.200.0-24", `{"PublicIP":"192.0.2.1"}`)
	n := s.node().up()
	expect.Equal(t, "the subnet", n.key(), "10.244.200.0-24")
	n.restart()
	key := s.keys()["10.244.200.0-24"]
	expect.Equal(t, "the lease", key.Lease, 0)
	expect.Contains(t, string(key.Value), n.mac("flannel.1"))
}

func TestDeletedKeyIsWrittenAgain(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(vxlan))
	n := s.node().up()
	name := n.key()
	before := s.keys()[name]
	s.remove(name)
	nettest.Eventually(t, "the key", func() bool { return string(s.keys()[name].Value) == string(before.Value) })
	s.Etcdctl(fmt.Sprintf("lease revoke %x", before.Lease))
	nettest.Eventually(t, "the key with a new lease", func() bool { return s.keys()[name].Lease != 0 })
	expect.Equal(t, "the subnets", n.key(), name)
}

func TestLeaseIsRenewed(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	live, dead := s.node().up("--subnet-lease-duration=8s"), s.node().up("--subnet-lease-duration=8s")
	before := s.keys()[live.key()]
	live.awaitMetric(`cleat_peers{state="routed"}`, 1)
	dead.agent.Kill()
	live.awaitMetric(`cleat_peers{state="routed"}`, 0)
	expect.Equal(t, "the living node's revision", s.keys()[live.key()].Revision, before.Revision)
	expect.Lacks(t, live.Sh("ip route"), dead.subnet().String())
}

func TestSubnetChanges(t *testing.T) {
	t.Parallel()
	only := func(subnet string) string {
		return fmt.Sprintf(`{"Network": "10.244.0.0/16", "SubnetMin": %[1]q, "SubnetMax": %[1]q, "Backend": {"Type": "vxlan"}}`, subnet)
	}
	s := newSite(t, only("10.244.1.0"))
	n := s.node().up("--ip-masq")
	old := n.pod("old", bridged)
	n.Sh("ip addr add 203.0.113.1/24 dev cni0")
	const gateways = "ip -4 -brief addr show cni0 | tr -s ' ' '\n' | grep / | sort | xargs"

	s.Configure(only("10.244.2.0"))
	n.restart()
	fresh := n.pod("fresh", bridged)
	expect.Contains(t, fresh.Result.Addr(0), "10.244.2.")
	expect.Equal(t, "keys", len(s.keys()), 1)
	expect.Equal(t, "the gateways beside a pod of the old subnet", n.Sh(gateways), "10.244.1.1/24 10.244.2.1/24 203.0.113.1/24")
	expect.Lacks(t, n.Sh("ip addr show flannel.1"), "10.244.1.0")
	wantMasquerade(old)
	wantMasquerade(fresh)
	old.MustRun("DEL")
	expect.Equal(t, "the gateways after it", n.Sh(gateways), "10.244.2.1/24 203.0.113.1/24")

	fresh.MustRun("DEL")
	s.Configure(only("10.244.3.0"))
	n.restart()
	wantMasquerade(n.pod("last", bridged))
	expect.Equal(t, "the gateways after a change with no pods", n.Sh(gateways), "10.244.3.1/24 203.0.113.1/24")
}

// cutOff lets nothing pass between the node and etcd but resets, until repair is called.
func (n *node) cutOff() (repair func()) {
	n.t.Helper()
	n.site.Sh(`nft -f - <<-EOF
		table ip cut {
			chain input { type filter hook input priority 0; ip saddr %[1]s tcp dport 2379 reject with tcp reset; }
			chain output { type filter hook output priority 0; ip daddr %[1]s tcp sport 2379 tcp flags & rst == 0 drop; }
		}
		EOF`, n.V4)
	return func() { n.site.Sh("nft delete table ip cut") }
}

func TestLeaseExpiresDuringAnOutage(t *testing.T) {
	each(t, map[string]bool{"still free": false, "given away": true}, func(t *testing.T, givenAway bool) {
		s := newSite(t, few)
		n := s.node().up("--ip-masq", "--subnet-lease-duration=2s")
		name, a, b := n.key(), n.pod("a", bridged), n.pod("b", bridged)
		repair := n.cutOff()
		nettest.Eventually(t, "the lease's end", func() bool { return len(s.keys()) == 0 })
		const competitor = `{"PublicIP":"192.0.2.77","PublicIPv6":"2001:db8::77","BackendType":"host-gw"}`
		if givenAway {
			s.put(name, competitor)
		}
		a.TalksTo(b)
		wantMasquerade(a)
		repair()
		if !givenAway {
			nettest.Eventually(t, "the key", func() bool { return strings.Contains(string(s.keys()[name].Value), n.V4) })
			expect.Equal(t, "the subnets", n.key(), name)
			return
		}
		nettest.Eventually(t, "another subnet", func() bool { return n.key() != name && n.key() != "" })
		expect.Equal(t, "the rival's key", string(s.keys()[name].Value), competitor)
		for part := range strings.SplitSeq(name, "&") {
			expect.Lacks(t, n.key(), part)
		}
		fresh := n.pod("fresh", bridged)
		expect.Equal(t, "a new pod is in the new subnet", n.subnet().Contains(fresh.Result.IPs[0].Address.Addr()), true)
		wantMasquerade(fresh)

		// Once the old pods have gone, their subnet leads to its new owner.
		a.MustRun("DEL")
		b.MustRun("DEL")
		n.awaitThat("ip route get %s | grep 'via 192.0.2.77'; ip route get %s | grep 'via 2001:db8::77'", a.Result.Addr(0), a.Result.Addr(1))
	})
}

func TestCompactionDuringAnOutage(t *testing.T) {
	t.Parallel()
	s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMax": "10.244.9.0", "Backend": {"Type": "host-gw"}}`)
	peer := func(number int) {
		s.put(fmt.Sprintf("10.244.%d.0-24", number), fmt.Sprintf(`{"PublicIP":"192.0.2.%d","BackendType":"host-gw"}`, number))
	}
	peer(10)
	peer(11)
	n := s.node().up()
	repair := n.cutOff()
	s.etcd.Kill() // No event may wait in the old connection.
	s.StartEtcd()
	s.remove("10.244.10.0-24")
	peer(12)
	peer(13)
	s.Etcdctl(fmt.Sprint("compact --physical ", s.keys()["10.244.13.0-24"].Revision))
	expect.Contains(t, n.Sh("ip route"), "10.244.10.0/24")
	repair()
	n.awaitThat(`test "$(ip route | awk '/^10.244/ {print $3}' | xargs)" = '192.0.2.11 192.0.2.12 192.0.2.13'`)
	peer(14)
	n.awaitThat("ip route | grep 10.244.14.0")
	if lines := strings.Count(n.agent.Log(), "cannot follow"); lines > 4 {
		t.Errorf("the log has %d complaints about the watch", lines)
	}
}

func TestOnlyPodsBridgesLoseAGateway(t *testing.T) {
	t.Parallel()
	n := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMin": "10.244.1.0", "SubnetMax": "10.244.1.0", "Backend": {"Type": "host-gw"}}`).node()
	// The delegate's bridge is known by the gateway of the node's subnet.
	n.Sh(`for bridge in virbr0 cni0 pods0; do ip link add $bridge up type bridge; done
		ip addr add 10.244.122.1/24 dev virbr0; ip addr add 10.244.7.1/24 dev cni0; ip addr add 10.244.8.1/24 dev pods0`)
	n.up().pod("p", conflist("cbr0", `{"type": "flannel", "delegate": {"bridge": "pods0"}}`)).MustRun("DEL")
	n.awaitThat("! ip addr | grep -E '10.244.[78].1/'")
	expect.Contains(t, n.Sh("ip addr"), "10.244.122.1/24", "10.244.1.1/24")
}
