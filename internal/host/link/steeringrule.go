package link

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// SteeringTable must take containers' packets away from a VPN's rule only, and not from the rules after it. The kernel
// cannot skip one rule for the addresses in a table, and a rule for each address would slow every packet. So each later
// rule that selects particular packets gets a copy ahead of Cleat's rule, with a goto that jumps past it. Those packets
// are then routed as if Cleat had no table.

// rawRule is a routing rule as the kernel lists it. netlink.Rule will not do, since the library drops a rule's action,
// and the selectors that it does not know.
type rawRule struct {
	selector
	priority, table int
	action          uint8
	// target is the priority that a goto leads to.
	target int
	// suppress is suppress_prefixlength, or negative.
	suppress int
	// protocol is zero before Linux 4.17.
	protocol uint8
}

// selector describes the packets that a rule applies to.
type selector struct {
	dstBits, srcBits, tos uint8
	invert                bool
	// attributes holds the other selectors as encoded netlink attributes. A string keeps the struct comparable.
	attributes string
}

func (s selector) has(kind uint16) bool { return kernel.Attributes(s.attributes).At(kind) != nil }

// general reports whether the rule selects by address alone, in the sense of Rules.General.
func (s selector) general() bool {
	for kind, value := range kernel.Attributes(s.attributes).All() {
		if kind != unix.FRA_SRC && kind != unix.FRA_DST && kind != unix.FRA_FWMASK &&
			(kind != unix.FRA_FWMARK || !s.invert && slices.Max(value) != 0) {
			return false
		}
	}
	return s.tos == 0
}

// isOwn reports whether the rule is one of those that ownRules makes.
func (r rawRule) isOwn() bool {
	return r.table == SteeringTable && (r.action == unix.FR_ACT_GOTO || r.suppress == 0 || r.general())
}

// isOtherCleatRule reports whether the rule is the agent's for a range of pods, or the firewall's for the marks of
// published ports. Those need no copy, and a goto may jump past them.
func (r rawRule) isOtherCleatRule() bool {
	forPods := r.table == unix.RT_TABLE_MAIN && r.dstBits > 0 && r.suppress == int(r.dstBits)-1
	return forPods || r.has(unix.FRA_FWMARK) && (r.table == SteeringTable || r.protocol == steeringProtocol)
}

func listRules(family kernel.Family) ([]rawRule, error) {
	messages, err := kernel.Dump(func() ([][]byte, error) {
		request := nl.NewNetlinkRequest(unix.RTM_GETRULE, unix.NLM_F_DUMP)
		request.AddData(&nl.RtMsg{RtMsg: unix.RtMsg{Family: uint8(family)}})
		return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWRULE)
	})
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil // The kernel has only one table.
	} else if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	var rules []rawRule
	for _, message := range messages {
		// A kernel that lacks the family lists the others.
		if header := nl.DeserializeRtMsg(message); header.Family == uint8(family) {
			rules = append(rules, decodeRule(header.RtMsg, message[unix.SizeofRtMsg:]))
		}
	}
	return rules, nil
}

// SelectsBySourceOrMark reports whether any routing rule may select by source address or by mark. It makes one request
// for all families, and is true if that fails.
func SelectsBySourceOrMark() bool {
	request := nl.NewNetlinkRequest(unix.RTM_GETRULE, unix.NLM_F_DUMP)
	request.AddData(&nl.RtMsg{})
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWRULE)
	return err != nil || slices.ContainsFunc(messages, func(message []byte) bool {
		return nl.DeserializeRtMsg(message).Src_len != 0 || kernel.Attributes(message[unix.SizeofRtMsg:]).At(unix.FRA_FWMARK) != nil
	})
}

func decodeRule(header unix.RtMsg, attributes kernel.Attributes) rawRule {
	rule := rawRule{action: header.Type, suppress: -1}
	var selecting bytes.Buffer
	for kind, value := range attributes.All() {
		number := func() int { return int(int32(binary.NativeEndian.Uint32(value))) }
		switch kind {
		case unix.FRA_PRIORITY:
			rule.priority = number()
		case unix.FRA_TABLE:
			rule.table = number()
		case unix.FRA_GOTO:
			rule.target = number()
		case unix.FRA_SUPPRESS_PREFIXLEN:
			rule.suppress = number()
		case unix.FRA_PROTOCOL:
			rule.protocol = value[0]
		case unix.FRA_SUPPRESS_IFGROUP, unix.FRA_FLOW, unix.FRA_PAD:
		default:
			selecting.Write(nl.NewRtAttr(int(kind), value).Serialize())
		}
	}
	rule.selector = selector{header.Dst_len, header.Src_len, header.Tos, header.Flags&unix.FIB_RULE_INVERT != 0, selecting.String()}
	return rule
}

// send adds or deletes one of Cleat's rules. The kernel adds a rule after all others of the same priority, and
// deletes the first that matches.
func (r rawRule) send(family kernel.Family, kind, flags int) error {
	header := unix.RtMsg{Family: uint8(family), Dst_len: r.dstBits, Src_len: r.srcBits, Tos: r.tos, Type: r.action}
	if r.invert {
		header.Flags = unix.FIB_RULE_INVERT
	}
	request := nl.NewNetlinkRequest(kind, flags|unix.NLM_F_ACK)
	request.AddData(&nl.RtMsg{RtMsg: header})
	with := func(kind, value int) { request.AddData(nl.NewRtAttr(kind, nl.Uint32Attr(uint32(value)))) }
	with(unix.FRA_PRIORITY, r.priority)
	with(unix.FRA_TABLE, r.table)
	if r.action == unix.FR_ACT_GOTO {
		with(unix.FRA_GOTO, r.target)
	}
	if r.suppress >= 0 {
		with(unix.FRA_SUPPRESS_PREFIXLEN, r.suppress)
	}
	if kind == unix.RTM_NEWRULE {
		request.AddData(nl.NewRtAttr(unix.FRA_PROTOCOL, []byte{steeringProtocol}))
	}
	request.AddRawData([]byte(r.attributes))
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// ownRules returns, in order, the rules that Cleat must add to the host's so that SteeringTable is
// looked up at the given places.
func ownRules(host []rawRule, places []Bypass) (own []rawRule) {
	places = slices.SortedFunc(slices.Values(places), func(a, b Bypass) int {
		return cmp.Or(a.Priority-b.Priority, a.Src.Compare(b.Src))
	})
	var copies []rawRule
	for i, at := range places {
		if i == 0 || places[i-1].Priority != at.Priority {
			copies = exemptions(host, at.Priority)
			own = append(own, copies...)
		}
		lookup := rawRule{priority: at.Priority, table: SteeringTable, action: unix.FR_ACT_TO_TBL, suppress: -1}
		if at.Src.IsValid() {
			source := nl.NewRtAttr(unix.FRA_SRC, at.Src.Addr().AsSlice())
			lookup.selector = selector{srcBits: uint8(at.Src.Bits()), attributes: string(source.Serialize())}
		}
		own = append(own, lookup)
		// The kernel ignores a goto whose target is gone, so a no-op rule serves as the target
		// when the VPN deletes its own.
		if len(copies) > 0 && (i == len(places)-1 || places[i+1].Priority != at.Priority) {
			own = append(own, rawRule{priority: at.Priority + 1, table: SteeringTable, action: unix.FR_ACT_NOP, suppress: 0})
		}
	}
	return own
}

// exemptions returns the copies of the host's rules that must come before Cleat's rule at a priority. Each copy names
// SteeringTable, which marks it as Cleat's.
func exemptions(host []rawRule, priority int) (copies []rawRule) {
	// A goto must not jump past any of the administrator's rules.
	at := priority
	administrators := func(r rawRule) bool { return r.priority == priority && !r.isOwn() && !r.isOtherCleatRule() }
	if at > 1 && !slices.ContainsFunc(host, administrators) {
		at--
	}
	// A rule that rejects all packets, or exactly those that a VPN's rule selects, is the VPN's kill switch for when its
	// table is empty. It gets no copy.
	ofVPN, needed := []selector{{}}, 0
	for _, rule := range host {
		looksUp := rule.action == unix.FR_ACT_TO_TBL
		copied := rawRule{selector: rule.selector, priority: at, table: SteeringTable, suppress: -1}
		switch {
		case rule.priority <= priority, rule.isOwn(), rule.isOtherCleatRule():
		case rule.action == unix.FR_ACT_NOP, rule.has(unix.FRA_L3MDEV), rule.table == unix.RT_TABLE_LOCAL:
		case looksUp && rule.table == unix.RT_TABLE_MAIN:
			if rule.selector == (selector{}) && rule.suppress <= 0 {
				return copies[:needed]
			}
			// This rule lets its packets reach containers despite the rules after it. The suppress value serves only to
			// tell the copy from the rule of a Bypass.
			copied.action, copied.suppress = unix.FR_ACT_TO_TBL, 0
			copies = append(copies, copied)
		case looksUp && rule.general():
			ofVPN = append(ofVPN, rule.selector)
		case !slices.Contains(ofVPN, rule.selector):
			copied.action, copied.target = unix.FR_ACT_GOTO, priority+1
			copies = append(copies, copied)
			needed = len(copies)
		}
	}
	return copies[:needed]
}

// rulesMatch reports whether the host has exactly the wanted rules of Cleat's, and no rule of the administrator's lies
// between a goto and its target.
func rulesMatch(host, want []rawRule) bool {
	skipsUntil := 0
	for _, rule := range host {
		switch {
		case rule.isOwn():
			if rule.protocol = 0; len(want) == 0 || rule != want[0] {
				return false
			}
			want, skipsUntil = want[1:], max(skipsUntil, rule.target)
		case rule.priority < skipsUntil && !rule.isOtherCleatRule():
			return false
		}
	}
	return len(want) == 0
}

// replaceOwnRules adds the new rules before it deletes the old ones, so that containers are never without them. It must
// not run concurrently, since two calls would delete each other's rules.
func replaceOwnRules(family kernel.Family, host, want []rawRule) error {
	for _, rule := range want {
		if err := rule.send(family, unix.RTM_NEWRULE, unix.NLM_F_CREATE); err != nil {
			return fmt.Errorf("add the routing rule %d for containers: %w", rule.priority, err)
		}
	}
	for _, rule := range host {
		if !rule.isOwn() {
			continue
		}
		if err := rule.send(family, unix.RTM_DELRULE, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the routing rule %d for containers: %w", rule.priority, err)
		}
	}
	return nil
}
