package link

import (
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Egress classifies an outgoing link that a firewall rule names.
type Egress int

// The classes of link.
const (
	// Inner is a link to containers, virtual machines or a LAN.
	Inner Egress = iota
	// Uplink has a default route, and is not a tunnel.
	Uplink
	// AbsentTunnel is a name that no link has now, and that other kinds of link do not usually have. It is assumed to be
	// that of a VPN which is down.
	AbsentTunnel
	// Tunnel is a tunnel with no default route.
	Tunnel
	// DefaultTunnel is a tunnel with a default route in any table.
	DefaultTunnel
)

var (
	tunnelTypes = []string{"wireguard", "amneziawg", "ovpn", "ovpn-dco", "xfrm", "vti", "vti6"}
	tunnelName  = regexp.MustCompile(`^(wg|vpn|tun\d)`)
	// A mesh's daemon makes its link before it connects, so the lack of that link says nothing about a VPN.
	meshName   = regexp.MustCompile(`^(tailscale|zt|nebula|wt[\d*])`)
	uplinkName = regexp.MustCompile(`^((eth|en[ops]?|wlan|wl[ops]?|wwan|wan|usb|ppp|bond)[\d*]|(en|wl)x|pppoe|wan$)`)
	innerName  = regexp.MustCompile(`^((br|lan|vlan|vnet|tap)([\d*-]|$)|virbr|vmbr|lx[cd]|incus|docker|podman|nerdctl|cni|cleat|veth|cali|cilium|flannel|kube|vxlan|lo$)`)
)

// EgressOf classifies a link, by its name alone if it does not exist. A name that ends in * is a pattern, and means the
// link of a default route if that matches, or else the tunnels that match.
func EgressOf(name string) Egress {
	found, _ := byName(name)
	start, wild := strings.CutSuffix(name, "*")
	if wild {
		found = defaultLink(start)
	}
	switch {
	case found != nil:
		return egressBy(found)
	case uplinkName.MatchString(name):
		return Uplink
	case innerName.MatchString(name):
		return Inner
	}
	kind := AbsentTunnel
	if meshName.MatchString(name) {
		kind = Tunnel
	}
	if wild {
		links, _ := kernel.Dump(netlink.LinkList)
		for _, one := range links {
			if strings.HasPrefix(one.Attrs().Name, start) {
				kind = max(kind, egressBy(one))
			}
		}
	}
	return kind
}

// LinksWithin names the links that have global addresses in a prefix, and no others of its family.
func LinksWithin(prefix netip.Prefix) (names []string) {
	all, _ := allAddresses()
	outside := map[int]bool{}
	for _, one := range all {
		if addr := kernel.Prefix(one.IPNet).Addr(); addr.IsGlobalUnicast() && addr.Is4() == prefix.Addr().Is4() {
			outside[one.LinkIndex] = outside[one.LinkIndex] || !prefix.Contains(addr)
		}
	}
	for index, isOutside := range outside {
		if !isOutside {
			names = append(names, NameOf(index))
		}
	}
	slices.Sort(names)
	return names
}

func egressBy(found netlink.Link) Egress {
	isDefault, isTuntap := hasDefaultRoute(found), found.Type() == "tuntap"
	// A tap is assumed to be a virtual machine's, unless the host has a default route through it.
	isTunnel := slices.Contains(tunnelTypes, found.Type()) || tunnelName.MatchString(found.Attrs().Name) ||
		isTuntap && (isDefault || found.Attrs().Flags&net.FlagPointToPoint != 0)
	switch {
	case isTunnel && isDefault:
		return DefaultTunnel
	case isTunnel:
		return Tunnel
	case isDefault:
		return Uplink
	}
	return Inner
}

// defaultLink returns the link of the host's default route in either family, if its name begins with start.
func defaultLink(start string) netlink.Link {
	for _, family := range kernel.Families {
		if routes, _ := netlink.RouteGet(Elsewhere.Of(family).AsSlice()); len(routes) > 0 {
			if found, err := netlink.LinkByIndex(routes[0].LinkIndex); err == nil && strings.HasPrefix(found.Attrs().Name, start) {
				return found
			}
		}
	}
	return nil
}

func hasDefaultRoute(by netlink.Link) bool {
	return slices.ContainsFunc(kernel.Families, func(family kernel.Family) bool {
		// Without FIBMatch, the kernel would report an address that has no route as a neighbour on the link.
		options := &netlink.RouteGetOptions{OifIndex: by.Attrs().Index, FIBMatch: true}
		routes, _ := netlink.RouteGetWithOptions(Elsewhere.Of(family).AsSlice(), options)
		return len(routes) > 0 && (routes[0].LinkIndex == by.Attrs().Index || len(routes[0].MultiPath) > 0)
	})
}

// DefaultRoute returns the links and the table by which the host sends a packet to the internet.
// The packet has a mark, and the source address if that is valid. There are no links if the host has no such route.
func DefaultRoute(family kernel.Family, source netip.Addr, mark uint32) (links []string, table int) {
	options := &netlink.RouteGetOptions{SrcAddr: source.AsSlice(), Mark: mark, FIBMatch: true}
	routes, _ := netlink.RouteGetWithOptions(Elsewhere.Of(family).AsSlice(), options)
	if len(routes) == 0 {
		return nil, 0
	}
	if routes[0].LinkIndex != 0 {
		links = append(links, NameOf(routes[0].LinkIndex))
	}
	for _, hop := range routes[0].MultiPath {
		links = append(links, NameOf(hop.LinkIndex))
	}
	slices.Sort(links)
	return slices.Compact(links), routes[0].Table
}
