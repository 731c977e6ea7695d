package agent

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// advance raises etcd's revision.
func (s *site) advance(writes int) {
	for range writes {
		s.EtcdCall("put", nettest.EtcdKeys{Key: []byte("other")})
	}
}

func TestEtcdIsRestored(t *testing.T) {
	each(t, map[string]int{"at a lower revision": 0, "and has passed the old revision": 30}, func(t *testing.T, writes int) {
		s := newSite(t, dualStack(vxlan))
		a := s.node().up("--ip-masq")
		s.BackUpEtcd()
		s.advance(10)
		b, stopped := s.node().start(), s.node().start()
		meet(a, b, stopped)
		near, far, name := a.pod("near", routed), stopped.pod("far", routed), b.key()
		stopped.stop()

		// A node that the backup lacks stays routed, although no agent publishes it again.
		end, repair := startStream(near, far), a.cutOff()
		s.RestoreEtcd(s.etcd)
		nettest.Eventually(t, "the key of a running node", func() bool { return s.keys()[name].Lease != 0 })
		s.advance(writes)
		repair()
		// Nothing in etcd tells a new node of the stopped one's subnets, so this one asks for others than the first hundred.
		late := s.node()
		late.WriteFile("/run/flannel/subnet.env", "FLANNEL_SUBNET=10.244.200.1/24\nFLANNEL_IPV6_SUBNET=fd00:244:0:c8::1/64\n")
		late.up()
		a.awaitPeers(3, 0)
		awaitPath(near, late.pod("late", routed))
		end()
		expect.Equal(t, "the subnet of the node that came back", b.key(), name)
	})
}

func TestBackupGivesTheSubnetToAnotherNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMin": "10.244.1.0", "SubnetMax": "10.244.1.0", "Backend": {"Type": "vxlan"}}`)
	gone := s.node().up()
	gone.stop()
	s.BackUpEtcd()
	s.remove(gone.key())
	n := s.node().up()
	s.RestoreEtcd(s.etcd)
	nettest.Eventually(t, "the key", func() bool { return strings.Contains(string(s.keys()["10.244.1.0-24"].Value), n.V4) })
	expect.Equal(t, "the subnet", n.key(), "10.244.1.0-24")
	expect.Lacks(t, n.agent.Log(), "has no subnet")
}

func TestBackupHasAnotherSubnetOfTheNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n := s.node().up()
	n.stop()
	s.BackUpEtcd()
	old := n.key()
	s.put(old, `{"PublicIP":"192.0.2.77","BackendType":"vxlan"}`)
	name := n.up().key()
	s.RestoreEtcd(s.etcd)
	nettest.Eventually(t, "the newer key alone", func() bool { keys := s.keys(); return len(keys) == 1 && keys[name].Lease != 0 })
	expect.Equal(t, "the subnet", n.key(), name)
}

func TestEtcdIsDamaged(t *testing.T) {
	each(t, map[string]func(*site){
		"all keys deleted": func(s *site) { s.Etcdctl("del --prefix /") },
		"leases revoked": func(s *site) {
			for lease := range strings.FieldsSeq(s.Etcdctl("lease list | tail -n +2")) {
				s.Etcdctl("lease revoke " + lease)
			}
		},
		"configuration garbled": func(s *site) { s.Configure("garbage") },
		"full": func(s *site) {
			s.etcd.Kill()
			s.etcd = s.StartEtcd("--quota-backend-bytes=500000")
			nettest.Eventually(s.t, "the alarm", func() bool {
				s.Etcdctl("put filler $(seq -s '' 10000 30000) || true")
				return strings.Contains(s.Etcdctl("alarm list"), "NOSPACE")
			})
		},
	}, func(t *testing.T, damage func(*site)) {
		s := newSite(t, ipv4(vxlan))
		a, b := s.pair()
		near, far, name := a.pod("near", routed), b.pod("far", routed), a.key()
		b.stop()
		damage(s)
		for range 2 {
			a.awaitPeers(1, 0)
			a.heals("overlay", 1, "ip link del flannel.1")
			a.heals("firewall", 1, "nft flush ruleset")
			near.TalksTo(far)
			wantMasquerade(near)
			a.stop()
			a.start(a.flags...)
		}

		s.Etcdctl("del filler")
		s.Etcdctl("compact --physical " + s.Etcdctl("get filler -w json | jq .header.revision"))
		s.Etcdctl("defrag")
		s.Etcdctl("alarm disarm")
		s.Configure(ipv4(vxlan))
		// A new node could draw the subnet of one that has yet to write its key again.
		meet(a, b.start(b.flags...))
		meet(a, b, s.node().start())
		expect.Equal(t, "the subnet", a.key(), name)
		near.TalksTo(far)
	})
}
