package link

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// ReplyPath says how a container's replies get back to a client whose packets the host has translated to one of the
// container's addresses. A greater value is a better path.
type ReplyPath int

// The paths.
const (
	// Unreachable means that the host cannot deliver packets to the address.
	Unreachable ReplyPath = iota
	// NoReply means that replies have no route, bypass the host, or are dropped by a strict rp_filter.
	NoReply
	// UnknownPath means that the path cannot be determined, as when a virtual machine has the address
	// instead of the interface.
	UnknownPath
	// Asymmetric means that replies reach the host by another path than the request took.
	Asymmetric
	// Symmetric means that replies take the same path as the request.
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
	// OtherGateway says that the reply goes to a router that is not the host.
	OtherGateway
	// FilteredOnHost says that the host's rp_filter drops the reply.
	FilteredOnHost
)

// Reply describes the path of a container's reply to one client.
type Reply struct {
	Path     ReplyPath
	Obstacle Obstacle
	// Interface is the container's interface that the reply leaves by, if it has a route.
	Interface string
	// Routed is true if the host routes the reply, and false if it only bridges it or never sees it.
	Routed bool
}

// Elsewhere has an unassigned address of each family, to which only a default route leads. It is used for route look-ups,
// and nothing is sent there.
var Elsewhere = kernel.PerFamily[netip.Addr]{V4: netip.MustParseAddr("192.88.99.254"), V6: netip.MustParseAddr("2001:10::1")}

// UsualClients returns typical client addresses: a remote one, and the host's own address, which represents its LAN.
func UsualClients(family kernel.Family) []netip.Addr {
	far := *Elsewhere.Of(family)
	if routes, _ := netlink.RouteGet(far.AsSlice()); len(routes) > 0 && routes[0].Src != nil {
		return []netip.Addr{far, kernel.Addr(routes[0].Src)}
	}
	return []netip.Addr{far}
}

// ReplyPathTo finds how a container answers a client from addr, by asking the container's kernel for the route. A zero
// client means one that the host masquerades.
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
		out, gateway = routeFrom(addr, to)
		if out != nil && out.Attrs().Index != inner.Attrs().Index {
			incoming := &netlink.RouteGetOptions{SrcAddr: to.AsSlice(), IifIndex: inner.Attrs().Index}
			_, refusal := netlink.RouteGetWithOptions(addr.AsSlice(), incoming)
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

// usesAddress reports whether the container itself uses addr on the interface. It is false if the container has passed
// the interface or the address to a virtual machine.
func usesAddress(inner netlink.Link, addr netip.Addr) bool {
	addresses, _ := addressesOf(inner)
	return inner.Type() != "dummy" && inner.Attrs().MasterIndex == 0 &&
		slices.ContainsFunc(prefixes(addresses), func(have netip.Prefix) bool { return have.Addr() == addr })
}

// filtersStrictly reports whether a link has a strict rp_filter, which drops packets whose source is routed through
// another link. IPv6 has no such filter.
func filtersStrictly(name string, family kernel.Family) bool {
	all, _ := kernel.LinkSysctl("ipv4", "all", "rp_filter").Get()
	own, _ := kernel.LinkSysctl("ipv4", name, "rp_filter").Get()
	return family == kernel.IPv4 && max(all, own) == "1"
}

// hostSide returns the link on which the host receives the packets of a container's veth: the bridge, or else the veth's
// host end. It returns nil for any other kind of interface.
func hostSide(ns *kernel.Namespace, inner netlink.Link) netlink.Link {
	port, _, _ := Peer(ns, inner.Attrs().Name)
	if port == nil || port.Attrs().MasterIndex == 0 {
		return port
	}
	master, _ := netlink.LinkByIndex(port.Attrs().MasterIndex)
	return master
}

// hostReaches reports whether the host can deliver packets to one of a container's addresses.
func hostReaches(ns *kernel.Namespace, inner netlink.Link, addr netip.Addr) bool {
	if side := hostSide(ns, inner); side != nil && side.Type() != "bridge" || inner.Type() == "netkit" {
		return true // Other plugins' routes to a container can have a gateway, which Toward would reject.
	}
	toward := Toward(addr)
	// A master cannot exchange packets with its own macvlans and ipvlans.
	return toward != nil && (inner.Type() == "veth" || toward.Attrs().Index != inner.Attrs().ParentIndex)
}

// returnPath follows a reply that leaves the container by out. The reply must pass through the host, since only the host
// can translate its source back to the address that the client expects.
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
		// The kernel cannot look up a route to a link-local address without its link.
		all, _ := allAddresses()
		return slices.ContainsFunc(prefixes(all), func(have netip.Prefix) bool { return have.Addr() == addr })
	} else if !addr.IsValid() {
		return false
	}
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// natSeesBridged reports whether br_netfilter passes bridged frames through NAT.
func natSeesBridged(addr netip.Addr) bool {
	name := kernel.Pick(kernel.FamilyOf(addr), "bridge-nf-call-iptables", "bridge-nf-call-ip6tables")
	value, _ := kernel.Sysctl("net/bridge/" + name).Get()
	return value == "1"
}
