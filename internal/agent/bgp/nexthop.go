package bgp

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

// hop is one of a kernel route's next hops. That of a route to a link's own network has no gateway.
type hop struct {
	gateway netip.Addr
	link    int
	onlink  bool
}

func (h hop) compare(other hop) int {
	return cmp.Or(h.gateway.Compare(other.gateway), cmp.Compare(h.link, other.link))
}

// hostRoute is a route of the main table that is not Cleat's. A blackhole has no hops.
type hostRoute struct {
	hops     []hop
	metric   int
	protocol uint8
	// connected says that the kernel has made it for the network of a link.
	connected bool
}

// hostTable has the host's best route to each prefix.
type hostTable struct {
	routes map[netip.Prefix]hostRoute
	// lengths has those of the prefixes, the longest first.
	lengths   []int
	connected []netip.Prefix
	// ipip is the index of the IPIP device, or 0.
	ipip int
}

func (t *hostTable) add(prefix netip.Prefix, route hostRoute) {
	if known, found := t.routes[prefix]; !found || route.metric < known.metric {
		t.routes[prefix] = route
	}
	if route.connected && !slices.Contains(t.connected, prefix) {
		t.connected = append(t.connected, prefix)
	}
	if i, found := slices.BinarySearchFunc(t.lengths, prefix.Bits(), func(a, b int) int { return b - a }); !found {
		t.lengths = slices.Insert(t.lengths, i, prefix.Bits())
	}
}

// resolve returns the hops that lead to an address. As in BIRD, a learned route never serves to reach a next hop.
func (t *hostTable) resolve(addr netip.Addr) []hop {
	for _, bits := range t.lengths {
		prefix, _ := addr.Prefix(bits) // A length of the other family gives no prefix.
		if route, found := t.routes[prefix]; found {
			hops := slices.Clone(route.hops)
			for i := range hops {
				hops[i].gateway = cmp.Or(hops[i].gateway, addr)
			}
			return hops
		}
	}
	return nil
}

// chooser decides which kernel route, if any, a learned prefix gets.
type chooser struct {
	peering.KernelPolicy
	host *hostTable
	// static has the routes to the peers that have a reachableBy.
	static map[netip.Prefix][]hop
}

func newChooser(plan *peering.Plan, host *hostTable) chooser {
	c := chooser{plan.Kernel, host, map[netip.Prefix][]hop{}}
	for _, session := range plan.Sessions {
		if !session.Gateway.IsValid() {
			continue
		} else if hops := host.resolve(session.Gateway); len(hops) > 0 {
			c.static[kernel.SingleIP(session.Peer.Addr())] = hops
		}
	}
	return c
}

// routeTo returns the hops of the kernel's route to a prefix, or none.
func (c chooser) routeTo(prefix netip.Prefix, paths []path) []hop {
	if hops := c.static[prefix]; hops != nil || !c.wants(prefix) {
		return hops
	}
	return c.choose(prefix, paths)
}

// wants reports whether a route to a learned prefix belongs in the kernel.
func (c chooser) wants(prefix netip.Prefix) bool {
	pool, inPool := c.PoolOf(prefix)
	_, own := slices.BinarySearchFunc(c.Own, prefix, netip.Prefix.Compare)
	addr := prefix.Addr()
	switch {
	case own, pool.Encapsulation == calico.VXLAN, kernel.Covers(c.Services, prefix):
		return false
	case addr.IsLoopback(), addr.IsLinkLocalUnicast(), addr.IsMulticast(), addr.Is4In6():
		return false
	case inPool && !prefix.Contains(c.Address.Of(kernel.FamilyOf(addr)).Addr()):
		// A pool may be a part of the nodes' own network.
		return !slices.Contains(c.host.connected, prefix)
	}
	return !kernel.Covers(c.host.connected, prefix)
}

// maxHops keeps a prefix that thousands of nodes advertise within the size of a netlink message. It is BIRD's limit too.
const maxHops = 16

// choose returns the hops of the best paths whose next hop can be reached, in order.
func (c chooser) choose(prefix netip.Prefix, paths []path) (hops []hop) {
	var best rank
	for _, p := range paths {
		if len(hops) > 0 && p.rank != best {
			continue
		} else if found := c.hopsOf(prefix, p); len(found) > 0 {
			hops, best = append(hops, found...), p.rank
		}
	}
	slices.SortFunc(hops, hop.compare)
	hops = slices.CompactFunc(hops, func(a, b hop) bool { return a.compare(b) == 0 })
	return hops[:min(len(hops), maxHops)]
}

func (c chooser) hopsOf(prefix netip.Prefix, p path) []hop {
	own := *c.Address.Of(kernel.FamilyOf(p.nextHop))
	if !p.nextHop.IsValid() || p.nextHop.IsUnspecified() || p.nextHop == own.Addr() || prefix.Addr().Is6() && p.nextHop.Is4() {
		return nil
	}
	if pool, _ := c.PoolOf(prefix); pool.Encapsulation == calico.IPIP && (!pool.CrossSubnet || !own.Contains(p.nextHop)) {
		if c.host.ipip == 0 || p.nextHop.Is6() {
			return nil
		}
		return []hop{{p.nextHop, c.host.ipip, true}}
	}
	if p.nextHop.Is6() && p.nextHop.IsLinkLocalUnicast() {
		// Such an address is on the peer's link, if the peer is on one of the node's.
		if toPeer := c.host.resolve(p.peer); len(toPeer) == 1 && toPeer[0].gateway == p.peer {
			return []hop{{gateway: p.nextHop, link: toPeer[0].link}}
		}
		return nil
	}
	if hops := c.static[kernel.SingleIP(p.nextHop)]; hops != nil {
		return hops
	}
	return c.host.resolve(p.nextHop)
}
