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
		inner, err := need(ifName)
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
