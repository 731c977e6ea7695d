package multinet

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DefaultRoute is a pod's default route in one address family.
type DefaultRoute struct {
	// Member is the index of the member that has the route.
	Member int
	// Gateway is the family's unspecified address for a route to the link itself.
	Gateway netip.Addr
}

func indexOfFamily(defaults []DefaultRoute, family kernel.Family) int {
	return slices.IndexFunc(defaults, func(e DefaultRoute) bool { return kernel.FamilyOf(e.Gateway) == family })
}

func isDefault(route cni.Route, family kernel.Family) bool {
	return route.Dst.Bits() == 0 && kernel.FamilyOf(route.Dst.Addr()) == family && route.Table == nil
}

// addressGateway returns the first gateway that a result's addresses have in the family, if any.
func addressGateway(result *cni.Result, family kernel.Family) (gateway netip.Addr) {
	for _, ip := range result.IPs {
		if kernel.FamilyOf(ip.Address.Addr()) == family {
			gateway = cmp.Or(gateway, ip.Gateway)
		}
	}
	return gateway
}

// routeGateway returns the next hop of a result's default route, as in a DefaultRoute, or the zero Addr if it has no such
// route.
func routeGateway(result *cni.Result, family kernel.Family) netip.Addr {
	for _, route := range result.Routes {
		if isDefault(route, family) {
			return cmp.Or(route.Gateway, addressGateway(result, family), family.Any())
		}
	}
	return netip.Addr{}
}

// Attached reports whether a member's ADD has finished and made anything. Some plugins only observe.
func Attached(member ledger.Member) bool {
	return member.Result != nil && len(member.Result.Interfaces)+len(member.Result.IPs) > 0
}

// requestedGateways returns the gateways that a member's default-route names, and whether it has that field.
func requestedGateways(member ledger.Member) (gateways []netip.Addr, asked bool) {
	var selection Selection
	if json.Unmarshal(member.Selection, &selection) != nil {
		return nil, false
	}
	gateways, _ = selection.gateways() // It has been validated.
	return gateways, selection.DefaultRoute != nil
}

// DefaultRoutes returns the routes that the members' default-route fields ask for. A gateway that is named comes first. Of
// the members that name none, the first with a default route of its own gets what is left, or else the first with a gateway.
func DefaultRoutes(members []ledger.Member) (defaults []DefaultRoute, _ error) {
	var unnamed []int
	for i, member := range members {
		gateways, asked := requestedGateways(member)
		if member.Result != nil && !Attached(member) {
			continue
		} else if asked && len(gateways) == 0 && member.Result != nil {
			unnamed = append(unnamed, i)
		}
		for _, gateway := range gateways {
			if at := indexOfFamily(defaults, kernel.FamilyOf(gateway)); at >= 0 {
				return nil, cni.InvalidConfig.Errorf("annotation %s: default-route: both %s and %s ask for that of %s; keep one",
					NetworksAnnotation, members[defaults[at].Member].Name, member.Name, kernel.FamilyOf(gateway))
			}
			defaults = append(defaults, DefaultRoute{i, gateway})
		}
	}
	for _, gatewayOf := range []func(*cni.Result, kernel.Family) netip.Addr{routeGateway, addressGateway} {
		for _, i := range unnamed {
			for _, family := range kernel.Families {
				if gateway := gatewayOf(members[i].Result, family); gateway.IsValid() && indexOfFamily(defaults, family) < 0 {
					defaults = append(defaults, DefaultRoute{i, gateway})
				}
			}
		}
	}
	return defaults, nil
}

// IgnoredRequests returns the members whose default-route has had no effect.
func IgnoredRequests(members []ledger.Member, defaults []DefaultRoute) (passed []ledger.Member) {
	for i, member := range members {
		if _, asked := requestedGateways(member); asked &&
			!slices.ContainsFunc(defaults, func(e DefaultRoute) bool { return e.Member == i }) {
			passed = append(passed, member)
		}
	}
	return passed
}

// Restored adds the pod's original default route to defaults, for each family that has lost its route.
func Restored(members []ledger.Member, defaults, lost []DefaultRoute) []DefaultRoute {
	for _, old := range lost {
		family := kernel.FamilyOf(old.Gateway)
		first := slices.IndexFunc(members,
			func(m ledger.Member) bool { return m.Result != nil && routeGateway(m.Result, family).IsValid() })
		if first >= 0 && indexOfFamily(defaults, family) < 0 {
			defaults = append(defaults, DefaultRoute{first, routeGateway(members[first].Result, family)})
		}
	}
	return defaults
}

// Results returns each member's result, with the default routes changed to match defaults.
func Results(members []ledger.Member, defaults []DefaultRoute) []cni.Result {
	results := make([]cni.Result, len(members))
	for i, member := range members {
		results[i] = *cmp.Or(member.Result, new(cni.Result))
		for _, chosen := range defaults {
			family := kernel.FamilyOf(chosen.Gateway)
			results[i].Routes = slices.DeleteFunc(slices.Clone(results[i].Routes),
				func(r cni.Route) bool { return isDefault(r, family) })
			if chosen.Member == i {
				results[i].Routes = append(results[i].Routes,
					cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: chosen.Gateway})
			}
		}
	}
	return results
}
