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

// configure gives the container's interface its addresses and routes. On a routed link it has no neighbours in their subnets.
func configure(inside ledger.Inside, ifName string, routed bool) error {
	link, err := need(ifName)
	if err != nil {
		return err
	}
	switch {
	case link.Attrs().RawFlags&unix.IFF_NOARP != 0: // It has no neighbours to ask.
	case inside.DAD:
		// The enhanced form knows its own probe when hairpin mode reflects it.
		err = errors.Join(ensureIPv6(ifName, "enhanced_dad", "1"), ensureIPv6(ifName, "accept_dad", "1"))
	case len(inside.Addresses) > 0:
		err = ensureIPv6(ifName, "accept_dad", "0")
	}
	if anyIPv6(inside.Addresses) {
		err = errors.Join(err, enableIPv6(ifName), ensureIPv6("lo", "disable_ipv6", "0"), ensureIPv6(ifName, "keep_addr_on_down", "1"))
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
		return fmt.Errorf("raise %s: %w", ifName, err)
	}
	for _, route := range inside.Routes {
		add := prependRoute
		if routed && isOffLink(route.Gateway, inside) {
			add = prependByNeighbour
		}
		if err := add(link, ledger.Route{Route: route}); err != nil {
			return err
		}
	}
	return nil
}

// isOffLink reports whether a gateway is in a routed interface's subnet, where only the host's end has a direct route.
func isOffLink(gateway netip.Addr, inside ledger.Inside) bool {
	return slices.ContainsFunc(inside.Addresses, func(address netip.Prefix) bool { return address.Contains(gateway) }) &&
		!slices.ContainsFunc(inside.Routes, func(route cni.Route) bool { return route.Dst == kernel.Alone(gateway) && !route.Gateway.IsValid() })
}

// prependByNeighbour gives such a gateway a direct route for as long as the kernel takes to accept it.
// The flag onlink would do the same, but IPv6 has it only from Linux 4.16.
func prependByNeighbour(link netlink.Link, route ledger.Route) error {
	direct := ledger.Route{Route: cni.Route{Dst: kernel.Alone(route.Gateway), Scope: new(unix.RT_SCOPE_LINK)}}
	if err := prependRoute(link, direct); err != nil {
		return err
	}
	return errors.Join(prependRoute(link, route), deleteRoutes(link, []ledger.Route{direct}))
}

// finish waits until the container's interface can be used.
func finish(inside ledger.Inside, ifName string) (netlink.Link, error) {
	link, err := awaitCarrier(ifName, patience)
	if err == nil && anyIPv6(inside.Addresses) {
		err = awaitIPv6(link)
	}
	return link, err
}

// announceWhenRaised has the kernel tell the neighbours a link's MAC address whenever it
// comes up or gets another. They may remember the last holder of its addresses.
func announceWhenRaised(name string, addresses []netip.Prefix) (err error) {
	if len(addresses) == 0 {
		return nil
	} else if anyIPv6(addresses) {
		err = ensureIPv6(name, "ndisc_notify", "1")
	}
	return errors.Join(err, kernel.LinkSysctl("ipv4", name, "arp_notify").Set("1"))
}

// announce has it tell them now, by setting that address again.
func announce(link netlink.Link, addresses []netip.Prefix) error {
	if len(addresses) == 0 {
		return nil
	}
	name := link.Attrs().Name
	if err := errors.Join(announceWhenRaised(name, addresses), netlink.LinkSetHardwareAddr(link, link.Attrs().HardwareAddr)); err != nil {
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
