package model

import (
	"slices"
)

// Path says where Cleat's accept belongs on the way from a base chain to its final drop, so that every denial comes first.
type Path struct {
	// Chain is the last chain on that way to which no other rule jumps. The accept goes before its CatchAll, unless there is
	// a Gate.
	Chain string
	// Gate is a later chain that has denials, and that a denial or the host's input may send packets to as well.
	// The accept is before its CatchAll, and only for packets that were marked before Chain's.
	Gate string
	// Nested says that there are denials beyond the base chain.
	Nested bool
}

// Path follows a packet that no rule matches.
func (t Table) Path(base string) Path {
	path, way := Path{Chain: base}, []string{base}
	_, drops := t.CatchAll(base)
	// marked are the rules that a packet passes between Chain and the last of way.
	var marked []Rule
	for {
		name := way[len(way)-1]
		index, _ := t.CatchAll(name)
		rules := t.Rules(name)
		if drops && name != base && slices.ContainsFunc(rules[:index], t.mayDeny) {
			if path.Nested = true; name != path.Chain {
				path.Gate = name
			}
		}
		if name != path.Chain {
			marked = append(marked, rules[:index]...)
		}
		if index == len(rules) {
			return path
		}
		next := rules[index].Verdict
		// The mark could not tell a denial that leads to the next chain from the way there.
		if t[next] == nil || Ours(next) || slices.Contains(way, next) || t.leadTo(marked, next, map[string]bool{}) {
			return path
		}
		if way = append(way, next); name == path.Chain && t[next].Uses == len(t.Rules(next))+1 {
			path.Chain = next
		}
	}
}

func (t Table) mayDeny(rule Rule) bool {
	return rule.Verdict == Drop || t[rule.Verdict] != nil && !Ours(rule.Verdict)
}

func (t Table) leadTo(rules []Rule, chain string, seen map[string]bool) bool {
	return slices.ContainsFunc(rules, func(rule Rule) bool {
		if rule.Verdict == chain || seen[rule.Verdict] || Ours(rule.Verdict) {
			return rule.Verdict == chain
		}
		seen[rule.Verdict] = true
		return t.leadTo(t.Rules(rule.Verdict), chain, seen)
	})
}

// HasOtherJumps reports whether a chain that is not among known leads to one of Cleat's. It reads no such chain.
func (t Table) HasOtherJumps(known []string, own func(chain string) bool) bool {
	jumps := 0
	for name, chain := range t {
		if !own(name) && !slices.Contains(known, name) {
			continue
		}
		rules := chain.Rules()
		if own(name) {
			jumps += chain.Uses - len(rules)
		}
		for _, rule := range rules {
			if own(rule.Verdict) {
				jumps--
			}
		}
	}
	return jumps > 0
}

// Shape is how containers' traffic is let through a table.
type Shape struct {
	// Paths has the base chains that need an accept.
	Paths map[string]Path
	Confinement
}

// MarkMatch matches a packet mark whose bits under Mask are Value, or are not.
type MarkMatch struct {
	Value, Mask uint32
	Negated     bool
}

// GateMark is what a container's packet has in its mark between a Path's Chain and its Gate. It is set
// only where all bits of Mask are clear, so clearing them again gives other programs their mark back.
type GateMark struct {
	Value, Mask uint32
	// Free selects the packets that get it, and Set those that have it.
	Free, Set []MarkMatch
}

// No single bit would do: mwan3, NetBird and an uplink's mark all have bit 12, and Calico and Cilium use the upper half.
// No uplink's mark looks like the low value. The high one is for packets with a low bit in use, and fits beside Mullvad's mark.
const (
	lowGate, lowGateMask   = 0x1080, 0x10ff
	highGate, highGateMask = 0x92000000, 0x92800000
)

// GateMarks are alternatives. A packet gets at most one, in whatever order and however often they are tried.
var GateMarks = []GateMark{
	{
		Value: lowGate, Mask: lowGateMask,
		Free: []MarkMatch{{0, lowGateMask, false}},
		Set:  []MarkMatch{{lowGate, lowGateMask, false}},
	},
	{
		Value: highGate, Mask: highGateMask,
		Free: []MarkMatch{{0, highGateMask, false}, {0, lowGateMask, true}, {lowGate, lowGateMask, true}},
		Set:  []MarkMatch{{highGate, highGateMask, false}, {0, lowGateMask, true}},
	},
}
