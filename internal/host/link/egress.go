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

// Egress is what a link that a firewall's rule names is to the host.
type Egress int

// The kinds.
const (
	// Inner is a link to containers, guests or a LAN.
	Inner Egress = iota
	// Uplink has a default route, and is no tunnel.
	Uplink
	// AbsentTunnel is a name that no link has now, and that no other kind of link usually has.
	AbsentTunnel
	// Tunnel has no default route.
	Tunnel
	// DefaultTunnel has one, in whichever table.
	DefaultTunnel
)

var (
	tunnelTypes = []string{"wireguard", "amneziawg", "ovpn", "ovpn-dco", "xfrm", "vti", "vti6"}
	tunnelName  = regexp.MustCompile(`^(wg|vpn|tun\d)`)
	uplinkName  = regexp.MustCompile(`^((eth|en[ops]?|wlan|wl[ops]?|wwan|wan|usb|ppp|bond)[\d*]|(en|wl)x|pppoe|wan$)`)
	innerName   = regexp.MustCompile(`^((br|lan|vlan|vnet|tap)([\d*-]|$)|virbr|vmbr|lx[cd]|incus|docker|podman|nerdctl|cni|cleat|veth|cali|cilium|flannel|kube|vxlan|lo$)`)
)

// EgressOf goes by the name alone for a link that does not exist. A pattern that ends in * stands for the link of a default route, if that fits.
func EgressOf(name string) Egress {
	found, _ := byName(name)
	if start, wild := strings.CutSuffix(name, "*"); wild {
		found = defaultLink(start)
	}
	switch {
	case found == nil && uplinkName.MatchString(name):
		return Uplink
	case found == nil && innerName.MatchString(name):
		return Inner
	case found == nil:
		return AbsentTunnel
	}
	isDefault, isTuntap := hasDefaultRoute(found), found.Type() == "tuntap"
	// A tap is a virtual machine's, unless the host itself leaves by it.
	isTunnel := slices.Contains(tunnelTypes, found.Type()) || tunnelName.MatchString(found.Attrs().Name) || isTuntap && (isDefault || found.Attrs().Flags&net.FlagPointToPoint != 0)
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

// defaultLink returns the link by which the host leaves in either family, if its name starts so.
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
		// Without FIBMatch, the kernel takes an address that has no route for a neighbour.
		routes, _ := netlink.RouteGetWithOptions(Elsewhere.Of(family).AsSlice(), &netlink.RouteGetOptions{OifIndex: by.Attrs().Index, FIBMatch: true})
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
