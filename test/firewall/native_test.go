package firewall

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// nativeRulesets are nftables.conf files that deny port 25, and end by dropping what is forwarded.
var nativeRulesets = map[string]string{
	"policy": `table inet filter { chain forward { type filter hook forward priority 0; policy drop;
		ct state established,related accept; tcp dport 25 reject; }; }`,
	"logged": `table inet house { counter lost { }; chain gate { type filter hook forward priority 10;
		tcp dport { 25, 465 } reject; limit rate 1/hour log prefix "dropped "; counter name lost drop; }; }`,
	"in a chain of its own": `table inet filter { chain rest { tcp dport 25 reject; drop; }
		chain forward { type filter hook forward priority 0; jump rest; }; }`,
	"in a shared chain": `table inet filter { chain deny { reject; }
		chain forward { type filter hook forward priority 0; tcp dport 25 jump deny; goto deny; }; }`,
	"in a chain that the input shares": `table inet filter { chain rest { tcp dport 25 reject; drop; }
		chain input { type filter hook input priority 0; tcp dport 7000 jump rest; }
		chain forward { type filter hook forward priority 0; jump rest; }; }`,
	"by protocol": `table inet filter { chain forward { type filter hook forward priority 0; tcp dport 25 reject with tcp reset;
		meta l4proto udp reject; ip protocol tcp counter reject with tcp reset; reject with tcp reset; reject; }; }`,
	"by family, at a rate": `table inet filter { chain forward { type filter hook forward priority 0; policy drop; tcp dport 25 reject;
		limit rate 5/second reject with icmp type host-prohibited; reject with icmpv6 type admin-prohibited; counter; }; }`,
	"twice": `table inet filter { chain early { type filter hook forward priority -5; policy drop; }
		chain late { type filter hook forward priority 5; policy drop; tcp dport 25 reject; }; }`,
	"iptables' names": `table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; ct state established accept; tcp dport 25 reject; }; }
		table ip6 filter { chain FORWARD { type filter hook forward priority 5; policy drop; tcp dport 25 drop; }; }`,
}

func (h *host) loadNative(ruleset string) {
	h.t.Helper()
	h.Sh("nft -f - <<'END'\n%s\nEND", ruleset)
}

func (h *host) ruleset() string {
	h.t.Helper()
	return h.Sh("nft --stateless list ruleset")
}

func TestForwardingThroughANativeDrop(t *testing.T) {
	t.Parallel()
	for name, ruleset := range nativeRulesets {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.Outside.Serve("mail", 25)
			early := h.newPod("early", network{}, tcp(8080))
			native := h.newPod("native", network{native: true, number: 1}, tcp(8081))
			h.loadNative(ruleset)
			before := h.ruleset()
			h.withTools("", func() { early.add(); native.add().must("CHECK") })
			early.works(8080)
			native.works(8081)
			if listing := h.ruleset(); name == "logged" && strings.Index(listing, "log prefix") < strings.Index(listing, "jump CLEAT") {
				t.Errorf("accepted packets are logged as dropped:\n%s", listing)
			}

			// The accept is narrow: behind the denials, for those who asked, and not for connections from outside.
			unasked := h.start("unasked", network{withoutFirewall: true})
			h.routeFromOutside(network{})
			early.CannotReach(v4.outside, 25)
			native.CannotReach(v6.outside, 25)
			unasked.CannotReach(v6.outside, 80)
			h.Outside.CannotReach(early.addr(v4), 80)

			h.del(early)
			native.works(8081)
			h.del(native, unasked)
			if after := h.ruleset(); after != before {
				t.Errorf("the ruleset is now:\n%s\nwant:\n%s", after, before)
			}
			h.wantNoEvent("warn")
			h.wantNoEvent("put back")
		})
	}
}

func TestNativeAcceptFollowsTheAdministrator(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, legacy), network{native: true}
	h.Outside.Serve("mail", 25)
	p := h.start("a", n, tcp(8080))
	pods := []*pod{p}
	after := func(change string) {
		t.Helper()
		h.loadNative(change)
		pods = append(pods, h.start(fmt.Sprint("pod", len(pods)), n))
		p.works(8080)
	}
	after("table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }")
	after("add rule inet filter forward tcp dport 25 reject")
	p.CannotReach(v4.outside, 25)
	after("insert rule inet filter forward drop")
	after("flush table inet filter")

	// A pause in the drop leaves the accept in place.
	after("add chain inet filter forward { policy accept; }")
	h.loadNative("add chain inet filter forward { policy drop; }")
	p.works(8080)

	h.loadNative("delete element inet filter CLEAT_ADDRESSES4 { " + p.addr(v4) + " }")
	h.Drifted(p.ID, "in nftables table inet filter")
	h.del(pods...)
	if listing := h.ruleset(); strings.Contains(listing, "CLEAT") {
		t.Errorf("left behind:\n%s", listing)
	}
}

func TestDropsThatStayClosedAreNamed(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.OwnTable("inet fortress", "gate")
	h.loadNative("table inet mullvad { chain forward { type filter hook forward priority 0; policy drop; }; }")
	h.start("a", network{})
	h.wantEvent("chain gate of nftables table inet fortress")
	h.wantEvent("chain forward of nftables table inet mullvad")
	if listing := h.ruleset(); strings.Contains(listing, "CLEAT") {
		t.Errorf("a table changed:\n%s", listing)
	}
}

// While firewalld reloads, its denials are missing, and this table stands in for them.
func TestFirewalldsDropDuringAReloadStaysClosed(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.loadNative(`table inet firewalld_policy_drop { chain filter_forward { type filter hook forward priority 9; policy drop;
		ct state established,related accept; }; }`)
	p := h.start("a", network{}, tcp(8080))
	if listing := h.Sh("nft list table inet firewalld_policy_drop"); strings.Contains(listing, "CLEAT") {
		t.Errorf("the table changed:\n%s", listing)
	}
	h.loadNative("delete table inet firewalld_policy_drop")
	p.works(8080)
	h.wantNoEvent("warn")
}

// A table that limits what the host itself sends is a kill switch, whatever its name, and whenever that begins.
func TestKillSwitchHoldsForContainers(t *testing.T) {
	t.Parallel()
	const (
		forward = `table inet guard { chain forward { type filter hook forward priority 0; policy drop; oifname "wg0" accept; }; }`
		output  = `table inet guard { chain output { type filter hook output priority 0; oifname "wg0" accept; meta l4proto ipv6-icmp accept; reject; }; }`
	)
	h := newHost(t, nft)
	h.loadNative("table inet guard { chain forward { type filter hook forward priority 0; policy drop; }; }")
	early := h.start("early", network{native: true})
	early.Reaches("outside", v4.outside, 80)
	h.loadNative(forward + "\n" + output)
	late := h.start("late", network{native: true})
	early.CannotReach(v4.outside, 80)
	late.CannotReach(v6.outside, 80)
	if listing := h.Sh("nft list table inet guard"); strings.Contains(listing, "CLEAT") {
		t.Errorf("the kill switch has changed:\n%s", listing)
	}
	h.wantEvent("chain forward of nftables table inet guard")
	for _, step := range []struct{ script, level string }{{"true", "note"}, {"nft flush chain inet guard forward", "problem"}} {
		h.Sh("%s", step.script)
		said := h.Cleat("doctor --conf-dir /run/none || true")
		if !regexp.MustCompile(`(?im)^` + step.level + `.*table inet guard`).MatchString(said) {
			t.Errorf("want a %s, and the doctor says:\n%s", step.level, said)
		}
	}
}

// firewalld sets these drops while it reloads, and for --panic-on. Its iptables cannot list a table that has a set's rule.
func TestDropsInIPTablesOtherTablesStayClosed(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.Sh("iptables-nft -t mangle -P FORWARD DROP; ip6tables-nft -t security -P FORWARD DROP")
	h.start("a", network{native: true})
	if listing := h.ruleset(); strings.Contains(listing, "CLEAT_") {
		t.Errorf("a table changed:\n%s", listing)
	}
	h.Sh("iptables-nft -t mangle -S; ip6tables-nft -t security -S")
}

func TestSetsGoAfterIPTablesHasDeletedTheirChain(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.loadNative("table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; ct state established accept; }; }")
	p := h.start("a", network{native: true})
	h.Sh("nft list set ip filter CLEAT_ADDRESSES4; iptables-nft -P FORWARD ACCEPT; iptables-nft -F; iptables-nft -X")
	h.del(p)
	if listing := h.ruleset(); strings.Contains(listing, "CLEAT") {
		t.Errorf("left behind:\n%s", listing)
	}
}
