package model

import (
	"slices"
	"strings"
	"syscall"
)

// Names that the firewall looks for in iptables, in either back end.
const (
	// OwnPrefix begins the name of each chain of Cleat's.
	OwnPrefix = "CLEAT-"
	// AcceptChain lets containers' traffic through FORWARD.
	AcceptChain = OwnPrefix + "FORWARD"
	// OtherBackendChain is the part of AcceptChain for containers whose NAT is in another back end.
	OtherBackendChain = OwnPrefix + "GUESTS"
	// DenyChain comes first in FORWARD, and leads to the administrator's chains.
	DenyChain = OwnPrefix + "DENY"
	// UplinksChain marks connections by their uplink in nat, and their packets in mangle.
	UplinksChain = OwnPrefix + "UPLINKS"
	// AdminChain is where administrators put their own rules for containers.
	AdminChain = "CNI-ADMIN"
	// FelixPrefix begins the name of each chain of Calico's Felix, and kubePrefix those of the kubelet and kube-proxy.
	FelixPrefix, kubePrefix = "cali-", "KUBE-"
)

// OpeningPrefix begins the name of each chain and set of Cleat's in another program's nftables table.
const OpeningPrefix = "CLEAT_"

// Table is any program's table, in just enough detail to tell where packets are dropped.
type Table map[string]*Chain

// Chain is a chain of a Table.
type Chain struct {
	PolicyDrop bool
	// Priority is that of a base chain in nftables.
	Priority int32
	// Uses counts a chain's rules and the jumps to it. The output of iptables-save does not tell.
	Uses int
	// Rules reads the rules on demand, since a host can have very many chains, and few of them matter.
	Rules func() []Rule
	// Scopes has one for each rule. It is nil for the output of iptables-save.
	Scopes func() []Scope
	// Selectors has one for each rule, and costs more to read. It is nil where Scopes is, and in iptables-legacy outside filter.
	Selectors func() []Selector
	// Markings has one for each rule. It is nil for the output of iptables-save.
	Markings func() []Marking
	// MayMark is set for a base chain that is not for NAT, and BeforeRouting if its hook comes before the routing decision.
	MayMark, BeforeRouting bool
}

// Rule is a rule of a Chain.
type Rule struct {
	Conditional bool
	// Verdict is Drop, Accept, Return, the name of a chain, or empty.
	Verdict string
	// Goto says that a packet does not come back here from the Verdict's chain.
	Goto bool
	// Rejects is set if it rejects, and asks nothing of a packet but its protocol.
	Rejects Protocols

	// The rest is known only of a rule in nftables.
	Handle  uint64
	Comment string
	// Native says that iptables cannot have written it.
	Native bool
	// OnlyLogs says that it logs any packet, perhaps at a limited rate, and does nothing else.
	OnlyLogs bool
}

// Protocols is what a rule rejects whatever the addresses, ports and links.
type Protocols uint8

// A rule that names no protocol, but only IPv4 or a rate, counts for RejectsTCP. ICMP counts as UDP.
const (
	RejectsTCP Protocols = iota + 1
	RejectsUDP
	RejectsIPv6
)

// Rejecting returns the Protocols of a rule that rejects the IP protocol of that number.
func Rejecting(protocol uint8) Protocols {
	switch protocol {
	case syscall.IPPROTO_TCP:
		return RejectsTCP
	case syscall.IPPROTO_UDP, syscall.IPPROTO_ICMP, syscall.IPPROTO_ICMPV6:
		return RejectsUDP
	}
	return 0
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

// CatchAll finds where a base chain drops whatever no rule has matched: at the index of a rule, or, for the policy, after the
// last. A denial with conditions, in a chain kept for the administrator or in Felix's, is deliberate, and is no catch-all.
func (t Table) CatchAll(name string) (index int, drops bool) {
	index, verdict := t.fallThrough([]string{name})
	drops = verdict == Drop || verdict == Return && t[name] != nil && t[name].PolicyDrop
	// A drop in another chain may have denials before it, which an earlier index would skip.
	if rules := t.Rules(name); drops && (index == len(rules) || t[rules[index].Verdict] == nil) {
		index = t.firstRejection(rules[:index])
	}
	return index, drops
}

// firstRejection finds the rules at the end that only choose how the rest is refused: TCP with a reset, and UDP with ICMP.
// A rejection of UDP or IPv6 alone is a denial. It returns the number of rules if there are none.
func (t Table) firstRejection(rules []Rule) int {
	first := len(rules)
	for i, rule := range slices.Backward(rules) {
		switch target := rule.Verdict; {
		case rule.Rejects == RejectsTCP, rule.Rejects == RejectsUDP && first < len(rules):
			first = i
		case rule.Rejects == RejectsIPv6 && first == len(rules), rule.Rejects == RejectsUDP, Ours(target):
		case target == Drop, target == Accept, target == Return, t[target] != nil:
			return first
		}
	}
	return first
}

// mostRules bounds the chains that are read in passing. A longer one, such as a list of banned addresses, would make every call slow.
const mostRules = 256

// IsLong reports whether a chain is too long to read in passing.
func (c *Chain) IsLong() bool { return c.Uses > mostRules }

// Native reports whether a filter table is kept with nft, though it has the names that iptables uses.
func (t Table) Native() bool {
	return slices.ContainsFunc([]string{"FORWARD", "INPUT", "OUTPUT"}, func(name string) bool {
		if t[name] == nil || name != "FORWARD" && t[name].Uses > mostRules {
			return false
		}
		return t[name].Priority != 0 ||
			slices.ContainsFunc(t.Rules(name), func(rule Rule) bool { return rule.Native && !Ours(rule.Verdict) })
	})
}

func (t Table) fallThrough(stack []string) (index int, verdict string) {
	rules := t.Rules(stack[len(stack)-1])
	for i, rule := range rules {
		switch target := rule.Verdict; {
		case rule.Conditional:
			continue
		case target == AdminChain, target == "DOCKER-USER", Ours(target), isFelixChain(target), slices.Contains(stack, target):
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

// Opens reports whether a chain or set in another program's nftables table is Cleat's.
func Opens(name string) bool { return strings.HasPrefix(name, OpeningPrefix) }

// Ours reports whether a chain of either kind is Cleat's.
func Ours(chain string) bool { return Own(chain) || Opens(chain) }

// ForeignRules counts the rules that are not Cleat's.
func (t Table) ForeignRules() (count int) {
	for name, chain := range t {
		if Ours(name) {
			continue
		}
		for _, rule := range chain.Rules() {
			if !Ours(rule.Verdict) {
				count++
			}
		}
	}
	return count
}
