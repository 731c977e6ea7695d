package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

func killSwitchChain(family kernel.Family) string {
	return "kill_switch" + kernel.Pick(family, "4", "6")
}

// killSwitch returns the chain that applies a family's model.KillSwitch, and a base chain that sends it some packets.
func (t *Table) killSwitch(family kernel.Family, suffix string, matches ...stmt.Clause) []model.Item {
	name, ofFamily, confined := killSwitchChain(family), stmt.IsFamily(family), setsOf[family].confined
	entry := chain{
		name: name + "_" + suffix, hook: base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityFilter),
		rules: []rule{newRule("masqueraded", ofFamily, slices.Concat(matches...), stmt.Jump(name))},
	}
	return append(t.shared(name, func() []model.Item {
		own := chain{name: name, rules: []rule{
			newRule("in reply", stmt.IsReply, stmt.Leave),
			newRule("to each other", ofFamily, stmt.MemberOf(confined.name, stmt.Destination(family)), stmt.Leave),
		}}
		for _, exception := range *t.KillSwitches.Of(family) {
			own.rules = append(own.rules, newRule("as for the host", ofFamily, exceptionClause(family, exception)))
		}
		own.rules = append(own.rules, newRule("outside the VPN", stmt.Drop))
		return []model.Item{confined, own}
	}), entry)
}

func exceptionClause(family kernel.Family, e model.Exception) (all stmt.Clause) {
	if e.From.IsValid() {
		all = append(all, within(stmt.Source(family), e.From)...)
	}
	if e.To.IsValid() {
		all = append(all, within(stmt.Destination(family), e.To)...)
	}
	if e.Out != "" {
		all = append(all, stmt.LeavesBy(e.Out)...)
	}
	if e.Protocol != 0 {
		all = append(all, stmt.IsProtocol(e.Protocol)...)
	}
	if e.Ports != (model.PortRange{}) {
		all = append(all, stmt.DestinationPort.Between(stmt.Port(e.Ports.First), stmt.Port(e.Ports.Last))...)
	}
	if e.Denies {
		return append(all, stmt.Drop...)
	}
	return append(all, stmt.Leave...)
}

// confine puts a masqueraded address behind its family's kill switch, if there is one.
func (t *Table) confine(address netip.Prefix, owner ledger.Tag) []model.Item {
	family, subnet := kernel.FamilyOf(address.Addr()), address.Masked()
	if *t.KillSwitches.Of(family) == nil {
		return nil
	}
	confined := setsOf[family].confined
	suffix, matches := "single", stmt.MemberOf(confined.name, stmt.Source(family))
	if !subnet.IsSingleIP() {
		suffix = model.Hash(subnet)
		matches = slices.Concat(matches, within(stmt.Source(family), subnet), stmt.Destination(family).Within(expr.CmpOpNeq, subnet))
	}
	return append(t.killSwitch(family, suffix, matches), element{set: confined, key: address.Addr().AsSlice(), owner: owner})
}

// confinePods does that for what leaves a pod network which is masqueraded.
func (t *Table) confinePods(node ledger.Node) (items []model.Item) {
	for _, family := range kernel.Families {
		if pods := newNetworkSet(node, family); node.Masquerade && len(pods.ranges) > 0 && *t.KillSwitches.Of(family) != nil {
			items = append(items, t.killSwitch(family, node.Slot.Mark("pods", "_"),
				stmt.MemberOf(pods.name, stmt.Source(family)), stmt.NotMemberOf(pods.name, stmt.Destination(family)))...)
		}
	}
	return items
}
