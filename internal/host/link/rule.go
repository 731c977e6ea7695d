package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Rules are the host's routing rules of one family, in the kernel's order.
type Rules []netlink.Rule

// AllRules lists them.
func AllRules(family kernel.Family) (Rules, error) {
	rules, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(int(family)) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil // The kernel has only one table.
	} else if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	return rules, nil
}

// GeneralRules lists only the general ones.
func GeneralRules(family kernel.Family) (Rules, error) {
	rules, err := AllRules(family)
	return rules.General(), err
}

// General returns those that select by address alone. One that picks by a mark,
// a link or a port steers containers' packets on purpose, if it matches any.
func (r Rules) General() Rules {
	return slices.DeleteFunc(slices.Clone(r), func(rule netlink.Rule) bool {
		return rule.Priority <= 0 && rule.Table != SteeringTable || rule.Mark != 0 && !rule.Invert || rule.IifName != "" || rule.OifName != "" ||
			rule.IPProto > 0 || rule.Sport != nil || rule.Dport != nil || rule.UIDRange != nil || rule.Tos != 0
	})
}

// Bypass is the place for a rule that keeps containers' packets from one of the host's:
// just before it, and with its source, so that no other packet changes its way.
type Bypass struct {
	Priority int
	// Src is the zero Prefix for any.
	Src netip.Prefix
}

// Bypasses returns one for each rule that leads to another table before the main one, and that diverts.
// wg-quick and Mullvad need none, since they have the main table tried first for all but its default route.
func (r Rules) Bypasses(diverts func(netlink.Rule) bool) (found []Bypass) {
	for _, one := range r.beforeMain() {
		switch at := bypassOf(one); {
		case !diverts(one):
		case at.Src.IsValid():
			found = append(found, at)
		default:
			// The kernel takes a rule with no source for a copy of one that has any.
			return append(slices.DeleteFunc(found, func(other Bypass) bool { return other.Priority == at.Priority }), at)
		}
	}
	return slices.Compact(found)
}

func bypassOf(rule netlink.Rule) Bypass {
	if rule.Invert {
		return Bypass{Priority: rule.Priority - 1}
	}
	return Bypass{rule.Priority - 1, kernel.Prefix(rule.Src)}
}

// beforeMain returns the rules that send packets to other programs' tables before the main one is tried for them all.
func (r Rules) beforeMain() (found Rules) {
	for _, one := range r {
		switch one.Table {
		case unix.RT_TABLE_MAIN:
			if one.Src == nil && one.Dst == nil && !one.Invert && one.SuppressPrefixlen <= 0 {
				return found
			}
		case unix.RT_TABLE_UNSPEC, unix.RT_TABLE_LOCAL, SteeringTable:
		default:
			found = append(found, one)
		}
	}
	return found
}

func allRules() ([]netlink.Rule, error) {
	rules, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	return rules, nil
}
