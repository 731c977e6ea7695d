package firewall

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestPortMovesFromADeadHolder(t *testing.T) {
	inEachCase(t, shapes, func(_ *testing.T, h *host, n network) {
		dead := h.start("dead", n, tcp(8080))
		dead.crash()
		successor := h.start("heir", n, tcp(8080))
		successor.works(8080)
		h.wantMapped(8080, successor)

		h.del(dead)
		successor.works(8080)
		h.wantMapped(8080, successor)
		h.del(successor)
		h.wantNothingLeft()
	})
}

func TestRestartsLeaveOneMapping(t *testing.T) {
	inEachCase(t, map[string]bool{"sandboxes end": true, "sandboxes linger": false}, func(_ *testing.T, h *host, end bool) {
		var sandboxes []*pod
		for restart := range 7 {
			if restart > 0 && end {
				sandboxes[restart-1].crash()
			}
			p := h.newPod(fmt.Sprint("sandbox", restart), network{withoutFirewall: true}, tcp(8080)).sandboxOf("web", "uid-1").add()
			p.works(8080)
			h.wantMapped(8080, p)
			sandboxes = append(sandboxes, p)
		}
		h.del(sandboxes[:6]...)
		sandboxes[6].works(8080)
		h.del(sandboxes[6])
		h.wantNothingLeft()
	})
}

func TestNewSandboxTakesThePortForGood(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		old := h.newPod("old", n, tcp(8080), tcp(8081)).sandboxOf("web", "uid-1").add()
		successor := h.newPod("heir", n, tcp(8080)).sandboxOf("web", "uid-1").add()
		successor.works(8080)
		old.works(8081)
		nettest.Logged(t, old.run("CHECK"), "8080")

		h.del(successor)
		h.flush()
		other := h.start("other", n)
		h.wantMapped(8080, nil)
		old.works(8081)
		h.del(old, other)
		h.wantNothingLeft()
	})
}

func TestLivingHolderKeepsThePort(t *testing.T) {
	inEachCase(t, shapes, func(t *testing.T, h *host, n network) {
		holder := h.newPod("holder", n, tcp(8080)).sandboxOf("web", "uid-1").add()
		for _, competitor := range []*pod{
			h.newPod("stranger", n, tcp(8079), tcp(8080)),
			h.newPod("namesake", n, tcp(8079), tcp(8080)).sandboxOf("web", "uid-2"),
		} {
			expect.Refused(t, competitor.run("ADD"), portTaken, "8080", "holder", "default/web")
			h.wantMapped(8079, nil)
			h.del(competitor)
		}
		holder.works(8080)
		h.wantMapped(8080, holder)
		h.del(holder)
		h.wantNothingLeft()
	})
}

func TestOverlappingMappings(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{native: true}
		holder := h.start("holder", n, tcp(1), tcp(2).on(v4.host), tcp(3).on(v6.host), tcp(4).on("0.0.0.0"))
		for i, row := range []struct {
			mapping mapping
			taken   bool
		}{
			{tcp(1).on(v4.host), true}, {tcp(1).on("::"), true}, {udp(1), false},
			{tcp(2), true}, {tcp(2).on(v4.host), true}, {tcp(2).on(v4.spare), false}, {tcp(2).on("::"), false},
			{tcp(3).on("::"), true}, {tcp(3).on("0.0.0.0"), false},
			{tcp(4).on("127.0.0.1"), true}, {tcp(4).on(v6.host), false},
		} {
			err := h.newPod(fmt.Sprint("rival", i), n, row.mapping).run("ADD")
			if row.taken {
				expect.Refused(t, err, portTaken, "holder")
			} else if err != nil {
				t.Errorf("%v: %v", row.mapping, err)
			}
		}
		holder.works(1)
		holder.must("CHECK")
	})
}

// Only the claims can see such a conflict, and only the records say where the loser's rules are.
func TestPortMovesBetweenDrivers(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	var previous *pod
	for i, backend := range []string{"iptables", "nftables", "iptables"} {
		n := network{portmap: keys{"backend": backend}}
		if previous != nil {
			competitor := h.newPod(fmt.Sprint("rival", i), n, tcp(8080))
			expect.Refused(t, competitor.run("ADD"), portTaken, previous.ID)
		}
		previous = h.newPod(fmt.Sprint("sandbox", i), n, tcp(8080)).sandboxOf("web", "uid-1").add()
		previous.works(8080)
		h.wantMapped(8080, previous)
	}
}
