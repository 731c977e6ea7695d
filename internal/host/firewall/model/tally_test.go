package model

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Moving by one part at a time must end where rendering all the parts would.
func TestTallyAgreesWithDiff(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tally Tally
		var kernel []Item
		parts := map[string][]Item{}
		for _, owner := range rapid.SliceOf(rapid.StringMatching("[A-D]")).Draw(t, "owners") {
			var change Change
			if items, joined := parts[owner]; joined {
				change.Remove = tally.Leave(items)
				delete(parts, owner)
			} else {
				parts[owner] = drawPart(t, owner)
				change.Add = tally.Join(parts[owner])
			}
			kernel = apply(t, kernel, change)
			if gap := Diff(kernel, slices.Concat(slices.Collect(maps.Values(parts))...), spareNone); !gap.Empty() {
				t.Fatalf("the back end is off by %v", gap)
			}
			if tally.Sum != Sum(kernel) || len(parts) == 0 && len(tally.Users) > 0 {
				t.Fatalf("the tally is %v for %v", tally, kernel)
			}
			tally = throughJSON(t, tally)
		}
	})
}

// drawPart returns items of the owner's, and shared ones. Either may repeat.
func drawPart(t *rapid.T, owner string) (items []Item) {
	for _, key := range rapid.SliceOf(rapid.StringMatching("[a-c]")).Draw(t, "own") {
		items = append(items, item{Key: owner + key, Owner: ledger.Tag(owner)})
	}
	for _, key := range rapid.SliceOf(rapid.StringMatching("[x-z]")).Draw(t, "shared") {
		items = append(items, item{Key: key})
	}
	return items
}

func throughJSON(t *rapid.T, tally Tally) (next Tally) {
	data, err := json.Marshal(tally)
	if err == nil {
		err = json.Unmarshal(data, &next)
	}
	if err != nil {
		t.Fatal(err)
	}
	return next
}
