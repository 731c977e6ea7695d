// Package ruleset writes NetworkPolicy's nftables tables, and keeps a journal from which they
// can be put back with no agent. It knows nothing of what the rules mean.
package ruleset

import (
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// Name identifies a chain or a set.
type Name struct {
	// Bridge says which of the two tables has it.
	Bridge bool   `json:"bridge,omitempty"`
	Text   string `json:"name"`
}

// Chain is a chain and its rules.
type Chain struct {
	Name
	// Hook is nil for a chain that is only jumped to.
	Hook     *nftables.ChainHook    `json:"hook,omitempty"`
	Priority nftables.ChainPriority `json:"priority,omitempty"`
	Comment  string                 `json:"comment,omitempty"`
	Rules    Rules                  `json:"rules,omitempty"`
}

// Rules are the rules of a chain, in order.
type Rules []stmt.Clause

// Set is a set, or a map to verdicts.
type Set struct {
	Name
	// Key has the types of the key's fields, as nft names them.
	Key       []string `json:"key"`
	Verdicts  bool     `json:"verdicts,omitempty"`
	Intervals bool     `json:"intervals,omitempty"`
	// Timeout, if set, is how long an element lasts. Such elements outlast a whole load.
	Timeout time.Duration `json:"timeout,omitempty"`
}

// Key is an element's key, in the kernel's encoding.
type Key string

// Element is a member of a set.
type Element struct {
	Set Name `json:"set"`
	Key Key  `json:"key"`
	// End is the key that follows an interval, unless that reaches the last key.
	End Key `json:"end,omitempty"`
	// Chain is where a map sends the packet.
	Chain string `json:"chain,omitempty"`
}

// Change is one transaction. Its fields are in the order in which they are applied.
type Change struct {
	// Replace says that the change is a complete ruleset, which replaces whatever the tables have.
	Replace        bool      `json:"-"`
	AddSets        []Set     `json:"addSets,omitempty"`
	AddChains      []Chain   `json:"addChains,omitempty"`
	EmptySets      []Name    `json:"emptySets,omitempty"`
	RemoveElements []Element `json:"removeElements,omitempty"`
	AddElements    []Element `json:"addElements,omitempty"`
	RemoveChains   []Name    `json:"removeChains,omitempty"`
	RemoveSets     []Name    `json:"removeSets,omitempty"`
	// Learned is added with AddElements, and left out of the journal. Its sets have a Timeout, and their elements come and go
	// with no transaction.
	Learned []Element `json:"-"`
	// Narrows says that something may be denied now that was allowed.
	Narrows bool `json:"-"`
}

// Swap adds the removals and additions that turn the old elements into the new ones.
func (c *Change) Swap(old, now []Element) {
	if slices.Equal(old, now) {
		return
	}
	for _, element := range old {
		if !slices.Contains(now, element) {
			c.RemoveElements = append(c.RemoveElements, element)
		}
	}
	for _, element := range now {
		if !slices.Contains(old, element) {
			c.AddElements = append(c.AddElements, element)
		}
	}
}

// Empty reports whether there is nothing to write.
func (c Change) Empty() bool {
	return len(c.AddSets)+len(c.AddChains)+len(c.EmptySets)+len(c.RemoveElements)+len(c.AddElements)+
		len(c.Learned)+len(c.RemoveChains)+len(c.RemoveSets) == 0
}
