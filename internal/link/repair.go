package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Mend undoes what a Survey finds. It never enters the container, which may have been rearranged.
func Mend(veth ledger.Veth, survey *Survey, book *ledger.Ledger) error {
	port, err := Find(veth.Host)
	if port == nil {
		return err
	}
	if err := restoreName(port, veth.Host.Name); err != nil {
		return err
	}
	if veth.MTU != 0 {
		err = netlink.LinkSetMTU(port, veth.MTU)
	}
	if err := errors.Join(err, ensureIPv6(veth.Host.Name, "accept_ra", "0")); err != nil {
		return err
	} else if veth.Routed == nil {
		return mendBridged(port, veth, book)
	}
	err = errors.Join(Forward(veth.Addresses, book), route(port, veth))
	for _, address := range veth.Addresses {
		for _, bridge := range survey.unanswered(address.Addr()) {
			err = errors.Join(err, allowAnswering(address.Addr(), bridge, book), answerFor(address.Addr(), bridge))
		}
	}
	return err
}

// restoreName undoes a rename, since NetworkPolicy and the MAC spoof check know a port by its name. It may leave the link down.
func restoreName(port netlink.Link, name string) error {
	current := port.Attrs().Name
	if current == name {
		return nil
	} else if other, _ := byName(name); other != nil && other.Attrs().Index != port.Attrs().Index {
		return fmt.Errorf("%s cannot have its name %s back, since another link has that; rename the other", current, name)
	}
	err := netlink.LinkSetName(port, name)
	if errors.Is(err, unix.EBUSY) { // Before Linux 6.2 a link must be down for it.
		err = cmp.Or(netlink.LinkSetDown(port), netlink.LinkSetName(port, name))
		port.Attrs().Flags &^= net.FlagUp
	}
	if err != nil {
		return fmt.Errorf("rename %s back to %s: %w", current, name, err)
	}
	port.Attrs().Name = name
	return nil
}

func mendBridged(port netlink.Link, veth ledger.Veth, book *ledger.Ledger) error {
	veth.Bridge.OnConflict = "" // What has come since is not this container's to replace.
	if err := awaitOwner(veth.Bridge, book); err != nil {
		return err
	}
	bridge, err := EnsureBridge(veth.Bridge, veth.MTU, book)
	if err != nil {
		return err
	}
	if err := cmp.Or(enslave(port, bridge, veth), ensureHairpin(port, veth)); err != nil {
		return err
	}
	holder, err := byName(veth.Bridge.GatewayLink())
	if holder == nil {
		return err
	}
	// A bridge that was made again has another MAC address than the container remembers.
	if port.Attrs().MasterIndex != bridge.Attrs().Index && !veth.Down {
		_, err := awaitCarrier(veth.Host.Name, patience)
		if err := cmp.Or(err, awaitBridge(veth.Bridge), announce(holder, veth.Bridge.Gateways)); err != nil {
			return err
		}
	}
	for _, gateway := range new(Survey).unrouted(holder, veth.Bridge.Gateways) {
		// As the kernel itself makes it.
		route := &netlink.Route{LinkIndex: holder.Attrs().Index, Dst: kernel.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL, Priority: 256}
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
