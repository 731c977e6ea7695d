package link

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// gatewayOf returns the zero Addr for a route that has no gateway, which some write as 0.0.0.0 or ::.
func gatewayOf(route cni.Route) netip.Addr {
	if route.Gateway.IsUnspecified() {
		return netip.Addr{}
	}
	return route.Gateway
}

func routeRequest(link netlink.Link, route ledger.Route) *netlink.Route {
	request := &netlink.Route{
		LinkIndex: link.Attrs().Index, Dst: kernel.IPNet(route.Dst.Masked()),
		Gw: gatewayOf(route.Route).AsSlice(), Src: route.Source.AsSlice(),
		Priority: route.Priority, MTU: route.MTU, AdvMSS: route.AdvMSS, Protocol: netlink.RouteProtocol(route.Protocol),
	}
	if route.Table != nil {
		request.Table = *route.Table
	}
	if route.Scope != nil {
		request.Scope = netlink.Scope(*route.Scope)
	}
	if route.OnLink {
		request.Flags = unix.RTNH_F_ONLINK
	}
	return request
}

// addRoute puts a route behind those with the same destination and metric.
func addRoute(link netlink.Link, route ledger.Route) error {
	return writeRoute(netlink.RouteAppend, link, route)
}

// prependRoute puts a route ahead of those with the same destination and metric, so that the newest interface carries the
// traffic. IPv6 has no such order: it shares the traffic among equal routes that have gateways.
func prependRoute(link netlink.Link, route ledger.Route) error {
	return writeRoute(netlink.RouteAddEcmp, link, route)
}

func writeRoute(write func(*netlink.Route) error, link netlink.Link, route ledger.Route) error {
	if err := write(routeRequest(link, route)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add the route to %s (gateway %s): %w", route.Dst, route.Gateway, err)
	}
	return nil
}

// addRoutes adds the direct routes first, since the others may need them to reach their gateways.
func addRoutes(link netlink.Link, routes []ledger.Route) (err error) {
	for _, direct := range []bool{true, false} {
		for _, route := range routes {
			if route.Gateway.IsValid() != direct {
				err = errors.Join(err, addRoute(link, route))
			}
		}
	}
	return err
}

// restoreRoutes gives a container's interface its routes back, in the place that its ADD gave them:
// ahead of those of earlier interfaces, and behind those of later ones, which have higher indexes.
func restoreRoutes(link netlink.Link, routes []ledger.Route) error {
	others, err := allRoutes()
	var ahead, behind []ledger.Route
	for _, route := range routes {
		// A direct route goes behind, as the kernel's own does, and must be there before those that need it.
		if yields(route, link.Attrs().Index, others) || !route.Gateway.IsValid() && route.Dst.Bits() > 0 {
			behind = append(behind, route)
		} else {
			ahead = append(ahead, route)
		}
	}
	err = errors.Join(err, addRoutes(link, behind))
	for _, route := range slices.Backward(ahead) {
		err = errors.Join(err, prependRoute(link, route))
	}
	return err
}

// yields reports whether a link with a higher index has a route that competes with this one.
func yields(route ledger.Route, index int, others []netlink.Route) bool {
	table := *cmp.Or(route.Table, new(unix.RT_TABLE_MAIN))
	return slices.ContainsFunc(others, func(other netlink.Route) bool {
		return other.LinkIndex > index && kernel.Prefix(other.Dst) == route.Dst && other.Priority == route.Priority &&
			other.Table == table
	})
}

func deleteRoutes(link netlink.Link, routes []ledger.Route) error {
	for _, route := range routes {
		if err := netlink.RouteDel(routeRequest(link, route)); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("delete the route to %s: %w", route.Dst, err)
		}
	}
	return nil
}

// routesOf lists a link's routes in a table.
func routesOf(link netlink.Link, table int) ([]ledger.Route, error) {
	routes, err := routesInAnyTable(link)
	return slices.DeleteFunc(routes, func(route ledger.Route) bool { return *route.Table != table }), err
}

// routesInAnyTable lists a link's routes in all tables. The kernel merges equal IPv6 routes of several links into one
// multipath route, which this splits up again.
func routesInAnyTable(link netlink.Link) (routes []ledger.Route, _ error) {
	all, err := allRoutes()
	for _, found := range all {
		hops := []*netlink.NexthopInfo{{LinkIndex: found.LinkIndex, Gw: found.Gw, Flags: found.Flags}}
		if found.Family == netlink.FAMILY_V6 {
			hops = append(hops, found.MultiPath...)
		}
		for _, hop := range hops {
			if found.Type != unix.RTN_UNICAST || hop.LinkIndex != link.Attrs().Index {
				continue
			}
			routes = append(routes, ledger.Route{
				Route: cni.Route{
					Dst: kernel.Prefix(found.Dst), Gateway: kernel.Addr(hop.Gw), MTU: found.MTU, AdvMSS: found.AdvMSS,
					Priority: found.Priority, Table: &found.Table, Scope: new(int(found.Scope)),
				},
				Source: kernel.Addr(found.Src), OnLink: hop.Flags&unix.RTNH_F_ONLINK != 0, Protocol: int(found.Protocol),
			})
		}
	}
	return routes, err
}

// manualRoutesOf lists a link's routes in a table, except those that come back by themselves: with an address, a router
// advertisement or a DHCP lease.
func manualRoutesOf(link netlink.Link, table int) ([]ledger.Route, error) {
	routes, err := routesOf(link, table)
	return slices.DeleteFunc(routes, func(route ledger.Route) bool {
		return slices.Contains([]int{unix.RTPROT_KERNEL, unix.RTPROT_RA, unix.RTPROT_DHCP}, route.Protocol)
	}), err
}

func inTable(table int, routes []ledger.Route) []ledger.Route {
	routes = slices.Clone(routes)
	for i := range routes {
		routes[i].Table = &table
	}
	return routes
}

func serves(have netlink.Route, want cni.Route) bool {
	gateway := gatewayOf(want)
	via := func(hop *netlink.NexthopInfo) bool { return kernel.Addr(hop.Gw) == gateway }
	return kernel.Prefix(have.Dst) == want.Dst.Masked() &&
		(!gateway.IsValid() || kernel.Addr(have.Gw) == gateway || slices.ContainsFunc(have.MultiPath, via))
}

// listMainRoutes lists the main table's routes of one family, or of netlink.FAMILY_ALL.
func listMainRoutes(family int) ([]netlink.Route, error) {
	return kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, family) })
}

func allRoutes() ([]netlink.Route, error) {
	routes, err := kernel.Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	return routes, nil
}

// freeTables returns a function that yields the table numbers, from first on, that no rule, route or VRF uses.
func freeTables(first int) (next func() int, _ error) {
	used := map[int]bool{unix.RT_TABLE_COMPAT: true, unix.RT_TABLE_DEFAULT: true, unix.RT_TABLE_MAIN: true, unix.RT_TABLE_LOCAL: true}
	routes, routesErr := allRoutes()
	for _, route := range routes {
		used[route.Table] = true
	}
	rules, rulesErr := allRules()
	for _, rule := range rules {
		used[rule.Table] = true
	}
	links, err := kernel.Dump(netlink.LinkList)
	for _, found := range links {
		if vrf, ok := found.(*netlink.Vrf); ok {
			used[int(vrf.Table)] = true
		}
	}
	return func() int {
		for used[first] {
			first++
		}
		used[first] = true
		return first
	}, errors.Join(routesErr, rulesErr, err)
}

// LeadsToContainers reports whether the host has a route into a subnet by a bridge or a veth, with no gateway.
func LeadsToContainers(subnet netip.Prefix) bool {
	var links []int
	err := netlink.RouteListFilteredIter(int(kernel.FamilyOf(subnet.Addr())), new(netlink.Route), 0, func(route netlink.Route) bool {
		if route.Gw == nil && kernel.Covers([]netip.Prefix{subnet}, kernel.Prefix(route.Dst)) {
			links = append(links, route.LinkIndex)
		}
		return true
	})
	return err != nil || slices.ContainsFunc(links, func(index int) bool {
		found, _ := netlink.LinkByIndex(index)
		return found != nil && (found.Type() == "bridge" || found.Type() == "veth")
	})
}
