package peering

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// Policy is what some sessions do beyond the default. A route that no import term decides about is accepted.
type Policy struct {
	Import, Export []Term
	NextHop        NextHop
}

// NextHop says which next hop is sent with a learned route. The zero value keeps it within an AS, and replaces it otherwise.
type NextHop string

// The modes.
const (
	NextHopSelf NextHop = "Self"
	NextHopKeep NextHop = "Keep"
)

// Action ends a route's way through a list of terms. With the zero value, it goes on.
type Action string

// The actions.
const (
	Accept Action = "Accept"
	Reject Action = "Reject"
)

// Source is where a route comes from.
type Source string

// The sources.
const (
	// Own routes are those to the node's pods, and to Services. Kernel routes are the host's other routes.
	Own     Source = "own"
	Kernel  Source = "kernel"
	Learned Source = "learned"
)

// Term changes the routes that meet all its conditions, and may decide about them. A zero field is no condition or change.
type Term struct {
	// Ranges are all of one family. Outside inverts them within that family.
	Ranges       []Range
	Outside      bool
	Source       Source
	NextHops     []netip.Addr
	Community    Community `json:",omitempty"`
	ASPathPrefix []ASNumber
	LocalPref    uint32

	AddCommunities []Community
	Prepend        []ASNumber
	SetLocalPref   uint32
	Action         Action
}

// Range is the prefixes within a network that have a length from Min to Max.
type Range struct {
	Network  netip.Prefix
	Min, Max int
}

// Holds reports whether a prefix is one of the range's.
func (r Range) Holds(prefix netip.Prefix) bool {
	return r.Network.Contains(prefix.Addr()) && r.Min <= prefix.Bits() && prefix.Bits() <= r.Max
}

// within returns a term for each family of the networks, which covers all that is inside them.
func within(networks []netip.Prefix, term Term) (terms []Term) {
	for _, family := range kernel.Families {
		term.Ranges = nil
		for _, network := range kernel.OfFamily(networks, family) {
			term.Ranges = append(term.Ranges, Range{network, network.Bits(), network.Addr().BitLen()})
		}
		if term.Ranges != nil {
			terms = append(terms, term)
		}
	}
	return terms
}

func named[S any](objects []calico.Object[S], name string) (_ calico.Object[S], found bool) {
	if i := slices.IndexFunc(objects, func(one calico.Object[S]) bool { return one.Meta.Name == name }); i >= 0 {
		return objects[i], true
	}
	return calico.Object[S]{}, false
}

func (one peering) nextHop() NextHop {
	switch mode := one.spec.NextHopMode; {
	case mode == NextHopSelf, mode == NextHopKeep:
		return mode
	case mode == "" && one.spec.KeepOriginalNextHop && !one.Internal():
		return NextHopKeep
	}
	return ""
}

func (p *planner) planPolicies(peerings []peering) {
	for i, one := range peerings {
		if len(one.spec.Filters) == 0 && one.nextHop() == "" {
			continue
		}
		family, peerType := kernel.FamilyOf(one.Peer.Addr()), map[bool]string{true: "iBGP", false: "eBGP"}[one.Internal()]
		key := fmt.Sprintf("%s %s %s", one.Source, family, peerType)
		p.plan.Sessions[i].Policy = key
		if _, made := p.plan.Policies[key]; made {
			continue
		}
		policy := Policy{NextHop: one.nextHop()}
		for _, name := range one.spec.Filters {
			// As in Calico, a filter that does not exist has no rules. One that cannot be read might have rejected anything.
			filter, _ := named(p.Filters, name)
			imports := kernel.Pick(family, filter.Spec.ImportV4, filter.Spec.ImportV6)
			exports := kernel.Pick(family, filter.Spec.ExportV4, filter.Spec.ExportV6)
			if filter.Err != nil {
				imports, exports = []Rule{{Action: Reject}}, []Rule{{Action: Reject}}
			}
			policy.Import = append(policy.Import, p.terms(imports, family, peerType)...)
			policy.Export = append(policy.Export, p.terms(exports, family, peerType)...)
			p.report(checkFilter(filter)...)
		}
		p.plan.Policies[key] = policy
	}
	p.planExport()
}

// planExport lists what every session advertises unless a filter has decided.
func (p *planner) planExport() {
	var disabled, passedOn []netip.Prefix
	for _, one := range p.Pools {
		if pool := one.Spec; pool.DisableBGPExport {
			disabled = append(disabled, pool.CIDR)
		} else if pool.CIDR.IsValid() {
			passedOn = append(passedOn, pool.CIDR)
		}
	}
	terms := within(disabled, Term{Action: Reject})
	config := p.global
	if own := p.perNode[p.self.Name]; own.PrefixAdvertisements != nil {
		config = own
	}
	for _, advertisement := range config.PrefixAdvertisements {
		communities, _ := config.resolve(advertisement.Communities) // checkConfiguration reports the others.
		if len(communities) > 0 && advertisement.CIDR.IsValid() {
			terms = append(terms, within([]netip.Prefix{advertisement.CIDR.Prefix}, Term{AddCommunities: communities})...)
		}
	}
	if passedOn = append(passedOn, p.serviceAggregates()...); p.self.ClusterID.IsValid() {
		passedOn = append(passedOn, prefixesOf(p.global.ServiceExternalIPs, p.global.ServiceLoadBalancerIPs)...)
	}
	terms = append(terms, Term{Source: Own, Action: Accept})
	p.plan.Export = slices.Concat(terms, within(passedOn, Term{Source: Learned, Action: Accept}))
}

// resolve looks up the communities that are given by name. It returns the bad ones apart.
func (c Configuration) resolve(texts []string) (communities []Community, bad []string) {
	for _, text := range texts {
		value := text
		for _, defined := range slices.Backward(c.Communities) {
			if defined.Name == text {
				value = defined.Value
			}
		}
		if community := Community(""); community.UnmarshalText([]byte(value)) == nil {
			communities = append(communities, community)
		} else {
			bad = append(bad, text)
		}
	}
	slices.Sort(communities)
	return slices.Compact(communities), bad
}
