package bgp

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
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
	// pods has the addresses of some of the node's pods, in order.
	pods []netip.Prefix
	// inherited are the routes of an earlier speaker that no peer has advertised again yet.
	inherited map[netip.Prefix]bool

	// mu is held to change these, and to read them in concerns.
	mu        sync.Mutex
	installed map[netip.Prefix][]hop
	// links are those that a route from BGP may use, and those of pods.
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

func isDirect(hops []hop) bool { return len(hops) == 1 && !hops[0].gateway.IsValid() }

// read lists the table, and notes the pods that pass a test. It returns the routes that it had written, and that are gone or changed.
func (t *kernelTable) read(notePod func(netip.Prefix) bool) (damaged []netip.Prefix, _ error) {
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
				direct := isDirect(hops)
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
	t.pods = nil
	for prefix, route := range host.routes {
		if prefix.IsSingleIP() && isDirect(route.hops) && notePod(prefix) && strings.HasPrefix(link.NameOf(route.hops[0].link), "cali") {
			t.pods, links[route.hops[0].link] = append(t.pods, prefix), true
		}
	}
	slices.SortFunc(t.pods, netip.Prefix.Compare)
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

// write gives each of the prefixes the route that want returns, or none. It goes on after an error, and returns the first.
func (t *kernelTable) write(prefixes []netip.Prefix, want func(netip.Prefix) []hop) error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	defer handle.Close()
	var unwanted []netip.Prefix
	for _, prefix := range prefixes {
		hops := want(prefix)
		if len(hops) > 0 {
			delete(t.inherited, prefix)
			err = cmp.Or(err, t.add(handle, prefix, hops))
		} else if !t.inherited[prefix] {
			unwanted = append(unwanted, prefix)
		}
	}
	// These go last, since a new route may be about to take over their traffic.
	for _, prefix := range unwanted {
		err = cmp.Or(err, t.remove(handle, prefix))
	}
	return err
}

func (t *kernelTable) add(handle *netlink.Handle, prefix netip.Prefix, hops []hop) error {
	current, exists := t.installed[prefix]
	if slices.Equal(current, hops) {
		return nil
	}
	// Only a route of Cleat's may be replaced. Another program's route with the same metric stays, and is an error.
	change := handle.RouteAdd
	if exists {
		change = handle.RouteReplace
	}
	if err := change(t.routeTo(prefix, hops)); err != nil {
		return fmt.Errorf("add the route from BGP to %s via %s: %w", prefix, hops[0].gateway, err)
	}
	t.note(prefix, hops)
	return nil
}

func (t *kernelTable) remove(handle *netlink.Handle, prefix netip.Prefix) error {
	hops, exists := t.installed[prefix]
	if !exists {
		return nil
	}
	// It is forgotten first, so that the kernel's event does not look like damage.
	t.note(prefix, nil)
	if err := handle.RouteDel(t.routeTo(prefix, nil)); err != nil && !errors.Is(err, unix.ESRCH) {
		t.note(prefix, hops)
		return fmt.Errorf("delete the route from BGP to %s: %w", prefix, err)
	}
	return nil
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
