package link

import (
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

// SetDefaultRoute replaces a container's default routes of the gateway's family with a single route through that gateway
// on ifName. If the gateway is the unspecified address, the route goes directly to the link.
func SetDefaultRoute(ns *kernel.Namespace, ifName string, gateway netip.Addr) error {
	family := kernel.FamilyOf(gateway)
	want := ledger.Route{Route: cni.Route{Dst: netip.PrefixFrom(family.Any(), 0), Gateway: gateway}}
	return ns.Do(func() error {
		inner, err := requireLink(ifName)
		if err != nil {
			return err
		}
		routes, err := listMainRoutes(int(family))
		if err != nil {
			return fmt.Errorf("list the container's routes: %w", err)
		}
		routes = slices.DeleteFunc(routes, func(route netlink.Route) bool { return kernel.Prefix(route.Dst).Bits() > 0 })
		if len(routes) == 1 && routes[0].LinkIndex == inner.Attrs().Index && kernel.Addr(routes[0].Gw) == gatewayOf(want.Route) {
			return nil
		}
		// The gateway is tried first with a high metric, so that the container keeps its route if the kernel refuses it.
		trial := routeRequest(inner, want)
		trial.Priority = 1 << 30
		if err := netlink.RouteReplace(trial); err != nil {
			return cni.InvalidConfig.Errorf("default-route: %s cannot be reached on %s: %w", gateway, ifName, err)
		}
		for _, route := range routes {
			route.Flags = 0 // The kernel refuses a request with the flags that it reports.
			if err := netlink.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("delete the container's default route: %w", err)
			}
		}
		return errors.Join(addRoute(inner, want), netlink.RouteDel(trial))
	})
}

// RouteNetworks gives a container a route through gateway to each of the networks, unless its default route or
// another route already covers that network. It removes the routes that it added earlier and that are no
// longer needed, and no others.
func RouteNetworks(ns *kernel.Namespace, ifName string, gateway netip.Addr, networks []netip.Prefix) error {
	return ns.Do(func() error {
		inner, err := byName(ifName)
		if inner == nil {
			return err
		}
		handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return fmt.Errorf("open a netlink socket: %w", err)
		}
		defer handle.Close()
		family := kernel.FamilyOf(gateway)
		routes, err := kernel.Dump(func() ([]netlink.Route, error) { return handle.RouteList(inner, int(family)) })
		if err != nil {
			return fmt.Errorf("list the container's routes: %w", err)
		}
		var own, given []netip.Prefix
		for _, route := range routes {
			if route.Protocol == RouteProtocol {
				own = append(own, kernel.Prefix(route.Dst))
			} else {
				given = append(given, kernel.Prefix(route.Dst))
			}
		}
		// If no route leads to the gateway, the link is down or its routes are in another table.
		if !kernel.Covers(given, kernel.SingleIP(gateway)) {
			return nil
		}
		wanted := slices.DeleteFunc(kernel.OfFamily(networks, family), func(network netip.Prefix) bool {
			return kernel.Covers(given, network)
		})
		add, remove := kernel.Difference(own, wanted)
		routeTo := func(dst netip.Prefix) *netlink.Route {
			return &netlink.Route{
				LinkIndex: inner.Attrs().Index, Dst: kernel.IPNet(dst), Gw: gateway.AsSlice(), Protocol: RouteProtocol,
			}
		}
		for _, dst := range add {
			if err := handle.RouteAdd(routeTo(dst)); err != nil && !errors.Is(err, unix.EEXIST) {
				return fmt.Errorf("add the container's route to %s: %w", dst, err)
			}
		}
		for _, dst := range remove {
			if err := handle.RouteDel(routeTo(dst)); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("delete the container's route to %s: %w", dst, err)
			}
		}
		return nil
	})
}
