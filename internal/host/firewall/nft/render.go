package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The first NAT chain to translate a connection wins, and those of Services are at -100. Running later lets Services win,
// whichever was installed first.
const afterServices nftables.ChainPriority = -95

func base(kind nftables.ChainType, number *nftables.ChainHook, priority nftables.ChainPriority) *hook {
	return &hook{kind, *number, priority, nftables.ChainPolicyAccept}
}

func sourceNAT() *hook {
	return base(nftables.ChainTypeNAT, nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource)
}

// Render implements model.Backend.
func (t *Table) Render(rules model.Rules) []model.Item {
	var items []model.Item
	if rules.Node != nil && rules.Node.Driver == ledger.NFT {
		items = append(cluster(*rules.Node), t.confinePods(*rules.Node)...)
	} else if rules.Driver != ledger.NFT {
		return t.markFor(rules)
	}
	for _, address := range rules.Masquerade {
		items = append(items, t.masquerade(address, rules.Exempt, rules.Owner)...)
		items = append(items, t.confine(address, rules.Owner)...)
	}
	if ports := rules.Ports; ports != nil {
		for _, target := range ports.Targets {
			items = append(items, t.publish(*ports, target, rules.Owner)...)
		}
		if ports.Localnet != "" {
			items = append(items, t.localnetFilter(ports.Localnet)...)
		}
	}
	if rules.Isolation != nil {
		items = append(items, isolate(*rules.Isolation)...)
	}
	if len(items) == 0 {
		return nil
	}
	return append(items, tableItem{})
}

// shared builds items once for all the attachments that have them in common.
func (t *Table) shared(name string, build func() []model.Item) []model.Item {
	if t.rendered == nil {
		t.rendered = map[string][]model.Item{}
	}
	if t.rendered[name] == nil {
		t.rendered[name] = slices.Clip(build())
	}
	return t.rendered[name]
}

// within spells a prefix of no bits as no match at all, as nft would.
func within(field stmt.Field, prefix netip.Prefix) stmt.Clause {
	if prefix.Bits() == 0 {
		return nil
	}
	return field.Within(expr.CmpOpEq, prefix)
}

func (t *Table) masquerade(address netip.Prefix, exempt []netip.Prefix, owner ledger.Tag) []model.Item {
	family, subnet := kernel.FamilyOf(address.Addr()), address.Masked()
	if subnet.IsSingleIP() {
		subnet = family.Multicast() // Nothing else is exempt, so one chain serves all such addresses.
	}
	exempt = kernel.OfFamily(exempt, family)
	name := "masquerade_" + model.Hash(subnet, exempt)
	return append(t.shared(name, func() (items []model.Item) {
		postrouting := chain{name: "postrouting", hook: sourceNAT()}
		for _, family := range kernel.Families {
			addresses := setsOf[family].masquerade
			items = append(items, addresses)
			postrouting.rules = append(postrouting.rules, newRule("from containers", stmt.IsFamily(family),
				stmt.Destination(family).Within(expr.CmpOpNeq, family.Multicast()), stmt.LookUp(addresses.name,
					unix.NFT_REG_VERDICT, stmt.Source(family))))
		}
		own := chain{name: name}
		for _, destination := range exempt {
			own.rules = append(own.rules,
				newRule("exempt", stmt.IsFamily(family), within(stmt.Destination(family), destination), stmt.Leave))
		}
		own.rules = append(own.rules, newRule("leaving the subnet", stmt.IsFamily(family),
			stmt.Destination(family).Within(expr.CmpOpNeq, subnet), stmt.Masquerade))
		return append(items, postrouting, own)
	}), element{set: setsOf[family].masquerade, key: address.Addr().AsSlice(), chain: name, owner: owner})
}

// localnetFilter returns the items that drop what route_localnet would let in. The drop runs before connection tracking gives
// replies their loopback address back.
func (t *Table) localnetFilter(link string) []model.Item {
	return append(t.shared("guard", func() []model.Item {
		filter := chain{name: "guard", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)}
		for _, address := range []stmt.Field{stmt.Destination(kernel.IPv4), stmt.Source(kernel.IPv4)} {
			filter.rules = append(filter.rules, newRule("loopback stays private", stmt.IsFamily(kernel.IPv4),
				address.Within(expr.CmpOpEq, kernel.IPv4.Loopback()), stmt.MemberOf(localnet.name, stmt.InputLink), stmt.Drop))
		}
		// What NAT has sent to the loopback may pass the link's localnet filter.
		translated := chain{name: "translated",
			hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityFilter)}
		translated.rules = append(translated.rules, newRule("for the localnet filter", stmt.IsFamily(kernel.IPv4),
			stmt.Destination(kernel.IPv4).Within(expr.CmpOpEq, kernel.IPv4.Loopback()), stmt.MemberOf(localnet.name, stmt.InputLink),
			stmt.Translated, stmt.SetMark(ledger.LocalnetMarkBit)))
		return []model.Item{localnet, filter, translated}
	}), element{set: localnet, key: stmt.LinkName(link)})
}

func isolate(isolation ledger.Isolation) []model.Item {
	bridge := stmt.LinkName(isolation.Bridge)
	forward := base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityFilter)
	if isolation.Closed {
		return []model.Item{chain{name: "closed_" + model.Hash(isolation.Bridge), hook: forward, rules: []rule{
			newRule("no way out", stmt.InputLink.Compare(expr.CmpOpEq, bridge),
				stmt.OutputLink.Compare(expr.CmpOpNeq, bridge), stmt.Drop),
			newRule("no way in", stmt.InputLink.Compare(expr.CmpOpNeq, bridge),
				stmt.OutputLink.Compare(expr.CmpOpEq, bridge), stmt.Drop),
		}}}
	}
	clauses := []stmt.Clause{stmt.InputLink.Compare(expr.CmpOpEq, bridge)}
	if !isolation.Within {
		clauses = append(clauses, stmt.OutputLink.Compare(expr.CmpOpNeq, bridge))
	}
	return []model.Item{isolated, element{set: isolated, key: bridge}, chain{
		name:  "isolate_" + model.Hash(isolation.Bridge, isolation.Within),
		hook:  forward,
		rules: []rule{newRule("ingress policy", append(clauses, stmt.MemberOf(isolated.name, stmt.OutputLink), stmt.Drop)...)},
	}}
}

// Unused implements model.Pruner.
func (t *Table) Unused(kept []model.Item, usage model.Usage) (unused []model.Item) {
	links := map[string]bool{}
	for _, name := range usage.LocalnetLinks {
		links[string(stmt.LinkName(name))] = true
	}
	for _, e := range model.Only[element](kept) {
		switch e.set {
		case localnet:
			if !links[string(e.key)] {
				unused = append(unused, e)
			}
		case setsOf[kernel.IPv4].self, setsOf[kernel.IPv6].self:
			if usage.Released[kernel.Addr(e.key[:len(e.key)/2])] {
				unused = append(unused, e)
			}
		}
	}
	return unused
}
