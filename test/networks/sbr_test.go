package networks

import (
	"fmt"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func routingOf(p *nettest.Pod) string {
	return p.Sh("for v in -4 -6; do ip $v rule; ip $v route show table all; done | sed -E '/table local/d; s/ linkdown//' | sort")
}

func TestSourceRouting(t *testing.T) {
	n := newNode(t)
	n.Outside.Sh("ip addr add 203.0.113.1/32 dev lo; ip addr add 2001:db8:7::1/128 dev lo")
	n.Outside.Serve("outside", 80)
	p := n.NewPod("p", list("main", plugin("ptp", `"ipMasq":true`, dualStack))).MustRun("ADD")
	alone := routingOf(p)
	lan := p.Second("net1", list("lan", plugin("macvlan", fixed), plugin("sbr"))).MustRun("ADD", "CHECK")

	// Replies leave by the interface that has their source, and all else as before.
	for from, to := range map[string]string{"192.0.2.10": "203.0.113.1", "2001:db8::10": "2001:db8:7::1"} {
		expect.Contains(t, p.Sh("ip route get %s from %s", to, from), "dev net1")
		expect.Contains(t, p.Sh("ip route get %s", to), "dev eth0")
		n.Outside.Reaches("p", from, 80)
	}
	expect.Equal(t, "source", p.Reaches("outside", "203.0.113.1", 80), nettest.HostV4)
	expect.Contains(t, routingOf(p), "from 192.0.2.10 lookup 100", "from 2001:db8::10 lookup 101", "10.7.0.0/16 via 192.0.2.7 dev net1 table 100")
	expect.Contains(t, p.Sh("ip route; ip -6 route"), "!net1")
	p.MustRun("CHECK")

	p.Sh("ip rule del from 192.0.2.10")
	expect.Refused(t, lan.Run("CHECK"), 999, "no routing table for packets from 192.0.2.10")
	lan.MustRun("ADD", "CHECK")
	p.Sh("ip link del net1")
	lan.MustRun("DEL", "DEL")
	expect.Equal(t, "routing", routingOf(p), alone)
	p.MustRun("DEL")
	wantClean(n, p)
}

func TestSourceRoutingKeys(t *testing.T) {
	t.Parallel()
	for keys, words := range map[string][]string{
		`"dns":{}`:                  {"default via 192.0.2.2 dev eth0 table 100", "!dev eth0 proto kernel"},
		`"table":5000`:              {"from 192.0.2.10 lookup 5000", "from 2001:db8::10 lookup 5000", "!table 5000", "default via 192.0.2.2 dev eth0 \n"},
		`"gateways":["192.0.2.99"]`: {"default via 192.0.2.99 dev eth0 table 100", "!via 192.0.2.2 ", "default via 2001:db8::2 dev eth0 table 101"},
		`"addSourceHints":true`:     {"192.0.2.0/24 dev eth0 proto kernel scope link src 192.0.2.10", "2001:db8::/64 dev eth0 proto kernel src 2001:db8::10", "!default via 192.0.2.2 dev eth0 \n"},
	} {
		t.Run(keys, func(t *testing.T) {
			n := newNode(t)
			p := n.NewPod("p", list("lan", plugin("macvlan", fixed))).MustRun("ADD")
			before := routingOf(p)
			routed := p.Second("eth0", list("lan", plugin("sbr", keys)))
			routed.Call.Prev = p.Result.Raw
			expect.Contains(t, routingOf(routed.MustRun("ADD", "ADD", "CHECK")), words...)
			expect.Equal(t, "routing after DEL", routingOf(routed.MustRun("DEL")), before)
			routed.MustRun("ADD").Unpin()
			routed.Call.Netns = ""
			routed.MustRun("DEL")
			p.MustRun("DEL")
			wantClean(n)
		})
	}
}

func TestSourceRoutingGivesEachInterfaceATable(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", "")
	var all sync.WaitGroup
	for i := range 6 {
		all.Go(func() {
			if err := p.Second(fmt.Sprint("net", i), list(fmt.Sprint("net", i), plugin("ptp", leasing(i+1)), plugin("sbr"))).Run("ADD"); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	expect.Equal(t, "tables", p.Sh("ip rule | awk '/from 10/ {print $NF}' | sort | xargs"), "100 101 102 103 104 105")
}
