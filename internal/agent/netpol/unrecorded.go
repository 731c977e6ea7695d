package netpol

import (
	"bytes"
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// unrecorded finds the links of pods that have no record, such as those from before a takeover, and the source addresses
// that each may use. It goes by the runtime's cache or, if that has nothing, by what the pod has when it is first seen.
type unrecorded struct {
	ledger *ledger.Ledger
	// ofCalico says that the network is Calico's. The node's subnets can then lag, and a pod can have an address from outside
	// them, so the host's routes say which addresses are a pod's.
	ofCalico bool
	// changed says that a link has come or gone.
	changed atomic.Bool
	// seen has each link by its index. It is cached for the next agent, or a restart would accept whatever a pod has added since.
	seen map[int]*unrecordedLink
}

const unrecordedCache = "unrecorded-links"

// unrecordedLink is stored in the cache, so the names of its fields are keys there.
type unrecordedLink struct {
	policy.Local
	First time.Time
	// Cached says that the addresses are from the runtime's cache or the host's routes, and Final that they are not read again.
	Cached, Final bool
}

// settleTime is long enough for another plugin's ADD, which may be under way, to give the pod all its addresses.
const settleTime = 5 * time.Second

// due reports whether a look at the links could find anything new.
func (u *unrecorded) due() bool {
	due := u.changed.Swap(false) || u.seen == nil || u.cacheLost()
	for _, s := range u.seen {
		due = due || !s.Final
	}
	return due
}

func (u *unrecorded) cacheLost() bool { return len(u.seen) > 0 && !u.ledger.HasCache(unrecordedCache) }

// update takes in the links that no record names, and returns those that are on the pod network.
func (u *unrecorded) update(links []link.ContainerLink, subnets []netip.Prefix) (_ []policy.Local, err error) {
	var routed map[int][]netip.Addr
	if u.ofCalico && len(links) > 0 {
		if routed, err = link.RoutedAddresses(); err != nil {
			return nil, err
		}
	}
	if u.seen == nil {
		u.ledger.LoadCache(unrecordedCache, &u.seen)
	}
	cache, before := sync.OnceValue(migrate.GivenByLink), u.seen
	u.seen = make(map[int]*unrecordedLink, len(links))
	var pods []*unrecordedLink
	read := false
	for _, l := range links {
		s := before[l.Index]
		if s == nil || s.Link != l.Name {
			s = &unrecordedLink{First: time.Now()}
		}
		if u.seen[l.Index] = s; !s.Final {
			s.readAddresses(l, cache()[l.Name], routed[l.Index], subnets)
			read = true
		}
		s.Link, s.Bridged = l.Name, l.Bridged
		if u.ofCalico && strings.HasPrefix(l.Name, "cali") ||
			slices.ContainsFunc(s.Addresses, func(addr netip.Addr) bool { return kernel.Covers(subnets, kernel.SingleIP(addr)) }) {
			pods = append(pods, s)
		}
	}
	if read || len(before) != len(u.seen) || u.cacheLost() {
		u.ledger.StoreCache(unrecordedCache, u.seen)
	}
	locals := make([]policy.Local, len(pods))
	for i, s := range pods {
		locals[i] = s.withoutConflicts(pods)
	}
	return locals, nil
}

func (s *unrecordedLink) readAddresses(l link.ContainerLink, given migrate.Given, routed []netip.Addr, subnets []netip.Prefix) {
	// The routes are as certain as the runtime's cache, but the plugin may not have added them all yet.
	if s.Final = given.Addresses != nil && routed == nil || time.Since(s.First) > settleTime; routed != nil {
		given = migrate.Given{MAC: given.MAC, Time: cmp.Or(given.Time, s.First), Addresses: routed}
	}
	s.Cached = given.Addresses != nil
	if !s.Cached {
		// The pod cannot have been given an address outside the node's subnets.
		given = migrate.Given{MAC: l.PeerMAC(), Time: s.First, Addresses: slices.DeleteFunc(l.PeerAddresses(), func(addr netip.Addr) bool {
			own := kernel.OfFamily(subnets, kernel.FamilyOf(addr))
			return len(own) > 0 && !kernel.Covers(own, kernel.SingleIP(addr))
		})}
	} else if given.MAC == nil {
		given.MAC = l.PeerMAC()
	}
	if s.Local = (policy.Local{Addresses: given.Addresses, Created: given.Time}); len(given.MAC) == macBytes {
		s.MACs = []net.HardwareAddr{given.MAC}
	}
}

const macBytes = 6

// withoutConflicts leaves out the addresses that only the pod's own interface shows, and that it may have copied from a neighbour.
// Links that have a record need no such check, since they outrank these anyway.
func (s *unrecordedLink) withoutConflicts(all []*unrecordedLink) policy.Local {
	l := s.Local
	for _, other := range all {
		if other == s || s.Cached {
			continue
		}
		// Of two pods that were first seen together, the one with more addresses has added the other's.
		later := other.First.Sub(s.First)
		if other.Cached || later < -settleTime || later <= settleTime && len(other.Addresses) <= len(s.Addresses) {
			l.Addresses = slices.DeleteFunc(slices.Clone(l.Addresses), func(addr netip.Addr) bool {
				return slices.Contains(other.Addresses, addr)
			})
		}
		if slices.EqualFunc(l.MACs, other.MACs, func(a, b net.HardwareAddr) bool { return bytes.Equal(a, b) }) {
			l.MACs = nil
		}
	}
	return l
}
