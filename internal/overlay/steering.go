package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
)

// steering is what the host's policy routing does to the overlay. It is zero on most hosts.
type steering struct {
	// diverting are the rules that would take pods' packets past the main table, with their priority and source alone.
	diverting []rule
	// table has the routes for packets from the node's address, and priority is that of its rule.
	table, priority int
}

func (s *survey) steering(local netip.Addr, peers []netip.Addr, pods []netip.Prefix) (found steering, _ error) {
	family := kernel.FamilyOf(local)
	rules, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(int(family)) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return found, nil // The kernel has only one table.
	} else if err != nil {
		return found, fmt.Errorf("list routing rules: %w", err)
	}
	// Rules that pick by a mark, a link or a port steer pods' packets on purpose, if they match any.
	general := slices.DeleteFunc(rules, func(rule netlink.Rule) bool {
		return rule.Priority <= 0 || rule.Mark != 0 && !rule.Invert || rule.IifName != "" || rule.OifName != "" ||
			rule.IPProto > 0 || rule.Sport != nil || rule.Dport != nil || rule.UIDRange != nil || rule.Tos != 0
	})
	found.diverting = s.diverting(family, general, pods)
	for _, to := range append(peers, *elsewhere.Of(family)) {
		table := s.lookUp(to, local, 0).table
		if i := slices.IndexFunc(general, func(rule netlink.Rule) bool { return rule.Table == table && rule.Src != nil }); i >= 0 && table != unix.RT_TABLE_MAIN {
			found.table, found.priority = table, general[i].Priority
			break
		}
	}
	return found, nil
}

func (s *survey) diverting(family kernel.Family, rules []netlink.Rule, pods []netip.Prefix) (found []rule) {
	for _, one := range rules {
		if one.Table == unix.RT_TABLE_MAIN && one.Src == nil && one.Dst == nil && !one.Invert && one.SuppressPrefixlen <= 0 {
			break
		}
		selects := one.Dst == nil || one.Invert || swallows(kernel.Prefix(one.Dst), pods)
		switch {
		case one.Table == unix.RT_TABLE_MAIN || !selects || !slices.ContainsFunc(*s.routes.Of(family), func(route netlink.Route) bool {
			return route.Table == one.Table && kernel.Prefix(route.Dst).Bits() > one.SuppressPrefixlen && swallows(kernel.Prefix(route.Dst), pods)
		}):
		case one.Src != nil && !one.Invert:
			found = append(found, rule{priority: one.Priority, src: kernel.Prefix(one.Src)})
		default:
			// The kernel takes a rule with no source for a copy of one that has any.
			return append(slices.DeleteFunc(found, func(other rule) bool { return other.priority == one.Priority }), rule{priority: one.Priority})
		}
	}
	return slices.Compact(found)
}

// mostRules bounds the rules for pods' ranges before each of the host's, since the kernel tries each for every packet.
const mostRules = 32

// rules returns the routing rules that a family needs. networks is the pod network.
func (m *Mesh) rules(family kernel.Family, networks []netip.Prefix) (entries []Entry) {
	steer := m.host.Underlays.Of(family).steering
	for _, diverting := range steer.diverting {
		for _, dst := range kernel.Coarsen(kernel.OfFamily(networks, family), mostRules) {
			entries = append(entries, rule{src: diverting.src, dst: dst, priority: diverting.priority - 1, table: unix.RT_TABLE_MAIN})
		}
	}
	for _, port := range slices.Compact([]uint16{m.tunnel.Lanes.V4.Port, m.tunnel.Lanes.V6.Port}) {
		if steer.table != 0 && m.tunnel.Unbound && port != 0 {
			entries = append(entries, rule{dst: netip.PrefixFrom(family.Any(), 0), port: port, priority: steer.priority, table: steer.table})
		}
	}
	return entries
}
