package model

import (
	"slices"
	"strings"
)

// Names that the firewall looks for in iptables, in either back end.
const (
	// OwnPrefix begins the name of each chain of Cleat's.
	OwnPrefix = "CLEAT-"
	// AcceptChain lets containers' traffic through FORWARD.
	AcceptChain = OwnPrefix + "FORWARD"
	// GuestChain is the part of AcceptChain for containers whose NAT is in another back end.
	GuestChain = OwnPrefix + "GUESTS"
	// DenyChain comes first in FORWARD, and leads to the administrator's chains.
	DenyChain = OwnPrefix + "DENY"
	// AdminChain is where administrators put their own rules for containers.
	AdminChain = "CNI-ADMIN"
)

// Table is anybody's table, in as much detail as telling where packets stop needs.
type Table map[string]*Chain

// Chain is a chain of a Table.
type Chain struct {
	PolicyDrop bool
	// Rules is a function since a host can have very many, and few matter.
	Rules func() []Rule
}

// Rule is a rule of a Chain.
type Rule struct {
	Conditional bool
	// Verdict is Drop, Accept, Return, the name of a chain, or empty.
	Verdict string
	// Goto says that a packet does not come back here from the Verdict's chain.
	Goto bool
}

// The verdicts, as iptables spells them. A reject counts as Drop.
const (
	Drop   = "DROP"
	Accept = "ACCEPT"
	Return = "RETURN"
)

// Fixed returns rules that were read already, for a Chain.
func Fixed(rules []Rule) func() []Rule { return func() []Rule { return rules } }

// Rules returns the rules of a chain, which may be missing.
func (t Table) Rules(name string) []Rule {
	if chain := t[name]; chain != nil {
		return chain.Rules()
	}
	return nil
}

// CatchAll finds where a base chain drops whatever no rule has matched: at the
// index of a rule, or, for the policy, after the last. A denial with conditions,
// or in a chain kept for the administrator, is meant, and does not count.
func (t Table) CatchAll(name string) (index int, drops bool) {
	index, verdict := t.fallThrough([]string{name})
	return index, verdict == Drop || verdict == Return && t[name] != nil && t[name].PolicyDrop
}

func (t Table) fallThrough(stack []string) (index int, verdict string) {
	rules := t.Rules(stack[len(stack)-1])
	for i, rule := range rules {
		switch target := rule.Verdict; {
		case rule.Conditional:
			continue
		case target == AdminChain, target == "DOCKER-USER", Own(target), slices.Contains(stack, target):
		case target == Drop, target == Accept, target == Return:
			return i, target
		default:
			if _, verdict := t.fallThrough(append(stack, target)); verdict != Return {
				return i, verdict
			}
		}
		if rule.Goto {
			return i, Return
		}
	}
	return len(rules), Return
}

// Own reports whether an iptables chain is Cleat's.
func Own(chain string) bool { return strings.HasPrefix(chain, OwnPrefix) }

// ForeignRules counts the rules that are not Cleat's.
func (t Table) ForeignRules() (count int) {
	for name, chain := range t {
		if Own(name) {
			continue
		}
		for _, rule := range chain.Rules() {
			if !Own(rule.Verdict) {
				count++
			}
		}
	}
	return count
}
