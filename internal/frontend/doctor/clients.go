package doctor

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// client is a sample machine that may connect to one of the host's addresses.
type client struct {
	addr, hostAddr netip.Addr
	link           int
	// neighbour is set for a client on the link's own subnet, and unset for one behind the link's router.
	neighbour bool
	// uplink is set if the link has a default route. primary is set if that is the preferred default route of the main
	// table.
	uplink, primary bool
}

// listRoutes returns the unicast routes of every table.
func (r *router) listRoutes(family kernel.Family) ([]netlink.Route, error) {
	routes, err := kernel.Dump(func() ([]netlink.Route, error) {
		return r.handle.RouteListFiltered(int(family), &netlink.Route{Type: unix.RTN_UNICAST},
			netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE)
	})
	if err != nil {
		return nil, fmt.Errorf("list %s routes: %w", family, err)
	}
	return routes, nil
}

// clients returns sample clients for each address of each link that is up and does not lead to containers.
func (d *doctor) clients(family kernel.Family) (clients []client) {
	var uplinks []int
	var best *netlink.Route
	for _, entry := range *d.routes.Of(family) {
		if kernel.Prefix(entry.Dst).Bits() > maxDefaultRouteBits {
			continue
		}
		uplinks = append(uplinks, linksOf(entry)...)
		if entry.Table == unix.RT_TABLE_MAIN && kernel.Prefix(entry.Dst).Bits() <= 0 &&
			(best == nil || entry.Priority < best.Priority) {
			best = &entry
		}
	}
	far := d.host.remoteAddress(family)
	for _, address := range d.host.addresses {
		own, attrs := kernel.Prefix(address.IPNet), d.host.links[address.LinkIndex]
		if kernel.FamilyOf(own.Addr()) != family || !own.Addr().IsGlobalUnicast() || attrs == nil ||
			attrs.Flags&net.FlagRunning == 0 || attrs.Flags&net.FlagLoopback != 0 {
			continue
		}
		one := client{hostAddr: own.Addr(), link: attrs.Index, uplink: slices.Contains(uplinks, attrs.Index)}
		if !one.uplink && d.containerLinks[attrs.Index] {
			continue
		}
		// On a host with no default route, every link is as good as an uplink.
		one.primary = len(uplinks) == 0 || best != nil && slices.Contains(linksOf(*best), attrs.Index)
		if one.uplink {
			one.addr = far
			clients = append(clients, one)
		}
		if one.addr, one.neighbour = d.neighbour(own, attrs.Index), true; one.addr.IsValid() {
			clients = append(clients, one)
		}
	}
	return clients
}

// neighbour returns an address in a link's subnet that belongs to neither the host nor a container. It prefers a
// router's address.
func (d *doctor) neighbour(own netip.Prefix, link int) netip.Addr {
	for _, entry := range *d.routes.Of(kernel.FamilyOf(own.Addr())) {
		if gateway := kernel.Addr(entry.Gw); entry.LinkIndex == link && own.Contains(gateway) && !d.host.has(gateway) {
			return gateway
		}
	}
	for addr := own.Masked().Addr().Next(); own.Contains(addr.Next()); addr = addr.Next() {
		if !d.host.has(addr) && !d.containerAddrs[addr] {
			return addr
		}
	}
	return netip.Addr{}
}
