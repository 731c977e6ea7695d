package uplink

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/link"
)

// ruleList is the routing rules for one uplink's marks. Their order matters, so they are replaced together.
type ruleList []netlink.Rule

// Owns knows those rules by their shape, since Linux before 4.17 does not store who made a rule.
func Owns(rule netlink.Rule) bool {
	forRequests := maskOf(rule) == model.UplinkMask && rule.IifName != "" && rule.SuppressPrefixlen == 0
	return rule.Mark&^(model.RequestBit|marks) == markBase && (maskOf(rule) == model.EitherMask || forRequests)
}

// rules repeats each rule for the uplink's addresses, at the same priority. So whatever comes
// first for the host's own replies, such as a VPN's rule, comes first for the marked ones too.
func (u Uplink) rules() ruleList {
	at := func(priority, table int) netlink.Rule {
		rule := netlink.NewRule()
		// systemd-networkd deletes the rules of every other protocol.
		rule.Family, rule.Priority, rule.Table, rule.Protocol = int(u.Family), priority, table, unix.RTPROT_KERNEL
		rule.Mark, rule.Mask = u.Mark, new(model.EitherMask)
		return *rule
	}
	// Two rules keep what is for a container from the uplink's table. The second serves other makers' links too.
	steering, requests := at(u.bySource[0].Priority, link.SteeringTable), at(u.bySource[0].Priority, unix.RT_TABLE_MAIN)
	requests.Mark, requests.Mask, requests.IifName, requests.SuppressPrefixlen = u.RequestMark(), new(model.UplinkMask), u.Link, 0
	list := ruleList{steering, requests}
	for _, theirs := range u.bySource {
		own := at(theirs.Priority, theirs.Table)
		own.Dst, own.Goto, own.SuppressPrefixlen, own.SuppressIfgroup = theirs.Dst, theirs.Goto, theirs.SuppressPrefixlen, theirs.SuppressIfgroup
		if own.Table == unix.RT_TABLE_UNSPEC && own.Goto < 0 {
			own.Type = unix.FR_ACT_UNREACHABLE // The library does not say how a rule refuses.
		}
		if !slices.ContainsFunc(list, func(earlier netlink.Rule) bool { return spell(earlier) == spell(own) }) {
			list = append(list, own)
		}
	}
	return list
}

// spell writes a rule as `ip rule` takes it.
func spell(rule netlink.Rule) string {
	text := fmt.Sprintf("pref %d fwmark %#x/%#x", rule.Priority, rule.Mark, maskOf(rule))
	add := func(present bool, key string, value any) {
		if present {
			text += fmt.Sprint(" ", key, " ", value)
		}
	}
	add(rule.Dst != nil, "to", rule.Dst)
	add(rule.IifName != "", "iif", rule.IifName)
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
		lines = append(lines, spell(rule))
	}
	return fmt.Sprintf("%s rules %s", kernel.Family(l[0].Family), strings.Join(lines, "; "))
}

func (l ruleList) Label() model.Label {
	return model.Label{Key: fmt.Sprint("rules ", l[0].Family, l[0].Mark&model.EitherMask), Value: l.String()}
}

// readRules returns a list for each mark.
func readRules(family kernel.Family) (lists []model.Item, _ error) {
	rules, err := link.AllRules(family)
	byMark := map[uint32]ruleList{}
	for _, rule := range rules {
		if mark := rule.Mark & model.EitherMask; Owns(rule) {
			byMark[mark] = append(byMark[mark], rule)
		}
	}
	for _, list := range byMark {
		lists = append(lists, list)
	}
	return lists, err
}

func (l ruleList) add() error {
	for _, rule := range l {
		if err := netlink.RuleAdd(&rule); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the routing rule %q: %w", spell(rule), err)
		}
	}
	return nil
}

// remove goes backwards, so that no request is led to the uplink's table meanwhile.
func (l ruleList) remove() error {
	for _, rule := range slices.Backward(l) {
		if err := netlink.RuleDel(&rule); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the routing rule %q: %w", spell(rule), err)
		}
	}
	return nil
}
