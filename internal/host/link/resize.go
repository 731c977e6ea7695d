package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Resize changes the MTU of running containers.
//
// A veth silently drops a frame that is too large for the end that receives it, so a link's MTU cannot be lowered while anybody
// fills it. A route's MTU limits only what is sent. So senders are limited by their routes first, and links follow later.
type Resize struct {
	// Link is the MTU for the links. Send, which may be less, is the largest packet that a container is to send.
	Link, Send int
	// Known are the values that the pod network has given to links and routes. Any other is somebody's choice, and stays.
	Known []int
}

// Covers reports whether an MTU is the pod network's.
func (r Resize) Covers(mtu int) bool { return slices.Contains(r.Known, mtu) }

// Follows reports whether a container's interface has an MTU that is the pod network's.
func (r Resize) Follows(ns *kernel.Namespace, ifName string) (follows bool, err error) {
	err = ns.Do(func() error {
		inner, err := byName(ifName)
		follows = inner != nil && r.Covers(inner.Attrs().MTU)
		return err
	})
	return follows, err
}

// Veth changes one container's routes, both ends of its veth, and its bridge.
func (r Resize) Veth(veth ledger.Veth, ns *kernel.Namespace, ifName string) error {
	port, err := Find(veth.Host)
	if port == nil {
		return err
	}
	return r.veth(port, veth.Routes, ns, ifName)
}

// veth leaves alone those of the configured routes that have an MTU of their own.
func (r Resize) veth(port netlink.Link, configured []cni.Route, ns *kernel.Namespace, ifName string) error {
	inside := func(change func(inner netlink.Link) error) error {
		return ns.Do(func() error {
			inner, err := requireLink(ifName)
			if err != nil {
				return err
			}
			return change(inner)
		})
	}
	if err := inside(func(inner netlink.Link) error {
		return r.limitSending(inner, configured, max(inner.Attrs().MTU, r.Link))
	}); err != nil {
		return err
	}
	setInner := func() error { return inside(func(inner netlink.Link) error { return setMTU(inner, r.Link) }) }
	if err := r.bothEnds(port, setInner); err != nil {
		return err
	}
	return inside(func(inner netlink.Link) error { return r.limitSending(inner, configured, r.Link) })
}

// bothEnds keeps the host's end from being the larger one, since it is what limits the packets that the host sends and forwards.
func (r Resize) bothEnds(port netlink.Link, setInner func() error) error {
	if r.Link < port.Attrs().MTU {
		if err := r.hostEnd(port); err != nil {
			return err
		}
		return setInner()
	} else if err := setInner(); err != nil {
		return err
	}
	return r.hostEnd(port)
}

// hostEnd also keeps the port's bridge at the lowest MTU of its ports. The kernel does that itself, unless the bridge was
// ever given an MTU.
func (r Resize) hostEnd(port netlink.Link) error {
	if port.Attrs().MTU == r.Link {
		return nil
	} else if err := setMTU(port, r.Link); err != nil || port.Attrs().MasterIndex == 0 {
		return err
	}
	bridge, err := netlink.LinkByIndex(port.Attrs().MasterIndex)
	if err != nil || bridge.Attrs().MTU == r.Link || !r.Covers(bridge.Attrs().MTU) {
		return err
	}
	ports, err := portsOf(bridge)
	if err != nil || slices.ContainsFunc(ports, func(other netlink.Link) bool { return other.Attrs().MTU < r.Link }) {
		return err
	}
	return setMTU(bridge, r.Link)
}

func setMTU(link netlink.Link, mtu int) error {
	if link.Attrs().MTU == mtu {
		return nil
	} else if err := netlink.LinkSetMTU(link, mtu); err != nil {
		return fmt.Errorf("give %s the MTU %d: %w", link.Attrs().Name, mtu, err)
	}
	return nil
}

// limitSending sets the limit Send on a container's interface whose MTU is linkMTU, or removes it if the link is no larger.
func (r Resize) limitSending(inner netlink.Link, configured []cni.Route, linkMTU int) error {
	limit := r.Send
	if limit >= linkMTU {
		limit = 0
	}
	routes, err := allRoutes()
	type rank struct {
		dst                netip.Prefix
		table, tos, metric int
	}
	// Of routes with one rank the kernel uses the first, which is also the one that a replacement hits.
	shadowed := map[rank]bool{}
	for _, route := range routes {
		at := rank{kernel.Prefix(route.Dst), route.Table, route.Tos, route.Priority}
		chosen := slices.ContainsFunc(configured, func(own cni.Route) bool { return own.MTU != 0 && own.Dst.Masked() == at.dst })
		// A replacement would make an advertised route permanent.
		if route.Type == unix.RTN_UNICAST && route.LinkIndex == inner.Attrs().Index && route.Protocol != unix.RTPROT_RA &&
			!shadowed[at] && !chosen && route.MTU != limit && (route.MTU == 0 || r.Covers(route.MTU)) {
			route.MTU, route.Flags = limit, route.Flags&unix.RTNH_F_ONLINK
			// IPv6 raises a route's MTU with its link's, unless it is locked. With IPv4, a lock would turn path MTU discovery off.
			route.MTULock = limit != 0 && route.Family == netlink.FAMILY_V6
			if failure := netlink.RouteReplace(&route); failure != nil {
				err = errors.Join(err, fmt.Errorf("set the MTU of the container's route to %s: %w", at.dst, failure))
			}
		}
		shadowed[at] = true
	}
	return err
}

// ForeignVeths changes the containers that another plugin has put on the bridge which is the gateway of one of the subnets.
// All ports of a bridge must agree.
func (r Resize) ForeignVeths(subnets []netip.Prefix) error {
	addresses, addressesErr := allAddresses()
	links, err := kernel.Dump(netlink.LinkList)
	if err := errors.Join(addressesErr, err); err != nil {
		return fmt.Errorf("list links and addresses: %w", err)
	}
	namespaces := sync.OnceValue(scanNamespaces)
	for _, port := range links {
		attrs := port.Attrs()
		isGateway := func(address netlink.Addr) bool {
			return address.LinkIndex == attrs.MasterIndex && slices.Contains(subnets, kernel.Prefix(address.IPNet).Masked())
		}
		if port.Type() != "veth" || hasMark(port) || attrs.NetNsID < 0 || !r.Covers(attrs.MTU) || !slices.ContainsFunc(addresses, isGateway) {
			continue
		}
		i := slices.IndexFunc(namespaces(), func(found namespaceContents) bool { return int(found.id) == attrs.NetNsID })
		if i < 0 {
			continue
		} else if failure := r.foreignVeth(port, namespaces()[i].path); failure != nil && Exists(attrs.Name) {
			err = errors.Join(err, fmt.Errorf("the container at %s: %w", attrs.Name, failure))
		}
	}
	return err
}

func (r Resize) foreignVeth(port netlink.Link, path string) error {
	ns, err := kernel.OpenNamespace(path)
	if err != nil {
		return err
	}
	defer ns.Close()
	var inner netlink.Link
	if err := ns.Do(func() (err error) { inner, err = netlink.LinkByIndex(port.Attrs().ParentIndex); return err }); err != nil {
		return err
	}
	// The path may lead to another container by now.
	if outer, _, err := Peer(ns, inner.Attrs().Name); err != nil || outer.Attrs().Index != port.Attrs().Index || !r.Covers(inner.Attrs().MTU) {
		return err
	}
	return r.veth(port, nil, ns, inner.Attrs().Name)
}
