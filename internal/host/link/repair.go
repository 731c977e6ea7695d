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

// Repair fixes what a Snapshot finds wrong, for any number of veths. Work that they share is done once for each bridge,
// so that the cost is linear. It never enters a container, since a container may have changed its own network on purpose.
type Repair struct {
	snapshot *Snapshot
	book     *ledger.Ledger
	bridges  map[string]*repairedBridge
	routes   RouteCache
}

// repairedBridge is the state of one bridge's repair. Records that describe the same bridge
// differently each get their own.
type repairedBridge struct {
	want ledger.Bridge
	link netlink.Link
	err  error
	// joined lists the ports that had been detached from the bridge, and that the repair attached again.
	joined []ledger.HostLink
}

// NewRepair starts a repair. The caller must end it with Finish.
func NewRepair(snapshot *Snapshot, book *ledger.Ledger) *Repair {
	return &Repair{snapshot: snapshot, book: book, bridges: map[string]*repairedBridge{}}
}

// Veth repairs the host's side of one veth.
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

// restoreName gives a renamed port its name back, since NetworkPolicy and the MAC spoof check know a port by name.
// It may leave the link down.
func restoreName(port netlink.Link, name string) error {
	current := port.Attrs().Name
	if current == name {
		return nil
	} else if other, _ := byName(name); other != nil && other.Attrs().Index != port.Attrs().Index {
		return fmt.Errorf("%s cannot have its name %s back, since another link has that; rename the other", current, name)
	}
	err := netlink.LinkSetName(port, name)
	if errors.Is(err, unix.EBUSY) { // Before Linux 6.2, only a link that is down can be renamed.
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
	veth.Bridge.OnConflict = "" // A repair must not replace addresses that were added after this container's ADD.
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

// Finish does the repairs that need all of a bridge's ports to be attached.
func (r *Repair) Finish() (err error) {
	// All ports share one deadline, so containers that keep their end down do not each add a wait.
	after, deadline := new(Snapshot), time.Now().Add(carrierTimeout)
	for _, bridge := range r.bridges {
		holder, lookErr := byName(bridge.want.GatewayLink())
		if err = errors.Join(err, lookErr); holder != nil && bridge.err == nil {
			err = errors.Join(err, bridge.announce(holder, deadline))
			err = errors.Join(err, restoreSubnetRoutes(holder, after.unrouted(holder, bridge.want.Gateways)))
		}
	}
	clear(r.bridges)
	return err
}

// carrierTimeout covers the second that the kernel may take to notice a carrier.
const carrierTimeout = 2 * time.Second

// announce tells containers the MAC address of a bridge that was made again, since they may have cached its old one.
func (b *repairedBridge) announce(holder netlink.Link, deadline time.Time) error {
	if len(b.joined) == 0 {
		return nil
	}
	for _, port := range b.joined {
		_, _ = awaitCarrier(port.Name, time.Until(deadline)) // A port that is down or deleted needs no announcement.
	}
	return cmp.Or(awaitBridge(b.want), announce(holder, b.want.Gateways))
}

func restoreSubnetRoutes(holder netlink.Link, gateways []netip.Prefix) (err error) {
	for _, gateway := range gateways {
		// This is the route that the kernel itself makes for an address.
		route := &netlink.Route{
			LinkIndex: holder.Attrs().Index, Dst: kernel.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL, Priority: 256,
		}
		if gateway.Addr().Is4() {
			route.Scope, route.Src, route.Priority = netlink.SCOPE_LINK, gateway.Addr().AsSlice(), 0
		}
		if addErr := netlink.RouteAppend(route); addErr != nil && !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, fmt.Errorf("add the route to %s: %w", gateway.Masked(), addErr))
		}
	}
	return err
}
