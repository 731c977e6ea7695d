package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Repair undoes what a Survey finds, for any number of veths. What they share is done once for each
// bridge, so that its cost is linear. It never enters a container, which may have been rearranged.
type Repair struct {
	snapshot *Snapshot
	book     *ledger.Ledger
	bridges  map[string]*repairedBridge
	routes   RouteCache
}

// repairedBridge is a bridge as some records describe it. Those that differ in any way have another.
type repairedBridge struct {
	want ledger.Bridge
	link netlink.Link
	err  error
	// joined are the ports that it had lost.
	joined []ledger.HostLink
}

// NewRepair begins one, which Finish must end.
func NewRepair(snapshot *Snapshot, book *ledger.Ledger) *Repair {
	return &Repair{snapshot: snapshot, book: book, bridges: map[string]*repairedBridge{}}
}

// Veth repairs the host's side of one.
func (r *Repair) Veth(veth ledger.Veth) error {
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
		return r.bridged(port, veth)
	}
	err = errors.Join(forward(veth.Addresses, &r.routes, r.book), connectRouted(port, veth, &r.routes))
	for _, address := range veth.Addresses {
		for _, bridge := range r.snapshot.missingProxyEntries(address.Addr()) {
			err = errors.Join(err, enableProxyNDP(address.Addr(), bridge, r.book), addProxyEntry(address.Addr(), bridge))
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

func (r *Repair) bridged(port netlink.Link, veth ledger.Veth) error {
	veth.Bridge.OnConflict = "" // What has come since is not this container's to replace.
	key := fmt.Sprint(veth.Bridge, veth.MTU)
	bridge := r.bridges[key]
	if bridge == nil {
		bridge = &repairedBridge{want: veth.Bridge, err: awaitOwner(veth.Bridge, r.book)}
		if r.bridges[key] = bridge; bridge.err == nil {
			bridge.link, bridge.err = EnsureBridge(veth.Bridge, veth.MTU, r.book)
			r.routes = RouteCache{} // The bridge may have a new route.
		}
	}
	if bridge.err != nil {
		return bridge.err
	} else if err := cmp.Or(enslave(port, bridge.link, veth), ensureHairpin(port, veth)); err != nil {
		return err
	}
	if port.Attrs().MasterIndex != bridge.link.Attrs().Index && !veth.Down {
		bridge.joined = append(bridge.joined, veth.Host)
	}
	return nil
}

// Finish repairs what needs a bridge's ports to be in place.
func (r *Repair) Finish() (err error) {
	// One wait serves all ports, however many have a container that keeps its end down.
	after, deadline := new(Snapshot), time.Now().Add(carrierTimeout)
	for _, bridge := range r.bridges {
		holder, lookErr := byName(bridge.want.GatewayLink())
		if err = errors.Join(err, lookErr); holder != nil && bridge.err == nil {
			err = errors.Join(err, bridge.announce(holder, deadline), restoreSubnetRoutes(holder, after.unrouted(holder, bridge.want.Gateways)))
		}
	}
	clear(r.bridges)
	return err
}

// carrierTimeout covers the second that the kernel may take to notice a carrier.
const carrierTimeout = 2 * time.Second

// announce is for a bridge that was made again, which may have another MAC address than its containers remember.
func (b *repairedBridge) announce(holder netlink.Link, deadline time.Time) error {
	if len(b.joined) == 0 {
		return nil
	}
	for _, port := range b.joined {
		_, _ = awaitCarrier(port.Name, time.Until(deadline)) // One that is down or deleted has nobody to tell.
	}
	return cmp.Or(awaitBridge(b.want), announce(holder, b.want.Gateways))
}

func restoreSubnetRoutes(holder netlink.Link, gateways []netip.Prefix) (err error) {
	for _, gateway := range gateways {
		// As the kernel itself makes it.
		route := &netlink.Route{LinkIndex: holder.Attrs().Index, Dst: kernel.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL, Priority: 256}
		if gateway.Addr().Is4() {
			route.Scope, route.Src, route.Priority = netlink.SCOPE_LINK, gateway.Addr().AsSlice(), 0
		}
		if addErr := netlink.RouteAppend(route); addErr != nil && !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, fmt.Errorf("add the route to %s: %w", gateway.Masked(), addErr))
		}
	}
	return err
}
