package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// configure gives the container's interface its addresses and routes, and sets it up. If routed is true, the addresses
// get no route to their subnets, since the interface has no neighbours there.
func configure(inside ledger.Inside, ifName string, routed bool) error {
	link, err := requireLink(ifName)
	if err != nil {
		return err
	}
	switch {
	case link.Attrs().RawFlags&unix.IFF_NOARP != 0: // Such a link does no duplicate address detection.
	case inside.DAD:
		// Enhanced DAD recognises its own probe when hairpin mode reflects it.
		err = errors.Join(ensureIPv6(ifName, "enhanced_dad", "1"), ensureIPv6(ifName, "accept_dad", "1"))
	case len(inside.Addresses) > 0:
		err = ensureIPv6(ifName, "accept_dad", "0")
	}
	if anyIPv6(inside.Addresses) {
		err = errors.Join(err, enableIPv6(ifName), ensureIPv6("lo", "disable_ipv6", "0"),
			ensureIPv6(ifName, "keep_addr_on_down", "1"))
	}
	if err != nil {
		return err
	}
	for _, address := range inside.Addresses {
		if err := addAddress(link, address, inside.DAD, routed); err != nil {
			return err
		}
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("set %s up: %w", ifName, err)
	}
	for _, route := range inside.Routes {
		add := prependRoute
		if routed && isOffLink(route.Gateway, inside) {
			add = prependViaTemporaryRoute
		}
		if err := add(link, ledger.Route{Route: route}); err != nil {
			return err
		}
	}
	return nil
}

// isOffLink reports whether a gateway is in the subnet of a routed interface but has no direct route. On such an
// interface, only the host's end has one.
func isOffLink(gateway netip.Addr, inside ledger.Inside) bool {
	return slices.ContainsFunc(inside.Addresses, func(address netip.Prefix) bool { return address.Contains(gateway) }) &&
		!slices.ContainsFunc(inside.Routes, func(route cni.Route) bool {
			return route.Dst == kernel.SingleIP(gateway) && !route.Gateway.IsValid()
		})
}

// prependViaTemporaryRoute adds a route through an off-link gateway. It gives the gateway a direct route just long enough
// for the kernel to accept the new one. The onlink flag would do the same, but IPv6 has it only from Linux 4.16.
func prependViaTemporaryRoute(link netlink.Link, route ledger.Route) error {
	direct := ledger.Route{Route: cni.Route{Dst: kernel.SingleIP(route.Gateway), Scope: new(unix.RT_SCOPE_LINK)}}
	if err := prependRoute(link, direct); err != nil {
		return err
	}
	return errors.Join(prependRoute(link, route), deleteRoutes(link, []ledger.Route{direct}))
}

// awaitUsable waits until the container's interface can be used.
func awaitUsable(inside ledger.Inside, ifName string) (netlink.Link, error) {
	link, err := awaitCarrier(ifName, settleTimeout)
	if err == nil && anyIPv6(inside.Addresses) {
		err = awaitIPv6(link)
	}
	return link, err
}

// announceOnLinkUp has the kernel announce a link's MAC address whenever the link comes up or the address changes.
// Neighbours may still have cached the MAC address of the previous holder of its IP addresses.
func announceOnLinkUp(name string, addresses []netip.Prefix) (err error) {
	if len(addresses) == 0 {
		return nil
	} else if anyIPv6(addresses) {
		err = ensureIPv6(name, "ndisc_notify", "1")
	}
	return errors.Join(err, kernel.LinkSysctl("ipv4", name, "arp_notify").Set("1"))
}

// announce has the kernel announce a link's MAC address now, by setting the same address again.
func announce(link netlink.Link, addresses []netip.Prefix) error {
	if len(addresses) == 0 {
		return nil
	}
	name := link.Attrs().Name
	err := errors.Join(announceOnLinkUp(name, addresses), netlink.LinkSetHardwareAddr(link, link.Attrs().HardwareAddr))
	if err != nil {
		return fmt.Errorf("announce %s: %w", name, err)
	}
	return nil
}

// InUseInside reports whether a container's interface has one of the addresses.
func InUseInside(ns *kernel.Namespace, ifName string, addresses []netip.Prefix) (inUse bool) {
	_ = ns.Do(func() error {
		inUse = slices.ContainsFunc(addresses, func(address netip.Prefix) bool { return HasAddress(ifName, address) })
		return nil
	})
	return inUse
}

// LacksInterface reports whether a namespace certainly has neither an interface of that name, nor any of the addresses.
func LacksInterface(ns *kernel.Namespace, ifName string, addresses []netip.Prefix) (lacks bool) {
	err := ns.Do(func() error {
		named, err := byName(ifName)
		own := ownAddresses()
		lacks = named == nil && !slices.ContainsFunc(addresses, func(address netip.Prefix) bool { return own[address.Addr()] != 0 })
		return err
	})
	return lacks && err == nil
}

// CheckInterface reports how a container's interface differs from the result of its ADD. A route counts in any table,
// since a later plugin may have moved it. An empty kind matches any type of link.
func CheckInterface(ns *kernel.Namespace, want cni.Interface, kind string, up bool, addresses []netip.Prefix, routes []cni.Route) error {
	return ns.Do(func() error {
		link, err := requireLink(want.Name)
		if err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
		var faults []error
		if kind != "" && link.Type() != kind {
			faults = append(faults, fmt.Errorf("%s is a %s, not a %s", want.Name, link.Type(), kind))
		} else if up && link.Attrs().Flags&net.FlagUp == 0 {
			faults = append(faults, fmt.Errorf("%s is down", want.Name))
		}
		if mac, _ := net.ParseMAC(want.MAC); mac != nil && !slices.Equal(mac, link.Attrs().HardwareAddr) {
			faults = append(faults, fmt.Errorf("%s has the MAC address %s, not %s", want.Name, link.Attrs().HardwareAddr, mac))
		}
		have, err := addressesOf(link)
		faults = append(faults, err)
		for _, address := range addresses {
			if !slices.Contains(prefixes(have), address) {
				faults = append(faults, fmt.Errorf("%s lacks the address %s", want.Name, address))
			}
		}
		installed, err := allRoutes()
		faults = append(faults, err)
		for _, route := range routes {
			if !slices.ContainsFunc(installed, func(r netlink.Route) bool { return serves(r, route) }) {
				faults = append(faults, fmt.Errorf("the container lacks its route to %s", route.Dst))
			}
		}
		return errors.Join(faults...)
	})
}

// The functions below start from the container's interface, so they need no record.

func hasCarrier(found netlink.Link) bool { return found.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 }

// CheckCarrier returns an error if a container's interface is a veth whose other end is down. Other kinds of link are not
// checked: their carrier is that of the host's uplink, so a new container would do no better.
func CheckCarrier(ns *kernel.Namespace, ifName string) error {
	return ns.Do(func() error {
		inner, _ := byName(ifName)
		if inner != nil && inner.Type() == "veth" && inner.Attrs().Flags&net.FlagUp != 0 && !hasCarrier(inner) {
			return fmt.Errorf("%s has no carrier, as its other end is down", ifName)
		}
		return nil
	})
}

// CheckHostEnd returns an error if a container's veth leads nowhere: its host end is on a bridge that is down, or is on
// no bridge and has no routes to the addresses. Anything that cannot be inspected passes.
func CheckHostEnd(ns *kernel.Namespace, ifName string, addresses []netip.Prefix) error {
	port, _, _ := Peer(ns, ifName)
	if port == nil {
		return nil
	} else if index := port.Attrs().MasterIndex; index != 0 {
		master := linkAt(index)
		if master != nil && master.Type() == "bridge" && master.Attrs().Flags&net.FlagUp == 0 {
			return fmt.Errorf("%s is cut off, as bridge %s is down", ifName, master.Attrs().Name)
		}
		return nil
	}
	routes, err := hostRoutes()
	for _, address := range addresses {
		if err == nil && !slices.ContainsFunc(routes, func(route netlink.Route) bool {
			return route.LinkIndex == port.Attrs().Index && kernel.Prefix(route.Dst).Contains(address.Addr())
		}) {
			return fmt.Errorf("%s is cut off, as its other end %s is on no bridge and has no route to %s",
				ifName, port.Attrs().Name, address.Addr())
		}
	}
	return nil
}

// BridgedInside reports whether a container has put its interface on a bridge of its own, as it does for a
// virtual machine. The machine then has the addresses and routes. KubeVirt also renames the interface, and gives
// its name to a dummy link.
func BridgedInside(ns *kernel.Namespace, ifName string) (bridged bool) {
	isPort := func(found netlink.Link) bool {
		if found.Attrs().MasterIndex == 0 || found.Attrs().NetNsID < 0 || !hasCarrier(found) {
			return false
		}
		master, _ := netlink.LinkByIndex(found.Attrs().MasterIndex)
		return master != nil && master.Type() == "bridge"
	}
	_ = ns.Do(func() error {
		named, err := requireLink(ifName)
		if err != nil {
			return err
		}
		candidates := []netlink.Link{named}
		if named.Type() == "dummy" {
			candidates, err = kernel.Dump(netlink.LinkList)
		}
		bridged = slices.ContainsFunc(candidates, isPort)
		return err
	})
	return bridged
}
