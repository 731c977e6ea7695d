package bgp

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/osrg/gobgp/v4/api"
	"google.golang.org/protobuf/proto"

	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// GoBGP has one import and one export policy for all peers, so each statement that is for some of them names those.
const importPolicy, exportPolicy = "import", "export"

// policyCompiler collects GoBGP's statements, and the sets that they name.
type policyCompiler struct {
	sets       []*api.DefinedSet
	statements int
}

// compilePolicies translates a plan's terms.
func compilePolicies(plan *peering.Plan) *api.SetPoliciesRequest {
	members := map[string][]string{}
	for _, session := range plan.Sessions {
		if session.Policy != "" {
			members[session.Policy] = append(members[session.Policy], session.Peer.Addr().String())
		}
	}
	var c policyCompiler
	imports, exports := c.standardRules(plan)
	for _, name := range slices.Sorted(maps.Keys(members)) {
		policy, peers := plan.Policies[name], c.define(api.DefinedType_DEFINED_TYPE_NEIGHBOR, members[name]...)
		imports = append(imports, c.compile(policy.Import, peers)...)
		if policy.NextHop != "" {
			exports = append(exports, c.statement(&api.Conditions{NeighborSet: peers}, &api.Actions{Nexthop: &api.NexthopAction{
				Self: policy.NextHop == peering.NextHopSelf, Unchanged: policy.NextHop == peering.NextHopKeep,
			}}))
		}
		exports = append(exports, c.compile(policy.Export, peers)...)
	}
	exports = append(exports, c.compile(plan.Export, nil)...)
	return &api.SetPoliciesRequest{DefinedSets: c.sets, Policies: []*api.Policy{
		{Name: importPolicy, Statements: imports}, {Name: exportPolicy, Statements: exports},
	}}
}

// define adds a set, and returns the condition that a route matches it.
func (c *policyCompiler) define(kind api.DefinedType, list ...string) *api.MatchSet {
	name := fmt.Sprint("set", len(c.sets))
	c.sets = append(c.sets, &api.DefinedSet{DefinedType: kind, Name: name, List: list})
	return &api.MatchSet{Type: api.MatchSet_TYPE_ANY, Name: name}
}

func (c *policyCompiler) statement(conditions *api.Conditions, actions *api.Actions) *api.Statement {
	c.statements++
	return &api.Statement{Name: fmt.Sprint("statement", c.statements), Conditions: conditions, Actions: actions}
}

func (c *policyCompiler) compile(terms []peering.Term, peers *api.MatchSet) (statements []*api.Statement) {
	for _, term := range terms {
		for _, conditions := range c.conditions(term) {
			conditions.NeighborSet = peers
			statements = append(statements, c.act(term, conditions)...)
		}
	}
	return statements
}

// conditions returns alternatives, of which a route meets at most one.
func (c *policyCompiler) conditions(term peering.Term) []*api.Conditions {
	conditions := &api.Conditions{LocalPrefEq: &api.LocalPrefEq{Value: term.LocalPref}}
	if term.Ranges != nil {
		if conditions.PrefixSet = c.define(api.DefinedType_DEFINED_TYPE_PREFIX); term.Outside {
			conditions.PrefixSet.Type = api.MatchSet_TYPE_INVERT
		}
		set := c.sets[len(c.sets)-1]
		for _, r := range term.Ranges {
			set.Prefixes = append(set.Prefixes,
				&api.Prefix{IpPrefix: r.Network.String(), MaskLengthMin: uint32(r.Min), MaskLengthMax: uint32(r.Max)})
		}
	}
	for _, hop := range term.NextHops {
		conditions.NextHopInList = append(conditions.NextHopInList, hop.String())
	}
	if term.Community != "" {
		*communityCondition(conditions, term.Community) = c.defineCommunity(term.Community)
	}
	if len(term.ASPathPrefix) > 0 {
		conditions.AsPathSet = c.define(api.DefinedType_DEFINED_TYPE_AS_PATH, "^"+strings.Trim(fmt.Sprint(term.ASPathPrefix), "[]")+"( |$)")
	}
	switch term.Source {
	case peering.Own:
		conditions.RouteType, conditions.Origin = api.Conditions_ROUTE_TYPE_LOCAL, api.OriginType_ORIGIN_TYPE_IGP
	case peering.Kernel:
		conditions.RouteType, conditions.Origin = api.Conditions_ROUTE_TYPE_LOCAL, api.OriginType_ORIGIN_TYPE_INCOMPLETE
	case peering.Learned:
		external := proto.CloneOf(conditions)
		conditions.RouteType, external.RouteType = api.Conditions_ROUTE_TYPE_INTERNAL, api.Conditions_ROUTE_TYPE_EXTERNAL
		return []*api.Conditions{conditions, external}
	}
	return []*api.Conditions{conditions}
}

func (c *policyCompiler) defineCommunity(community peering.Community) *api.MatchSet {
	if community.Large() {
		return c.define(api.DefinedType_DEFINED_TYPE_LARGE_COMMUNITY, string(community))
	}
	return c.define(api.DefinedType_DEFINED_TYPE_COMMUNITY, string(community))
}

func communityCondition(conditions *api.Conditions, community peering.Community) **api.MatchSet {
	if community.Large() {
		return &conditions.LargeCommunitySet
	}
	return &conditions.CommunitySet
}

// act returns the statements that carry out a term. Only the last one changes what the conditions test.
func (c *policyCompiler) act(term peering.Term, conditions *api.Conditions) (statements []*api.Statement) {
	for _, community := range term.AddCommunities {
		// GoBGP would add a community that the route has already.
		lacking, actions := proto.CloneOf(conditions), new(api.Actions)
		if test := communityCondition(lacking, community); *test == nil {
			*test = c.defineCommunity(community)
			(*test).Type = api.MatchSet_TYPE_INVERT
		}
		actions.Community = &api.CommunityAction{Type: api.CommunityAction_TYPE_ADD, Communities: []string{string(community)}}
		if community.Large() {
			actions.Community, actions.LargeCommunity = nil, actions.Community
		}
		if community != term.Community {
			statements = append(statements, c.statement(lacking, actions))
		}
	}
	// A statement can prepend only one AS number, though several times.
	last := new(api.Actions)
	for _, as := range slices.Backward(term.Prepend) {
		if last.AsPrepend != nil && last.AsPrepend.Asn != uint32(as) {
			statements, last = append(statements, c.statement(conditions, last)), new(api.Actions)
		}
		last.AsPrepend = &api.AsPrependAction{Asn: uint32(as), Repeat: last.AsPrepend.GetRepeat() + 1}
	}
	if term.SetLocalPref != 0 {
		last.LocalPref = &api.LocalPrefAction{Value: term.SetLocalPref}
	}
	last.RouteAction = map[peering.Action]api.RouteAction{
		peering.Accept: api.RouteAction_ROUTE_ACTION_ACCEPT, peering.Reject: api.RouteAction_ROUTE_ACTION_REJECT,
	}[term.Action]
	return append(statements, c.statement(conditions, last))
}
