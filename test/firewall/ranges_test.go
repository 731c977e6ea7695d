package firewall

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// serving answers on each port with the pod's ID and that port.
func (p *pod) serving(ports ...int) *pod {
	for _, port := range ports {
		p.Serve(fmt.Sprint(p.ID, ":", port), port)
	}
	return p
}

func TestRanges(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{}
		for _, port := range []int{9999, 20000} {
			h.Serve("host", port)
		}
		// The third overlaps its own targets, where a kernel could be tempted to leave a port as it is.
		p := h.newPod("a", n, tcp(10000).through(19999, 10000), udp(10000).through(19999, 10000), tcp(30000).through(30299, 30100),
			udp(30000).through(30299, 2000), tcp(40000).through(40009, 10000).on(v4.host), tcp(8080))
		p.serving(10000, 10009, 15000, 19999, 30100, 30250, 30399, 2000, 2299).add()
		works := func() {
			t.Helper()
			for _, f := range dualStack {
				for outer, inner := range map[int]int{10000: 10000, 15000: 15000, 19999: 19999, 30000: 30100, 30150: 30250, 30299: 30399} {
					wantSource(t, h.Outside.Reaches(fmt.Sprint("a:", inner), f.host, outer), f.outside)
				}
				for outer, inner := range map[int]int{19999: 19999, 30000: 2000, 30299: 2299} {
					reachesByUDP(t, h.Outside.Namespace, fmt.Sprint("a:", inner), f.host, outer)
				}
				h.Outside.Reaches("host", f.host, 9999)
				h.Outside.Reaches("host", f.host, 20000)
				wantSource(t, p.Reaches("a:30250", f.host, 30150), n.gateway(f))
			}
			h.Outside.Reaches("a:10009", v4.host, 40009)
			h.Outside.CannotReach(v6.host, 40009)
			h.Reaches("a:15000", "127.0.0.1", 15000)
			p.works(8080)
			p.must("CHECK")
		}
		works()
		// Each has one for each mapping and family, and three for each address.
		if claims := h.Sh("find /var/lib/cni/cleat/claims -type l | wc -l"); claims != "17" {
			t.Errorf("there are %s claims, want 17", claims)
		}
		if lines := strings.Count(h.Rules(), "\n"); lines > 300 {
			t.Errorf("20,000 ports take %d lines:\n%s", lines, h.Rules())
		}

		h.saveRules()
		h.flush()
		h.Drifted(p.ID, "lacks")
		h.loadRules()
		works()
		h.wantNoEvent("put back")

		h.appendRules("--noflush")
		plain := h.start("plain", n, tcp(9998))
		p.must("CHECK")
		h.flush()
		h.Cleat("repair")
		works()
		h.del(p)
		h.Outside.CannotReach(v4.host, 15000)
		if rules := h.Rules(); strings.Contains(rules, "19999") || strings.Contains(rules, "ranges") {
			t.Errorf("a range outlives its holder:\n%s", rules)
		}
		plain.works(9998)
		h.del(plain)
		h.wantNothingLeft()
	})
}

func TestEachPortOfARangeHasOneHolder(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	holder := h.start("holder", n, tcp(100).through(199, 80), tcp(300), tcp(400).through(499, 80).on(v4.host), tcp(600).on(v6.host))
	for i, row := range []struct {
		mapping mapping
		taken   bool
	}{
		{tcp(99), false}, {tcp(100), true}, {tcp(199).on(v6.host), true}, {tcp(200), false}, {udp(150), false},
		{tcp(100).through(199, 80), true}, {tcp(199).through(199, 80), true}, {tcp(120).through(130, 80), true},
		{tcp(290).through(300, 80), true}, {tcp(300).through(310, 80).on(v4.spare), true}, {tcp(301).through(399, 80), false},
		{tcp(499).through(510, 80), true}, {tcp(400).through(499, 80).on(v4.spare), false}, {tcp(450).on("::"), false},
		{tcp(590).through(610, 80), true}, {tcp(590).through(610, 80).on("0.0.0.0"), false},
	} {
		err := h.newPod(fmt.Sprint("rival", i), n, row.mapping).run("ADD")
		if row.taken {
			expect.Refused(t, err, portTaken, "holder", strconv.Itoa(row.mapping.port))
		} else if err != nil {
			t.Errorf("%v: %v", row.mapping, err)
		}
	}
	holder.works(100)
	holder.must("CHECK")
}

func TestRangesChangeHands(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{native: true}
		h.Serve("host", 5050)
		bystander := h.start("bystander", n, udp(6000).through(6001, 80))
		// No flow may end by itself, however slow the machine.
		h.Sh("echo 3600 | tee /proc/sys/net/netfilter/nf_conntrack_udp_timeout /proc/sys/net/netfilter/nf_conntrack_udp_timeout_stream")
		steady, other := newSender(t, h.Outside.Namespace, v6.host, 5050), newSender(t, h.Outside.Namespace, v6.host, 6000)
		steady.reaches("host")
		other.reaches("bystander")
		untouched := other.flowID(h)

		dead := h.start("dead", n, udp(5000).through(5099, 30))
		steady.reaches("dead")
		dead.crash()
		old := h.newPod("old", n, udp(5050).through(5149, 80), tcp(8080)).sandboxOf("relay", "uid-1").add()
		steady.reaches("old")
		single := h.newPod("single", n, udp(5050)).sandboxOf("relay", "uid-1").add()
		steady.reaches("single")
		old.works(8080)
		nettest.Logged(t, old.run("CHECK"), "5050-5149/udp has passed")
		successor := h.newPod("heir", n, udp(5040).through(5060, 70)).sandboxOf("relay", "uid-1").add()
		steady.reaches("heir")

		h.del(dead, old, single)
		reachesByUDP(t, h.Outside.Namespace, "heir", v4.host, 5050)
		successor.must("CHECK")
		h.del(successor)
		steady.reaches("host")
		if other.flowID(h) != untouched {
			t.Error("a flow to another range lost its entry")
		}
		h.del(bystander)
		h.wantNothingLeft()
	})
}

// A runtime asks each of a container's networks for the same ports.
func TestRangeOnTwoNetworks(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	first := h.start("a", network{native: true}, tcp(100).through(199, 80))
	on := func(number int, m mapping) *pod {
		again := &pod{first.Second(fmt.Sprint("eth", number), ""), h, first.network}
		again.network.number, again.Call.Runtime = number, encode(keys{"portMappings": []mapping{m}})
		return again
	}
	expect.Refused(t, on(1, tcp(150)).run("ADD"), portTaken, "150")
	second := on(2, tcp(100).through(199, 80)).add()
	first.works(100)
	h.del(first)
	second.works(100)
	h.del(second)
	h.wantNothingLeft()
}

func TestIPTablesThatCannotShift(t *testing.T) {
	t.Parallel()
	h := newHost(t, legacy)
	n := network{native: true}
	shifted, straight := h.newPod("shifted", n, tcp(8080).through(8089, 80)), h.newPod("straight", n, tcp(80).through(89, 80))
	h.withTools(strings.Replace(oldIPTables, "--version)", "*DNAT*-h) echo ' --to-destination [<ipaddr>[-<ipaddr>]][:port[-port]]'; exit ;;\n--version)", 1), func() {
		expect.Refused(t, shifted.run("ADD"), unsupportedField, "8080-8089", "iptables 1.8")
		straight.add()
	})
	straight.works(80)
	h.del(shifted, straight)
	h.wantNothingLeft()
}
