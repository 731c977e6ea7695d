package networks

import (
	"fmt"
	"sync"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (p *pod) routing() string {
	return p.Sh("for v in -4 -6; do ip $v rule; ip $v route show table all; done | sed -E '/table local/d; s/ linkdown//' | sort")
}

// second gives a pod another interface.
func (p *pod) second(ifName, network string) *pod {
	other := *p
	other.network, other.call.IfName = network, ifName
	return &other
}

func TestSourceRouting(t *testing.T) {
	n := newNode(t)
	n.outside.Sh("ip addr add 203.0.113.1/32 dev lo; ip addr add 2001:db8:7::1/128 dev lo")
	n.outside.Serve("outside", 80)
	p := n.pod("p", list("main", plugin("ptp", `"ipMasq":true`, dualStack))).must("ADD")
	alone := p.routing()
	lan := p.second("net1", list("lan", plugin("macvlan", fixed), plugin("sbr"))).must("ADD", "CHECK")

	// Replies leave by the interface that has their source, and all else as before.
	for from, to := range map[string]string{"192.0.2.10": "203.0.113.1", "2001:db8::10": "2001:db8:7::1"} {
		says(t, p.Sh("ip route get %s from %s", to, from), "dev net1")
		says(t, p.Sh("ip route get %s", to), "dev eth0")
		n.outside.Reaches("p", from, 80)
	}
	equal(t, "source", p.Reaches("outside", "203.0.113.1", 80), nettest.HostV4)
	says(t, p.routing(), "from 192.0.2.10 lookup 100", "from 2001:db8::10 lookup 101", "10.7.0.0/16 via 192.0.2.7 dev net1 table 100")
	says(t, p.Sh("ip route; ip -6 route"), "!net1")
	p.must("CHECK")

	p.Sh("ip rule del from 192.0.2.10")
	refused(t, lan.try("CHECK"), 999, "no routing table for packets from 192.0.2.10")
	lan.must("ADD", "CHECK")
	p.Sh("ip link del net1")
	lan.must("DEL", "DEL")
	equal(t, "routing", p.routing(), alone)
	p.must("DEL")
	n.isClean(p)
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
			p := n.pod("p", list("lan", plugin("macvlan", fixed))).must("ADD")
			before := p.routing()
			routed := p.second("eth0", list("lan", plugin("sbr", keys)))
			routed.call.Prev = p.result.Raw
			says(t, routed.must("ADD", "ADD", "CHECK").routing(), words...)
			equal(t, "routing after DEL", routed.must("DEL").routing(), before)
			routed.must("ADD").Unpin()
			routed.call.Netns = ""
			routed.must("DEL")
			p.must("DEL")
			n.isClean()
		})
	}
}

func TestSourceRoutingGivesEachInterfaceATable(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", "")
	var all sync.WaitGroup
	for i := range 6 {
		all.Go(func() {
			if err := p.second(fmt.Sprint("net", i), list(fmt.Sprint("net", i), plugin("ptp", leasing(i+1)), plugin("sbr"))).try("ADD"); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	equal(t, "tables", p.Sh("ip rule | awk '/from 10/ {print $NF}' | sort | xargs"), "100 101 102 103 104 105")
}
