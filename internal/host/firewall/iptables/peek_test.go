package iptables

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// drawFilter returns commands that replace the whole filter table.
func drawFilter(t *rapid.T, family kernel.Family) []string {
	chains := []string{"FORWARD", "first", "a-chain-with-a-very-long-nam", "last"}
	commands := []string{"-F", "-X", "-P FORWARD " + rapid.SampledFrom([]string{model.Accept, model.Drop}).Draw(t, "policy")}
	for _, name := range chains[1:] {
		commands = append(commands, "-N "+name)
	}
	matches := rapid.SampledFrom([]string{
		"", "", "-i eth0", "! -o br+", "-p udp", "-p tcp", "! -p tcp", "-p tcp -i eth0", "-p tcp --dport 25", "-s " + family.Loopback().String(), "-d " + family.Multicast().String(),
		"-m conntrack --ctstate DNAT", "-p icmp", "-m limit --limit 5/s", "-p udp -m limit --limit 1/s --limit-burst 2",
		"-m comment --comment " + join([]string{`a "-j" b`}), "-m comment --comment -j -m comment --comment b",
		kernel.Pick(family, "-f", "-m hl --hl-eq 1"),
	})
	for i, name := range chains {
		targets := []string{"", "-j ACCEPT", "-j DROP", "-j RETURN", "-j REJECT", "-j LOG"}
		for _, later := range chains[i+1:] {
			targets = append(targets, "-j "+later, "-g "+later)
		}
		for range rapid.IntRange(0, 4).Draw(t, "rules") {
			commands = append(commands, fmt.Sprint("-A ", name, " ", matches.Draw(t, "match"), " ", rapid.SampledFrom(targets).Draw(t, "target")))
		}
	}
	return commands
}

// formatRule lists a table, without the targets that decide nothing.
func formatRule(table model.Table) (lines []string) {
	for name, chain := range table {
		lines = append(lines, strings.ReplaceAll(fmt.Sprint(name, chain.PolicyDrop, chain.Rules()), "LOG", ""))
	}
	slices.Sort(lines)
	return lines
}

// write runs a script in a host, and returns both views of the outcome.
func write(host *nettest.Host, family kernel.Family, script Script) (peeked map[string]model.Table, saved Saved, err error) {
	err = host.Do(func() error {
		tool, err := FindTool(ledger.IPTablesLegacy, family)
		if err == nil {
			err = tool.Restore(script)
		}
		if err == nil {
			saved, err = tool.Save()
		}
		if err == nil {
			peeked, err = new(Legacy).Peek(family)
		}
		return err
	})
	return peeked, saved, err
}

func TestPeekLegacyAgreesWithSave(t *testing.T) {
	host := nettest.NewHost(t, "")
	rapid.Check(t, func(t *rapid.T) {
		family := rapid.SampledFrom(kernel.Families).Draw(t, "family")
		script := Script{"filter": drawFilter(t, family)}
		if rapid.Bool().Draw(t, "nat") {
			script["nat"] = []string{"-F", "-A OUTPUT -o eth0 -j ACCEPT"}
		}
		peeked, saved, err := write(host, family, script)
		if err != nil || len(peeked) != len(saved) {
			t.Fatalf("peeked at %d tables of %d: %v", len(peeked), len(saved), err)
		}
		for name := range saved {
			if diff := cmp.Diff(formatRule(saved.outline(name)), formatRule(peeked[name])); diff != "" {
				t.Fatalf("table %s (-saved +peeked):\n%s", name, diff)
			}
		}
	})
}

func TestIPTablesReadsWordsAsJoinMeansThem(t *testing.T) {
	host := nettest.NewHost(t, "")
	rapid.Check(t, func(t *rapid.T) {
		comment := rapid.StringMatching(`[a-c \t"'\\#é]{1,8}`).Draw(t, "comment")
		_, saved, err := write(host, kernel.IPv4, Script{"filter": {"-F", "-A INPUT " + join([]string{"-m", "comment", "--comment", comment})}})
		if err != nil {
			t.Fatal(err)
		}
		if got := saved["filter"]["INPUT"].Rules[0].Option("--comment"); got != comment {
			t.Fatalf("got %q back", got)
		}
	})
}

func TestSaveListsTheTablesThatItCanParse(t *testing.T) {
	host := nettest.NewHost(t, "")
	host.Sh("iptables-nft -t nat -N kept; iptables-nft -P FORWARD DROP; nft add rule ip filter FORWARD meta length 5 accept")
	var saved Saved
	host.Must(func() error {
		tool, err := FindTool(ledger.IPTablesNFT, kernel.IPv4)
		if err == nil {
			saved, err = tool.Save()
		}
		return err
	})
	if saved["nat"]["kept"] == nil {
		t.Errorf("the nat table is missing from %v", saved)
	}
}
