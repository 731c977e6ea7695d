package model

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

type item Label

func (i item) Label() Label { return Label(i) }

func spareNone(Label) bool { return false }

func TestDiff(t *testing.T) {
	a, b := item{"a", "1", "me"}, item{"b", "1", "other"}
	changed, stolen := item{"a", "2", "me"}, item{"a", "1", "other"}
	for name, row := range map[string]struct {
		have, want []Item
		keep       ledger.Tag
		change     Change
	}{
		"nothing to do":          {have: []Item{a, b}, want: []Item{b, a}},
		"missing":                {have: []Item{a}, want: []Item{a, b}, change: Change{Add: []Item{b}}},
		"unwanted":               {have: []Item{a, b}, want: []Item{a}, change: Change{Remove: []Item{b}}},
		"another value":          {have: []Item{changed}, want: []Item{a}, change: Change{[]Item{changed}, []Item{a}}},
		"another owner":          {have: []Item{stolen}, want: []Item{a}, change: Change{[]Item{stolen}, []Item{a}}},
		"there twice":            {have: []Item{a, a}, want: []Item{a}, change: Change{Remove: []Item{a}}},
		"wanted twice":           {want: []Item{a, changed}, change: Change{Add: []Item{a}}},
		"spared":                 {have: []Item{a, b}, keep: "other", change: Change{Remove: []Item{a}}},
		"spared, but in the way": {have: []Item{stolen}, want: []Item{a}, keep: "other", change: Change{[]Item{stolen}, []Item{a}}},
	} {
		got := Diff(row.have, row.want, func(label Label) bool { return label.Owner == row.keep })
		if diff := cmp.Diff(row.change, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

var anyItems = rapid.SliceOf(rapid.Custom(func(t *rapid.T) Item {
	return item{
		Key:   rapid.StringMatching("[a-f]").Draw(t, "key"),
		Value: rapid.StringMatching("[12]").Draw(t, "value"),
		Owner: rapid.SampledFrom([]ledger.Tag{"", "me", "other"}).Draw(t, "owner"),
	}
}))

// apply is a back end that refuses to remove what it lacks, or to add to a taken place.
func apply(t *rapid.T, items []Item, change Change) []Item {
	items = slices.Clone(items)
	for _, removed := range change.Remove {
		i := slices.Index(items, removed)
		if i < 0 {
			t.Fatalf("%v is removed, but is not there", removed)
		}
		items = slices.Delete(items, i, i+1)
	}
	for _, added := range change.Add {
		if slices.ContainsFunc(items, func(there Item) bool { return there.Label().Key == added.Label().Key }) {
			t.Fatalf("%v is added, but its place is taken", added)
		}
		items = append(items, added)
	}
	return items
}

func TestDiffConverges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		have, want := anyItems.Draw(t, "have"), Unique(anyItems.Draw(t, "want"))
		spared := rapid.SampledFrom([]ledger.Tag{"nobody", "other"}).Draw(t, "spared")
		keep := func(label Label) bool { return label.Owner == spared }
		change := Diff(have, want, keep)
		got := apply(t, have, change)

		expected := slices.Clone(want)
		for _, there := range have {
			if keep(there.Label()) && !slices.ContainsFunc(want, func(w Item) bool { return w.Label().Key == there.Label().Key }) {
				expected = append(expected, there)
			}
		}
		if len(got) != len(expected) || Sum(got) != Sum(expected) {
			t.Fatalf("got %v, want %v", got, expected)
		}
		if slices.ContainsFunc(change.Add, func(added Item) bool { return slices.Contains(have, added) }) {
			t.Fatalf("%v writes again what was there", change)
		}
		if again := Diff(got, want, keep); !again.Empty() {
			t.Fatalf("a second pass changes %v", again)
		}
	})
}

func TestSumTellsLabelsApart(t *testing.T) {
	seen := map[uint64]Label{}
	for _, label := range []Label{{}, {Key: "a"}, {Value: "a"}, {Owner: "a"}, {Key: "ab"}, {Key: "a", Value: "b"}} {
		if other, clash := seen[label.Sum()]; clash {
			t.Errorf("%v and %v have one fingerprint", label, other)
		}
		seen[label.Sum()] = label
	}
}
