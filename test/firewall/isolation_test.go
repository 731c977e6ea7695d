package firewall

import (
	"testing"
)

func withPolicy(number int, policy string) network {
	return network{number: number, firewall: keys{"ingressPolicy": policy}}
}

func TestIngressPolicy(t *testing.T) {
	inEachCase(t, bridgeNetfilter, func(_ *testing.T, h *host, on bool) {
		h.bridgeNetfilter(on)
		open := h.start("open", withPolicy(0, "open"))
		a, a2 := h.start("a", withPolicy(1, "same-bridge"), tcp(8080)), h.start("a2", withPolicy(1, "same-bridge"))
		b, b2 := h.start("b", withPolicy(2, "isolated"), tcp(8081)), h.start("b2", withPolicy(2, "isolated"))
		a.works(8080)
		b.works(8081)
		for _, f := range dualStack {
			for _, pair := range [][2]*pod{{a2, a}, {open, a}, {a, open}, {open, b}, {b, open}} {
				pair[0].Reaches(pair[1].ID, pair[1].addr(f), 80)
			}
			h.Reaches("b", b.addr(f), 80)
			for _, pair := range [][2]*pod{{a, b}, {b, a}, {b2, b}} {
				pair[0].CannotReach(pair[1].addr(f), 80)
			}
		}
		b.must("CHECK")

		// The policy holds while any container asks for it, and comes back after a flush.
		h.del(a2, b2)
		a.CannotReach(b.addr(v4), 80)
		h.flush()
		late := h.start("late", open.network)
		b.CannotReach(a.addr(v6), 80)
		h.del(open, a, b, late)
		h.wantNothingLeft()
	})
}

func TestIsolationOutranksAnAccept(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		h.iptables("-P FORWARD DROP", "-A FORWARD -i br+ -j ACCEPT")
		a, b := h.start("a", withPolicy(1, "same-bridge"), tcp(8080)), h.start("b", withPolicy(2, "same-bridge"))
		h.iptables("-A CNI-ADMIN -j ACCEPT")
		a.works(8080)
		b.CannotReach(a.addr(v4), 80)
	})
}
