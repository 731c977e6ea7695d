package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/link"
)

// Selection is what the flags say of the link between the nodes.
type Selection struct {
	// Names are names or addresses. They are tried first, then Patterns, then CanReach.
	Names    []string
	Patterns []*regexp.Regexp
	CanReach netip.Addr
	Public   kernel.PerFamily[netip.Addr]
}

// candidate is an address that could be the node's.
type candidate struct {
	link *netlink.LinkAttrs
	addr netip.Addr
	// detached says that the link only holds addresses, and leads nowhere.
	detached bool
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

// Locate finds the underlay of each family. guessed says that it went by the default route, or by an earlier guess.
func (s Selection) Locate(families []kernel.Family, profile cluster.Profile) (host Host, guessed bool, err error) {
	all, err := listCandidates()
	if err != nil {
		return Host{}, false, err
	}
	selected, err := s.choose(all)
	if err != nil {
		return Host{}, false, err
	}
	host = Host{Families: families, Published: profile.Published}
	for _, family := range families {
		public, registered := cmp.Or(*profile.Chosen.Of(family), *s.Public.Of(family)), *profile.Registered.Of(family)
		pool := all.where(func(one candidate) bool {
			return kernel.FamilyOf(one.addr) == family && (selected == nil || one.link.Index == selected[0].link.Index)
		})
		routes, err := kernel.Dump(func() ([]netlink.Route, error) { return directAndDefaultRoutes(family) })
		if err != nil {
			return Host{}, false, fmt.Errorf("list routes: %w", err)
		}
		// An address that is published already stays, so that neither a switch from Flannel nor a lost default route moves it.
		ranked := slices.Concat(pool.at(public), pool.at(profile.Published.Ends.Of(family).Address), pool.at(registered))
		if selected == nil {
			ranked = append(ranked, pool.on(defaultLink(routes))...)
		} else {
			pointed := pool.where(func(one candidate) bool { return slices.Contains(selected, one) })
			ranked = slices.Concat(ranked.where(func(one candidate) bool { return slices.Contains(pointed, one) }), pointed, ranked, pool)
		}
		switch {
		case len(ranked) == 0 && selected != nil:
			return Host{}, false, fmt.Errorf("the link %s has no %s address; give it one, or turn that family off", selected[0].link.Name, family)
		case len(ranked) == 0:
			return Host{}, false, fmt.Errorf("no link has both an %s address and the default route; name the link between the nodes with --iface", family)
		}
		found := ranked[0]
		if found.detached {
			way, err := netlink.LinkByIndex(defaultLink(routes))
			if err != nil {
				return Host{}, false, fmt.Errorf("the node's address %s is on %s, and no %s default route says which link leads to the other nodes; add one, or name that link with --iface", found.addr, found.link.Name, family)
			}
			found.link = way.Attrs()
		}
		if found.link.Flags&net.FlagUp == 0 {
			return Host{}, false, fmt.Errorf("the link %s, which leads to the other nodes, is down", found.link.Name)
		}
		guessed = guessed || selected == nil && !public.IsValid() && found.addr != registered
		*host.Underlays.Of(family) = Underlay{
			Device: Device{found.link.Name, found.link.Index}, MTU: found.link.MTU,
			Local: found.addr, Public: cmp.Or(public, found.addr), Segments: segments(routes, found.link.Index),
		}
	}
	return host, guessed, nil
}

// choose returns the addresses that the flags point to, or nil if there are no such flags.
func (s Selection) choose(all candidates) (candidates, error) {
	var tests []func(candidate) bool
	for _, name := range s.Names {
		addr, _ := netip.ParseAddr(name)
		tests = append(tests, func(one candidate) bool { return one.addr == addr || one.link.Name == name })
	}
	for _, pattern := range s.Patterns {
		tests = append(tests, func(one candidate) bool { return pattern.MatchString(one.addr.String()) },
			func(one candidate) bool { return pattern.MatchString(one.link.Name) })
	}
	if s.CanReach.IsValid() {
		routes, _ := netlink.RouteGet(s.CanReach.AsSlice())
		tests = append(tests, func(one candidate) bool { return len(routes) > 0 && one.link.Index == routes[0].LinkIndex })
	}
	for _, test := range tests {
		if found := all.where(test); len(found) > 0 {
			return found, nil
		}
	}
	if len(tests) == 0 {
		return nil, nil
	}
	var have []string
	for _, one := range all[:min(len(all), 8)] {
		have = append(have, fmt.Sprintf("%s=%s", one.link.Name, one.addr))
	}
	return nil, fmt.Errorf("--iface, --iface-regex and --iface-can-reach match no link with an address; this host has %v", have)
}

func listCandidates() (all candidates, _ error) {
	links, linksErr := kernel.Dump(netlink.LinkList)
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err := errors.Join(linksErr, err); err != nil {
		return nil, fmt.Errorf("list links and addresses: %w", err)
	}
	// Lasting addresses come first. The flag for a secondary address also marks a temporary one.
	fleeting := func(a netlink.Addr) int { return a.Flags & (unix.IFA_F_SECONDARY | unix.IFA_F_DEPRECATED) }
	slices.SortStableFunc(addresses, func(a, b netlink.Addr) int { return cmp.Compare(fleeting(a), fleeting(b)) })
	for _, address := range addresses {
		i := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == address.LinkIndex })
		if addr := kernel.Addr(address.IP); i >= 0 && addr.IsGlobalUnicast() && address.Flags&unix.IFA_F_DADFAILED == 0 && !link.IsOwn(links[i]) {
			all = append(all, candidate{links[i].Attrs(), addr, links[i].Attrs().Flags&net.FlagLoopback != 0 || links[i].Type() == "dummy"})
		}
	}
	return all, nil
}

// directAndDefaultRoutes leaves out the thousands that lead to peers.
func directAndDefaultRoutes(family kernel.Family) (routes []netlink.Route, err error) {
	err = netlink.RouteListFilteredIter(int(family), new(netlink.Route), 0, func(route netlink.Route) bool {
		if route.Type == unix.RTN_UNICAST && (route.Gw == nil || kernel.Prefix(route.Dst).Bits() <= 0) {
			routes = append(routes, route)
		}
		return true
	})
	return routes, err
}

// defaultLink returns the link of the best default route. The kernel lists routes by metric.
func defaultLink(routes []netlink.Route) int {
	for _, route := range routes {
		if kernel.Prefix(route.Dst).Bits() <= 0 && len(route.MultiPath) > 0 {
			return route.MultiPath[0].LinkIndex
		} else if kernel.Prefix(route.Dst).Bits() <= 0 {
			return route.LinkIndex
		}
	}
	return 0
}

func segments(routes []netlink.Route, index int) (all []netip.Prefix) {
	for _, route := range routes {
		if route.LinkIndex == index && route.Gw == nil && route.Via == nil && !kernel.Prefix(route.Dst).Addr().IsLinkLocalUnicast() {
			all = append(all, kernel.Prefix(route.Dst))
		}
	}
	return all
}
