package link

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// ReplyPath says how a container answers a client whose packets the host translates to one of its addresses.
// A greater one is better.
type ReplyPath int

// The paths.
const (
	// Unreachable is for an address that the host does not get packets to.
	Unreachable ReplyPath = iota
	// NoReply is for replies that have no route, pass by the host, or fail a strict rp_filter.
	NoReply
	// UnknownPath is for an address that is not on the interface, as when a virtual machine has it.
	UnknownPath
	// Asymmetric replies reach the host by another way than the request took.
	Asymmetric
	// Symmetric ones take the same way.
	Symmetric
)

// Obstacle is the cause of NoReply.
type Obstacle int

// The obstacles, in the order in which a connection meets them.
const (
	// NoRoute says that the container has no route to the client.
	NoRoute Obstacle = iota + 1
	// FilteredInside says that the container's rp_filter drops the request.
	FilteredInside
	// BypassesHost says that the reply leaves by another interface, which has no end on the host.
	BypassesHost
	// OtherGateway says that it goes to a router that is not the host.
	OtherGateway
	// FilteredOnHost says that the host's rp_filter drops it.
	FilteredOnHost
)

// Reply is the way of a container's reply to one client.
type Reply struct {
	Path     ReplyPath
	Obstacle Obstacle
	// Interface is the container's that it leaves by, if it has a route.
	Interface string
	// Routed says that it comes to the host as to a router, and is not only bridged.
	Routed bool
}

// Elsewhere has addresses that are nobody's, so only a default route leads to them. Nothing is sent there.
var Elsewhere = kernel.PerFamily[netip.Addr]{V4: netip.MustParseAddr("192.88.99.254"), V6: netip.MustParseAddr("2001:10::1")}

// UsualClients returns one address from afar and, as the host's own stands for those, one from its LAN.
func UsualClients(family kernel.Family) []netip.Addr {
	far := *Elsewhere.Of(family)
	if routes, _ := netlink.RouteGet(far.AsSlice()); len(routes) > 0 && routes[0].Src != nil {
		return []netip.Addr{far, kernel.Addr(routes[0].Src)}
	}
	return []netip.Addr{far}
}

// ReplyPathTo asks the container's kernel for its route to a client. The zero client is one that the host masquerades.
func ReplyPathTo(client netip.Addr, ns *kernel.Namespace, ifName string, addr netip.Addr) Reply {
	var inner, out netlink.Link
	var gateway netip.Addr
	var filtered bool
	_ = ns.Do(func() (err error) {
		if inner, err = byName(ifName); inner == nil || !usesAddress(inner, addr) {
			inner = nil
			return err
		}
		to := client
		if !to.IsValid() {
			to = *Elsewhere.Of(kernel.FamilyOf(addr))
		}
		routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: addr.AsSlice()})
		if len(routes) > 0 && routes[0].Type == unix.RTN_UNICAST {
			out, err = netlink.LinkByIndex(routes[0].LinkIndex)
			gateway = kernel.Addr(routes[0].Gw)
		}
		if out != nil && out.Attrs().Index != inner.Attrs().Index {
			_, refusal := netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{SrcAddr: to.AsSlice(), IifIndex: inner.Attrs().Index})
			filtered = refusal != nil
		}
		return err
	})
	if inner == nil {
		return Reply{Path: UnknownPath}
	}
	same := out != nil && out.Attrs().Index == inner.Attrs().Index
	switch isNeighbour := hostReaches(ns, inner, addr); {
	case !isNeighbour && !client.IsValid() && same && gateway.IsValid():
		return Reply{Path: UnknownPath} // A router may carry both directions.
	case !isNeighbour:
		return Reply{Path: Unreachable}
	case !client.IsValid():
		return Reply{Path: Symmetric}
	case out == nil:
		return Reply{Path: NoReply, Obstacle: NoRoute}
	case filtered:
		return Reply{Path: NoReply, Obstacle: FilteredInside, Interface: out.Attrs().Name}
	}
	return returnPath(ns, out, same, gateway, addr)
}

// usesAddress is false where the container has handed the interface or its address on.
func usesAddress(inner netlink.Link, addr netip.Addr) bool {
	addresses, _ := addressesOf(inner)
	return inner.Type() != "dummy" && inner.Attrs().MasterIndex == 0 &&
		slices.ContainsFunc(prefixes(addresses), func(have netip.Prefix) bool { return have.Addr() == addr })
}

// filtersStrictly reports whether a link of the caller's namespace drops packets whose source is routed by another. IPv6 never does.
func filtersStrictly(name string, family kernel.Family) bool {
	all, _ := kernel.LinkSysctl("ipv4", "all", "rp_filter").Get()
	own, _ := kernel.LinkSysctl("ipv4", name, "rp_filter").Get()
	return family == kernel.IPv4 && max(all, own) == "1"
}

// hostSide returns the link on which the host gets the packets of a container's veth, or nil for any other interface.
func hostSide(ns *kernel.Namespace, inner netlink.Link) netlink.Link {
	port, _, _ := Peer(ns, inner.Attrs().Name)
	if port == nil || port.Attrs().MasterIndex == 0 {
		return port
	}
	master, _ := netlink.LinkByIndex(port.Attrs().MasterIndex)
	return master
}

// hostReaches reports whether the host gets packets to an address of a container's.
func hostReaches(ns *kernel.Namespace, inner netlink.Link, addr netip.Addr) bool {
	if side := hostSide(ns, inner); side != nil && side.Type() != "bridge" || inner.Type() == "netkit" {
		return true // Other makers' routes can have a gateway.
	}
	toward := Toward(addr)
	// A master does not hear its own macvlans and ipvlans.
	return toward != nil && (inner.Type() == "veth" || toward.Attrs().Index != inner.Attrs().ParentIndex)
}

// returnPath follows a reply from the container's interface out. Only the host can give it the address that the client expects.
func returnPath(ns *kernel.Namespace, out netlink.Link, same bool, gateway, addr netip.Addr) Reply {
	side := hostSide(ns, out)
	toHost := side != nil && (side.Type() != "bridge" || !gateway.IsValid() && same) || out.Type() == "netkit" || isLocal(gateway)
	reply := Reply{Path: NoReply, Interface: out.Attrs().Name, Routed: toHost}
	switch {
	case toHost && same:
		reply.Path = Symmetric
	case toHost && side != nil && filtersStrictly(side.Attrs().Name, kernel.FamilyOf(addr)):
		reply.Obstacle = FilteredOnHost
	case toHost, side != nil && natSeesBridged(addr):
		reply.Path = Asymmetric
	case side == nil && !same:
		reply.Obstacle = BypassesHost
	default:
		reply.Obstacle = OtherGateway
	}
	return reply
}

// isLocal reports whether an address is the host's.
func isLocal(addr netip.Addr) bool {
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		// The kernel has no route to one without its link.
		all, _ := allAddresses()
		return slices.ContainsFunc(prefixes(all), func(have netip.Prefix) bool { return have.Addr() == addr })
	} else if !addr.IsValid() {
		return false
	}
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// natSeesBridged reports whether br_netfilter has NAT see the frames that only pass through a bridge.
func natSeesBridged(addr netip.Addr) bool {
	value, _ := kernel.Pick[kernel.Sysctl](kernel.FamilyOf(addr), "net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables").Get()
	return value == "1"
}
