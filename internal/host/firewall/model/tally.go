package model

// Tally sums up what a back end should hold, so that one attachment can come or
// go without a look at the others.
type Tally struct {
	Sum uint64 `json:"sum"`
	// Users counts the parts that depend on each shared item, by its fingerprint.
	Users map[uint64]int `json:"users,omitempty"`
	// Elements counts the items that are an Element.
	Elements int `json:"elements,omitempty"`
	// Stamp is what a QuickChecker returned while it held just these items, or zero.
	Stamp uint64 `json:"stamp,omitempty"`
}

// Join counts one part's items, and returns those that are new to the back end.
func (t *Tally) Join(items []Item) []Item { return t.count(items, +1) }

// Leave undoes Join, and returns the items that nobody needs any more.
func (t *Tally) Leave(items []Item) []Item { return t.count(items, -1) }

func (t *Tally) count(items []Item, step int) (changed []Item) {
	if t.Users == nil {
		t.Users = map[uint64]int{}
	}
	for _, item := range Unique(items) {
		label := item.Label()
		sum := label.Sum()
		if label.Owner == "" {
			before := t.Users[sum]
			if t.Users[sum] += step; t.Users[sum] == 0 {
				delete(t.Users, sum)
			} else if before != 0 {
				continue
			}
		}
		t.Sum += uint64(step) * sum
		if _, is := item.(Element); is {
			t.Elements += step
		} else {
			t.Stamp = 0
		}
		changed = append(changed, item)
	}
	return changed
}
