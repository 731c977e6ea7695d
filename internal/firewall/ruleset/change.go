// Package ruleset writes NetworkPolicy's nftables tables, and keeps a journal from which they
// can be put back with no agent. It knows nothing of what the rules mean.
package ruleset

import (
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
)

// Name is that of a chain or a set.
type Name struct {
	// Bridge says which of the two tables has it.
	Bridge bool
	Text   string
}

// Chain is a chain and its rules.
type Chain struct {
	Name
	// Hook is nil for a chain that is only jumped to.
	Hook     *nftables.ChainHook
	Priority nftables.ChainPriority
	Comment  string
	Rules    []stmt.Clause
}

// Set is a set, or a map to verdicts.
type Set struct {
	Name
	Key      []nftables.SetDatatype
	Verdicts bool
}

// Element is a set's.
type Element struct {
	Set Name
	Key string
	// Chain is where a map sends the packet.
	Chain string
}

// Change is one transaction, in the order of its making.
type Change struct {
	// Replace says that it is the whole, and takes the place of whatever the tables have.
	Replace        bool
	AddSets        []Set
	AddChains      []Chain
	EmptySets      []Name
	RemoveElements []Element
	AddElements    []Element
	RemoveChains   []Name
	RemoveSets     []Name
	// Narrows says that something may be denied now that was allowed.
	Narrows bool
}

// Swap adds what turns some elements into others.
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
	return len(c.AddSets)+len(c.AddChains)+len(c.EmptySets)+len(c.RemoveElements)+len(c.AddElements)+len(c.RemoveChains)+len(c.RemoveSets) == 0
}
