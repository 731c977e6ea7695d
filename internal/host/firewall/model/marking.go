package model

import (
	"encoding/binary"
	"math"
	"slices"
	"strings"
)

// Marking is what another program's rule does to marks, and to which packets.
type Marking struct {
	// In lists the incoming links that the rule is limited to, named as in a Scope. It is empty for any link.
	In []string
	// Bits are those that the rule may turn on in a packet's mark or in its connection's.
	// Copying the mark from one to the other turns on no new bit.
	Bits uint32
	// WritesConnection says that the rule changes the connection's mark.
	WritesConnection bool
}

// UnknownMarking stands for rules that were not read, and so may do anything.
var UnknownMarking = Marking{Bits: math.MaxUint32, WritesConnection: true}

// TargetMarking decodes a target of iptables from the kernel's encoding.
func TargetMarking(target string, revision uint32, info []byte) Marking {
	word := func(at int) uint32 {
		if len(info) < at+4 {
			return math.MaxUint32
		}
		return binary.NativeEndian.Uint32(info[at:])
	}
	switch target {
	case "MARK": // struct xt_mark_tginfo2 has the value, and then the mask.
		return Marking{Bits: word(0)}
	case "TPROXY": // struct xt_tproxy_target_info has the mask, and then the value.
		return Marking{Bits: word(4)}
	case "HMARK":
		return Marking{Bits: math.MaxUint32}
	case "CONNMARK":
		// struct xt_connmark_tginfo1 has the value, two masks and the mode. Revision 2 has two more bytes before the mode.
		const restore = 2
		mode := 12
		if revision > 1 {
			mode = 14
		}
		return Marking{Bits: word(0), WritesConnection: len(info) <= mode || info[mode] != restore}
	}
	return Marking{}
}

// appliesTo reports whether packets from a link can match the rule. The empty name stands for any link.
func (m Marking) appliesTo(link string) bool {
	return link == "" || len(m.In) == 0 || slices.ContainsFunc(m.In, func(name string) bool {
		start, wild := strings.CutSuffix(name, "*")
		return name == link || wild && strings.HasPrefix(link, start)
	})
}

// ArrivalMarks returns the bits that the table may turn on, before routing, in the mark of a packet from a link.
func (t Table) ArrivalMarks(link string) uint32 {
	return t.marking(link, func(base *Chain) bool { return base.BeforeRouting }).Bits
}

// WritesConnectionMarks reports whether the table may change a connection's mark.
func (t Table) WritesConnectionMarks() bool {
	return t.marking("", func(*Chain) bool { return true }).WritesConnection
}

// marking sums up the rules that a link's packets can reach from the chosen base chains. It skips Cleat's chains.
// To keep the cost of a call flat it gives up on a large table, and returns UnknownMarking.
func (t Table) marking(link string, chosen func(base *Chain) bool) (sum Marking) {
	var queue []string
	for name, chain := range t {
		if chain.MayMark && chosen(chain) {
			queue = append(queue, name)
		}
	}
	for next := 0; next < len(queue); next++ {
		chain := t[queue[next]]
		if next >= mostChains || chain.Uses > mostRules {
			return UnknownMarking
		}
		rules := chain.Rules()
		for i, one := range chain.Markings() {
			if !one.appliesTo(link) {
				continue
			}
			sum.Bits |= one.Bits
			sum.WritesConnection = sum.WritesConnection || one.WritesConnection
			if target := rules[i].Verdict; t[target] != nil && !Ours(target) && !slices.Contains(queue, target) {
				queue = append(queue, target)
			}
		}
	}
	return sum
}
