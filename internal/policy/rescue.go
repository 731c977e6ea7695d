package policy

import (
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// A policy that cannot be read fails closed, where Felix would skip it. On a host endpoint, one typing error could then cut
// off the administrator who must correct it, and the agent that must hear of that. So such a policy denies nothing on the
// ports of HostSettings.Rescue. Other policies still can.

func (s Selected) unreadable() bool { return s.Host != nil && s.Host.Unreadable }

// ForRescue returns the selection as it is for the rescue ports at a stage, or nil if that is no different.
func (s Selection) ForRescue(stage Stage, d Direction) (lenient Selection) {
	if stage == Forwarded || !slices.ContainsFunc(s, Selected.unreadable) {
		return nil
	}
	for _, policies := range s.Tiers() {
		alone := !slices.ContainsFunc(policies, func(one Selected) bool { return !one.unreadable() })
		for _, one := range policies {
			if one.unreadable() {
				one.Policy = one.withoutDenials(d)
			}
			if alone {
				one.Tier.Default = Pass
			}
			lenient = append(lenient, one)
		}
	}
	return lenient
}

// withoutDenials returns a copy in which a direction's Deny rules match nothing. The other rules keep their numbers.
func (p *Policy) withoutDenials(d Direction) *Policy {
	lenient, rules := *p, slices.Clone(p.Rules[d])
	for i := range rules {
		if rules[i].Action == Deny {
			rules[i] = Rule{Action: Allow, Peers: []Peer{{}}}
		}
	}
	lenient.Rules = map[Direction][]Rule{d: rules}
	return &lenient
}

// PortLists has some of a node's ports by the direction of their connections.
type PortLists map[Direction][]FailsafePort

// has reports whether a packet is to one of the ports. Before conntrack, their replies count too.
func (all PortLists) has(stage Stage, d Direction, flow agentapi.Flow) bool {
	_, peer := d.ends(flow)
	listed := func(list Direction, number uint16) bool {
		return slices.ContainsFunc(all[list], func(port FailsafePort) bool {
			return port.Protocol == flow.Protocol && port.Number == number && (!port.Peers.IsValid() || port.Peers.Contains(peer))
		})
	}
	return listed(d, flow.Port) || stage == Untracked && listed(d.Opposite(), flow.SourcePort)
}
