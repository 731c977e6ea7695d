package uplink

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
)

// ruleList is the routing rules for one uplink's mark and one subnet of containers. Their order matters, so they are replaced
// together.
type ruleList []netlink.Rule

// Owns recognises Cleat's rules by their fields, since Linux before 4.17 does not store who made a rule.
func Owns(rule netlink.Rule) bool {
	steeringsCopy := rule.Table == link.SteeringTable && (rule.Goto >= 0 || rule.SuppressPrefixlen == 0)
	return rule.Mark&^marks == markBase && maskOf(rule) == model.UplinkMask && rule.Src != nil && !steeringsCopy
}

// rules repeats each rule for the uplink's addresses, at the same priority. So whatever comes first for the host's own
// replies, such as a VPN's rule, comes first for the marked ones too. The copies match the containers' subnet as the source.
// So they do not apply to requests, which are routed as if they had no mark, but a reverse path filter finds the way back by
// them.
func (u Uplink) rules(containers netip.Prefix) ruleList {
	at := func(priority, table int) netlink.Rule {
		rule := netlink.NewRule()
		// systemd-networkd deletes the rules of every other protocol.
		rule.Family, rule.Priority, rule.Table, rule.Protocol = int(u.Family), priority, table, unix.RTPROT_KERNEL
		rule.Src, rule.Mark, rule.Mask = kernel.IPNet(containers), u.Mark, new(model.UplinkMask)
		return *rule
	}
	// The client may be a container too, if the uplink is a bridge.
	list := ruleList{at(u.bySource[0].Priority, link.SteeringTable)}
	for _, theirs := range u.bySource {
		own := at(theirs.Priority, theirs.Table)
		own.Dst, own.Goto, own.SuppressPrefixlen, own.SuppressIfgroup = theirs.Dst, theirs.Goto, theirs.SuppressPrefixlen, theirs.SuppressIfgroup
		if own.Table == unix.RT_TABLE_UNSPEC && own.Goto < 0 {
			own.Type = unix.FR_ACT_UNREACHABLE // The library does not say how a rule refuses.
		}
		if !slices.ContainsFunc(list, func(earlier netlink.Rule) bool { return formatRule(earlier) == formatRule(own) }) {
			list = append(list, own)
		}
	}
	return list
}

// routing returns a text that is equal for two uplinks whose routing rules differ only in the source address.
func (u Uplink) routing() string { return u.rules(kernel.SingleIP(u.Family.Any())).String() }

// formatRule writes a rule as `ip rule` takes it.
func formatRule(rule netlink.Rule) string {
	text := fmt.Sprintf("pref %d from %s fwmark %#x/%#x", rule.Priority, rule.Src, rule.Mark, maskOf(rule))
	add := func(present bool, key string, value any) {
		if present {
			text += fmt.Sprint(" ", key, " ", value)
		}
	}
	add(rule.Dst != nil, "to", rule.Dst)
	add(rule.Table != unix.RT_TABLE_UNSPEC, "lookup", rule.Table)
	add(rule.Goto >= 0, "goto", rule.Goto)
	add(rule.Table == unix.RT_TABLE_UNSPEC && rule.Goto < 0, "type", "unreachable")
	add(rule.SuppressPrefixlen >= 0, "suppress_prefixlength", rule.SuppressPrefixlen)
	add(rule.SuppressIfgroup >= 0, "suppress_ifgroup", rule.SuppressIfgroup)
	return text
}

func (l ruleList) String() string {
	var lines []string
	for _, rule := range l {
		lines = append(lines, formatRule(rule))
	}
	return "rules " + strings.Join(lines, "; ")
}

func keyOf(rule netlink.Rule) string {
	return fmt.Sprintf("rules from %s fwmark %#x", rule.Src, rule.Mark)
}

func (l ruleList) Label() model.Label { return model.Label{Key: keyOf(l[0]), Value: l.String()} }

func readRules(family kernel.Family) (lists []model.Item, _ error) {
	rules, err := link.AllRules(family)
	byKey := map[string]ruleList{}
	for _, rule := range rules {
		if Owns(rule) {
			byKey[keyOf(rule)] = append(byKey[keyOf(rule)], rule)
		}
	}
	for _, list := range byKey {
		lists = append(lists, list)
	}
	return lists, err
}

func (l ruleList) add() error {
	for _, rule := range l {
		if err := netlink.RuleAdd(&rule); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the routing rule %q: %w", formatRule(rule), err)
		}
	}
	return nil
}

// remove goes in order, since the kernel deletes the first rule that has all that is asked for.
func (l ruleList) remove() error {
	for _, rule := range l {
		if err := netlink.RuleDel(&rule); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the routing rule %q: %w", formatRule(rule), err)
		}
	}
	return nil
}
