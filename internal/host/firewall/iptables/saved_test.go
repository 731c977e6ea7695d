package iptables

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 100) }

func TestParse(t *testing.T) {
	saved := Parse(`# Warning: iptables-legacy tables present
:EARLY - [0:0]
*filter
:FORWARD DROP [3:180]
:mine - [0:0]
-A FORWARD -i "a b" -j mine
-A undeclared -j DROP
COMMIT
*nat
:mine - [0:0]
COMMIT
`)
	want := Saved{
		"filter": {
			"FORWARD": {Policy: "DROP", Rules: []Line{{`-i "a b" -j mine`}}},
			"mine":    {Policy: "-"},
		},
		"nat": {"mine": {Policy: "-"}},
	}
	if diff := cmp.Diff(want, saved); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestOutline(t *testing.T) {
	for text, want := range map[string]model.Rule{
		``:        {},
		`-j DROP`: {Verdict: model.Drop},
		`-g mine`: {Verdict: "mine", Goto: true},
		`-j REJECT --reject-with icmp-host-prohibited`:           {Verdict: model.Drop},
		`-m comment --comment "all the rest" -j DROP`:            {Verdict: model.Drop},
		`-m comment --comment a -m comment --comment b -j DROP`:  {Verdict: model.Drop},
		`-m comment --comment -j -j DROP`:                        {Verdict: model.Drop},
		`-j LOG --log-prefix -g`:                                 {Verdict: "LOG"},
		`-m comment --comment a -m mark --mark 0x1 -j DROP`:      {Verdict: model.Drop, Conditional: true},
		`! -i eth0 -m comment --comment "not -j DROP" -j ACCEPT`: {Verdict: model.Accept, Conditional: true},
		`-p tcp`: {Conditional: true},
	} {
		if got := (Line{text}).outline(); got != want {
			t.Errorf("%s: got %+v, want %+v", text, got, want)
		}
	}
}

var anyWords = rapid.SliceOf(rapid.StringMatching(`[a-c \t"'\\#é-]{0,6}`))

func TestSplitUndoesJoin(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		words := anyWords.Draw(t, "words")
		if got := split(join(words)); !slices.Equal(got, words) {
			t.Fatalf("%s splits into %q", join(words), got)
		}
	})
}

func TestParseTakesAnything(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringMatching(`((\*t|:c|-A c|-j|-g|-m comment|--comment|["\\a])[ \n]?){0,30}`).Draw(t, "text")
		Parse("*t\n:c DROP\n" + text).outline("t").CatchAll("c")
	})
}

func TestExpand(t *testing.T) {
	for text, want := range map[string][]string{
		"":                          {""},
		"-s a":                      {"-s a"},
		"-s a,b --dst c,d":          {"-s a --dst c", "-s a --dst d", "-s b --dst c", "-s b --dst d"},
		"-m multiport --sports 1,2": {"-m multiport --sports 1,2"},
		// iptables refuses this, and rightly: every packet would match one of the two.
		"! -s a,b": {"! -s a,b"},
	} {
		var got []string
		for _, words := range expand(split(text)) {
			got = append(got, join(words))
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
