package link

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Toward returns the link on which addr is a direct neighbour of the host, or nil. It never returns
// a VPN's link, although the route to one has no gateway and may come before the main table's.
// To look up many addresses, use a RouteCache.
func Toward(addr netip.Addr) netlink.Link { return new(RouteCache).Toward(addr) }

// RouteCache answers Toward for many addresses at a linear cost. When a VPN's routing rule catches an address,
// the only way to learn what the main table says is to list it, since the kernel cannot be asked to skip its rules.
// That table has a route for each routed container, so a RouteCache lists it only once. The zero value is ready to use.
type RouteCache struct {
	// main has the link index of each prefix in the main table, or 0 if its route does not lead to neighbours.
	main kernel.PerFamily[map[netip.Prefix]int]
}

// Toward is like the function of that name, but may miss changes to the main table since its first call.
func (c *RouteCache) Toward(addr netip.Addr) netlink.Link {
	routes, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	// EINVAL is a blackhole, which each of a Calico node's blocks has.
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EINVAL) && usesOnlyMain(kernel.FamilyOf(addr)) {
		return nil
	} else if len(routes) > 0 {
		found := linkAt(neighbourLink(routes[0]))
		if routes[0].Table == unix.RT_TABLE_MAIN || routes[0].Type == unix.RTN_LOCAL || found != nil && found.Type() == "bridge" {
			return found
		}
	}
	table := c.main.Of(kernel.FamilyOf(addr))
	if *table == nil {
		*table = mainTable(kernel.FamilyOf(addr))
	}
	for bits := addr.BitLen(); bits >= 0; bits-- {
		if index, found := (*table)[netip.PrefixFrom(addr, bits).Masked()]; found {
			return linkAt(index)
		}
	}
	return nil
}

// usesOnlyMain reports whether the family's routing rules lead only to the tables that the kernel starts with.
func usesOnlyMain(family kernel.Family) bool {
	rules, err := listRules(family)
	return err == nil && !slices.ContainsFunc(rules, func(rule rawRule) bool {
		return rule.table < unix.RT_TABLE_DEFAULT || rule.table > unix.RT_TABLE_LOCAL
	})
}

// bridgeToward returns the bridge on which the host would look for an address, or nil.
func (c *RouteCache) bridgeToward(addr netip.Addr) netlink.Link {
	if found := c.Toward(addr); found != nil && found.Type() == "bridge" {
		return found
	}
	return nil
}

// neighbourLink returns the index of the link on which a route's destinations are neighbours, or 0.
// A default route does not count, nor do the two halves into which VPNs split one.
func neighbourLink(route netlink.Route) int {
	if route.Gw != nil || route.Via != nil || route.Type != unix.RTN_UNICAST || kernel.Prefix(route.Dst).Bits() <= 1 {
		return 0
	}
	return route.LinkIndex
}

func linkAt(index int) netlink.Link {
	if index == 0 {
		return nil
	}
	found, _ := netlink.LinkByIndex(index)
	return found
}

// mainTable returns the value of neighbourLink for the best route to each prefix of the main table.
func mainTable(family kernel.Family) map[netip.Prefix]int {
	table := map[netip.Prefix]int{}
	for _, route := range briefMainRoutes(family) {
		// The kernel lists the routes to one prefix in the order of their metrics.
		dst := kernel.Prefix(route.Dst)
		if _, known := table[dst]; !known {
			table[dst] = neighbourLink(route)
		}
	}
	return table
}

// briefMainRoutes lists the main table, with only the fields that neighbourLink reads. Where it can, it has the kernel
// leave out the other tables. Under a VPN, SteeringTable has a route for every container, and an ADD must not list those.
func briefMainRoutes(family kernel.Family) (routes []netlink.Route) {
	request := nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(family), Table: unix.RT_TABLE_MAIN}}
	answers, err := filteredDump(unix.RTM_GETROUTE, request.Serialize())
	if err != nil {
		routes, _ = listMainRoutes(int(family))
		return routes
	}
	routes = make([]netlink.Route, 0, len(answers))
	for _, answer := range answers {
		header := nl.DeserializeRtMsg(answer.Data)
		route := netlink.Route{Type: int(header.Type)}
		for kind, value := range kernel.Attributes(answer.Data[header.Len():]).All() {
			switch kind {
			case unix.RTA_DST:
				route.Dst = &net.IPNet{IP: net.IP(value), Mask: net.CIDRMask(int(header.Dst_len), 8*len(value))}
			case unix.RTA_OIF:
				route.LinkIndex = int(nl.NativeEndian().Uint32(value))
			case unix.RTA_GATEWAY, unix.RTA_VIA:
				route.Gw = net.IP(value)
			}
		}
		routes = append(routes, route)
	}
	return routes
}
