package attach

import (
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
)

// ADD gives up at a conflict that has no other cause than the last one, which it could not resolve.
func TestConflictRepeats(t *testing.T) {
	over := func(about subject, holders ...ledger.Tag) *conflict { return &conflict{over: about, holders: holders} }
	for name, c := range map[string]struct {
		earlier, now *conflict
		want         bool
	}{
		"the first":        {nil, over(overPorts, "a"), false},
		"the same holders": {over(overPorts, "b", "a"), over(overPorts, "a", "b"), true},
		"fewer holders":    {over(overLeases, "b", "a"), over(overLeases, "b"), true},
		"a new holder":     {over(overLeases, "a"), over(overLeases, "a", "c"), false},
		"another subject":  {over(overLeases, "a"), over(overPorts, "a"), false},
	} {
		if got := c.now.repeats(c.earlier); got != c.want {
			t.Errorf("%s: got %t, want %t", name, got, c.want)
		}
	}
}
