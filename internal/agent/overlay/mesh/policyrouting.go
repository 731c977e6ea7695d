package mesh

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// steering is what the host's policy routing does to the overlay. It is zero on most hosts.
type steering struct {
	// bypasses come before the rules that would take pods' packets past the main table.
	bypasses []link.Bypass
	// table has the routes for packets from the node's address, and priority is that of its rule.
	table, priority int
}

func (s *survey) steering(local netip.Addr, peers []netip.Addr, pods []netip.Prefix) (found steering, _ error) {
	family := kernel.FamilyOf(local)
	general, err := link.GeneralRules(family)
	if err != nil {
		return found, err
	}
	found.bypasses = general.Bypasses(func(rule netlink.Rule) bool { return s.diverts(family, rule, pods) })
	for _, to := range append(peers, *link.Elsewhere.Of(family)) {
		table := s.lookUp(to, local, 0).table
		if i := slices.IndexFunc(general, func(rule netlink.Rule) bool { return rule.Table == table && rule.Src != nil }); i >= 0 && table != unix.RT_TABLE_MAIN {
			found.table, found.priority = table, general[i].Priority
			break
		}
	}
	return found, nil
}

// diverts reports whether a rule leads to a route that is wider than the pods' ranges.
func (s *survey) diverts(family kernel.Family, rule netlink.Rule, pods []netip.Prefix) bool {
	selects := rule.Dst == nil || rule.Invert || swallows(kernel.Prefix(rule.Dst), pods)
	return selects && slices.ContainsFunc(*s.routes.Of(family), func(route netlink.Route) bool {
		return route.Table == rule.Table && kernel.Prefix(route.Dst).Bits() > rule.SuppressPrefixlen && swallows(kernel.Prefix(route.Dst), pods)
	})
}

// mostRules bounds the rules for pods' ranges before each of the host's, since the kernel tries each for every packet.
const mostRules = 32

// rules returns the routing rules that a family needs. networks is the pod network.
func (m *Mesh) rules(family kernel.Family, networks []netip.Prefix) (entries []Entry) {
	steer := m.host.Underlays.Of(family).steering
	for _, bypass := range steer.bypasses {
		for _, dst := range kernel.Coarsen(kernel.OfFamily(networks, family), mostRules) {
			entries = append(entries, rule{src: bypass.Src, dst: dst, priority: bypass.Priority, table: unix.RT_TABLE_MAIN})
		}
	}
	for _, port := range slices.Compact([]uint16{m.tunnel.Families.V4.Port, m.tunnel.Families.V6.Port}) {
		if steer.table != 0 && m.tunnel.Unbound && port != 0 {
			entries = append(entries, rule{dst: netip.PrefixFrom(family.Any(), 0), port: port, priority: steer.priority, table: steer.table})
		}
	}
	return entries
}
