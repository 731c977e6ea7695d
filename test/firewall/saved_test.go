package firewall

import (
	"regexp"
	"strings"
	"testing"
)

// wantNoTraceOf fails if a rule of Cleat's, or any that names one of the pods' addresses, is left.
func (h *host) wantNoTraceOf(pods ...*pod) {
	h.t.Helper()
	traces := []string{"(?i:cleat)"}
	for _, p := range pods {
		traces = append(traces, regexp.QuoteMeta(p.addr(v4)), regexp.QuoteMeta(p.addr(v6)))
	}
	listing := h.Sh("nft list ruleset; iptables-legacy-save; ip6tables-legacy-save")
	if regexp.MustCompile(strings.Join(traces, "|")).MatchString(listing) {
		h.t.Fatalf("left behind:\n%s", listing)
	}
}

// iptables-save leaves out a table with the first, fails on the second, and lists the third without its set.
func TestRulesThatIPTablesCannotParse(t *testing.T) {
	t.Parallel()
	for _, d := range []driver{nft, iptablesNFT} {
		for name, rules := range map[string]string{
			"in a chain of their own": "add chain ip filter other; add rule ip filter other ct state established accept",
			"in FORWARD":              "add rule ip filter FORWARD meta length 5 accept",
			"with a set":              "add rule ip filter FORWARD tcp dport { 1, 2 } accept; add rule ip nat POSTROUTING ct mark 7 masquerade",
		} {
			parallel(t, d.name+"/"+name, func(t *testing.T) {
				h, n := newHost(t, d), network{native: true}
				h.iptables("-P FORWARD DROP", "-t nat -A POSTROUTING -o docker0 -j MASQUERADE")
				a := h.start("a", n, tcp(8080))
				h.loadNative(rules)
				b, c := h.start("b", n, tcp(8081)), h.start("c", n)
				a.works(8080)
				b.works(8081)
				b.must("CHECK")
				h.del(a, b, c)
				h.wantNoTraceOf(a, b, c)
				h.wantNoEvent("warn")
			})
		}
	}
}

func TestSavedRulesets(t *testing.T) {
	t.Parallel()
	type tool struct{ save, load, loadOnTop string }
	byNFT := tool{"nft list ruleset >$saved", "nft flush ruleset; nft -f $saved", "nft -f $saved"}
	byIPTables := tool{
		"iptables-nft-save >$saved; ip6tables-nft-save >$saved.6",
		"iptables-nft-restore $saved; ip6tables-nft-restore $saved.6",
		"iptables-nft-restore -n $saved; ip6tables-nft-restore -n $saved.6",
	}
	for name, row := range map[string]struct {
		driver driver
		native bool
		tool
	}{
		"nftables.conf by nft":             {nft, true, byNFT},
		"iptables by nft":                  {nft, false, byNFT},
		"iptables by iptables":             {nft, false, byIPTables},
		"iptables' driver by nft":          {iptablesNFT, false, byNFT},
		"iptables' driver by iptables":     {iptablesNFT, false, byIPTables},
		"iptables' driver, native, by nft": {iptablesNFT, true, byNFT},
	} {
		parallel(t, name, func(t *testing.T) {
			h, n, saved := newHost(t, row.driver), network{native: true}, t.TempDir()+"/saved"
			run := func(script string) { h.Sh("saved=%s; %s", saved, script) }
			if row.native {
				h.loadNative(nativeRulesets["iptables' names"])
			} else {
				h.iptables("-P FORWARD DROP", "-A FORWARD -p tcp --dport 25 -j DROP")
			}
			stays, gone := h.start("stays", n, tcp(8080)), h.start("gone", n, tcp(8081), tcp(8082).on(v4.host))
			run(row.save)
			h.del(gone)
			var successor *pod
			for _, load := range []string{row.loadOnTop, row.load} {
				run(load)
				late := h.start("late", n)
				if successor == nil {
					successor = h.start("heir", n, tcp(8081))
				}
				stays.works(8080)
				successor.works(8081)
				successor.must("CHECK")
				if listing := h.ruleset(); strings.Contains(listing, gone.addr(v4)+" ") {
					t.Fatalf("the dead container's rules are back:\n%s", listing)
				}
				if listing := h.Sh("iptables-nft-save"); !row.native && !strings.Contains(listing, "--dport 25") {
					t.Fatalf("Cleat's rules keep iptables from listing its table:\n%s", listing)
				}
				h.del(late)
				late.Destroy()
			}
			run(row.load)
			h.del(stays, successor)
			h.wantNoTraceOf(stays, gone, successor)

			h.start("lost", n, tcp(8080))
			h.Reboot()
			h.Outside = h.Uplink()
			h.Outside.Serve("outside", 80)
			run(row.load)
			fresh := h.start("fresh", n, tcp(8081))
			fresh.works(8081)
			h.Outside.Serve("mail", 25)
			fresh.CannotReach(v4.outside, 25)
			h.del(fresh)
			h.wantNoTraceOf(stays, gone, successor, fresh)
			h.wantNoEvent("warn")
		})
	}
}

func TestSavedSpoofChecksGo(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{link: keys{"macspoofchk": true}}
	a, b, gone := h.start("a", n, tcp(8080)), h.start("b", n), h.start("gone", n)
	h.saveRules()
	h.del(gone)
	h.loadRules()
	h.del(b)
	if listing := h.ruleset(); strings.Contains(listing, gone.Result.Interfaces[1].Name) || !strings.Contains(listing, a.Result.Interfaces[1].Name) {
		t.Errorf("want only the living container's port:\n%s", listing)
	}
	a.works(8080)
	h.loadRules()
	h.del(a)
	h.wantNoTraceOf(a, b, gone)
}

// An upgrade can change the hashes in the chains' names. The first call then moves every container to the new chains.
func TestChainsOfAnotherReleaseAreReplaced(t *testing.T) {
	t.Parallel()
	h, n := newHost(t, nft), network{firewall: keys{"ingressPolicy": "same-bridge"}}
	a, b := h.start("a", n, tcp(8080)), h.start("b", n, tcp(8081).through(8082, 80))
	h.Sh(`{ echo flush ruleset; nft list ruleset | sed -E 's/(masquerade|publish|isolate)_([0-9a-f]{12})/\1_old\2/g; s,/tcp #,&0,'; } >/run/saved
		nft -f /run/saved`)
	h.del(a)
	if b.works(8081); strings.Contains(h.Rules(), "_old") {
		t.Errorf("old chains remain:\n%s", h.Rules())
	}
	h.del(b)
	h.wantNothingLeft()
}
