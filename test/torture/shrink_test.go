package torture

import (
	"slices"
	"testing"
)

// shrink returns a smaller history that fails too. It takes out ever smaller runs
// of operations, and then makes those that remain plainer, until nothing helps.
func shrink(h history, fails func(history) bool) history {
	for size := h.operations() / 2; size > 0; size /= 2 {
		for end := h.operations(); end > 0; end -= size {
			if smaller := h.without(end-size, end); fails(smaller) {
				h = smaller
			}
		}
	}
	for {
		candidates := h.plainer()
		i := slices.IndexFunc(candidates, fails)
		if i < 0 {
			return h
		}
		h = candidates[i]
	}
}

// without drops the operations from the first to before the last, counted through all steps.
func (h history) without(first, last int) (rest history) {
	at := -1
	for _, s := range h {
		if s = slices.DeleteFunc(slices.Clone(s), func(op) bool { at++; return first <= at && at < last }); len(s) > 0 {
			rest = append(rest, s)
		}
	}
	return rest
}

// plainer lists the histories that differ by one operation, one kill, or one step that no longer runs at once.
func (h history) plainer() (all []history) {
	for i := range h.operations() {
		all = append(all, h.without(i, i+1))
	}
	for i, s := range h {
		var inTurn history
		for j, o := range s {
			if inTurn = append(inTurn, step{o}); o.Kill != nil {
				spared := slices.Clone(s)
				spared[j].Kill = nil
				all = append(all, slices.Concat(h[:i], history{spared}, h[i+1:]))
			}
		}
		if len(s) > 1 {
			all = append(all, slices.Concat(h[:i], inTurn, h[i+1:]))
		}
	}
	return all
}

func TestShrinkKeepsOnlyTheCause(t *testing.T) {
	got := shrink(generate(1, 400, false), func(h history) bool {
		all := slices.Concat(h...)
		i := slices.IndexFunc(all, func(o op) bool { return o.Do == add && o.Kill != nil })
		return i >= 0 && all[i:].count(flush) > 0
	})
	if len(got) != 2 || got.operations() != 2 {
		t.Errorf("got\n%swant a killed ADD, and then a flush", got)
	}
}

func TestPrintedHistoryReadsBack(t *testing.T) {
	want := generate(1, 400, false).String()
	if got, err := parseHistory([]byte(want)); err != nil || got.String() != want {
		t.Errorf("got %v and\n%swant\n%s", err, got, want)
	}
}
