package firewall

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// foreignRules is a script that adds harmless rules to a back end of iptables.
func foreignRules(variant string, count int) string {
	return fmt.Sprintf(`{ echo '*filter'; seq -f '-A INPUT -p tcp --dport %%g -j ACCEPT' %d; echo COMMIT; } | iptables-%s-restore --noflush
		`, count, variant)
}

func TestDetection(t *testing.T) {
	t.Parallel()
	const (
		legacyHint = "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT\n"
		nftHint    = "iptables-nft -t mangle -N KUBE-IPTABLES-HINT\n"
		nativeRule = "nft 'add table inet mine; add chain inet mine c; add rule inet mine c counter'\n"
	)
	for name, row := range map[string]struct {
		setup, without string
		want           driver
		reason         string
	}{
		"neither":            {want: nft, reason: "holds no rules"},
		"empty legacy table": {setup: "iptables-legacy -t nat -L", want: nft, reason: "holds no rules"},
		"only legacy":        {setup: foreignRules("legacy", 1), want: legacy, reason: "1 rules in iptables-legacy and 0"},
		"only nft":           {setup: foreignRules("nft", 1), want: nft, reason: "holds no rules"},
		"more in legacy":     {setup: foreignRules("legacy", 3) + foreignRules("nft", 2), want: legacy, reason: "3 rules in iptables-legacy and 2"},
		"more in nft":        {setup: foreignRules("legacy", 2) + foreignRules("nft", 3), want: nft, reason: "2 rules in iptables-legacy and 3"},
		"a tie":              {setup: foreignRules("legacy", 1) + nativeRule, want: nft, reason: "1 rules in iptables-legacy and 1"},
		"hint in legacy":     {setup: legacyHint + foreignRules("nft", 9), want: legacy, reason: "hint chains are in iptables-legacy"},
		"hint in nft":        {setup: nftHint + foreignRules("legacy", 9), want: nft, reason: "hint chains are in iptables-nft"},
		"IPv6 canary":        {setup: "ip6tables-legacy -N KUBE-KUBELET-CANARY", want: legacy, reason: "hint chains are in iptables-legacy"},
		"hints in both":      {setup: legacyHint + nftHint + foreignRules("legacy", 2), want: legacy, reason: "2 rules in iptables-legacy and 0"},
		"no NAT in inet":     {without: "inet-nat", want: iptablesNFT, reason: "Linux 5.2"},
	} {
		parallel(t, name, func(t *testing.T) {
			h := newHost(t, driver{setup: row.setup})
			h.Env = []string{"CLEAT_WITHOUT=" + row.without}
			// The first pod's rules must not sway the choice for the second.
			a, b := h.start("a", network{}, tcp(8080)), h.start("b", network{native: true, number: 1}, tcp(8081))
			a.works(8080)
			b.works(8081)
			h.wantRulesIn(row.want)
			for line := range strings.Lines(h.Cleat("events")) {
				if strings.Contains(line, "driver ") && !strings.Contains(line, row.reason) {
					t.Errorf("the reason is not %q: %s", row.reason, line)
				}
			}
			h.wantEvent("driver " + row.want.name + ", since")
			h.del(a, b)
			h.wantNothingLeft()
		})
	}
}

func TestNoLegacyTableIsMade(t *testing.T) {
	t.Parallel()
	for _, d := range []driver{nft, iptablesNFT} {
		h := newHost(t, d)
		p := h.start("a", network{}, tcp(8080))
		p.must("CHECK")
		h.del(p)
		if tables := h.Sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names"); tables != "" {
			t.Errorf("%s made legacy tables: %q", d.name, tables)
		}
	}
}

func TestDelCleansTheBackEndOfAdd(t *testing.T) {
	t.Parallel()
	for _, row := range []struct {
		before, after driver
		flip          string
	}{
		{nft, legacy, foreignRules("legacy", 200)},
		{legacy, nft, "iptables-legacy -t mangle -X KUBE-IPTABLES-HINT\n" + foreignRules("nft", 200)},
	} {
		parallel(t, row.before.name, func(t *testing.T) {
			h := newHost(t, row.before)
			old := h.start("old", network{}, tcp(8080))
			h.Sh("%s", row.flip)
			young := h.start("young", network{}, tcp(8081))
			h.wantRulesIn(nft, legacy)
			old.works(8080)
			young.works(8081)
			old.must("CHECK")
			h.del(old)
			h.wantRulesIn(row.after)
			h.Reaches("young", "127.0.0.1", 8081)
			h.del(young)
			h.wantNothingLeft()
		})
	}
}

func TestMissingKernelFeatureIsNamed(t *testing.T) {
	t.Parallel()
	h := newHost(t, driver{backend: "nftables"})
	h.Env = []string{"CLEAT_WITHOUT=inet-nat"}
	expect.Refused(t, h.newPod("a", network{native: true}).run("ADD"), unsupportedField, "inet", "Linux 5.2")
	h.wantNothingLeft()
}
