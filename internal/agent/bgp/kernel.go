package bgp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/host/link"
)

// metric is that of every route from BGP. The routes that the agent makes from Calico's blocks have a lower one, and so have
// the host's usual routes.
const metric = 1025

// kernelTable is the kernel's main table, as it was last read and then written. Only one goroutine may call its methods, but
// for concerns.
type kernelTable struct {
	protocol uint8
	// host is nil until the table is read.
	host *hostTable
	// inherited are the routes of an earlier speaker that no peer has advertised again yet.
	inherited map[netip.Prefix]bool

	// mu is held to change these, and to read them in concerns.
	mu        sync.Mutex
	installed map[netip.Prefix][]hop
	// links are those that a route from BGP may use.
	links map[int]bool
}

// eachRoute passes the routes of the main table to the function that begin returns. It starts again if the table has changed.
func eachRoute(begin func() func(netip.Prefix, netlink.Route)) error {
	_, err := kernel.Dump(func() ([]struct{}, error) {
		use := begin()
		for _, family := range kernel.Families {
			if err := netlink.RouteListFilteredIter(int(family), new(netlink.Route), 0, func(route netlink.Route) bool {
				if route.Family == int(family) && route.Tos == 0 {
					use(cmp.Or(kernel.Prefix(route.Dst), netip.PrefixFrom(family.Any(), 0)), route)
				}
				return true
			}); err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
	if err != nil {
		return fmt.Errorf("list the routes: %w", err)
	}
	return nil
}

// hasFormerRoutes reports whether an agent or BIRD has routed a pod network here since the host's boot.
func hasFormerRoutes(protocol uint8) (found bool, _ error) {
	err := eachRoute(func() func(netip.Prefix, netlink.Route) {
		return func(_ netip.Prefix, route netlink.Route) {
			found = found || uint8(route.Protocol) == protocol || route.Protocol == unix.RTPROT_BIRD
		}
	})
	return found, err
}

func hopsOf(route netlink.Route) (hops []hop) {
	all := route.MultiPath
	if route.Type != unix.RTN_UNICAST {
		return nil
	} else if len(all) == 0 {
		all = []*netlink.NexthopInfo{{LinkIndex: route.LinkIndex, Gw: route.Gw, Via: route.Via, Flags: route.Flags}}
	}
	for _, one := range all {
		if via, ok := one.Via.(*netlink.Via); ok {
			one.Gw = via.Addr
		}
		if one.Flags&unix.RTNH_F_DEAD == 0 {
			hops = append(hops, hop{kernel.Addr(one.Gw), one.LinkIndex, one.Flags&unix.RTNH_F_ONLINK != 0})
		}
	}
	slices.SortFunc(hops, hop.compare)
	return hops
}

// read lists the table. It returns the routes that it had written, and that are gone or changed.
func (t *kernelTable) read() (damaged []netip.Prefix, _ error) {
	var host *hostTable
	var installed map[netip.Prefix][]hop
	links := map[int]bool{}
	if err := eachRoute(func() func(netip.Prefix, netlink.Route) {
		host, installed = &hostTable{routes: map[netip.Prefix]hostRoute{}}, map[netip.Prefix][]hop{}
		return func(prefix netip.Prefix, route netlink.Route) {
			if protocol := uint8(route.Protocol); protocol == t.protocol && route.Priority == metric {
				// Old kernels list each next hop of an IPv6 route by itself.
				installed[prefix] = slices.SortedFunc(slices.Values(append(installed[prefix], hopsOf(route)...)), hop.compare)
			} else if protocol != t.protocol && !isEveryLinks(prefix) {
				hops := hopsOf(route)
				direct := len(hops) == 1 && !hops[0].gateway.IsValid()
				connected := direct && prefix.Bits() > 0 && (protocol == unix.RTPROT_KERNEL || protocol == unix.RTPROT_RA)
				host.add(prefix, hostRoute{hops, route.Priority, protocol, connected})
				for _, one := range hops {
					links[one.link] = links[one.link] || !direct || !prefix.IsSingleIP()
				}
			}
		}
	}); err != nil {
		return nil, err
	}
	if device, err := link.Named(link.IPIPDevice); err == nil && device != nil && device.Attrs().RawFlags&unix.IFF_UP != 0 {
		host.ipip = device.Attrs().Index
		links[host.ipip] = true
	}
	for prefix, hops := range t.installed {
		if !slices.Equal(installed[prefix], hops) {
			damaged = append(damaged, prefix)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.host, t.installed, t.links = host, installed, links
	return damaged, nil
}

// inherit keeps all that is installed now, until a peer advertises it or inherited is cleared.
func (t *kernelTable) inherit() {
	t.inherited = make(map[netip.Prefix]bool, len(t.installed))
	for prefix := range t.installed {
		t.inherited[prefix] = true
	}
}

// write changes what differs from the wanted routes. It goes on after an error, and returns the first.
func (t *kernelTable) write(wanted map[netip.Prefix][]hop) error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	defer handle.Close()
	for prefix, hops := range wanted {
		delete(t.inherited, prefix)
		current, exists := t.installed[prefix]
		if slices.Equal(current, hops) {
			continue
		}
		// Only a route of Cleat's may be replaced. Another program's route with the same metric stays, and is an error.
		change := map[bool]func(*netlink.Route) error{false: handle.RouteAdd, true: handle.RouteReplace}[exists]
		if failure := change(t.routeTo(prefix, hops)); failure != nil {
			err = cmp.Or(err, fmt.Errorf("add the route from BGP to %s via %s: %w", prefix, hops[0].gateway, failure))
		} else {
			t.note(prefix, hops)
		}
	}
	for prefix, hops := range t.installed {
		if wanted[prefix] != nil || t.inherited[prefix] {
			continue
		}
		// It is forgotten first, so that the kernel's event does not look like damage.
		t.note(prefix, nil)
		if failure := handle.RouteDel(t.routeTo(prefix, nil)); failure != nil && !errors.Is(failure, unix.ESRCH) {
			err = cmp.Or(err, fmt.Errorf("delete the route from BGP to %s: %w", prefix, failure))
			t.note(prefix, hops)
		}
	}
	return err
}

func (t *kernelTable) note(prefix netip.Prefix, hops []hop) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.installed[prefix] = hops; hops == nil {
		delete(t.installed, prefix)
	}
}

func (t *kernelTable) routeTo(prefix netip.Prefix, hops []hop) *netlink.Route {
	route := &netlink.Route{Dst: kernel.IPNet(prefix), Protocol: netlink.RouteProtocol(t.protocol), Priority: metric}
	for _, one := range hops {
		next := &netlink.NexthopInfo{LinkIndex: one.link, Gw: one.gateway.AsSlice()}
		if one.onlink {
			next.Flags = unix.RTNH_F_ONLINK
		}
		if one.gateway.Is6() && prefix.Addr().Is4() {
			next.Gw, next.Via = nil, &netlink.Via{AddrFamily: unix.AF_INET6, Addr: next.Gw}
		}
		route.MultiPath = append(route.MultiPath, next)
	}
	if len(hops) == 1 {
		only := route.MultiPath[0]
		route.LinkIndex, route.Gw, route.Via, route.Flags, route.MultiPath = only.LinkIndex, only.Gw, only.Via, only.Flags, nil
	}
	return route
}

// view returns the host as BIRD under Calico would read it: the networks of its addresses, and other programs' routes.
func (t *kernelTable) view() (peering.Host, error) {
	links, err := link.All()
	if err != nil {
		return peering.Host{}, err
	}
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return peering.Host{}, fmt.Errorf("list the addresses: %w", err)
	}
	names, host := map[int]string{}, t.host
	for _, one := range links {
		names[one.Attrs().Index] = one.Attrs().Name
	}
	nameOf := func(hops []hop) string {
		if len(hops) == 0 {
			return ""
		}
		return names[hops[0].link]
	}
	view := peering.Host{LinkTo: func(addr netip.Addr) string { return nameOf(host.resolve(addr)) }}
	for _, address := range addresses {
		if prefix := kernel.Prefix(address.IPNet); prefix.Addr().IsGlobalUnicast() {
			view.Routes = append(view.Routes, peering.HostRoute{Prefix: prefix.Masked(), Link: names[address.LinkIndex], Connected: true})
		}
	}
	for prefix, route := range host.routes {
		global := prefix.Bits() == 0 || prefix.Addr().IsGlobalUnicast()
		if global && route.protocol != unix.RTPROT_KERNEL && route.protocol != unix.RTPROT_BIRD {
			view.Routes = append(view.Routes, peering.HostRoute{Prefix: prefix, Link: nameOf(route.hops)})
		}
	}
	slices.SortStableFunc(view.Routes, func(a, b peering.HostRoute) int { return a.Prefix.Compare(b.Prefix) })
	return view, nil
}
