package peering

import (
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// terms translates a BGPFilter's rules for sessions of one family and type. A rule that cannot be honoured errs on the side of
// rejecting: it is left out if it accepts, and otherwise rejects without the conditions that are in doubt.
func (p *planner) terms(rules []Rule, family kernel.Family, peerType string) (terms []Term) {
	for _, rule := range rules {
		if rule.Action == Accept && len(rule.faults()) > 0 || isOneOf(rule.PeerType, peerTypes...) && rule.PeerType != "" && rule.PeerType != peerType {
			continue
		}
		term := rule.term()
		if len(term.Ranges) > 0 && kernel.FamilyOf(rule.CIDR.Addr()) != family {
			if !term.Outside {
				continue
			}
			term.Ranges, term.Outside = nil, false
		}
		if rule.Interface == "" {
			terms = append(terms, term)
		} else {
			terms = append(terms, p.byLink(rule, term, family)...)
		}
	}
	return terms
}

// term translates all but the rule's interface and peer type.
func (r Rule) term() Term {
	term := Term{ASPathPrefix: r.ASPathPrefix, Action: Reject}
	if r.CIDR.IsValid() && slices.Contains(operators, r.MatchOperator) {
		lengths := Range{r.CIDR.Prefix, max(r.CIDR.Bits(), r.PrefixLength.Min), r.CIDR.Addr().BitLen()}
		if r.MatchOperator == "Equal" || r.MatchOperator == "NotEqual" {
			lengths.Max = r.CIDR.Bits()
		} else if r.PrefixLength.Max != nil {
			lengths.Max = max(0, min(lengths.Max, *r.PrefixLength.Max))
		}
		term.Ranges, term.Outside = []Range{lengths}, r.MatchOperator == "NotEqual" || r.MatchOperator == "NotIn"
	}
	if r.Source == "RemotePeers" {
		term.Source = Learned
	}
	if len(r.Communities.Values) == 1 {
		term.Community = r.Communities.Values[0]
	}
	if r.Priority != 0 {
		term.LocalPref = localPref(r.Priority)
	}
	if r.Action != Accept {
		return term
	}
	term.Action = Accept
	for _, operation := range r.Operations {
		if community := operation.AddCommunity.Value; community != "" && !slices.Contains(term.AddCommunities, community) {
			term.AddCommunities = append(term.AddCommunities, community)
		}
		if priority := operation.SetPriority.Value; priority != 0 {
			term.SetLocalPref = localPref(priority)
		}
		term.Prepend = slices.Concat(operation.PrependASPath.Prefix, term.Prepend)
	}
	return term
}

// mayMatch reports whether a route of the host's meets the conditions that do not depend on the session.
func (r Rule) mayMatch(route HostRoute) bool {
	term := r.term()
	return term.Source != Learned && (r.Interface == "" || matchesLink(r.Interface, route.Link)) &&
		(term.Ranges == nil || term.Ranges[0].Holds(route.Prefix) != term.Outside)
}

// byLink returns the terms of a rule that names an interface: one for the originated routes that leave by a matching link,
// and one for the learned routes whose next hop is a node or a peer behind such a link.
func (p *planner) byLink(rule Rule, term Term, family kernel.Family) (terms []Term) {
	local := term
	local.Ranges, local.Outside = nil, false
	for _, route := range p.Host.Routes {
		_, originated := slices.BinarySearchFunc(p.plan.Routes, route.Prefix, Route.Compare)
		if originated && kernel.FamilyOf(route.Prefix.Addr()) == family && rule.mayMatch(route) {
			local.Ranges = append(local.Ranges, Range{route.Prefix, route.Prefix.Bits(), route.Prefix.Bits()})
		}
	}
	if local.Ranges != nil {
		for _, local.Source = range []Source{Own, Kernel} {
			terms = append(terms, local)
		}
	}
	var hops []netip.Addr
	for _, node := range p.Nodes {
		hops = append(hops, node.Address.Of(family).Addr())
	}
	for _, session := range p.plan.Sessions {
		hops = append(hops, session.Peer.Addr())
	}
	hops = slices.DeleteFunc(hops, func(hop netip.Addr) bool {
		return !hop.IsValid() || kernel.FamilyOf(hop) != family || !matchesLink(rule.Interface, p.Host.LinkTo(hop))
	})
	if slices.SortFunc(hops, netip.Addr.Compare); len(hops) > 0 {
		term.Source, term.NextHops = Learned, slices.Compact(hops)
		terms = append(terms, term)
	}
	return terms
}
