package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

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
