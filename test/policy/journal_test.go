package policy

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// The lab has no agent, and its last load is many changes after its first.
func TestRepairPutsBackTheLastTables(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	n := l.nodes[1]
	l.load(l.randomWorld(0))
	n.Sh("{ echo flush ruleset; nft list ruleset; } >/run/older")
	for seed := range uint64(20) {
		l.load(l.randomWorld(seed))
	}
	world := l.fixed(onlyFrom("open", "pod1", numbered("TCP", 80)))
	l.load(world)
	want := n.listing()
	if said := n.Cleat("repair"); said != "Nothing was missing." {
		t.Fatalf("with nothing damaged, repair says:\n%s", said)
	}
	for _, damage := range []string{
		"nft flush ruleset", "nft -f /run/older", "nft delete table bridge cleat_policy", "nft flush table inet cleat_policy",
		"nft flush set inet cleat_policy isolated_ingress4", "nft flush set inet cleat_policy pod_network4",
		"nft add element inet cleat_policy self4 '{ 10.0.0.1 . 10.0.0.2 }'", "nft insert rule inet cleat_policy forward_ingress accept",
		"nft add table inet cleat_policy '{ flags dormant; }'",
		// A kill can cut a change short.
		`printf '{"emptySets": [{"name": "isolated_ingress4"}], "addEl' >>/run/cleat/policy.journal; nft flush ruleset`,
	} {
		n.Sh("%s", damage)
		if said := n.Cleat("doctor || true"); !strings.Contains(said, "NetworkPolicy is not in force") {
			t.Fatalf("after %q the doctor says:\n%s", damage, said)
		} else if said := n.Cleat("repair"); !strings.Contains(said, "put back the last NetworkPolicy") {
			t.Fatalf("after %q repair says:\n%s", damage, said)
		} else if diff := cmp.Diff(want, n.listing()); diff != "" {
			t.Fatalf("after %q:\n%s", damage, diff)
		}
	}
	l.compare("after the repairs", l.probes(world))

	n.Sh("nft flush ruleset; rm /run/cleat/policy.journal")
	if said := n.Cleat("repair || echo exit $?"); !strings.Contains(said, "its last rules are not known") || !strings.HasSuffix(said, "exit 1") {
		t.Errorf("with no journal, repair says:\n%s", said)
	}
}

// After a rollback and a second upgrade, the journal is older than the tables.
func TestRepairLeavesAnotherReleasesTables(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	n := l.nodes[1]
	l.load(l.fixed(onlyFrom("open", "pod1", numbered("TCP", 80))))
	n.Sh("nft rename chain inet cleat_policy input_egress input")
	want := n.listing()
	if said := n.Cleat("repair"); said != "Nothing was missing." {
		t.Errorf("repair says:\n%s", said)
	} else if diff := cmp.Diff(want, n.listing()); diff != "" {
		t.Error(diff)
	} else if _, err := n.Try("test -e /run/cleat/policy.journal"); err == nil {
		t.Error("the stale journal is still there")
	}
}

func TestTheJournalStaysShort(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	n, shrunk := l.nodes[1], false
	for seed, last := uint64(0), 0; !shrunk; seed++ {
		if seed == 500 {
			t.Fatalf("it has grown to %d bytes", last)
		}
		l.randomWorld(seed).Tell(n.cluster)
		n.load()
		var size int
		_, _ = fmt.Sscan(n.Sh("stat -c %%s /run/cleat/policy.journal"), &size)
		shrunk, last = size < last, size
	}
	l.randomWorld(1000).Tell(n.cluster)
	n.load()
	want := n.listing()
	n.Sh("nft flush ruleset")
	n.Cleat("repair")
	if diff := cmp.Diff(want, n.listing()); diff != "" {
		t.Error(diff)
	}
}
