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

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (t *Table) publish(ports ledger.Ports, target ledger.Target, owner ledger.Tag) (items []model.Item) {
	addr := target.Address.Addr()
	family := kernel.FamilyOf(addr)
	policy := policy{family: family, snat: ports.SNAT, markBit: ports.MarkBit, conditions: strings.Join(target.Conditions, " ")}
	policy.bypassing = target.Bypassing
	policy.uplinks = len(model.UplinksOf(t.Uplinks, family)) > 0
	if !target.Address.IsSingleIP() {
		policy.subnet = target.Address.Masked()
	}
	var name string
	for _, mapping := range ports.Mappings {
		if kernel.FamilyOf(mapping.HostIP) != family {
			continue
		}
		if name == "" || !slices.Equal(policy.sources, mapping.Sources) {
			policy.sources = mapping.Sources
			name = policy.name()
			items = append(items, t.shared(name, policy.items)...)
		}
		if mapping.IsRange() {
			items = append(append(items, t.shared(rangesChain, rangeHooks)...), newPortRange(mapping, addr, name, owner))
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
	if policy.uplinks {
		items = append(items, t.shared(uplinksChain, func() []model.Item { return uplinkChains(t.Uplinks, t.CanLabel()) })...)
	}
	return append(items, t.shared("ports", portHooks)...)
}

func portHooks() (items []model.Item) {
	ports := chain{name: "ports"}
	for _, family := range kernel.Families {
		for _, maps := range []portMaps{setsOf[family].bound, setsOf[family].wildcard} {
			items = append(items, maps.address, maps.port, maps.policy)
			ports.rules = append(ports.rules,
				newRule("published", stmt.IsFamily(family), stmt.LookUp(maps.policy.name, unix.NFT_REG_VERDICT, maps.key...)))
		}
	}
	return slices.Concat(items, []model.Item{ports}, hooksTo(ports.name, ""))
}

// hooksTo returns the base chains that send a chain the connections to the host's own addresses.
func hooksTo(target, prefix string) []model.Item {
	toLoopback := func(family kernel.Family) stmt.Clause {
		return slices.Concat(stmt.IsFamily(family), stmt.Destination(family).Within(expr.CmpOpEq, family.Loopback()))
	}
	// Linux cannot route from ::1, so translating it would hang the client.
	unroutable := newRule("not routable", toLoopback(kernel.IPv6), stmt.Leave)
	local := newRule("to the host", stmt.ToHost, stmt.Jump(target))
	return []model.Item{
		chain{name: prefix + "prerouting",
			hook: base(nftables.ChainTypeNAT, nftables.ChainHookPrerouting, afterServices), rules: []rule{
				newRule("only for the host itself", toLoopback(kernel.IPv4), stmt.Leave), unroutable, local,
			}},
		chain{name: prefix + "output", hook: base(nftables.ChainTypeNAT, nftables.ChainHookOutput, afterServices),
			rules: []rule{unroutable, local}},
	}
}

// policy is what the published ports of one network have in common.
type policy struct {
	family     kernel.Family
	snat       ledger.SNAT
	markBit    int
	subnet     netip.Prefix
	conditions string
	sources    []netip.Prefix
	bypassing  []netip.Prefix
	// uplinks is the same for all policies of a family, and so no part of the name.
	uplinks bool
}

func (p policy) name() string {
	values := []any{p.family, p.snat, p.markBit, p.subnet, p.conditions, p.sources}
	if len(p.bypassing) > 0 {
		values = append(values, p.bypassing)
	}
	return "publish_" + model.Hash(values...)
}

func (p policy) items() (items []model.Item) {
	own, sets, ofFamily := chain{name: p.name()}, setsOf[p.family], stmt.IsFamily(p.family)
	if len(p.sources) > 0 {
		gate := sourcesChain(p.family, p.sources)
		items, own.rules = append(items, gate), append(own.rules, newRule("sources", stmt.Jump(gate.name)))
	}
	if p.conditions != "" {
		gate := conditionsChain(p.conditions)
		items, own.rules = append(items, gate), append(own.rules, newRule("conditions", stmt.Jump(gate.name)))
	}
	if p.uplinks {
		own.rules = append(own.rules, newRule("uplinks", stmt.Jump(uplinksChain)))
	}
	switch p.snat {
	case ledger.SNATAll:
		own.rules = append(own.rules, newRule("from anywhere", stmt.SetMark(p.markBit)))
	case ledger.SNATHairpin:
		own.rules = append(own.rules, newRule("from loopback", ofFamily,
			stmt.Source(p.family).Within(expr.CmpOpEq, p.family.Loopback()), stmt.SetMark(p.markBit)))
		for _, clients := range p.bypassing {
			own.rules = append(own.rules,
				newRule("from another of its networks", ofFamily, within(stmt.Source(p.family), clients), stmt.SetMark(p.markBit)))
		}
		if p.subnet.IsValid() {
			own.rules = append(own.rules, newRule("from the subnet", ofFamily,
				stmt.Source(p.family).Within(expr.CmpOpEq, p.subnet), stmt.SetMark(p.markBit)))
			break
		}
		items = append(items, sets.self, chain{name: "hairpin" + kernel.Pick(p.family, "4", "6"), hook: sourceNAT(), rules: []rule{
			newRule("to itself", stmt.Translated, ofFamily,
				stmt.MemberOf(sets.self.name, stmt.Source(p.family), stmt.Destination(p.family)), stmt.Masquerade),
		}})
	}
	if p.snat != "" {
		// A tunnel's outer packet inherits the mark, and must not be masqueraded. So the rule also requires a translated
		// connection.
		items = append(items, chain{name: "marked_bit" + strconv.Itoa(p.markBit), hook: sourceNAT(), rules: []rule{
			newRule("replies must pass the host", stmt.HasMark(p.markBit), stmt.Translated, stmt.Masquerade),
		}})
	}
	for _, maps := range []portMaps{sets.bound, sets.wildcard} {
		own.rules = append(own.rules, newRule("to the container", ofFamily, stmt.LookUp(maps.address.name, 1, maps.key...),
			stmt.LookUp(maps.port.name, 2, maps.key...), stmt.DNAT(p.family)))
	}
	return append(items, own)
}

// sourcesChain returns if a packet is from one of the sources, and else ends the table's NAT.
func sourcesChain(family kernel.Family, sources []netip.Prefix) chain {
	gate := chain{name: "sources_" + model.Hash(sources)}
	for _, source := range sources {
		gate.rules = append(gate.rules, newRule("allowed", stmt.IsFamily(family), within(stmt.Source(family), source), stmt.Leave))
	}
	gate.rules = append(gate.rules, newRule("not allowed", stmt.Accept))
	return gate
}

// conditionsChain returns if a packet meets the conditions, and else ends the table's NAT.
func conditionsChain(conditions string) chain {
	return chain{
		name:   "conditions_" + model.Hash(conditions),
		rules:  []rule{{comment: "met"}, {comment: "not met"}},
		script: fmt.Sprintf("%s return comment \"met\"\naccept comment \"not met\"", conditions),
	}
}
