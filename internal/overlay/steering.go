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
	// diverting is the priority of the first rule that would take pods' packets past the main table.
	diverting int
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
	for _, rule := range general {
		if rule.Table == unix.RT_TABLE_MAIN && rule.Src == nil && rule.Dst == nil && !rule.Invert && rule.SuppressPrefixlen <= 0 {
			break
		}
		if rule.Table != unix.RT_TABLE_MAIN && (rule.Dst == nil || swallows(kernel.Prefix(rule.Dst), pods)) && slices.ContainsFunc(*s.routes.Of(family), func(route netlink.Route) bool {
			return route.Table == rule.Table && kernel.Prefix(route.Dst).Bits() > rule.SuppressPrefixlen && swallows(kernel.Prefix(route.Dst), pods)
		}) {
			found.diverting = rule.Priority
			break
		}
	}
	for _, to := range append(peers, *elsewhere.Of(family)) {
		table := s.lookUp(to, local, 0).table
		if i := slices.IndexFunc(general, func(rule netlink.Rule) bool { return rule.Table == table && rule.Src != nil }); i >= 0 && table != unix.RT_TABLE_MAIN {
			found.table, found.priority = table, general[i].Priority
			break
		}
	}
	return found, nil
}

// mostRules bounds the rules for pods' ranges, since the kernel tries each for every packet.
const mostRules = 32

// rules returns the routing rules that a family needs. networks is the pod network.
func (m *Mesh) rules(family kernel.Family, networks []netip.Prefix) (entries []Entry) {
	steer := m.host.Underlays.Of(family).steering
	if steer.diverting > 0 {
		for _, dst := range kernel.Coarsen(kernel.OfFamily(networks, family), mostRules) {
			entries = append(entries, rule{dst: dst, priority: steer.diverting - 1, table: unix.RT_TABLE_MAIN})
		}
	}
	for _, port := range slices.Compact([]uint16{m.tunnel.Lanes.V4.Port, m.tunnel.Lanes.V6.Port}) {
		if steer.table != 0 && m.tunnel.Unbound && port != 0 {
			entries = append(entries, rule{dst: netip.PrefixFrom(family.Any(), 0), port: port, priority: steer.priority, table: steer.table})
		}
	}
	return entries
}
