package agent

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestRoutedPod(t *testing.T) {
	each(t, drivers, func(t *testing.T, prefer func(*node)) {
		n := newSite(t, dualStack(vxlan)).node()
		prefer(n)
		_, err := n.Chain("STATUS", routed, nettest.Call{})
		expect.Refused(t, err, notAvailable, "cleatd has not given this node a subnet")
		neighbour := n.up("--ip-masq").pod("neighbour", routed, 8082)
		_, err = n.Chain("STATUS", routed, nettest.Call{})
		expect.Equal(t, "STATUS", err, nil)
		before := n.Snapshot()

		p := n.limited("p", routed, 8080)
		expect.Contains(t, p.Sh("ip addr show eth0"), "mtu 1430", p.Result.Addr(0)+"/32", p.Result.Addr(1)+"/128")
		expect.Lacks(t, p.Sh("ip addr show eth0 scope global")+n.Sh("ip link"), "tentative", "master")
		expect.Contains(t, n.Sh("tc qdisc"), "rate 8Mbit", "rate 16Mbit")
		wantPublished(p, 8080)
		for _, address := range n.Addresses() {
			n.Reaches("p", address, 8080)
			neighbour.Reaches("p", address, 8080)
			p.Reaches("p", address, 8080)
		}
		expect.Refused(t, n.newPod("rival", routed, 8080).Run("ADD"), 0, "8080")
		p.MustRun("CHECK").MustRun("DEL")
		n.Unchanged(before)
	})
}

func TestCheckOfARoutedPod(t *testing.T) {
	t.Parallel()
	n := newSite(t, dualStack(hostGW)).node().up("--ip-masq")
	n.stop() // It would heal the damage.
	for _, r := range []struct {
		inPod       bool
		damage, why string
	}{
		{false, "ip route del $v4", "has no route to"},
		{false, "ip route del $v6", "has no route to"},
		{false, "ip link set $veth mtu 1300", "MTU 1300"},
		{false, "tc qdisc del dev $veth root", "limit"},
		{false, "rm /var/lib/cni/networks/cleat/$v4", "lease"},
		{true, "ip route del default", "route"},
		{true, "ip addr del $v6 dev eth0", "address"},
	} {
		p := n.limited("p", routed, 8080).MustRun("CHECK")
		where := n.Namespace
		if r.inPod {
			where = p.Namespace
		}
		where.Sh("veth=%s v4=%s v6=%s; %s", vethOf(p), p.Result.Addr(0), p.Result.Addr(1), r.damage)
		if err := p.Run("CHECK"); r.inPod {
			expect.Refused(t, err, 0, r.why)
		} else {
			nettest.Repaired(t, err, r.why)
			wantPublished(p.MustRun("CHECK"), 8080)
		}
		p.MustRun("DEL").Destroy()
	}
}

func TestGCOfRoutedPodsKeepsOtherNetworks(t *testing.T) {
	t.Parallel()
	n := newSite(t, dualStack(hostGW)).node().up("--ip-masq")
	n.stop() // It would reap first.
	other, kept := n.pod("other", bridged), n.limited("kept", routed, 8080)
	before := n.state()
	n.Kill(n.limited("dead", routed, 8082).Container)
	if _, err := n.Chain("GC", routed, nettest.Call{Extra: `{"cni.dev/valid-attachments": [{"containerID": "kept", "ifname": "eth0"}]}`}); err != nil {
		t.Fatal(err)
	}
	expect.Equal(t, "changes", difference(before, n.state()), "")
	expect.Equal(t, "leases", len(n.Leases("cleat"))+len(n.Leases("cbr0")), 4)
	expect.Equal(t, "addresses that the host answers for", n.Sh("ip neigh show proxy | wc -l"), "2")
	other.TalksTo(kept)
}
