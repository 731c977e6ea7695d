package link

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// ContainerAddresses returns a container's global addresses, in one list for each interface that has any.
func ContainerAddresses(ns *kernel.Namespace) ([][]netip.Addr, error) {
	byLink := map[int][]netip.Addr{}
	err := ns.Do(func() error {
		all, err := allAddresses()
		for _, one := range all {
			if addr := kernel.Prefix(one.IPNet).Addr(); addr.IsGlobalUnicast() {
				byLink[one.LinkIndex] = append(byLink[one.LinkIndex], addr)
			}
		}
		return err
	})
	return slices.Collect(maps.Values(byLink)), err
}

// mostBypassing bounds the firewall rules for a container with very many routes.
const mostBypassing = 256

// BypassingClients returns the clients whom a container answers from an address of ifName by another of its networks, and so
// past the host. A tunnel is no such network: whoever runs a VPN in a container means to keep other clients out.
func BypassingClients(ns *kernel.Namespace, ifName string, address netip.Prefix) (clients []netip.Prefix, _ error) {
	addr := address.Addr()
	var inner netlink.Link
	var paths []replyRoute
	err := ns.Do(func() (err error) {
		if inner, err = byName(ifName); inner != nil && usesAddress(inner, addr) {
			paths, err = replyRoutes(addr)
		}
		return err
	})
	if len(paths) == 0 || !hostReaches(ns, inner, addr) {
		return nil, err
	}
	host := kernel.SingleIP(sourceToward(addr))
	for _, path := range paths {
		switch {
		case path.dst == address.Masked() || path.dst == host:
			// Masquerade changes nothing more for these, and leaving them out would take many prefixes.
		case path.out.Attrs().Index != inner.Attrs().Index && !isTunnelInside(path.out) &&
			slices.Contains([]Obstacle{BypassesHost, OtherGateway}, returnPath(ns, path.out, false, path.gateway, addr).Obstacle):
			clients = append(clients, path.dst)
		default:
			clients = kernel.Without(clients, path.dst)
		}
	}
	return kernel.Coarsen(kernel.Aggregate(clients), mostBypassing), nil
}

func isTunnelInside(out netlink.Link) bool {
	return out.Type() == "tuntap" || slices.Contains(tunnelTypes, out.Type()) || tunnelName.MatchString(out.Attrs().Name) ||
		out.Attrs().Flags&net.FlagPointToPoint != 0
}

// replyRoute is the way by which packets from one address reach a destination.
type replyRoute struct {
	dst     netip.Prefix
	out     netlink.Link
	gateway netip.Addr
}

// replyRoutes asks the kernel about each destination of the main table, since metrics and routing rules decide between routes.
// The widest destinations come first.
func replyRoutes(from netip.Addr) (paths []replyRoute, _ error) {
	family := kernel.FamilyOf(from)
	routes, err := listMainRoutes(int(family))
	var destinations []netip.Prefix
	for _, route := range routes {
		dst := kernel.Prefix(route.Dst)
		if dst.Bits() <= 0 {
			destinations = append(destinations, netip.PrefixFrom(family.Any(), 0))
		} else if !dst.Addr().IsLinkLocalUnicast() && !dst.Addr().IsMulticast() {
			destinations = append(destinations, dst)
		}
	}
	slices.SortFunc(destinations, func(a, b netip.Prefix) int { return cmp.Or(a.Bits()-b.Bits(), a.Compare(b)) })
	destinations = slices.Compact(destinations)
	for i, dst := range destinations[:min(len(destinations), mostBypassing)] {
		// A sample must be neither the container's own address, nor a broadcast address, nor that of a narrower route.
		samples := []netip.Addr{*Elsewhere.Of(family), dst.Addr().Next(), kernel.LastOf(dst).Prev(), dst.Addr().Next().Next(), dst.Addr()}
		for _, to := range samples {
			if !dst.Contains(to) || kernel.Covers(destinations[i+1:], kernel.SingleIP(to)) {
				continue
			}
			if out, gateway := routeFrom(from, to); out != nil {
				paths = append(paths, replyRoute{dst, out, gateway})
				break
			}
		}
	}
	return paths, err
}

// routeFrom returns the link and the gateway for a packet. The link is nil unless a unicast route leads there.
func routeFrom(from, to netip.Addr) (out netlink.Link, gateway netip.Addr) {
	routes, _ := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	if len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST {
		return nil, netip.Addr{}
	}
	out, _ = netlink.LinkByIndex(routes[0].LinkIndex)
	return out, kernel.Addr(routes[0].Gw)
}

// sourceToward returns the address that the host gives what it sends, or masquerades, to addr.
func sourceToward(addr netip.Addr) netip.Addr {
	if routes, _ := netlink.RouteGet(addr.AsSlice()); len(routes) > 0 {
		return kernel.Addr(routes[0].Src)
	}
	return netip.Addr{}
}

// RouteToHost makes a container answer masqueraded clients by ifName. A routed veth may have no address on the host, which
// then masquerades with that of its uplink, and the container may have a macvlan on that very subnet. The route goes with the
// interface. gateways are those of a routed veth of Cleat's.
func RouteToHost(ns *kernel.Namespace, ifName string, addr netip.Addr, gateways []netip.Addr) error {
	host := sourceToward(addr)
	if !host.IsGlobalUnicast() {
		return nil
	}
	return ns.Do(func() error {
		inner, err := requireLink(ifName)
		if err != nil {
			return err
		} else if out, _ := routeFrom(addr, host); out == nil || out.Attrs().Index == inner.Attrs().Index {
			return nil
		}
		routes, err := routesOf(inner, unix.RT_TABLE_MAIN)
		gateways = slices.Clone(gateways)
		for _, route := range routes {
			gateways = append(gateways, route.Gateway)
		}
		route := &netlink.Route{LinkIndex: inner.Attrs().Index, Dst: kernel.IPNet(kernel.SingleIP(host)), Scope: netlink.SCOPE_LINK}
		if i := slices.IndexFunc(gateways, func(gateway netip.Addr) bool { return gateway.BitLen() == host.BitLen() }); i >= 0 {
			route.Gw, route.Scope = gateways[i].AsSlice(), netlink.SCOPE_UNIVERSE
		}
		if addErr := netlink.RouteAdd(route); addErr != nil && !errors.Is(addErr, unix.EEXIST) {
			return fmt.Errorf("add the container's route to the host's address %s: %w", host, addErr)
		}
		return err
	})
}
