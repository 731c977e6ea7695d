package mesh

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// policyRouting is what the host's policy routing does to the overlay. It is zero on most hosts.
type policyRouting struct {
	// bypasses come before the rules that would take pods' packets past the main table.
	bypasses []link.Bypass
	// table has the routes for packets from the node's address, and priority is that of its rule.
	table, priority int
}

func (s *hostNetwork) policyRouting(local netip.Addr, peers []netip.Addr, pods []netip.Prefix) (found policyRouting, _ error) {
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
func (s *hostNetwork) diverts(family kernel.Family, rule netlink.Rule, pods []netip.Prefix) bool {
	selects := rule.Dst == nil || rule.Invert || widerThanPods(kernel.Prefix(rule.Dst), pods)
	return selects && slices.ContainsFunc(*s.routes.Of(family), func(route netlink.Route) bool {
		return route.Table == rule.Table && kernel.Prefix(route.Dst).Bits() > rule.SuppressPrefixlen && widerThanPods(kernel.Prefix(route.Dst), pods)
	})
}

// maxRules bounds the rules for pods' ranges before each of the host's, since the kernel tries each for every packet.
const maxRules = 32

// rules returns the routing rules that a family needs. networks is the pod network.
func (m *Mesh) rules(family kernel.Family, networks []netip.Prefix) (entries []Entry) {
	policy := m.host.Underlays.Of(family).policyRouting
	for _, bypass := range policy.bypasses {
		for _, dst := range kernel.Coarsen(kernel.OfFamily(networks, family), maxRules) {
			entries = append(entries, rule{src: bypass.Src, dst: dst, priority: bypass.Priority, table: unix.RT_TABLE_MAIN})
		}
	}
	for _, port := range slices.Compact([]uint16{m.tunnel.Families.V4.Port, m.tunnel.Families.V6.Port}) {
		if policy.table != 0 && m.tunnel.NoSourceAddress && port != 0 {
			entries = append(entries, rule{dst: netip.PrefixFrom(family.Any(), 0), port: port, priority: policy.priority, table: policy.table})
		}
	}
	return entries
}
