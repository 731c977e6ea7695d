package mesh

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/link"
)

// Selection is the flags that choose the link between the nodes.
type Selection struct {
	// Names are names or addresses. They are tried first, then Patterns, then CanReach.
	Names    []string
	Patterns []*regexp.Regexp
	CanReach netip.Addr
	Public   kernel.PerFamily[netip.Addr]
}

// Locator finds the node's address and link. It keeps enough state to stop a floating address from becoming the node's.
type Locator struct {
	Selection
	// preferred is the address that the node returns to after it has had to use another.
	preferred kernel.PerFamily[netip.Addr]
	// otherSingles are the /32 and /128 addresses that the host has had beside the node's. Any of them may be a floating one.
	otherSingles kernel.PerFamily[candidates]
	// uplink is kept while it leads to any peer, so that equal paths do not take turns.
	uplink kernel.PerFamily[int]
}

// ForgetAddress has the next Locate choose the node's address afresh.
func (l *Locator) ForgetAddress() { l.preferred = kernel.PerFamily[netip.Addr]{} }

// ClusterInfo is what the cluster knows that affects the choice of underlay.
type ClusterInfo struct {
	Families []kernel.Family
	Profile  cluster.Profile
	// Nodes may include the local one.
	Nodes []cluster.Node
	// Pods are the configured networks, or else the node's subnets.
	Pods []netip.Prefix
}

// sampleSize is how many peers the kernel is asked about.
const sampleSize = 32

// sample returns the addresses of a few nodes. It picks the same ones whatever the order of the nodes.
func sample(nodes []cluster.Node, family kernel.Family) (addresses []netip.Addr) {
	for _, node := range nodes {
		if addr := node.Ends.Of(family).Address; addr.IsGlobalUnicast() && kernel.FamilyOf(addr) == family {
			addresses = append(addresses, addr)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	var some []netip.Addr
	for run := range slices.Chunk(addresses, len(addresses)/sampleSize+1) {
		some = append(some, run[0])
	}
	return some
}

// Locate finds the underlay of each family. guessed says that no flag or cluster setting gave the address,
// so that it comes from the host's routes or from an earlier guess.
func (l *Locator) Locate(at ClusterInfo) (host Host, guessed bool, err error) {
	conn, err := dialRouting(0) // The slot does not matter, since nothing is written.
	if err != nil {
		return Host{}, false, err
	}
	defer conn.Close()
	s, err := readHostNetwork(conn, at.Families, at.Pods)
	if err != nil {
		return Host{}, false, err
	}
	selected, err := l.choose(s)
	if err != nil {
		return Host{}, false, err
	}
	host = Host{Families: at.Families, Published: at.Profile.Published}
	for _, family := range at.Families {
		peers, public := sample(at.Nodes, family), cmp.Or(*at.Profile.Chosen.Of(family), *l.Public.Of(family))
		own, err := l.address(s, family, selected, public, at.Profile, peers)
		if err != nil {
			return Host{}, false, err
		}
		uplink := own.link
		if selected == nil || own.addressOnly {
			if uplink = l.link(s, own, peers); uplink == nil {
				return Host{}, false, fmt.Errorf("the node's address %s is on %s, and no %s route says which link leads to the other nodes; "+
					"add one, or name that link with --iface", own.addr, own.link.Name, family)
			}
		}
		if uplink.Flags&net.FlagUp == 0 {
			return Host{}, false, fmt.Errorf("the link %s, which leads to the other nodes, is down", uplink.Name)
		}
		guessed = guessed || selected == nil && !public.IsValid() && own.addr != *at.Profile.Registered.Of(family)
		underlay := Underlay{
			Device: Device{uplink.Name, uplink.Index}, MTU: uplink.MTU,
			Local: own.addr, Public: cmp.Or(public, own.addr), Segments: s.segments(own.addr, uplink.Index),
		}
		if underlay.policyRouting, err = s.policyRouting(own.addr, peers, at.Pods); err != nil {
			return Host{}, false, err
		}
		*host.Underlays.Of(family), *l.uplink.Of(family) = underlay, uplink.Index
	}
	return host, guessed, nil
}

// address chooses the node's address in one family.
func (l *Locator) address(
	s *hostNetwork, family kernel.Family, selected candidates, public netip.Addr, profile cluster.Profile, peers []netip.Addr,
) (candidate, error) {
	all := s.addresses.where(func(one candidate) bool {
		return kernel.FamilyOf(one.addr) == family && (selected == nil || one.link.Index == selected[0].link.Index)
	})
	named := all.where(func(one candidate) bool { return slices.Contains(l.Names, one.addr.String()) })
	pool := all.where(func(one candidate) bool { return !one.floating && len(l.otherSingles.Of(family).at(one.addr)) == 0 })
	given := slices.Concat(all.at(public), all.at(*profile.Registered.Of(family)))
	// An address that is published already stays, so that neither a switch from Flannel nor a lost default route moves it.
	published := profile.Published.Ends.Of(family).Address
	ranked := slices.Concat(given, pool.at(*l.preferred.Of(family)), pool.at(published), s.guess(family, pool, peers))
	if selected != nil {
		ranked = slices.Concat(ranked, named, pool)
		floating := all.where(func(one candidate) bool { return one.floating })
		pointed := slices.Concat(ranked, floating).where(func(one candidate) bool { return slices.Contains(selected, one) })
		ranked = append(pointed, ranked...)
	}
	switch {
	case len(ranked) > 0:
	case l.preferred.Of(family).IsValid() && len(pool) < len(all):
		return candidate{}, fmt.Errorf("the node's address %s is gone, and an address with no subnet that was beside it may be a floating one; "+
			"put it back, or restart the agent to take another", l.preferred.Of(family))
	case selected != nil:
		return candidate{}, fmt.Errorf("the link %s has no %s address; give it one, or turn that family off", selected[0].link.Name, family)
	default:
		return candidate{}, fmt.Errorf("no link has both an %s address and a route to the other nodes; "+
			"name the link between the nodes with --iface", family)
	}
	own := ranked[0]
	if preferred := l.preferred.Of(family); !preferred.IsValid() || slices.Contains(given, own) {
		*preferred = own.addr
	}
	*l.otherSingles.Of(family) = all.where(func(one candidate) bool {
		return one.single && one.addr != own.addr && one.addr != *l.preferred.Of(family)
	})
	return own, nil
}

// guess ranks addresses by the source that the kernel picks for the default route, or else for the peers.
func (s *hostNetwork) guess(family kernel.Family, pool candidates, peers []netip.Addr) (ranked candidates) {
	hops := []nextHop{s.defaultHop(family, netip.Addr{})}
	for _, peer := range peers {
		hops = append(hops, s.lookUp(peer, netip.Addr{}, 0))
	}
	for _, hop := range hops {
		if s.links[hop.link] == nil {
			continue
		}
		sources := pool.at(hop.source).where(func(one candidate) bool { return !one.temporary })
		if ranked = slices.Concat(sources, pool.on(hop.link)); len(ranked) > 0 {
			return ranked
		}
	}
	// With source-based routing, the host may have routes only for packets whose source address is set.
	return pool.where(func(one candidate) bool {
		return !one.addressOnly && s.lookUp(*link.Elsewhere.Of(family), one.addr, 0).link == one.link.Index
	})
}

// link returns the link by which the kernel sends from the node's address to its peers, or nil.
func (l *Locator) link(s *hostNetwork, own candidate, peers []netip.Addr) *netlink.LinkAttrs {
	family, uses, best := kernel.FamilyOf(own.addr), map[int]int{}, 0
	for _, peer := range peers {
		if hop := s.lookUp(peer, own.addr, 0); s.links[hop.link] != nil {
			if uses[hop.link]++; uses[hop.link] > uses[best] {
				best = hop.link
			}
		}
	}
	switch last := *l.uplink.Of(family); {
	case !own.addressOnly && (best == 0 || uses[own.link.Index] > 0):
		return own.link
	case uses[last] > 0:
		best = last
	case best == 0:
		best = s.defaultHop(family, own.addr).link
	}
	if s.links[best] == nil {
		return nil
	}
	return s.links[best].Attrs()
}

// choose returns the addresses that the flags point to, or nil if there are no such flags.
func (l *Locator) choose(s *hostNetwork) (candidates, error) {
	var tests []func(candidate) bool
	for _, name := range l.Names {
		addr, _ := netip.ParseAddr(name)
		tests = append(tests, func(one candidate) bool { return one.addr == addr || one.link.Name == name })
	}
	for _, pattern := range l.Patterns {
		tests = append(tests, func(one candidate) bool { return pattern.MatchString(one.addr.String()) },
			func(one candidate) bool { return pattern.MatchString(one.link.Name) })
	}
	if l.CanReach.IsValid() {
		routes, _ := netlink.RouteGet(l.CanReach.AsSlice())
		tests = append(tests, func(one candidate) bool { return len(routes) > 0 && one.link.Index == routes[0].LinkIndex })
	}
	for _, test := range tests {
		if found := s.addresses.where(test); len(found) > 0 {
			return found, nil
		}
	}
	if len(tests) == 0 {
		return nil, nil
	}
	var have []string
	for _, one := range s.addresses[:min(len(s.addresses), 8)] {
		have = append(have, fmt.Sprintf("%s=%s", one.link.Name, one.addr))
	}
	return nil, fmt.Errorf("--iface, --iface-regex and --iface-can-reach match no link with an address; this host has %v", have)
}
