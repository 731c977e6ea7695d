package model

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"syscall"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// PortRange has the ports from First to Last. The zero value stands for any port.
type PortRange struct{ First, Last uint16 }

// HasEphemeral reports whether a range of source ports has all those that Linux gives to clients by default.
func (r PortRange) HasEphemeral() bool { return r.First <= 32768 && r.Last >= 60999 }

// Selector is what a rule asks of a new connection. An empty list matches anything.
type Selector struct {
	// Scope has the rule's other matches. Unless it is Wide, the rule asks for something that is not known here, such as a user.
	Scope
	// Family is zero if the rule matches both.
	Family          kernel.Family
	From, To, NotTo []netip.Prefix
	Protocols       []uint8
	// Ports are the destination's.
	Ports []PortRange
}

// Narrow adds one of iptables' matches, in the kernel's encoding.
func (s *Selector) Narrow(match string, info []byte) {
	number := func(at int) uint16 { return binary.NativeEndian.Uint16(info[at:]) }
	switch {
	case (match == "tcp" || match == "udp") && len(info) >= 12:
		// struct xt_tcp and xt_udp have a range of source ports, one of destination ports, and then options and flags.
		s.Wide = s.Wide && PortRange{number(0), number(2)}.HasEphemeral() && slices.Max(info[8:12]) == 0
		s.Ports = []PortRange{{number(4), number(6)}}
	case match == "multiport" && len(info) >= 48:
		// struct xt_multiport_v1 has the side, a count, 15 ports, a flag for each that starts a range, and one that inverts.
		const destination, ports, startsRange, inverts = 1, 2, 32, 47
		s.Wide, s.Ports = s.Wide && info[0] == destination && info[inverts] == 0, nil
		for i := 0; i < min(int(info[1]), 15); i++ {
			first := number(ports + 2*i)
			if info[startsRange+i] != 0 {
				i++
			}
			s.Ports = append(s.Ports, PortRange{first, number(ports + 2*i)})
		}
	default:
		s.Scope.Narrow(match, info)
	}
}

// Exception is some traffic that a kill switch decides on before its last drop. A field's zero value matches anything.
type Exception struct {
	From, To netip.Prefix
	// Out is named as in a Scope.
	Out      string
	Protocol uint8
	Ports    PortRange
	// Denies says that the traffic is dropped, whatever a later Exception allows.
	Denies bool
}

// AllowsWeb reports whether it lets every program open HTTPS connections to any address.
func (e Exception) AllowsWeb() bool {
	const https = 443
	return !e.Denies && !e.From.IsValid() && !e.To.IsValid() && (e.Protocol == 0 || e.Protocol == syscall.IPPROTO_TCP) &&
		(e.Ports == PortRange{} || e.Ports.First <= https && https <= e.Ports.Last)
}

// KillSwitch is Cleat's copy, for masqueraded containers, of a kill switch that filters only the host's own traffic.
// Containers may reply, and reach each other. Anything else that they send is decided by the first Exception that matches, or
// else dropped. The zero value copies nothing.
type KillSwitch []Exception

// NewKillSwitch allows the tunnels, and then applies the host's exceptions.
func NewKillSwitch(family kernel.Family, tunnels []string, exceptions []Exception) KillSwitch {
	// The host routes none of these, but br_netfilter shows them to the forward hook.
	onLink := netip.MustParsePrefix(kernel.Pick(family, "255.255.255.255/32", "fe80::/10"))
	all := KillSwitch{{To: family.Multicast()}, {To: onLink}}
	for _, tunnel := range tunnels {
		all = append(all, Exception{Out: tunnel})
	}
	for _, exception := range exceptions {
		if !slices.Contains(all, exception) {
			all = append(all, exception)
		}
	}
	return all
}

// exceptions returns every combination of a selector's lists, for one family.
func (s Selector) exceptions(family kernel.Family, denies bool) []Exception {
	all := []Exception{{Denies: denies}}
	// A prefix of no bits is spelt as no prefix, so that equal exceptions compare equal.
	unlessAll := func(prefix netip.Prefix) (narrow netip.Prefix) {
		if prefix.Bits() > 0 {
			narrow = prefix.Masked()
		}
		return narrow
	}
	all = combine(all, s.From, func(e *Exception, from netip.Prefix) { e.From = unlessAll(from) })
	all = combine(all, s.To, func(e *Exception, to netip.Prefix) { e.To = unlessAll(to) })
	all = combine(all, s.Protocols, func(e *Exception, protocol uint8) { e.Protocol = protocol })
	all = combine(all, s.Ports, func(e *Exception, ports PortRange) { e.Ports = ports })
	if !s.ExceptOut {
		all = combine(all, s.Out, func(e *Exception, out string) { e.Out = out })
	}
	return slices.DeleteFunc(all, func(e Exception) bool {
		foreign := func(prefix netip.Prefix) bool { return prefix.IsValid() && kernel.FamilyOf(prefix.Addr()) != family }
		hasPorts := e.Protocol == syscall.IPPROTO_TCP || e.Protocol == syscall.IPPROTO_UDP
		// A link that is gone has an empty name, which must not come to mean any link.
		gone := e.Out == "" && len(s.Out) > 0 && !s.ExceptOut
		return foreign(e.From) || foreign(e.To) || e.Ports != PortRange{} && !hasPorts || e.Out == "lo" || gone
	})
}

func combine[T any](all []Exception, values []T, set func(*Exception, T)) (combined []Exception) {
	if len(values) == 0 {
		return all
	}
	for _, exception := range all {
		for _, value := range values {
			set(&exception, value)
			combined = append(combined, exception)
		}
	}
	return combined
}

// OutputFilter is what an output chain does with one family's new connections, whichever program opens them.
type OutputFilter struct {
	// Exceptions are in the chain's order. Rules that select by anything else, such as a mark or a user, are left out.
	Exceptions []Exception
	// Denials are the rules, or the policy, that drop all the rest, or all the rest on some links.
	Denials []Scope
}

// OutputFilter follows a base chain, and those that it leads to.
func (t Table) OutputFilter(base string, family kernel.Family) OutputFilter {
	w := outputWalk{table: t, family: family}
	if verdict := w.follow(base); verdict == Return && t[base].PolicyDrop {
		w.Denials = append(w.Denials, Scope{})
	}
	return w.OutputFilter
}

type outputWalk struct {
	OutputFilter
	table  Table
	family kernel.Family
	seen   []string
}

// follow returns the chain's verdict for a connection that no exception matches.
func (w *outputWalk) follow(name string) string {
	chain := w.table[name]
	if chain == nil || chain.Selectors == nil || Ours(name) || slices.Contains(w.seen, name) || len(w.seen) > mostChains {
		return Return
	}
	w.seen = append(w.seen, name)
	start, returning := len(w.Exceptions), map[Exception]bool{}
	verdict := w.followRules(chain, returning)
	// A return is an exception only if it saves a packet from a drop in the same chain.
	if verdict != Drop && name != w.seen[0] || chain.PolicyDrop {
		own := slices.DeleteFunc(w.Exceptions[start:], func(e Exception) bool { return returning[e] })
		w.Exceptions = w.Exceptions[:start+len(own)]
	}
	return verdict
}

func (w *outputWalk) followRules(chain *Chain, returning map[Exception]bool) string {
	selectors := chain.Selectors()
	for i, rule := range chain.Rules() {
		s, target := selectors[i], rule.Verdict
		if !s.Wide || s.Source || s.Family != 0 && s.Family != w.family || s.Mark != nil && (target != Drop || !s.Mark.Negated) {
			continue
		}
		narrow := len(s.From)+len(s.To)+len(s.Protocols)+len(s.Ports) > 0
		switch always := !narrow && len(s.Out) == 0; {
		case target == Drop && !narrow:
			if w.deny(s); always || s.ExceptOut {
				return Drop
			}
		case target == Drop:
			w.Exceptions = append(w.Exceptions, s.exceptions(w.family, true)...)
		case s.ExceptOut || s.ExceptTo || len(s.NotTo) > 0:
		case always && (target == Accept || target == Return):
			return target
		case always && w.table[target] != nil:
			if verdict := w.follow(target); verdict != Return || rule.Goto {
				return verdict
			}
		case !always && (target == Accept || target == Return || s.Mapped || w.table[target] != nil && w.table.accepts(target)):
			for _, exception := range s.exceptions(w.family, false) {
				w.Exceptions, returning[exception] = append(w.Exceptions, exception), target == Return
			}
		}
	}
	return Return
}

// deny adds a rule that drops whatever its negated matches do not spare.
func (w *outputWalk) deny(s Selector) {
	w.Denials = append(w.Denials, s.Scope)
	if len(s.NotTo) > 0 {
		w.Exceptions = append(w.Exceptions, Selector{To: s.NotTo}.exceptions(w.family, false)...)
	}
	if len(s.Out) > 0 {
		w.Exceptions = append(w.Exceptions, Selector{Scope: Scope{Out: s.Out}}.exceptions(w.family, !s.ExceptOut)...)
	}
}
