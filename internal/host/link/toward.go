package link

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Toward returns the link on which the host has addr as a neighbour, or nil. That is never a
// VPN's link, although a route to it has no gateway and may come before the main table's.
func Toward(addr netip.Addr) netlink.Link {
	routes, err := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if errors.Is(err, unix.ENETUNREACH) {
		return nil
	} else if len(routes) == 0 {
		return linkOf(mainRouteTo(addr))
	}
	found := linkOf(routes[0])
	if routes[0].Table == unix.RT_TABLE_MAIN || routes[0].Type == unix.RTN_LOCAL || found != nil && found.Type() == "bridge" {
		return found
	}
	return linkOf(mainRouteTo(addr))
}

// linkOf passes over a default route, and the halves into which VPNs cut one.
func linkOf(route netlink.Route) netlink.Link {
	if route.Gw != nil || route.Via != nil || route.Type != unix.RTN_UNICAST || kernel.Prefix(route.Dst).Bits() <= 1 {
		return nil
	}
	found, _ := netlink.LinkByIndex(route.LinkIndex)
	return found
}

// mainRouteTo reads the main table, since the kernel cannot be asked to skip its rules. It lists equal routes by metric.
func mainRouteTo(addr netip.Addr) (best netlink.Route) {
	routes, _ := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, int(kernel.FamilyOf(addr))) })
	for _, route := range routes {
		if dst := kernel.Prefix(route.Dst); dst.Contains(addr) && dst.Bits() > kernel.Prefix(best.Dst).Bits() {
			best = route
		}
	}
	return best
}
