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

// Exit is the way out of a pod for one family.
type Exit struct {
	// Member is an index.
	Member int
	// Gateway is the family's unspecified address for a route to the link itself.
	Gateway netip.Addr
}

func exitFor(exits []Exit, family kernel.Family) int {
	return slices.IndexFunc(exits, func(e Exit) bool { return kernel.FamilyOf(e.Gateway) == family })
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

// routeGateway returns the next hop of a result's default route, as in an Exit, or the zero Addr if it has no such route.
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

// defaultRoute returns the gateways that a member's default-route names, and whether it has that field.
func defaultRoute(member ledger.Member) (gateways []netip.Addr, asked bool) {
	var wish Selection
	if json.Unmarshal(member.Selection, &wish) != nil {
		return nil, false
	}
	gateways, _ = wish.gateways() // It has been validated.
	return gateways, wish.DefaultRoute != nil
}

// Exits returns those that default-route asks for. A gateway that is named comes first. Of the members
// that name none, the first with a default route of its own gets what is left, or else the first with a gateway.
func Exits(members []ledger.Member) (exits []Exit, _ error) {
	var unnamed []int
	for i, member := range members {
		gateways, asked := defaultRoute(member)
		if member.Result != nil && !Attached(member) {
			continue
		} else if asked && len(gateways) == 0 && member.Result != nil {
			unnamed = append(unnamed, i)
		}
		for _, gateway := range gateways {
			if at := exitFor(exits, kernel.FamilyOf(gateway)); at >= 0 {
				return nil, cni.InvalidConfig.Errorf("annotation %s: default-route: both %s and %s ask for that of %s; keep one",
					NetworksAnnotation, members[exits[at].Member].Name, member.Name, kernel.FamilyOf(gateway))
			}
			exits = append(exits, Exit{i, gateway})
		}
	}
	for _, gatewayOf := range []func(*cni.Result, kernel.Family) netip.Addr{routeGateway, addressGateway} {
		for _, i := range unnamed {
			for _, family := range kernel.Families {
				if gateway := gatewayOf(members[i].Result, family); gateway.IsValid() && exitFor(exits, family) < 0 {
					exits = append(exits, Exit{i, gateway})
				}
			}
		}
	}
	return exits, nil
}

// PassedOver returns the members whose default-route has had no effect.
func PassedOver(members []ledger.Member, exits []Exit) (passed []ledger.Member) {
	for i, member := range members {
		if _, asked := defaultRoute(member); asked && !slices.ContainsFunc(exits, func(e Exit) bool { return e.Member == i }) {
			passed = append(passed, member)
		}
	}
	return passed
}

// Restored adds to exits the way out that the pod had at first, for each family that has lost its exit.
func Restored(members []ledger.Member, exits, lost []Exit) []Exit {
	for _, old := range lost {
		family := kernel.FamilyOf(old.Gateway)
		first := slices.IndexFunc(members, func(m ledger.Member) bool { return m.Result != nil && routeGateway(m.Result, family).IsValid() })
		if first >= 0 && exitFor(exits, family) < 0 {
			exits = append(exits, Exit{first, routeGateway(members[first].Result, family)})
		}
	}
	return exits
}

// Results returns each member's result, with the default routes as the exits leave them.
func Results(members []ledger.Member, exits []Exit) []cni.Result {
	results := make([]cni.Result, len(members))
	for i, member := range members {
		results[i] = *cmp.Or(member.Result, new(cni.Result))
		for _, exit := range exits {
			family := kernel.FamilyOf(exit.Gateway)
			results[i].Routes = slices.DeleteFunc(slices.Clone(results[i].Routes), func(r cni.Route) bool { return isDefault(r, family) })
			if exit.Member == i {
				results[i].Routes = append(results[i].Routes, cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: exit.Gateway})
			}
		}
	}
	return results
}
