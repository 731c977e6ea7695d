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

// SetDefaultRoute makes a gateway on one of a container's interfaces its only way out for that family.
// The unspecified address makes that the link itself.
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
		// A gateway that the kernel refuses must not cost the container the route that it has.
		trial := routeRequest(inner, want)
		trial.Priority = 1 << 30
		if err := netlink.RouteReplace(trial); err != nil {
			return cni.InvalidConfig.Errorf("default-route: %s cannot be reached on %s: %w", gateway, ifName, err)
		}
		for _, route := range routes {
			route.Flags = 0 // Those that the kernel reports, it refuses in a request.
			if err := netlink.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("delete the container's default route: %w", err)
			}
		}
		return errors.Join(addRoute(inner, want), netlink.RouteDel(trial))
	})
}

// RouteNetworks gives a container a route by gateway to each of the networks, unless its default route or
// another leads there already. It removes those of its own routes that are no longer needed, and no others.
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
		// With no way to the gateway, the link is down or its routes are in another table.
		if !kernel.Covers(given, kernel.Alone(gateway)) {
			return nil
		}
		add, remove := kernel.Difference(own, slices.DeleteFunc(kernel.OfFamily(networks, family), func(network netip.Prefix) bool { return kernel.Covers(given, network) }))
		routeTo := func(dst netip.Prefix) *netlink.Route {
			return &netlink.Route{LinkIndex: inner.Attrs().Index, Dst: kernel.IPNet(dst), Gw: gateway.AsSlice(), Protocol: RouteProtocol}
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
