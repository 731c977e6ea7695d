package link

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// unrouted returns the gateways whose subnet has lost its route to the bridge.
func unrouted(want ledger.Bridge) ([]netip.Prefix, error) {
	bridge, err := byName(want.Name)
	if bridge == nil || len(want.Gateways) == 0 {
		return nil, err
	}
	routes, err := allRoutes()
	return slices.DeleteFunc(slices.Clone(want.Gateways), func(gateway netip.Prefix) bool {
		return gateway.IsSingleIP() || slices.ContainsFunc(routes, func(route netlink.Route) bool {
			return route.LinkIndex == bridge.Attrs().Index && kernel.Prefix(route.Dst) == gateway.Masked()
		})
	}), err
}

// checkRouting is the part of CheckBridge that goes beyond the links themselves.
func checkRouting(veth ledger.Veth) error {
	gateways, err := unrouted(veth.Bridge)
	faults := []error{err}
	for _, gateway := range gateways {
		faults = append(faults, fmt.Errorf("the host has no route to %s on %s", gateway.Masked(), veth.Bridge.Name))
	}
	for _, name := range []string{veth.Bridge.Name, veth.Host.Name} {
		if value, err := kernel.LinkSysctl("ipv6", name, "accept_ra").Get(); err == nil && value != "0" {
			faults = append(faults, fmt.Errorf("%s accepts router advertisements from containers", name))
		}
	}
	return errors.Join(faults...)
}

// Mend undoes what CheckBridge finds. It never enters the container, which may have been rearranged.
func Mend(veth ledger.Veth, note Noter) error {
	port, err := Find(veth.Host)
	if port == nil {
		return err
	}
	veth.Bridge.OnConflict = "" // What has come since is not this container's to replace.
	bridge, err := EnsureBridge(veth.Bridge, veth.MTU, note)
	if err != nil {
		return err
	}
	if veth.MTU != 0 {
		err = netlink.LinkSetMTU(port, veth.MTU)
	}
	if err := errors.Join(err, ensureIPv6(veth.Host.Name, "accept_ra", "0"), enslave(port, bridge, veth)); err != nil {
		return err
	}
	// A bridge that was made again has another MAC address than the container remembers.
	if port.Attrs().MasterIndex != bridge.Attrs().Index && !veth.Down {
		_, err := awaitCarrier(veth.Host.Name, patience)
		if err := cmp.Or(err, awaitBridge(veth.Bridge), announce(bridge, veth.Bridge.Gateways)); err != nil {
			return err
		}
	}
	gateways, err := unrouted(veth.Bridge)
	for _, gateway := range gateways {
		// As the kernel itself makes it.
		route := &netlink.Route{LinkIndex: bridge.Attrs().Index, Dst: kernel.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL, Priority: 256}
		if gateway.Addr().Is4() {
			route.Scope, route.Src, route.Priority = netlink.SCOPE_LINK, gateway.Addr().AsSlice(), 0
		}
		if addErr := netlink.RouteAppend(route); addErr != nil {
			err = errors.Join(err, fmt.Errorf("add the route to %s: %w", gateway.Masked(), addErr))
		}
	}
	return err
}

// Probe reports whether the kernel can make a link of this type, by trying in a namespace of its own.
func Probe(kind string) error {
	return kernel.InNewNamespace(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "probe"
		return netlink.LinkAdd(&netlink.GenericLink{LinkAttrs: attrs, LinkType: kind})
	})
}
