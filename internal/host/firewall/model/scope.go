package model

import (
	"encoding/binary"
	"slices"
)

// Scope is what a rule asks of a packet, if it matches new connections whatever their destination and protocol.
// It is zero for any other rule.
type Scope struct {
	Wide bool
	// In and Out are links, and empty for any. A name that ends in * stands for all that begin so.
	In, Out []string
	// ExceptOut says that the rule matches every outgoing link except those in Out.
	ExceptOut bool
	// Source says that only some sources or incoming links match.
	Source bool
	// Mapped says that a verdict map accepts by those links.
	Mapped bool
	// Mark is set if only some values of the packet's or the connection's mark match.
	Mark *MarkMatch
	// ExceptTo says that a few destinations do not match, such as the host's own addresses or a LAN.
	ExceptTo bool
	// Denies says that the rule drops those packets. Table.Scopes sets it.
	Denies bool
}

// Confinement keeps containers to the links that a VPN's kill switch lets forwarded traffic out by.
type Confinement struct {
	Confined bool
	// Tunnels are named as in a Scope.
	Tunnels []string
}

// With returns the confinement by either of two kill switches. It allows the tunnels of both.
func (c Confinement) With(other Confinement) Confinement {
	if !other.Confined {
		return c
	}
	tunnels := slices.Concat(c.Tunnels, other.Tunnels)
	slices.Sort(tunnels)
	return Confinement{Confined: true, Tunnels: slices.Compact(tunnels)}
}

// NewState is the bit of new connections, in nftables and in iptables' matches.
const NewState = 1 << 3

// Narrow adds one of iptables' matches, in the kernel's encoding. It clears Wide if a Scope cannot describe the match.
func (p *Scope) Narrow(match string, info []byte) {
	switch {
	case (match == "mark" || match == "connmark") && len(info) >= 9 && p.Mark == nil:
		// struct xt_mark_mtinfo1 and xt_connmark_mtinfo1 have the value, the mask and a flag that inverts.
		p.Mark = &MarkMatch{Value: binary.NativeEndian.Uint32(info),
			Mask: binary.NativeEndian.Uint32(info[4:]), Negated: info[8] != 0}
	case match == "addrtype" && len(info) >= 8:
		// struct xt_addrtype_info_v1 has the source's types, the destination's, and flags.
		const invertsDestination = 2
		p.ExceptTo = true
		p.Wide = p.Wide && binary.NativeEndian.Uint16(info) == 0 && binary.NativeEndian.Uint32(info[4:]) == invertsDestination
	default:
		p.Wide = p.Wide && admitsNew(match, info)
	}
}

// admitsNew reports whether a match lets every new connection by.
func admitsNew(match string, info []byte) bool {
	// These are of struct xt_conntrack_mtinfo3.
	const flags, inverted, states, onlyState = 146, 148, 150, 1
	switch {
	case match == "state" && len(info) >= 4:
		return binary.NativeEndian.Uint32(info)&NewState != 0
	case match == "conntrack" && len(info) >= states+2:
		const alias = 1 << 13 // XT_CONNTRACK_STATE_ALIAS says that the user wrote -m state.
		number := func(at int) uint16 { return binary.NativeEndian.Uint16(info[at:]) }
		return number(flags)&^alias == onlyState && (number(states)&NewState != 0) != (number(inverted)&onlyState != 0)
	}
	return match == "comment"
}

// mostChains bounds the cost beside chains that multiply with Services or pods.
const mostChains = 64

// tailscaleChain accepts what leaves by Tailscale's link on any host, and is no kill switch.
const tailscaleChain = "ts-forward"

// Scopes returns the ways by which a base chain, and those that it leads to, let new connections pass.
// The wide denials before the chain's catch-all are among them, in the order in which a packet meets them.
func (t Table) Scopes(base string) (all []Scope) {
	seen := []string{tailscaleChain}
	var walk func(name string, outer Scope)
	walk = func(name string, outer Scope) {
		chain := t[name]
		if chain == nil || chain.Scopes == nil || Ours(name) || slices.Contains(seen, name) ||
			len(seen) > mostChains || name != base && chain.Uses > mostRules {
			return
		}
		seen = append(seen, name)
		end, _ := t.CatchAll(name)
		rules, scopes := chain.Rules(), chain.Scopes()
		for i, rule := range rules[:min(end+1, len(rules))] {
			scope := scopes[i]
			if !scope.Wide || Ours(rule.Verdict) {
				continue
			}
			if scope.Source = scope.Source || outer.Source; len(scope.In) == 0 {
				scope.In = outer.In
			}
			switch target := rule.Verdict; {
			case target == Drop && rule.Conditional:
				scope.Denies = true
				all = append(all, scope)
			case scope.ExceptTo:
			case target == Accept, scope.Mapped, target == Return && name != base && len(scope.Out) > 0:
				all = append(all, scope)
			case t[target] == nil:
			case len(scope.Out) > 0:
				if t[target].Uses <= mostRules && t.accepts(target) {
					all = append(all, scope)
				}
			case !rule.Conditional || scope.Source && scope.Mark == nil:
				walk(target, scope)
			}
		}
	}
	walk(base, Scope{})
	return all
}

func (t Table) accepts(name string) bool {
	_, verdict := t.fallThrough([]string{name})
	return verdict == Accept
}
