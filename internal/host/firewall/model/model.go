// Package model has the types that the firewall and its back ends share. It is pure: nothing here touches a host.
package model

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Rules is a firewall part with only the addresses and ports whose claims its owner holds.
type Rules struct {
	Owner ledger.Tag
	ledger.Firewall
	// Node is set, with no Owner, for the rules of the whole cluster.
	Node *ledger.Node
}

// Backend is one place that holds rules.
type Backend interface {
	// Render returns the items that implement the rules, and the shared items that those depend on.
	Render(Rules) []Item
	// Read returns the items of Cleat's that are there now.
	Read() ([]Item, error)
	// Write makes a change. An item in both lists, by key, is being replaced.
	Write(Change) error
}

// SetBackend is a Backend whose rules match sets of the pod network's ranges. Read leaves their elements out.
type SetBackend interface {
	// Fill brings the sets of some items in line, and counts the ranges that it has added and removed. A set that is among
	// known is assumed to hold those ranges. Any other set is read from the kernel.
	Fill(items, known []Item) (changes int, err error)
}

// QuickChecker is a Backend that can tell much of what Read would, at a cost that does not grow with its elements.
type QuickChecker interface {
	// QuickCheck returns a stamp that changes when anything but an element changes, and when the table is reloaded. It is
	// zero if the kernel cannot give one. It also counts the elements, where the kernel does. Otherwise their number is
	// negative.
	QuickCheck() (stamp uint64, elements int, err error)
}

// Pruner is a Backend with shared items that each serve only one link or one address.
// While some attachments have no record, all shared items stay for their sake, except those that Unused returns.
type Pruner interface {
	// Unused returns those of the kept items that their link or address no longer needs.
	Unused(kept []Item, usage Usage) []Item
}

// Usage tells a Pruner what is still in use.
type Usage struct {
	// LocalnetLinks are the links that still need the localnet filter.
	LocalnetLinks []string
	// Released are the container addresses whose last holder this call removes.
	Released map[netip.Addr]bool
}

// Element is an Item that is a member of a set.
type Element interface {
	Item
	// Set returns the name of that set.
	Set() string
}

// Claimer is an Item that has been read back, and can tell which claims it was made under.
type Claimer interface {
	Item
	Claims() []ledger.Claim
}

// Item is a table, chain, rule, set or element of one back end.
type Item interface{ Label() Label }

// Label identifies an item, whether it was rendered or read back.
type Label struct {
	// Key identifies the item. A back end holds at most one item with each key.
	Key string
	// Value differs whenever the item's effect does.
	Value string
	// Owner is empty for an item that attachments share.
	Owner ledger.Tag
}

// Untidy is the Value of an item that does its job, but should be written again.
const Untidy = "untidy"

// Unreached is the Value of a rule that comes after its chain's catch-all.
const Unreached = "never reached"

// Describe returns an item in its back end's own words.
func Describe(item Item) string {
	if described, ok := item.(fmt.Stringer); ok {
		return described.String()
	}
	return item.Label().Key
}

// Sum returns the label's fingerprint. The fingerprint of a collection is the sum of its items' fingerprints.
func (l Label) Sum() uint64 {
	text := make([]byte, 0, 256)
	for _, field := range []string{l.Key, l.Value, string(l.Owner)} {
		text = append(append(text, field...), 0)
	}
	sum := sha256.Sum256(text)
	return binary.BigEndian.Uint64(sum[:])
}

// Sum returns the fingerprint of items, in any order.
func Sum(items []Item) (sum uint64) {
	for _, item := range items {
		sum += item.Label().Sum()
	}
	return sum
}

// Hash returns a short name for plain values.
func Hash(values ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", fmt.Sprintln(values...)))
	return hex.EncodeToString(sum[:6])
}

// Unique drops all but the first item of each key.
func Unique(items []Item) []Item {
	seen := make(map[string]bool, len(items))
	return slices.DeleteFunc(slices.Clone(items), func(item Item) bool {
		key := item.Label().Key
		repeated := seen[key]
		seen[key] = true
		return repeated
	})
}

// Change is what one write removes and adds.
type Change struct{ Remove, Add []Item }

// Empty reports whether there is nothing to write.
func (c Change) Empty() bool { return len(c.Remove)+len(c.Add) == 0 }

// Diff returns the change from have to want. It leaves an unwanted item for which keep is true, unless a wanted item has the
// same key.
func Diff(have, want []Item, keep func(Label) bool) Change {
	want = Unique(want)
	wanted := make(map[string]Label, len(want))
	for _, item := range want {
		label := item.Label()
		wanted[label.Key] = label
	}
	var change Change
	present := make(map[string]bool, len(have))
	for _, item := range have {
		label := item.Label()
		switch wantedLabel, needed := wanted[label.Key]; {
		case needed && wantedLabel == label && !present[label.Key]:
			present[label.Key] = true
		case needed || !keep(label):
			change.Remove = append(change.Remove, item)
		}
	}
	for _, item := range want {
		if !present[item.Label().Key] {
			change.Add = append(change.Add, item)
		}
	}
	return change
}

// Only returns the items of one type.
func Only[T Item](items []Item) (matching []T) {
	for _, item := range items {
		if typed, ok := item.(T); ok {
			matching = append(matching, typed)
		}
	}
	return matching
}
