package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	tunnelAlias = aliasPrefix + "overlay"
	// RouteProtocol marks the routes between nodes as Cleat's. Each further overlay adds its own number to it.
	RouteProtocol = 204
	// FelixProtocol marks the routes that Calico's Felix makes on other links than its own. On those, they have the protocol boot.
	FelixProtocol = 80
)

// IsTunnel reports whether a link is a device of any overlay.
func IsTunnel(found netlink.Link) bool { return strings.HasPrefix(found.Attrs().Alias, tunnelAlias) }

// IsTunnelOf reports whether a link is a device of the given overlay.
func IsTunnelOf(slot ledger.Slot, found netlink.Link) bool {
	return found.Attrs().Alias == slot.Mark(tunnelAlias, "-")
}

// ProtocolOf returns the protocol number that marks an overlay's routes and routing rules.
func ProtocolOf(slot ledger.Slot) uint8 { return RouteProtocol + uint8(slot) }

func isOverlayProtocol(protocol uint8) bool {
	return protocol >= RouteProtocol && protocol < ProtocolOf(ledger.Slots)
}

// RemoveTunnels deletes an overlay's devices, except those named in keep.
func RemoveTunnels(slot ledger.Slot, keep ...string) error {
	links, err := kernel.Dump(netlink.LinkList)
	for _, found := range links {
		if IsTunnelOf(slot, found) && !slices.Contains(keep, found.Attrs().Name) {
			err = errors.Join(err, removeTunnel(found))
		}
	}
	return err
}

// IPIPDevice is the IPIP device that the kernel's module gives every namespace.
const IPIPDevice = "tunl0"

// removeTunnel puts IPIPDevice back as the kernel makes it, since it cannot be deleted.
func removeTunnel(device netlink.Link) error {
	if device.Attrs().Name != IPIPDevice {
		return Delete(Identify(device))
	}
	addresses, err := netlink.AddrList(device, netlink.FAMILY_V4)
	for _, address := range addresses {
		err = errors.Join(err, netlink.AddrDel(device, &address))
	}
	const defaultMTU = 1480
	if err = errors.Join(err, netlink.LinkSetDown(device), netlink.LinkSetMTU(device, defaultMTU)); err == nil {
		err = netlink.LinkSetAlias(device, "")
	}
	if err != nil {
		return fmt.Errorf("take %s out of use: %w", IPIPDevice, err)
	}
	return nil
}

// RemoveOverlay deletes an overlay's devices, routes and routing rules.
func RemoveOverlay(slot ledger.Slot) error {
	routes, err := OverlayRoutes()
	for _, route := range routes {
		if uint8(route.Protocol) == ProtocolOf(slot) {
			err = errors.Join(err, RemoveRoute(route))
		}
	}
	rules := slices.DeleteFunc(OverlayRules(), func(rule netlink.Rule) bool { return rule.Protocol != ProtocolOf(slot) })
	return errors.Join(err, removeRules(rules), RemoveTunnels(slot))
}

// BringUpTunnel marks a device as an overlay's, configures it and sets it up. wrong describes each
// thing that it had to correct.
func BringUpTunnel(slot ledger.Slot, device netlink.Link, mtu int) (wrong []string, err error) {
	attrs := device.Attrs()
	if !IsTunnelOf(slot, device) {
		err = netlink.LinkSetAlias(device, slot.Mark(tunnelAlias, "-"))
	}
	if attrs.MTU != mtu {
		wrong = append(wrong, fmt.Sprintf("%s had the MTU %d", attrs.Name, attrs.MTU))
		err = errors.Join(err, netlink.LinkSetMTU(device, mtu))
	}
	err = errors.Join(err, ensureIPv6(attrs.Name, "accept_ra", "0"), ensureIPv6(attrs.Name, "accept_dad", "0"))
	if attrs.Flags&net.FlagUp == 0 {
		wrong, err = append(wrong, attrs.Name+" was down"), errors.Join(err, netlink.LinkSetUp(device))
	}
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("set %s up: %w; another program or device has its UDP port, so stop that or set another port", attrs.Name, err)
	} else if err != nil {
		return nil, fmt.Errorf("set %s up: %w", attrs.Name, err)
	}
	return wrong, nil
}

// OverlayRoutes lists the routes of all overlays.
func OverlayRoutes() ([]netlink.Route, error) {
	routes, err := MainRoutes()
	return slices.DeleteFunc(routes, func(route netlink.Route) bool { return !isOverlayProtocol(uint8(route.Protocol)) }), err
}

// RemoveOverlayRoutes deletes the routes of all overlays.
func RemoveOverlayRoutes() error {
	routes, err := OverlayRoutes()
	for _, route := range routes {
		err = errors.Join(err, RemoveRoute(route))
	}
	return err
}

// OverlayRules lists the routing rules of all overlays. A kernel with one table has none.
func OverlayRules() []netlink.Rule {
	rules, _ := allRules()
	return slices.DeleteFunc(rules, func(rule netlink.Rule) bool { return !isOverlayProtocol(rule.Protocol) })
}

// RemoveOverlayRules deletes the routing rules of all overlays.
func RemoveOverlayRules() error { return removeRules(OverlayRules()) }

func removeRules(rules []netlink.Rule) (err error) {
	for _, found := range rules {
		rule := netlink.NewRule()
		rule.Family, rule.Priority, rule.Protocol = found.Family, found.Priority, found.Protocol
		if failure := netlink.RuleDel(rule); failure != nil && !errors.Is(failure, unix.ENOENT) {
			err = errors.Join(err, fmt.Errorf("delete the routing rule %d: %w", rule.Priority, failure))
		}
	}
	return err
}

// RemoveRoute deletes a route. The request names the protocol, so next hops that others
// have added to the route stay.
func RemoveRoute(route netlink.Route) error {
	route.Flags = 0 // The kernel refuses a request with the flags that it reports.
	if err := netlink.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete the route to %s: %w", route.Dst, err)
	}
	return nil
}

// MainRoutes lists the main table in both families.
func MainRoutes() ([]netlink.Route, error) {
	routes, err := listMainRoutes(netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("list the routes: %w", err)
	}
	return routes, nil
}

// DisownOverlay takes Cleat's marks off the tunnel devices and routes, which go on working.
func DisownOverlay() error {
	return LeaveOverlay(func(netlink.Route) (netlink.RouteProtocol, bool) { return unix.RTPROT_BOOT, false })
}

// LeaveOverlay is DisownOverlay where next gives each route's new mark, or says that the next owner has replaced the route.
func LeaveOverlay(next func(netlink.Route) (_ netlink.RouteProtocol, replaced bool)) error {
	routes, err := MainRoutes()
	type rank struct {
		dst         netip.Prefix
		tos, metric int
	}
	taken := map[rank]bool{}
	for _, route := range routes {
		at := rank{kernel.Prefix(route.Dst), route.Tos, route.Priority}
		switch protocol, replaced := next(route); {
		case !isOverlayProtocol(uint8(route.Protocol)):
		case replaced || taken[at] || len(route.MultiPath) > 0:
			// A replace request would change the other program's route, which carries the traffic anyway.
			err = errors.Join(err, RemoveRoute(route))
		default:
			route.Protocol, route.Flags = protocol, route.Flags&unix.RTNH_F_ONLINK
			err = errors.Join(err, netlink.RouteReplace(&route))
		}
		taken[at] = true
	}
	links, listErr := kernel.Dump(netlink.LinkList)
	for _, found := range links {
		if IsTunnel(found) {
			err = errors.Join(err, netlink.LinkSetAlias(found, ""))
		}
	}
	if err := errors.Join(err, listErr); err != nil {
		return fmt.Errorf("leave the overlay to its next owner: %w", err)
	}
	return nil
}
