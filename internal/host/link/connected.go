package link

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// These start from the container's interface, and so need no record.

func hasCarrier(found netlink.Link) bool { return found.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 }

// CheckCarrier reports a container's veth whose other end is down. Any other
// kind of link follows the host's uplink, which a new container would need too.
func CheckCarrier(ns *kernel.Namespace, ifName string) error {
	return ns.Do(func() error {
		inner, _ := byName(ifName)
		if inner != nil && inner.Type() == "veth" && inner.Attrs().Flags&net.FlagUp != 0 && !hasCarrier(inner) {
			return fmt.Errorf("%s has no carrier, as its other end is down", ifName)
		}
		return nil
	})
}

// CheckHostEnd reports a container's veth that leads nowhere: its end on the host is
// on a bridge that is down, or is on none and has no routes to the addresses. What it cannot see is no fault.
func CheckHostEnd(ns *kernel.Namespace, ifName string, addresses []netip.Prefix) error {
	port, _, _ := Peer(ns, ifName)
	if port == nil {
		return nil
	} else if index := port.Attrs().MasterIndex; index != 0 {
		if master, _ := netlink.LinkByIndex(index); master != nil && master.Type() == "bridge" && master.Attrs().Flags&net.FlagUp == 0 {
			return fmt.Errorf("%s is cut off, as bridge %s is down", ifName, master.Attrs().Name)
		}
		return nil
	}
	routes, err := hostRoutes()
	for _, address := range addresses {
		if err == nil && !slices.ContainsFunc(routes, func(route netlink.Route) bool {
			return route.LinkIndex == port.Attrs().Index && kernel.Prefix(route.Dst).Contains(address.Addr())
		}) {
			return fmt.Errorf("%s is cut off, as its other end %s is on no bridge and has no route to %s", ifName, port.Attrs().Name, address.Addr())
		}
	}
	return nil
}

// BridgedInside reports whether a container has put its interface on a bridge of its own, as for a virtual
// machine, which then has the addresses and routes. KubeVirt also renames it, and gives its name to a dummy.
func BridgedInside(ns *kernel.Namespace, ifName string) (bridged bool) {
	isPort := func(found netlink.Link) bool {
		if found.Attrs().MasterIndex == 0 || found.Attrs().NetNsID < 0 || !hasCarrier(found) {
			return false
		}
		master, _ := netlink.LinkByIndex(found.Attrs().MasterIndex)
		return master != nil && master.Type() == "bridge"
	}
	_ = ns.Do(func() error {
		named, err := need(ifName)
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
