package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

const beforeBridgeNAT = -310

var vlanTags = []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD}

// checkedVeths has the veths whose sources of a family are checked, and vethSources each of them with its addresses.
func checkedVeths(bridge bool, family kernel.Family) ruleset.Name {
	return ruleset.Name{Bridge: bridge, Text: "checked_veths" + digit(family)}
}

func vethSources(bridge bool, family kernel.Family) ruleset.Name {
	return ruleset.Name{Bridge: bridge, Text: "veth_addresses" + digit(family)}
}

// vethTargets leads from a port to the chain of the IPv6 addresses that it may answer for.
var vethTargets = onBridgeNamed("veth_targets")

// filterSources keeps a veth to its own addresses. On a bridge, a family in which IPAM gave it none is left alone, since the pod
// may get one by itself, as from a router's advertisement.
func (r *interfaceRules) filterSources(i policy.Interface, all claims, settings policy.Settings) {
	bridge, link := len(i.Bridges) > 0, stmt.LinkName(i.HostLink)
	if len(i.Addresses) == 0 {
		return
	}
	if bridge {
		r.uses = append(r.uses, fixedObject("bridged_sources", settings, (*fixedRules).filterBridgedVeths))
	} else {
		r.uses = append(r.uses, fixedObject("routed_sources", settings, (*fixedRules).filterRoutedVeths))
	}
	var own []netip.Addr
	for _, addr := range i.Addresses {
		if !all.taken(i, addr.AsSlice()) {
			r.add(vethSources(bridge, kernel.FamilyOf(addr)), nil, link, addr.AsSlice())
			own = append(own, addr)
		}
	}
	for _, family := range kernel.Families {
		if !bridge || hasFamily(i, family) {
			r.add(checkedVeths(bridge, family), nil, link)
		}
	}
	if bridge && slices.ContainsFunc(i.Addresses, netip.Addr.Is6) {
		r.add(vethTargets, advertisable(slices.DeleteFunc(own, netip.Addr.Is4)), link)
	}
}

// advertisable returns the chain that lets a pod advertise only its own IPv6 addresses, and link-local ones.
func advertisable(own []netip.Addr) *object {
	chain := ruleset.Chain{Name: onBridgeNamed("veth_targets_" + hashed(own))}
	ipv6 := rule(onBridge(kernel.IPv6), neighbourDiscovery())
	for _, addr := range own {
		chain.Rules = append(chain.Rules, rule(ipv6, target.Equals(addr.AsSlice()), stmt.Leave))
	}
	chain.Rules = append(chain.Rules, rule(ipv6, target.Within(expr.CmpOpEq, linkLocal), stmt.Leave),
		stmt.Goto(DeniedChain(policy.Forged)))
	return &object{name: chain.Text, declare: func(change *ruleset.Change) { change.AddChains = append(change.AddChains, chain) }}
}

// vethSourceFilter returns the rules that deny what a checked veth sends from another address than its own. A pod needs no
// address to ask for one, and IPv6 finds its neighbours from addresses of the link's own.
func (f *fixedRules) vethSourceFilter(bridge bool, isFamily func(kernel.Family) stmt.Clause) (rules []stmt.Clause) {
	ipv4, ipv6, other := isFamily(kernel.IPv4), isFamily(kernel.IPv6), ruleset.Name{Bridge: bridge, Text: "veth_other_source"}
	for _, family := range kernel.Families {
		checked := f.set(checkedVeths(bridge, family), nftables.TypeIFName)
		sources := f.set(vethSources(bridge, family), nftables.TypeIFName, addressType(family))
		rules = append(rules, rule(isFamily(family), stmt.MemberOf(checked, stmt.InputLink),
			stmt.NotMemberOf(sources, stmt.InputLink, stmt.Source(family)), stmt.Goto(other.Text)))
	}
	exceptions := []stmt.Clause{rule(ipv4, stmt.Source(kernel.IPv4).Equals(make([]byte, 4)), dhcp(kernel.IPv4, policy.Egress),
		stmt.Accept)}
	for _, source := range []netip.Prefix{linkLocal, unspecified} {
		for _, kinds := range []stmt.Clause{
			icmpTypes(listenerQuery, neighbourAdvertisement), icmpTypes(listenerReport, listenerReport), dhcp(kernel.IPv6,
				policy.Egress),
		} {
			exceptions = append(exceptions, rule(ipv6, stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, source), kinds, stmt.Accept))
		}
	}
	f.chain(other, append(exceptions, stmt.Goto(DeniedChain(policy.Forged)))...)
	return rules
}

func (f *fixedRules) filterRoutedVeths() {
	f.hooked(named("veths_prerouting"), nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw-10,
		f.vethSourceFilter(false, stmt.IsFamily)...)
}

// filterBridgedVeths also keeps a pod from answering for its neighbours. A frame with the tag of VLAN 0 counts as untagged where
// it arrives, and no other rule would see what it carries.
func (f *fixedRules) filterBridgedVeths() {
	sender, forged := stmt.Payload(expr.PayloadBaseNetworkHeader, 14, 4), stmt.Goto(DeniedChain(policy.Forged))
	f.sets = append(f.sets, ruleset.Set{Name: vethTargets, Key: []string{nftables.TypeIFName.Name}, Verdicts: true})
	rules := []stmt.Clause{
		rule(etherType(unix.ETH_P_ARP), stmt.MemberOf(checkedVeths(true, kernel.IPv4).Text, stmt.InputLink),
			sender.Compare(expr.CmpOpNeq, make([]byte, 4)), stmt.NotMemberOf(vethSources(true, kernel.IPv4).Text,
				stmt.InputLink, sender), forged),
		rule(onBridge(kernel.IPv6), icmpTypes(neighbourAdvertisement, neighbourAdvertisement),
			stmt.LookUp(vethTargets.Text, unix.NFT_REG_VERDICT, stmt.InputLink)),
	}
	for _, family := range kernel.Families {
		for _, tag := range vlanTags {
			rules = append(rules, rule(etherType(tag), stmt.MemberOf(checkedVeths(true, family).Text, stmt.InputLink),
				stmt.Payload(expr.PayloadBaseLLHeader, 14, 2).Masked(stmt.Port(0x0fff), expr.CmpOpEq, stmt.Port(0)), forged))
		}
	}
	f.hooked(onBridgeNamed("veths_prerouting"), nftables.ChainHookPrerouting, beforeBridgeNAT,
		append(rules, f.vethSourceFilter(true, onBridge)...)...)
}

// confinedPorts has the ports that are isolated for egress, and confinedMACs each of them with its MAC addresses.
var confinedPorts, confinedMACs = onBridgeNamed("confined_veths"), onBridgeNamed("confined_macs")

// knownByMAC has those of the confinedPorts that are known by their MAC address in a family.
func knownByMAC(family kernel.Family) ruleset.Name {
	return onBridgeNamed("known_by_mac" + digit(family))
}

// confine keeps a port that is isolated for egress from sending what would not find its policies.
func (r *interfaceRules) confine(i policy.Interface, all claims, settings policy.Settings) {
	link := stmt.LinkName(i.HostLink)
	r.uses = append(r.uses, fixedObject("confined", settings, (*fixedRules).filterConfinedPorts))
	r.add(confinedPorts, nil, link)
	for _, family := range all.knownByMAC(i) {
		r.add(knownByMAC(family), nil, link)
	}
	for _, mac := range i.MACs {
		// The MAC address leads to the policies of the first interface that had it.
		if first := all[claim{i.Bridges[0], string(mac)}][0]; first.Pod.Same(i.Pod) && first.Network == i.Network {
			r.add(confinedMACs, nil, link, mac)
		}
	}
}

// filterConfinedPorts also denies frames with a VLAN tag, which br_netfilter passes by the host's hooks.
func (f *fixedRules) filterConfinedPorts() {
	ports, macs := f.set(confinedPorts, nftables.TypeIFName), f.set(confinedMACs, nftables.TypeIFName, nftables.TypeEtherAddr)
	var rules []stmt.Clause
	for _, tag := range vlanTags {
		rules = append(rules, rule(etherType(tag), stmt.MemberOf(ports, stmt.InputLink), stmt.Goto(DeniedChain(policy.Forged))))
	}
	for _, family := range kernel.Families {
		rules = append(rules, rule(stmt.NotMemberOf(macs, stmt.InputLink, ownMAC(policy.Egress)), onBridge(family),
			stmt.MemberOf(f.set(knownByMAC(family), nftables.TypeIFName), stmt.InputLink), stmt.Goto(DeniedChain(policy.Forged))))
	}
	f.hooked(onBridgeNamed("veths_confined"), nftables.ChainHookPrerouting, beforeBridgeNAT, rules...)
}
