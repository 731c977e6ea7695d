package mesh

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// hostNetwork is a snapshot of the host's links, addresses and routes, without the links that Cleat has made.
type hostNetwork struct {
	routing
	links     map[int]netlink.Link
	addresses candidates
	// routes are from every table. They are the direct routes, and those that are wider than the pods' ranges.
	routes kernel.PerFamily[[]netlink.Route]
}

// candidate is an address that could be the node's.
type candidate struct {
	link *netlink.LinkAttrs
	addr netip.Addr
	// addressOnly says that the link is a loopback or dummy one, which holds addresses and leads nowhere.
	addressOnly bool
	// single is a permanent /32 or /128 address. temporary is an IPv6 address that the kernel will replace.
	single, temporary bool
	// floating is a single address on a link that has a subnet too. keepalived and kube-vip move such addresses between hosts.
	floating bool
}

type candidates []candidate

func (c candidates) where(test func(candidate) bool) candidates {
	return slices.DeleteFunc(slices.Clone(c), func(one candidate) bool { return !test(one) })
}

func (c candidates) at(addr netip.Addr) candidates {
	return c.where(func(one candidate) bool { return one.addr == addr })
}

func (c candidates) on(index int) candidates {
	return c.where(func(one candidate) bool { return one.link.Index == index })
}

func readHostNetwork(conn routing, families []kernel.Family, pods []netip.Prefix) (*hostNetwork, error) {
	links, linksErr := kernel.Dump(netlink.LinkList)
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err := errors.Join(linksErr, err); err != nil {
		return nil, fmt.Errorf("list links and addresses: %w", err)
	}
	s := &hostNetwork{routing: conn, links: map[int]netlink.Link{}}
	for _, found := range links {
		if !link.IsOwn(found) {
			s.links[found.Attrs().Index] = found
		}
	}
	for _, family := range families {
		if *s.routes.Of(family), err = kernel.Dump(func() ([]netlink.Route, error) { return underlayRoutes(family, pods) }); err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
	}
	s.addresses = s.candidates(addresses)
	return s, nil
}

// candidates returns the addresses that could be the node's, with secondary, temporary and deprecated ones last.
func (s *hostNetwork) candidates(addresses []netlink.Addr) (all candidates) {
	type linkFamily struct {
		index  int
		family kernel.Family
	}
	hasSubnet := map[linkFamily]bool{}
	// The flag for a secondary address also marks a temporary one.
	lesser := func(a netlink.Addr) int { return a.Flags & (unix.IFA_F_SECONDARY | unix.IFA_F_DEPRECATED) }
	slices.SortStableFunc(addresses, func(a, b netlink.Addr) int { return cmp.Compare(lesser(a), lesser(b)) })
	for _, address := range addresses {
		holder, prefix := s.links[address.LinkIndex], kernel.Prefix(address.IPNet)
		if holder == nil || !prefix.Addr().IsGlobalUnicast() || address.Flags&unix.IFA_F_DADFAILED != 0 {
			continue
		} else if !prefix.IsSingleIP() && !s.gatewayOutside(prefix, address.LinkIndex) {
			hasSubnet[linkFamily{address.LinkIndex, kernel.FamilyOf(prefix.Addr())}] = true
		}
		all = append(all, candidate{
			link: holder.Attrs(), addr: prefix.Addr(), addressOnly: holder.Attrs().Flags&net.FlagLoopback != 0 || holder.Type() == "dummy",
			single: prefix.IsSingleIP() && address.Flags&unix.IFA_F_PERMANENT != 0, temporary: prefix.Addr().Is6() && lesser(address) != 0,
		})
	}
	for i, one := range all {
		all[i].floating = one.single && !one.addressOnly && hasSubnet[linkFamily{one.link.Index, kernel.FamilyOf(one.addr)}]
	}
	return all
}

// gatewayOutside reports whether a link's IPv4 default route has its gateway outside a subnet.
// That is the case where a hosting provider gives the host a single address.
func (s *hostNetwork) gatewayOutside(subnet netip.Prefix, index int) bool {
	return subnet.Addr().Is4() && slices.ContainsFunc(s.routes.V4, func(route netlink.Route) bool {
		return route.LinkIndex == index && route.Gw != nil && route.Table == unix.RT_TABLE_MAIN && !subnet.Contains(kernel.Addr(route.Gw))
	})
}

// underlayRoutes lists the routes that affect the underlay. It leaves out the thousands that lead to peers' subnets.
func underlayRoutes(family kernel.Family, pods []netip.Prefix) (routes []netlink.Route, err error) {
	allTables := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	err = netlink.RouteListFilteredIter(int(family), allTables, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
		dst := kernel.Prefix(route.Dst)
		if route.Type == unix.RTN_UNICAST && (isDirect(route) || dst.Bits() <= 0 || widerThanPods(dst, pods)) {
			routes = append(routes, route)
		}
		return true
	})
	return routes, err
}

func isDirect(route netlink.Route) bool {
	return route.Gw == nil && route.Via == nil && len(route.MultiPath) == 0
}

// widerThanPods reports whether dst contains one of the pods' ranges, and is wider than it.
func widerThanPods(dst netip.Prefix, pods []netip.Prefix) bool {
	return slices.ContainsFunc(pods, func(pod netip.Prefix) bool { return dst.Bits() < pod.Bits() && dst.Contains(pod.Addr()) })
}

// mainDefaultLink returns the link of the main table's best default route. The kernel lists routes by metric.
func (s *hostNetwork) mainDefaultLink(family kernel.Family) int {
	for _, route := range *s.routes.Of(family) {
		if route.Table != unix.RT_TABLE_MAIN || kernel.Prefix(route.Dst).Bits() > 0 {
			continue
		} else if len(route.MultiPath) > 0 {
			return route.MultiPath[0].LinkIndex
		}
		return route.LinkIndex
	}
	return 0
}

// hasNeighbours is false for a VPN's link, and others that have no segment.
func (s *hostNetwork) hasNeighbours(index int) bool {
	return s.links[index] != nil && s.links[index].Attrs().RawFlags&(unix.IFF_NOARP|unix.IFF_POINTOPOINT|unix.IFF_LOOPBACK) == 0
}

// defaultHop returns how the kernel sends to the internet. If a VPN has taken over the default route, it returns the path beneath.
func (s *hostNetwork) defaultHop(family kernel.Family, from netip.Addr) nextHop {
	hop := s.lookUp(*link.Elsewhere.Of(family), from, 0)
	if own := s.mainDefaultLink(family); own != 0 && own != hop.link && !s.hasNeighbours(hop.link) {
		hop = s.lookUp(*link.Elsewhere.Of(family), from, own)
		hop.link = own
	}
	return hop
}

// segments returns the ranges that need no gateway. On the uplink, a route in any table counts.
// On another link, a route counts only if a lookup from the node's address uses that link.
func (s *hostNetwork) segments(local netip.Addr, uplink int) (all []Segment) {
	for _, route := range *s.routes.Of(kernel.FamilyOf(local)) {
		segment := Segment{Prefix: kernel.Prefix(route.Dst), Link: route.LinkIndex, OutsideMain: route.Table != unix.RT_TABLE_MAIN}
		if !isDirect(route) || segment.Addr().IsLinkLocalUnicast() {
			continue
		}
		reached := func(addr netip.Addr) bool {
			hop := s.lookUp(addr, local, 0)
			return hop.direct && hop.link == segment.Link
		}
		if segment.Link == uplink || s.hasNeighbours(segment.Link) && segment.Bits() > 0 && !segment.IsSingleIP() &&
			(reached(segment.Addr().Next()) || reached(kernel.LastOf(segment.Prefix).Prev())) {
			all = append(all, segment)
		}
	}
	// The narrowest segment comes first. Among equal ones, the uplink's comes first, and then the main table's.
	last := func(is bool) int { return map[bool]int{true: 1}[is] }
	slices.SortStableFunc(all, func(a, b Segment) int {
		return cmp.Or(b.Bits()-a.Bits(), last(a.Link != uplink)-last(b.Link != uplink), last(a.OutsideMain)-last(b.OutsideMain))
	})
	return all
}
