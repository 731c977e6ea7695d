package mesh

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// policyRouting is how the host's routing rules affect the overlay. It is zero on most hosts.
type policyRouting struct {
	// bypasses go in front of the host's rules that would send pods' packets to another table than main.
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
		i := slices.IndexFunc(general, func(rule netlink.Rule) bool { return rule.Table == table && rule.Src != nil })
		if i >= 0 && table != unix.RT_TABLE_MAIN {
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
		dst := kernel.Prefix(route.Dst)
		return route.Table == rule.Table && dst.Bits() > rule.SuppressPrefixlen && widerThanPods(dst, pods)
	})
}

// maxRules limits the rules for the pods' ranges in front of each host rule, since the kernel tries every rule for every packet.
const maxRules = 32

// rules returns the routing rules that a family needs. networks is the pod network.
func (m *Mesh) rules(family kernel.Family, networks []netip.Prefix) (entries []Entry) {
	policy := m.host.Underlays.Of(family).policyRouting
	for _, bypass := range policy.bypasses {
		for _, dst := range kernel.Coarsen(kernel.OfFamily(networks, family), maxRules) {
			entries = append(entries, rule{src: bypass.Src, dst: dst, priority: bypass.Priority, table: unix.RT_TABLE_MAIN})
		}
	}
	for _, tunnel := range m.tunnel.All() {
		for _, port := range slices.Compact([]uint16{tunnel.Families.V4.Port, tunnel.Families.V6.Port}) {
			if policy.table != 0 && tunnel.NoSourceAddress && port != 0 {
				anywhere := netip.PrefixFrom(family.Any(), 0)
				entries = append(entries, rule{dst: anywhere, port: port, priority: policy.priority, table: policy.table})
			}
		}
	}
	return entries
}
