package firewall

import (
	"strings"
	"testing"
)

// In each of these the chain rest denies port 25 and ends in the final drop. A denial of port 26 and the host's input may lead there too.
func TestDenialsBesideTheFinalDropStay(t *testing.T) {
	t.Parallel()
	own := []string{"-N rest", "-A rest -p tcp --dport 25 -j REJECT", "-A rest -j REJECT", "-A FORWARD -p tcp --dport 26 -j REJECT", "-A FORWARD -j rest"}
	shared := []string{
		"-N rest", "-A rest -p tcp --dport 25 -j REJECT", "-A rest -p tcp -j REJECT --reject-with tcp-reset", "-A rest -p icmp -j REJECT", "-A rest -j REJECT",
		"-N mine", "-A mine -p tcp --dport 26 -j rest", "-A mine -g rest", "-A FORWARD -j mine", "-A INPUT -p tcp --dport 7000 -j rest",
	}
	for name, row := range map[string]struct {
		driver driver
		load   func(*host)
	}{
		"its own, in legacy": {legacy, func(h *host) { h.iptables(own...) }},
		"its own, in nft":    {nft, func(h *host) { h.iptables(own...) }},
		"shared, in legacy":  {legacy, func(h *host) { h.iptables(shared...) }},
		"shared, in nft":     {iptablesNFT, func(h *host) { h.iptables(shared...) }},
		"shared, native": {nft, func(h *host) {
			h.loadNative(`table inet filter { chain rest { tcp dport 25 reject; reject; }
				chain input { type filter hook input priority 0; tcp dport 7000 jump rest; }
				chain early { type filter hook forward priority -5; goto rest; }
				chain forward { type filter hook forward priority 0; tcp dport 26 jump rest; jump rest; }; }`)
		}},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, row.driver)
			h.Outside.Serve("mail", 25)
			h.Outside.Serve("other", 26)
			h.Serve("host", 7000)
			// No packet may leave with Cleat's bit.
			h.loadNative("table inet watch { chain out { type filter hook postrouting priority 0; meta mark & 0x1000 != 0 drop; }; }")
			row.load(h)
			foreign := h.foreignRules()
			p := h.start("a", network{native: true}, tcp(8080))
			check := func() {
				t.Helper()
				p.works(8080)
				p.must("CHECK")
				for _, f := range dualStack {
					p.CannotReach(f.outside, 25)
					p.CannotReach(f.outside, 26)
					if strings.HasPrefix(name, "shared") {
						p.CannotReach(f.host, 7000)
					}
				}
			}
			check()
			h.Cleat("repair")
			h.wantNoEvent("put back")
			if row.driver != legacy {
				h.Sh("{ echo flush ruleset; nft list ruleset; } >/run/saved; nft -f /run/saved")
				h.Cleat("repair")
				check()
				foreign = h.foreignRules()
			}
			h.del(p)
			if listing := h.Rules(); strings.Contains(listing, "CLEAT") || h.foreignRules() != foreign {
				t.Errorf("left behind:\n%s", listing)
			}
		})
	}
}

// An accept that stayed in the chain would overrule the denial that still leads there.
func TestAcceptLeavesAChainThatBecomesADenial(t *testing.T) {
	t.Parallel()
	for name, steps := range map[string][2]string{
		"iptables": {
			"iptables-nft -N rest; iptables-nft -A rest -p tcp --dport 26 -j REJECT; iptables-nft -A rest -j REJECT; iptables-nft -A FORWARD -j rest",
			"iptables-nft -D FORWARD -j rest; iptables-nft -A FORWARD -p tcp --dport 25 -j rest; iptables-nft -P FORWARD DROP",
		},
		"native": {
			"nft 'table inet filter { chain rest { reject; }; chain forward { type filter hook forward priority 0; policy drop; jump rest; }; }'",
			"nft 'flush chain inet filter forward; add rule inet filter forward tcp dport 25 jump rest'",
		},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, nft)
			h.Outside.Serve("mail", 25)
			h.Sh("%s", steps[0])
			p := h.start("a", network{native: true})
			p.Reaches("mail", v4.outside, 25)
			h.Sh("%s", steps[1])
			h.Cleat("repair")
			p.Reaches("outside", v4.outside, 80)
			p.CannotReach(v4.outside, 25)
		})
	}
}

// Another program's mark must not pass for Cleat's, which would open the denial of port 26, and must come through whole.
func TestOthersMarksOpenNoDenialInASharedChain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.Outside.Serve("other", 26)
		if h.driver == nft {
			h.loadNative(`table inet filter { chain rest { tcp dport 25 reject; reject; }
				chain forward { type filter hook forward priority 0; tcp dport 26 jump rest; jump rest; }; }`)
		} else {
			h.iptables("-N rest", "-A rest -p tcp --dport 25 -j REJECT", "-A rest -j REJECT", "-A FORWARD -p tcp --dport 26 -j rest", "-A FORWARD -j rest")
		}
		p := h.start("a", network{}, tcp(8080))
		for name, mark := range map[string]uint32{
			"mwan3": 0x3f00, "NetBird": 0x1bd21, "Mullvad": 0x6d6f6c65, "wg-quick": 51820, "AWS": 0x80, "Calico with IPVS": 0x92010000,
			"a second uplink's, restored from the connection": 0x1005,
		} {
			t.Log(name)
			h.Sh(`nft 'table inet house; delete table inet house; table inet house {
				chain before { type filter hook forward priority -150; meta mark set %#x; }
				chain after { type filter hook forward priority 100; tcp dport 80 meta mark != %#[1]x drop; }
			}'`, mark)
			p.CannotReach(v4.outside, 26)
			for _, f := range dualStack {
				p.Reaches("outside", f.outside, 80)
			}
		}
	})
}
