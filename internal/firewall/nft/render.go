package nft

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The first NAT chain to translate a connection wins, and those of Services are
// at -100. Running later lets them win whichever was installed first.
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
		items = cluster(*rules.Node)
	} else if rules.Driver != ledger.NFT {
		return nil
	}
	for _, address := range rules.Masquerade {
		items = append(items, t.masquerade(address, rules.Owner)...)
	}
	if ports := rules.Ports; ports != nil {
		for _, target := range ports.Targets {
			items = append(items, t.publish(*ports, target, rules.Owner)...)
		}
		if ports.Localnet != "" {
			items = append(items, t.guard(ports.Localnet)...)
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

func (t *Table) masquerade(address netip.Prefix, owner ledger.Tag) []model.Item {
	family, subnet := kernel.FamilyOf(address.Addr()), address.Masked()
	if subnet.IsSingleIP() {
		subnet = family.Multicast() // Nothing else is exempt, so one chain serves all such addresses.
	}
	name := "masquerade_" + model.Hash(subnet)
	return append(t.shared(name, func() (items []model.Item) {
		postrouting := chain{name: "postrouting", hook: sourceNAT()}
		for _, family := range kernel.Families {
			addresses := setsOf[family].masquerade
			items = append(items, addresses)
			postrouting.rules = append(postrouting.rules, newRule("from containers", stmt.IsFamily(family),
				stmt.Destination(family).Within(expr.CmpOpNeq, family.Multicast()), stmt.LookUp(addresses.name, unix.NFT_REG_VERDICT, stmt.Source(family))))
		}
		return append(items, postrouting, chain{name: name, rules: []rule{
			newRule("leaving the subnet", stmt.IsFamily(family), stmt.Destination(family).Within(expr.CmpOpNeq, subnet), stmt.Masquerade),
		}})
	}), element{set: setsOf[family].masquerade, key: address.Addr().AsSlice(), chain: name, owner: owner})
}

func (t *Table) publish(ports ledger.Ports, target ledger.Target, owner ledger.Tag) (items []model.Item) {
	addr := target.Address.Addr()
	family := kernel.FamilyOf(addr)
	policy := policy{family: family, snat: ports.SNAT, markBit: ports.MarkBit, conditions: strings.Join(target.Conditions, " ")}
	if !target.Address.IsSingleIP() {
		policy.subnet = target.Address.Masked()
	}
	name := policy.name()
	for _, mapping := range ports.Mappings {
		if kernel.FamilyOf(mapping.HostIP) != family {
			continue
		}
		maps := setsOf[family].wildcard
		key := stmt.Concat([]byte{mapping.Protocol.Number()}, stmt.Port(mapping.HostPort))
		if !mapping.HostIP.IsUnspecified() {
			maps, key = setsOf[family].bound, stmt.Concat(mapping.HostIP.AsSlice(), key)
		}
		items = append(items,
			element{set: maps.address, key: key, data: addr.AsSlice(), owner: owner},
			element{set: maps.port, key: key, data: stmt.Port(mapping.ContainerPort), owner: owner},
			element{set: maps.policy, key: key, chain: name, owner: owner})
	}
	if len(items) == 0 {
		return nil
	}
	if policy.snat == ledger.SNATHairpin && !policy.subnet.IsValid() {
		items = append(items, element{set: setsOf[family].self, key: stmt.Concat(addr.AsSlice(), addr.AsSlice())})
	}
	return slices.Concat(items, t.shared("ports", portHooks), t.shared(name, policy.items))
}

func portHooks() (items []model.Item) {
	ports := chain{name: "ports"}
	for _, family := range kernel.Families {
		for _, maps := range []portMaps{setsOf[family].bound, setsOf[family].wildcard} {
			items = append(items, maps.address, maps.port, maps.policy)
			ports.rules = append(ports.rules, newRule("published", stmt.IsFamily(family), stmt.LookUp(maps.policy.name, unix.NFT_REG_VERDICT, maps.key...)))
		}
	}
	toLoopback := func(family kernel.Family) stmt.Clause {
		return slices.Concat(stmt.IsFamily(family), stmt.Destination(family).Within(expr.CmpOpEq, family.Loopback()))
	}
	// Linux cannot route from ::1, so translating it would hang the client.
	unroutable, local := newRule("not routable", toLoopback(kernel.IPv6), stmt.Leave), newRule("to the host", stmt.ToHost, stmt.Jump(ports.name))
	return append(items, ports,
		chain{name: "prerouting", hook: base(nftables.ChainTypeNAT, nftables.ChainHookPrerouting, afterServices), rules: []rule{
			newRule("only for the host itself", toLoopback(kernel.IPv4), stmt.Leave), unroutable, local,
		}},
		chain{name: "output", hook: base(nftables.ChainTypeNAT, nftables.ChainHookOutput, afterServices), rules: []rule{unroutable, local}})
}

// policy is what the published ports of one network have in common.
type policy struct {
	family     kernel.Family
	snat       ledger.SNAT
	markBit    int
	subnet     netip.Prefix
	conditions string
}

func (p policy) name() string {
	return "publish_" + model.Hash(p.family, p.snat, p.markBit, p.subnet, p.conditions)
}

func (p policy) items() (items []model.Item) {
	own, sets, ofFamily := chain{name: p.name()}, setsOf[p.family], stmt.IsFamily(p.family)
	if p.conditions != "" {
		gate := conditionsChain(p.conditions)
		items, own.rules = append(items, gate), append(own.rules, newRule("conditions", stmt.Jump(gate.name)))
	}
	switch p.snat {
	case ledger.SNATAll:
		own.rules = append(own.rules, newRule("from anywhere", stmt.SetMark(p.markBit)))
	case ledger.SNATHairpin:
		own.rules = append(own.rules, newRule("from loopback", ofFamily, stmt.Source(p.family).Within(expr.CmpOpEq, p.family.Loopback()), stmt.SetMark(p.markBit)))
		if p.subnet.IsValid() {
			own.rules = append(own.rules, newRule("from the subnet", ofFamily, stmt.Source(p.family).Within(expr.CmpOpEq, p.subnet), stmt.SetMark(p.markBit)))
			break
		}
		items = append(items, sets.self, chain{name: "hairpin" + kernel.Pick(p.family, "4", "6"), hook: sourceNAT(), rules: []rule{
			newRule("to itself", stmt.Translated, ofFamily, stmt.MemberOf(sets.self.name, stmt.Source(p.family), stmt.Destination(p.family)), stmt.Masquerade),
		}})
	}
	if p.snat != "" {
		// The mark outlasts a tunnel, whose outer packet must stay as it is.
		items = append(items, chain{name: "marked_bit" + strconv.Itoa(p.markBit), hook: sourceNAT(), rules: []rule{
			newRule("replies must pass the host", stmt.HasMark(p.markBit), stmt.Translated, stmt.Masquerade),
		}})
	}
	for _, maps := range []portMaps{sets.bound, sets.wildcard} {
		own.rules = append(own.rules, newRule("to the container", ofFamily, stmt.LookUp(maps.address.name, 1, maps.key...), stmt.LookUp(maps.port.name, 2, maps.key...), stmt.DNAT(p.family)))
	}
	return append(items, own)
}

// conditionsChain returns if a packet meets the conditions, and else ends the table's NAT.
func conditionsChain(conditions string) chain {
	return chain{
		name:   "conditions_" + model.Hash(conditions),
		rules:  []rule{{comment: "met"}, {comment: "not met"}},
		script: fmt.Sprintf("%s return comment \"met\"\naccept comment \"not met\"", conditions),
	}
}

// guard drops what route_localnet would let in. It runs before connection
// tracking gives replies their loopback address back.
func (t *Table) guard(link string) []model.Item {
	return append(t.shared("guard", func() []model.Item {
		guard := chain{name: "guard", hook: base(nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)}
		for _, address := range []stmt.Field{stmt.Destination(kernel.IPv4), stmt.Source(kernel.IPv4)} {
			guard.rules = append(guard.rules, newRule("loopback stays private", stmt.IsFamily(kernel.IPv4),
				address.Within(expr.CmpOpEq, kernel.IPv4.Loopback()), stmt.MemberOf(localnet.name, stmt.InputLink), stmt.Drop))
		}
		return []model.Item{localnet, guard}
	}), element{set: localnet, key: stmt.LinkName(link)})
}

func isolate(isolation ledger.Isolation) []model.Item {
	bridge := stmt.LinkName(isolation.Bridge)
	clauses := []stmt.Clause{stmt.InputLink.Compare(expr.CmpOpEq, bridge)}
	if !isolation.Within {
		clauses = append(clauses, stmt.OutputLink.Compare(expr.CmpOpNeq, bridge))
	}
	return []model.Item{isolated, element{set: isolated, key: bridge}, chain{
		name:  "isolate_" + model.Hash(isolation),
		hook:  base(nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityFilter),
		rules: []rule{newRule("ingress policy", append(clauses, stmt.MemberOf(isolated.name, stmt.OutputLink), stmt.Drop)...)},
	}}
}
