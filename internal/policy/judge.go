package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// End names the pod that has an address, or each pod that may have it.
func (c *Cluster) End(addr netip.Addr) agentapi.End {
	var names []string
	for _, one := range c.At(addr).candidates {
		names = append(names, one.String())
	}
	return agentapi.End{Address: addr, Pod: strings.Join(names, " or ")}
}

// Judge says whether the policies allow a connection, and why. ownAddress reports whether an address is this node's.
func (c *Cluster) Judge(flow agentapi.Flow, ownAddress func(netip.Addr) bool) agentapi.Explanation {
	e := agentapi.Explanation{Flow: flow, Egress: c.Ruling(flow, Egress), Ingress: c.Ruling(flow, Ingress)}
	if flow.From.Address == flow.To.Address {
		e.Egress = agentapi.Ruling{Allowed: true, Reason: "a pod can always reach itself"}
		e.Ingress = e.Egress
	} else if c.fromOwnNode(flow, ownAddress) {
		e.Ingress = overrule(e.Ingress, true, "a node can always reach its own pods")
	}
	e.Allowed = e.Egress.Allowed && e.Ingress.Allowed
	return e
}

// overrule returns a ruling that no policy's rule has made.
func overrule(old agentapi.Ruling, allowed bool, reason string) agentapi.Ruling {
	return agentapi.Ruling{Allowed: allowed, Reason: reason, Decider: agentapi.Decider{Isolating: old.Isolating}}
}

func (c *Cluster) fromOwnNode(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	if c.view.network != "" {
		return c.fromGateway(flow)
	}
	server := c.At(flow.To.Address)
	return server.all(func(pod candidate) bool { return slices.Contains(pod.NodeAddresses, flow.From.Address) }) ||
		server.IsPod() && server.Here && ownAddress(flow.From.Address)
}

// Forbids reports whether this node would not let a connection start, even with the DNS answers that have expired. It is called
// for every conntrack entry, so it builds no explanation.
func (c *Cluster) Forbids(flow agentapi.Flow, ownAddress func(netip.Addr) bool) bool {
	denies := func(d Direction) bool {
		own, _ := d.ends(flow)
		h := c.At(own)
		return h.Here && c.decide(c.Selection(h, d).Enforced(), flow, d, started).denied
	}
	return flow.From.Address != flow.To.Address && (denies(Egress) || denies(Ingress) && !c.fromOwnNode(flow, ownAddress))
}

// ends returns the address that a direction's policies select, and its peer's.
func (d Direction) ends(flow agentapi.Flow) (own, other netip.Addr) {
	if d == Egress {
		return flow.From.Address, flow.To.Address
	}
	return flow.To.Address, flow.From.Address
}

// matched is a check of a policy that a connection has met, and how certainly.
type matched struct {
	policy Selected
	Check
	match Match
}

// decision is the outcome of one side's policies.
type decision struct {
	denied bool
	// by is the rule that was final, and passedBy the last one that passed the connection on. Either may be zero.
	by, passedBy matched
	// isolating has the policies of the tier whose default denied the connection.
	isolating Selection
}

func (c *Cluster) decide(selection Selection, flow agentapi.Flow, d Direction, at stage) (result decision) {
	// The kernel has no rules for such a pod, so not even a doubtful Pass denies.
	canDeny, names := selection.CanDeny(d), c.namesOf(flow, d, at)
	for tier, policies := range selection.Tiers() {
		switch first := c.firstMatch(policies, flow, d, names); {
		case first.Action == Allow, first.Action == Deny && canDeny:
			result.denied, result.by = first.Action == Deny, first
			return result
		case first.Action == Pass:
			result.passedBy = first
		case tier.Default == Deny:
			result.denied, result.isolating = true, policies
			return result
		}
	}
	return result
}

func (c *Cluster) firstMatch(policies Selection, flow agentapi.Flow, d Direction, names []string) matched {
	_, other := d.ends(flow)
	peer, server := c.At(other), c.At(flow.To.Address)
	for _, policy := range policies {
		if c.view.network != "" {
			peer, server = c.peerAt(other, policy.Policy), c.peerAt(flow.To.Address, policy.Policy)
		}
		for check := range policy.Checks(d) {
			if check.Action == Log {
				continue
			} else if c.allowance.Spent() {
				return matched{}
			}
			match := min(anyOf(check.Ports, func(port Port) Match { return port.match(flow, server) }), c.matchConditions(check.Rule, flow))
			if match >= check.Needs {
				match = min(match, anyOf(check.Peers, func(p Peer) Match { return max(c.matchPeer(p, other, peer), p.matchNames(names)) }))
			}
			if match >= check.Needs {
				return matched{policy, check, match}
			}
		}
	}
	return matched{}
}

// anyOf returns the best match in a list. An empty list stands for all.
func anyOf[T any](list []T, match func(T) Match) Match {
	best := matchOf(len(list) == 0)
	for i := 0; i < len(list) && best != Yes; i++ {
		best = max(best, match(list[i]))
	}
	return best
}

func (p Port) match(flow agentapi.Flow, server Holder) Match {
	switch {
	case p.Protocol != flow.Protocol || p.Protocol.Number() == 0:
		return No
	case p.Name != "":
		return server.matchPort(NamedPort{p.Name, flow.Protocol, flow.Port})
	}
	return matchOf(p.First == 0 || p.First <= flow.Port && flow.Port <= p.Last)
}

// Ruling explains the decision of one side's policies, and what it would be if those on trial were enforced.
func (c *Cluster) Ruling(flow agentapi.Flow, d Direction) agentapi.Ruling {
	own, _ := d.ends(flow)
	h := c.At(own)
	if !h.IsPod() {
		return agentapi.Ruling{Allowed: true, Reason: c.noPod(own)}
	}
	selection := c.Selection(h, d)
	ruling := c.explain(selection.Enforced(), flow, d)
	if selection.HasTrial() {
		if trial := c.explain(selection, flow, d); trial.Allowed != ruling.Allowed {
			ruling.Trial = &trial
		}
	}
	return ruling
}

func (s Selection) names() (names []string) {
	for _, one := range s {
		names = append(names, one.String())
	}
	return names
}

func (c *Cluster) explain(selection Selection, flow agentapi.Flow, d Direction) agentapi.Ruling {
	if c.allowance.Spent() {
		return agentapi.Ruling{}
	}
	result := c.decide(selection, flow, d, starting)
	ruling := agentapi.Ruling{Allowed: !result.denied}
	for tier, policies := range selection.Tiers() {
		if tier.Default == Deny {
			ruling.Isolating = append(ruling.Isolating, policies.names()...)
		}
	}
	own, other := d.ends(flow)
	switch by := result.by; {
	case len(selection) == 0:
		ruling.Reason = fmt.Sprintf("no policy selects it for %s", d)
	case by.Rule != nil:
		ruling.Policy, ruling.Rule, ruling.RuleName, ruling.Reason = by.policy.String(), by.Number, by.Name, by.describe(d)
		if by.match == Maybe {
			ruling.Reason += fmt.Sprintf(", as it is not certain which pod has %s", other)
		} else if by.policy.Doubtful {
			ruling.Reason += ", as it is not certain that the policy does not select it"
		}
	case !result.denied:
		ruling.Reason = fmt.Sprintf("no %s rule allows or denies it", d)
	case c.At(own).IsPod() && c.At(own).candidates[0].Unknown:
		ruling.Reason = "the API has no such pod, so its labels are not known"
	default:
		ruling.Reason = fmt.Sprintf("no %s rule of %s allows it", d, strings.Join(result.isolating.names(), ", "))
		if len(c.At(own).candidates) > 1 || len(c.At(other).candidates) > 1 {
			ruling.Reason += " for every pod whose status has the address"
		}
	}
	if result.passedBy.Rule != nil {
		ruling.Reason += "; passed on by " + result.passedBy.describe(d)
	}
	if result.denied {
		ruling.Reason += c.doubtAboutNames(selection, flow, d)
	}
	c.allowance.charge(ruling)
	return ruling
}

func (m matched) describe(d Direction) string {
	text := fmt.Sprintf("policy %s, %s rule %d", m.policy, d, m.Number)
	if m.Name != "" {
		text += fmt.Sprintf(" %q", m.Name)
	}
	return text
}
