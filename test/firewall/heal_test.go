package firewall

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// saveRules and loadRules do what a distribution's firewall service does.
func (h *host) saveRules() {
	h.t.Helper()
	if h.driver == nft {
		h.Sh("nft list ruleset >/run/saved.nft")
		return
	}
	h.Sh("for tool in iptables ip6tables; do $tool-%s-save >/run/saved.$tool; done", h.driver.variant)
}

func (h *host) loadRules() {
	h.t.Helper()
	h.Sh("nft flush ruleset")
	h.appendRules("")
}

func (h *host) appendRules(options string) {
	h.t.Helper()
	if h.driver == nft {
		h.Sh("nft -f /run/saved.nft")
		return
	}
	h.Sh("for tool in iptables ip6tables; do $tool-%s-restore %s </run/saved.$tool; done", h.driver.variant, options)
}

// damage is something done to a host whose port 8080 is in use. The zero value flushes everything.
type damage struct{ nft, iptables string }

func (d damage) do(h *host) {
	h.t.Helper()
	switch {
	case d == damage{}:
		h.flush()
	case h.driver == nft:
		h.Sh("%s", d.nft)
	default:
		h.Sh("tool=iptables-%s; %s", h.driver.variant, d.iptables)
	}
}

var damages = map[string]damage{
	"everything flushed": {},
	"one mapping deleted": {
		"nft delete element inet cleat any_address4 '{ tcp . 8080 }'",
		`eval $tool -t nat $($tool-save | sed -n '/--dport 8080 .*DNAT/s/^-A/-D/p')`,
	},
	"one shared rule deleted": {
		"nft delete rule inet cleat prerouting handle $(nft -a list chain inet cleat prerouting | awk '/jump ports/ {print $NF}')",
		"$tool -t nat -D PREROUTING 1",
	},
	"table emptied": {"nft flush table inet cleat", "$tool -t nat -F"},
	"switched off": {
		"nft add table inet cleat '{ flags dormant; }'",
		"$tool -t nat -F CLEAT-PORTS",
	},
}

func TestNextAddHeals(t *testing.T) {
	inEachCase(t, damages, func(_ *testing.T, h *host, damage damage) {
		a, b := h.start("a", network{}, tcp(8080)), h.start("b", network{native: true, number: 1}, tcp(8081))
		dead := h.start("dead", network{native: true, number: 1}, tcp(8082))
		dead.crash()
		damage.do(h)
		h.Drifted(a.ID, "lacks")

		c := h.start("c", network{native: true, number: 2})
		for port, p := range map[int]*pod{8080: a, 8081: b} {
			p.works(port)
			p.must("CHECK")
			h.wantMapped(port, p)
		}
		h.Reaches("a", "127.0.0.1", 8080)
		h.wantMapped(8082, nil)
		h.del(a, b, c, dead)
		h.wantNothingLeft()
		h.wantNoEvent("warn")
	})
}

func TestDelAfterDamage(t *testing.T) {
	inEachCase(t, damages, func(_ *testing.T, h *host, damage damage) {
		a := h.start("a", network{}, tcp(8080))
		damage.do(h)
		h.del(a)
		h.wantNothingLeft()
		h.wantNoEvent("warn")
	})
}

func TestCheckHeals(t *testing.T) {
	inEachCase(t, damages, func(t *testing.T, h *host, damage damage) {
		a := h.start("a", network{}, tcp(8080))
		damage.do(h)
		nettest.Repaired(t, a.run("CHECK"), "lacks")
		a.works(8080)
		a.must("CHECK")
	})
}

func TestOlderRulesetRestored(t *testing.T) {
	inEachCase(t, shapes, func(_ *testing.T, h *host, n network) {
		stays, gone := h.start("stays", n, tcp(8080)), h.start("gone", n, tcp(8081), tcp(8082))
		h.saveRules()
		h.del(gone)
		successor := h.start("heir", n, tcp(8081))
		h.loadRules()
		stays.must("CHECK")
		h.Drifted(successor.ID, "lacks")

		late := h.start("late", n)
		stays.works(8080)
		successor.works(8081)
		successor.must("CHECK")
		h.wantMapped(8081, successor)
		h.wantMapped(8082, nil)
		h.wantEvent("put back")

		h.loadRules()
		h.del(successor)
		h.wantMapped(8081, nil)
		h.del(stays, late)
		h.wantNothingLeft()
	})
}

func TestRulesetLoadedOnTopOfItself(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		n := network{native: true}
		a := h.start("a", n, tcp(8080))
		own := func() string {
			return h.Sh(`{ nft list table inet cleat 2>/dev/null || true; iptables-%[1]s-save; ip6tables-%[1]s-save; } |
				grep 'comment' | tr , '\n' | sort`, h.driver.variant)
		}
		before := own()
		h.saveRules()
		h.appendRules("--noflush")
		h.del(h.start("b", n))
		a.works(8080)
		if after := own(); after != before {
			t.Errorf("repeats are left:\n%s", after)
		}
		h.del(a)
		h.wantNothingLeft()
	})
}

func TestConditionsSurviveAFlush(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Serve("host", 8080)
	picky := h.start("picky", network{portmap: keys{"conditionsV4": []string{"iifname", "uplink"}}}, tcp(8080))
	h.saveRules()
	for i, damage := range []string{
		`flush ruleset; include "/run/saved.nft"`, "flush ruleset", "flush table inet cleat", "add table inet cleat { flags dormant; }",
	} {
		h.Sh("nft '%s'", damage)
		h.start(fmt.Sprint("pod", i), network{})
		picky.works(8080)
		picky.must("CHECK")
		h.Reaches("host", v4.host, 8080)
	}
}
