package agent

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestWorkGoesOnWithoutEtcd(t *testing.T) {
	each(t, map[string]syscall.Signal{"stopped": syscall.SIGKILL, "hanging": syscall.SIGSTOP}, func(t *testing.T, signal syscall.Signal) {
		s := newSite(t, dualStack(vxlan))
		a, b := s.pair()
		near, far := a.pod("near", bridged, 8080), b.pod("far", routed)
		before := a.Snapshot()
		end := startStream(near, far)
		s.etcd.Signal(signal)
		for id, network := range map[string]string{"bridged": bridged, "routed": routed} {
			p := a.pod(id, network, 8082)
			p.TalksTo(far)
			p.MustRun("DEL")
		}
		end()
		expect.Equal(t, "leases", len(a.Leases("cleat"))+len(a.Leases("cbr0")), 2)
		a.heals("overlay", outrunsSlowTimer, "ip link del flannel.1")
		a.heals("firewall", 1, "nft flush ruleset")
		near.TalksTo(far)
		a.agent.Await()
		expect.Equal(t, "changes", difference(withoutStores(before), withoutStores(a.Snapshot())), "")

		// An agent that starts in the outage leaves all as it is, and heals the rules meanwhile.
		end = startStream(near, far)
		a.stop()
		a.start(a.flags...).awaitUnready("routes")
		a.heals("firewall", 1, "nft flush ruleset")
		wantMasquerade(near)
		end()

		s.etcd.Kill()
		s.StartEtcd()
		meet(a, b, s.node().start())
	})
}

func TestDELNeedsNoAgent(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(vxlan))
	n := s.node().up("--ip-masq")
	n.pod("bridged", bridged)
	n.pod("routed", routed)
	before := n.Snapshot()
	first := n.limited("p", routed, 8080)
	second := *first
	second.Network, second.Call = conflist("cbr0", `{"type": "flannel", "ipam": {"dataDir": "/var/lib/cni/networks"}}`), first.Container.Call()
	second.Call.IfName = "net1"
	second.MustRun("ADD")

	s.etcd.Kill()
	n.agent.Kill()
	n.Sh("rm -r /run/flannel")
	second.MustRun("DEL")
	first.MustRun("DEL")
	n.Unchanged(before)
	expect.Contains(t, n.findings("agent"), "problem: this host has joined a cluster, but its agent is not running")
}

// withoutStores leaves out what a network's first pod makes in its store for good.
func withoutStores(snapshot []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(snapshot), func(fact string) bool {
		return strings.HasSuffix(fact, "/lock") || strings.Contains(fact, "last_reserved_ip") || strings.Contains(fact, "/shared/")
	}), "\n")
}

func TestEtcdLosesItsData(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.pair()
	near, far, names := a.pod("near", bridged), b.pod("far", routed), a.key()+" "+b.key()
	s.etcd.Kill()
	s.StartEtcd("--data-dir=/var/lib/empty")
	nettest.Eventually(t, "the nodes' keys", func() bool {
		keys := s.keys()
		return keys[a.key()].Lease != 0 && keys[b.key()].Lease != 0
	})
	expect.Equal(t, "the subnets", a.key()+" "+b.key(), names)
	s.Configure(ipv4(vxlan))
	meet(a, b, s.node().start())
	near.TalksTo(far)
}

func TestRestartDuringAnOutage(t *testing.T) {
	type row struct{ backend, device string }
	each(t, map[string]row{"udp": {udp, "flannel0"}, "wireguard": {wireguard, "flannel-wg"}, "vxlan": {vxlan, "flannel.1"}}, func(t *testing.T, r row) {
		s := newSite(t, ipv4(r.backend))
		a, b := s.pair()
		near, far := a.pod("near", routed), b.pod("far", routed)
		repair := a.cutOff()
		a.stop()
		a.start(a.flags...).awaitPeers(1, 0)
		awaitPath(near, far)
		a.heals("overlay", 1, "ip link del %s", r.device)
		awaitPath(near, far)
		a.awaitUnready("routes")

		// What etcd says outranks what was stored.
		if r.backend == vxlan {
			s.Configure(ipv4(vxlan + `, "DirectRouting": true`))
		}
		repair()
		a.agent.Await()
		near.TalksTo(far)
		expect.Equal(t, "the route is direct", a.holds("ip route get %s | grep eth0", far.Result.Addr(0)), r.backend == vxlan)
	})
}
