package nft

import (
	"cmp"
	"math"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// conditions returns a match for each way to meet a rule's family, protocol and conditions. Lists of addresses and of ports go
// into sets, so a condition has at most four ways however long it is.
func (t translator) conditions(check policy.Check, f *fragment) []match {
	if check.Family != 0 && !slices.Contains(t.families, check.Family) {
		return nil
	}
	all := []match{{family: check.Family}}
	if check.Protocol != 0 {
		all[0].clause = stmt.IsProtocol(check.Protocol)
	}
	for _, test := range check.Conditions {
		ways := t.condition(test, check, f)
		if test.Not {
			ways = t.negated(ways)
		}
		all = both(all, ways)
	}
	return all
}

// condition returns a match for each way to pass a test, before any Not.
func (t translator) condition(test policy.Condition, check policy.Check, f *fragment) (all []match) {
	wanted := group{Needs: test.Needs(check.Needs), Restricts: check.Action != policy.Allow || test.Not}
	switch {
	case test.Protocol != 0 && check.Protocol == 0:
		return []match{{clause: stmt.IsProtocol(test.Protocol)}}
	case test.Protocol != 0:
		// nft could not load a listing that has two tests of the protocol.
		if test.Protocol == check.Protocol {
			return []match{{}}
		}
		return nil
	case test.ICMP != nil:
		clause := stmt.Payload(expr.PayloadBaseTransportHeader, 0, 1).Equals([]byte{test.ICMP.Type})
		if test.ICMP.Code != nil {
			clause = rule(clause, stmt.Payload(expr.PayloadBaseTransportHeader, 1, 1).Equals([]byte{*test.ICMP.Code}))
		}
		return []match{{clause: clause}}
	case test.Ports != nil && check.Protocol != 0 && !policy.HasPorts(check.Protocol):
		return nil // No packet has such a port, and nft 1.0.6 would crash as it lists the test.
	case test.Ports != nil:
		return slices.Concat(portNumbers(test.Ports.Numbers, test.End, f), t.portNames(test.Ports, test.End, wanted, f))
	}
	return t.addresses(test.Peers, test.End, wanted, len(test.Peers), f)
}

// both returns a match for each pair of matches that a packet can meet together.
func both(first, second []match) (all []match) {
	for _, a := range first {
		for _, b := range second {
			if family := cmp.Or(a.family, b.family); cmp.Or(b.family, family) == family {
				all = append(all, match{family, rule(a.clause, b.clause)})
			}
		}
	}
	return all
}

// negated returns a match for each way to meet none of some matches.
func (t translator) negated(matches []match) (all []match) {
	families := []kernel.Family{0}
	if slices.ContainsFunc(matches, func(m match) bool { return m.family != 0 }) {
		families = t.families
	}
	for _, family := range families {
		ways := []match{{family: family}}
		for _, m := range matches {
			if cmp.Or(m.family, family) != family {
				continue
			}
			var failures []match
			for _, clause := range stmt.Failures(m.clause) {
				failures = append(failures, match{clause: clause})
			}
			ways = both(ways, failures)
		}
		all = append(all, ways...)
	}
	return all
}

func portNumbers(ranges []policy.PortRange, end policy.End, f *fragment) []match {
	switch ranges = mergedPorts(ranges); len(ranges) {
	case 0:
		return nil
	case 1:
		return []match{{clause: portOf(end).Between(stmt.Port(ranges[0].First), stmt.Port(ranges[0].Last))}}
	}
	set := named("numbers_" + hashed(ranges))
	f.uses = append(f.uses, &object{name: set.Text, declare: func(change *ruleset.Change) {
		change.AddSets = append(change.AddSets, ruleset.Set{Name: set, Key: []string{nftables.TypeInetService.Name}, Intervals: true})
		for _, r := range ranges {
			element := ruleset.Element{Set: set, Key: ruleset.Key(stmt.Port(r.First))}
			if r.Last < math.MaxUint16 {
				element.End = ruleset.Key(stmt.Port(r.Last + 1))
			}
			change.AddElements = append(change.AddElements, element)
		}
	}})
	return []match{{clause: stmt.MemberOf(set.Text, portOf(end))}}
}

// mergedPorts returns the same ports in order, in ranges that neither overlap nor touch.
func mergedPorts(ranges []policy.PortRange) (all []policy.PortRange) {
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b policy.PortRange) int { return cmp.Compare(a.First, b.First) }) {
		if last := len(all) - 1; last >= 0 && int(r.First) <= int(all[last].Last)+1 {
			all[last].Last = max(all[last].Last, r.Last)
		} else {
			all = append(all, r)
		}
	}
	return all
}

func (t translator) portNames(ports *policy.Ports, end policy.End, wanted group, f *fragment) (all []match) {
	if len(ports.Names) == 0 {
		return nil
	}
	key := func(family kernel.Family) []stmt.Field {
		return []stmt.Field{addressOf(end, family), stmt.Protocol, portOf(end)}
	}
	wanted.Names = ports.Names
	for _, owner := range ports.Owners {
		if owner.Pods != nil {
			wanted.Peers = append(wanted.Peers, owner)
		} else if owner.Sets != nil {
			all = append(all, t.inSets(*owner.Sets, wanted, f, key)...)
		}
	}
	if len(wanted.Peers) > 0 {
		if all = append(all, t.members(wanted, "sockets", f, key)...); wanted.Needs == policy.Maybe {
			all = append(all, t.unidentified(f, end)...)
		}
	}
	return all
}

func socketKey(family kernel.Family) []string {
	return []string{addressType(family).Name, nftables.TypeInetProto.Name, nftables.TypeInetService.Name}
}

func socketElement(set ruleset.Name, at policy.Socket) ruleset.Element {
	return ruleset.Element{Set: set, Key: ruleset.Key(stmt.Concat(at.Address.AsSlice(), []byte{at.Protocol}, stmt.Port(at.Port)))}
}
