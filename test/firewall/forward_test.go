package firewall

import (
	"testing"
)

// drops are the ways in which iptables stops all forwarding that no rule allows.
var drops = map[string][]string{
	"policy": {"-P FORWARD DROP"},
	"reject": {"-A FORWARD -j REJECT"},
	"resets": {"-A FORWARD -p udp -j REJECT", "-A FORWARD -p tcp -j REJECT --reject-with tcp-reset", "-A FORWARD -j REJECT"},
	"goto":   {"-P FORWARD DROP", "-N mine", "-A FORWARD -g mine"},
	"ufw":    {"-N ufw-reject-forward", "-A ufw-reject-forward -m comment --comment all -j REJECT", "-A FORWARD -j ufw-reject-forward"},
}

// filterIn runs commands in one back end of iptables, whichever does NAT.
func (h *host) filterIn(variant string, commands ...string) {
	h.t.Helper()
	other := *h
	other.driver.variant = variant
	other.iptables(commands...)
}

// foreignRules lists the rules of iptables that are neither Cleat's nor made for it.
func (h *host) foreignRules() string {
	h.t.Helper()
	return h.Sh(`for tool in iptables ip6tables; do $tool-legacy-save; $tool-nft-save; done |
		sed -n 's/ \[.*\]$//; /CLEAT/d; /^-A\|DROP/p'`)
}

func TestForwardingThroughADrop(t *testing.T) {
	type row struct{ variant, drop string }
	rows := map[string]row{}
	for _, r := range []row{{"legacy", "policy"}, {"nft", "policy"}, {"legacy", "reject"}, {"nft", "ufw"}, {"legacy", "goto"}, {"nft", "goto"}, {"legacy", "resets"}, {"nft", "resets"}} {
		rows[r.drop+" in "+r.variant] = r
	}
	inEachCase(t, rows, func(t *testing.T, h *host, r row) {
		if h.driver.variant == "nft" {
			h.iptables("-t mangle -N KUBE-IPTABLES-HINT")
		}
		early := h.start("early", network{}, tcp(8080))
		h.filterIn(r.variant, drops[r.drop]...)
		foreign := h.foreignRules()
		if h.driver.name != "iptables-"+r.variant { // That driver's own accept is there already.
			h.Drifted(early.ID, "lacks")
		}

		native := h.start("native", network{native: true, number: 1}, tcp(8081))
		late := h.start("late", network{}, tcp(8082))
		for port, p := range map[int]*pod{8080: early, 8081: native, 8082: late} {
			p.works(port)
			p.must("CHECK")
		}
		for _, f := range dualStack {
			early.Reaches("late", late.addr(f), 80)
			early.Reaches("native", native.addr(f), 80)
		}

		// The accept is narrow: for those who asked, and not for connections from outside.
		unasked := h.start("unasked", network{withoutFirewall: true})
		h.routeFromOutside(network{})
		unasked.CannotReach(v6.outside, 80)
		h.Outside.CannotReach(early.addr(v4), 80)

		h.del(early, native, late, unasked)
		h.wantNothingLeft()
		if after := h.foreignRules(); after != foreign {
			t.Errorf("the host's own rules changed:\n%s\nwant:\n%s", after, foreign)
		}
	})
}

func TestDenialsStay(t *testing.T) {
	type row struct {
		n     network
		rules []string
	}
	const denial = " -p tcp --dport 25 -j REJECT"
	inEachCase(t, map[string]row{
		"in FORWARD":     {network{}, []string{"-P FORWARD DROP", "-A FORWARD" + denial}},
		"in DOCKER-USER": {network{native: true}, []string{"-P FORWARD DROP", "-N DOCKER-USER", "-A DOCKER-USER" + denial, "-I FORWARD -j DOCKER-USER"}},
		"in CNI-ADMIN":   {network{native: true}, []string{"-N CNI-ADMIN", "-A CNI-ADMIN" + denial}},
		"in a named chain": {
			network{firewall: keys{"iptablesAdminChainName": "MY-RULES"}}, []string{"-N MY-RULES", "-A MY-RULES" + denial},
		},
	}, func(t *testing.T, h *host, r row) {
		h.Outside.Serve("mail", 25)
		h.iptables(r.rules...)
		foreign := h.foreignRules()
		p := h.start("a", r.n, tcp(8080))
		p.works(8080)
		for _, f := range dualStack {
			p.CannotReach(f.outside, 25)
			h.Reaches("mail", f.outside, 25)
		}
		h.del(p)
		h.wantNothingLeft()
		if after := h.foreignRules(); after != foreign {
			t.Errorf("the host's own rules changed:\n%s\nwant:\n%s", after, foreign)
		}
	})
}

func TestAdminChainIsMadeAndComesFirst(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		h.iptables("-P FORWARD DROP")
		p := h.start("a", network{firewall: keys{"iptablesAdminChainName": "MY-RULES"}}, tcp(8080))
		h.routeFromOutside(p.network)
		h.iptables("-A MY-RULES -i uplink -j ACCEPT")
		h.Outside.Reaches("a", p.addr(v4), 80)

		// Even one that denies everything is meant.
		h.iptables("-F MY-RULES", "-A MY-RULES -j REJECT")
		h.start("b", p.network)
		for _, f := range dualStack {
			p.CannotReach(f.outside, 80)
		}
		h.iptables("-F MY-RULES")
		p.works(8080)
	})
}

func TestAcceptMovesBehindLaterDenials(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, h *host) {
		n := network{native: true}
		h.Outside.Serve("mail", 25)
		h.iptables("-P FORWARD DROP")
		p := h.start("a", n, tcp(8080))
		h.iptables("-A FORWARD -p tcp --dport 25 -j REJECT")
		p.must("CHECK")
		h.start("b", n)
		p.works(8080)
		p.CannotReach(v4.outside, 25)

		h.iptables("-I FORWARD 3 -j REJECT")
		h.Drifted(p.ID, "lacks")
		h.start("c", n)
		p.works(8080)
		p.CannotReach(v6.outside, 25)

		h.iptables("-I FORWARD -j REJECT")
		h.start("d", n)
		p.works(8080)
		p.must("CHECK")
	})
}

func TestAcceptOutlastsAPauseInTheDrop(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{native: true}
	h.iptables("-P FORWARD DROP")
	a := h.start("a", n, tcp(8080))
	h.iptables("-P FORWARD ACCEPT")
	b := h.start("b", n, tcp(8081))
	h.iptables("-P FORWARD DROP")
	a.works(8080)
	b.works(8081)
}
