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

// AllRules lists the host's routing rules of one family.
func AllRules(family kernel.Family) (Rules, error) {
	rules, err := kernel.Dump(func() ([]netlink.Rule, error) { return netlink.RuleList(int(family)) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil // The kernel has only one table.
	} else if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	return rules, nil
}

// GeneralRules lists the host's routing rules of one family that select by address alone.
func GeneralRules(family kernel.Family) (Rules, error) {
	rules, err := AllRules(family)
	return rules.General(), err
}

// General returns the rules that select by address alone. If a rule that selects by mark, link or port matches
// containers' packets, the administrator is assumed to have meant that.
func (r Rules) General() Rules {
	return slices.DeleteFunc(slices.Clone(r), func(rule netlink.Rule) bool {
		return rule.Priority <= 0 && rule.Table != SteeringTable || rule.Mark != 0 && !rule.Invert ||
			rule.IifName != "" || rule.OifName != "" || rule.IPProto > 0 ||
			rule.Sport != nil || rule.Dport != nil || rule.UIDRange != nil || rule.Tos != 0
	})
}

// Bypass is the position for a rule that keeps containers' packets away from one of the host's rules. It comes just
// before that rule and has the same source, so that no other packet's route changes.
type Bypass struct {
	Priority int
	// Src is the zero Prefix if the rule matches any source.
	Src netip.Prefix
}

// Bypasses returns a Bypass for each rule that looks up another table before the main one, and for which diverts is true.
// wg-quick and Mullvad need none, since they have the main table looked up first for everything but its default route.
func (r Rules) Bypasses(diverts func(netlink.Rule) bool) (found []Bypass) {
	for _, one := range r.beforeMain() {
		switch at := bypassOf(one); {
		case !diverts(one):
		case at.Src.IsValid():
			found = append(found, at)
		default:
			// The kernel rejects a rule with no source as a duplicate of one that has a source and the same priority.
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

// beforeMain returns the rules that look up other programs' tables ahead of the first rule that looks up the
// main table for all packets.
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
