package bgp

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/osrg/gobgp/v4/api"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// The well-known communities of RFC 1997.
const noExport, noAdvertise, noExportSubconfed = "65535:65281", "65535:65282", "65535:65283"

// standardRules returns the statements that come before any filter. They do what BIRD does by itself, and GoBGP does not.
func (c *policyCompiler) standardRules(plan *peering.Plan) (imports, exports []*api.Statement) {
	imports, exports = c.clusterLoops(plan)
	// The node's own routes get their communities later, so these stop only learned ones.
	exports = append(exports, c.reject(&api.Conditions{CommunitySet: c.defineCommunity(noAdvertise)}))
	if external, found := c.peersWhere(plan, func(s peering.Session) bool { return !s.Internal() }); found {
		exports = append(exports, c.reject(&api.Conditions{
			NeighborSet: external, CommunitySet: c.define(api.DefinedType_DEFINED_TYPE_COMMUNITY, noExport, noExportSubconfed),
		}))
	}
	for _, family := range kernel.Families {
		all := peering.Range{Network: netip.PrefixFrom(family.Any(), 0), Max: family.Any().BitLen()}
		conditions := c.conditions(peering.Term{Ranges: []peering.Range{all}})[0]
		conditions.RouteType = api.Conditions_ROUTE_TYPE_LOCAL
		exports = append(exports, c.act(peering.Term{SetLocalPref: *plan.LocalPref.Of(family)}, conditions)...)
	}
	return append(imports, c.asLoops(plan)...), exports
}

// asLoops rejects the paths that have the node's own AS more often than their session allows. GoBGP's own check would ignore
// such a path, and go on using the one that it replaces.
func (c *policyCompiler) asLoops(plan *peering.Plan) (imports []*api.Statement) {
	type limit struct {
		as    uint32
		times int
	}
	limitOf := func(s peering.Session) limit { return limit{s.LocalAS, int(s.AllowLocalAS)} }
	limits := map[limit]bool{}
	for _, session := range plan.Sessions {
		limits[limitOf(session)] = true
	}
	for _, one := range slices.SortedFunc(maps.Keys(limits), func(a, b limit) int { return cmp.Or(cmp.Compare(a.as, b.as), a.times-b.times) }) {
		peers, _ := c.peersWhere(plan, func(s peering.Session) bool { return limitOf(s) == one })
		imports = append(imports, c.reject(&api.Conditions{
			NeighborSet: peers, AsPathSet: c.define(api.DefinedType_DEFINED_TYPE_AS_PATH, fmt.Sprintf(`(\b%d\b.*){%d}`, one.as, one.times+1)),
		}))
	}
	return imports
}

// reflectedBy is the middle number of the large community AS:reflectedBy:CLUSTER. It is "clea" in ASCII.
const reflectedBy = 0x636c6561

// clusterLoops keeps a route from coming back to a cluster of reflectors that it has left. CLUSTER_LIST cannot do that, since
// GoBGP does not check it on import, and removes it for a peer that is no client. So the route would circle forever between two
// pairs of reflectors. A community takes its place, which only other reflectors are sent.
func (c *policyCompiler) clusterLoops(plan *peering.Plan) (imports, exports []*api.Statement) {
	ofOtherCluster := func(s peering.Session) bool { return s.Reflector && s.ClusterID.IsValid() }
	first := slices.IndexFunc(plan.Sessions, ofOtherCluster)
	if first < 0 {
		return nil, nil
	}
	own := peering.Community(fmt.Sprintf("%d:%d:%d", plan.Speaker.AS, reflectedBy, binary.BigEndian.Uint32(plan.Sessions[first].ClusterID.AsSlice())))
	others, _ := c.peersWhere(plan, ofOtherCluster)
	exports = c.act(peering.Term{AddCommunities: []peering.Community{own}},
		&api.Conditions{NeighborSet: others, RouteType: api.Conditions_ROUTE_TYPE_INTERNAL})
	if rest, found := c.peersWhere(plan, func(s peering.Session) bool { return !s.Reflector }); found {
		ofAnyCluster := fmt.Sprintf(`^%d:%d:\d+$`, plan.Speaker.AS, reflectedBy)
		exports = append(exports, c.statement(
			&api.Conditions{NeighborSet: rest, LargeCommunitySet: c.define(api.DefinedType_DEFINED_TYPE_LARGE_COMMUNITY, ofAnyCluster)},
			&api.Actions{LargeCommunity: &api.CommunityAction{Type: api.CommunityAction_TYPE_REMOVE, Communities: []string{ofAnyCluster}}}))
	}
	return []*api.Statement{c.reject(&api.Conditions{LargeCommunitySet: c.defineCommunity(own)})}, exports
}

func (c *policyCompiler) reject(conditions *api.Conditions) *api.Statement {
	return c.statement(conditions, &api.Actions{RouteAction: api.RouteAction_ROUTE_ACTION_REJECT})
}

// peersWhere returns the condition that a session passes a test, which is nil if all do. It names the other peers if those are
// fewer, since GoBGP searches the list for each route.
func (c *policyCompiler) peersWhere(plan *peering.Plan, test func(peering.Session) bool) (_ *api.MatchSet, found bool) {
	var passed, failed []netip.Addr
	for _, session := range plan.Sessions {
		if test(session) {
			passed = append(passed, session.Peer.Addr())
		} else {
			failed = append(failed, session.Peer.Addr())
		}
	}
	listed, match := passed, api.MatchSet_TYPE_ANY
	if len(passed) == 0 || len(failed) == 0 {
		return nil, len(passed) > 0
	} else if len(failed) < len(passed) {
		listed, match = failed, api.MatchSet_TYPE_INVERT
	}
	var texts []string
	for _, addr := range listed {
		texts = append(texts, addr.String())
	}
	peers := c.define(api.DefinedType_DEFINED_TYPE_NEIGHBOR, texts...)
	peers.Type = match
	return peers, true
}
