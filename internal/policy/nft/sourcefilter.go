package nft

import (
	"net"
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

// Policies identify a pod by its address. So the source filter lets each pod's link send only from that pod's addresses.

func onBridgeNamed(text string) ruleset.Name { return ruleset.Name{Bridge: true, Text: text} }

func linksSet(bridge bool) ruleset.Name { return ruleset.Name{Bridge: bridge, Text: "links"} }

func sourcesSet(bridge bool, family kernel.Family) ruleset.Name {
	return ruleset.Name{Bridge: bridge, Text: "addresses" + digit(family)}
}

var (
	// isolatedPorts has the ports of the pods that are isolated for ingress.
	isolatedPorts = onBridgeNamed("isolated_ports")
	// podMACs has every pod's MAC address, and portMACs each one with its port.
	podMACs, portMACs = onBridgeNamed("pod_macs"), onBridgeNamed("port_macs")
	// linkLocals has each port with its pod's link-local addresses.
	linkLocals = onBridgeNamed("link_locals")
	// portTargets leads from a port to the chain of the IPv6 addresses that it may answer for.
	portTargets = onBridgeNamed("port_targets")
	// noTargets is that chain for the pods that have none.
	noTargets = onBridgeNamed("targets_none")

	linkLocal, unspecified = netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("::/128")
	// target is the address that a neighbour solicitation or advertisement is about.
	target = stmt.Payload(expr.PayloadBaseTransportHeader, 8, 16)
)

const routerSolicitation, neighbourSolicitation, neighbourAdvertisement = 133, 135, 136

func etherType(kind uint16) stmt.Clause {
	return stmt.Payload(expr.PayloadBaseLLHeader, 12, 2).Compare(expr.CmpOpEq, stmt.Port(kind))
}

// onBridge matches a family's frames. One with a VLAN tag is of neither, and would pass the host's filters unseen.
func onBridge(family kernel.Family) stmt.Clause {
	return etherType(kernel.Pick[uint16](family, unix.ETH_P_IP, unix.ETH_P_IPV6))
}

// sourceFilter returns the rules that let a link's own addresses pass, and sends the rest of its packets to a chain that it adds.
func (f *fixedRules) sourceFilter(bridge bool, isFamily func(kernel.Family) stmt.Clause,
	exceptions ...stmt.Clause) (rules []stmt.Clause) {
	for _, family := range kernel.Families {
		sources := f.set(sourcesSet(bridge, family), nftables.TypeIFName, addressType(family))
		rules = append(rules, rule(isFamily(family), stmt.MemberOf(sources, stmt.InputLink, stmt.Source(family)), stmt.Accept))
	}
	// IPv6 finds its neighbours and joins groups from addresses of the link's own.
	for _, source := range []netip.Prefix{linkLocal, unspecified} {
		for _, kinds := range []stmt.Clause{neighbourDiscovery(), icmpTypes(131, 133), icmpTypes(143, 143)} {
			exceptions = append(exceptions,
				rule(isFamily(kernel.IPv6), stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, source), kinds, stmt.Accept))
		}
	}
	f.denial(bridge, policy.Forged)
	f.chain(ruleset.Name{Bridge: bridge, Text: "other_source"}, append(exceptions, stmt.Goto(DeniedChain(policy.Forged)))...)
	return append(rules, rule(stmt.MemberOf(f.set(linksSet(bridge), nftables.TypeIFName), stmt.InputLink), stmt.Goto("other_source")))
}

// filterRoutedSources is for routed pods. It comes before conntrack, which a forged packet must not reach.
func (f *fixedRules) filterRoutedSources() {
	f.hooked(named("prerouting"), nftables.ChainHookPrerouting,
		*nftables.ChainPriorityRaw-10, f.sourceFilter(false, stmt.IsFamily)...)
}

// filterBridgePorts is for pods on a bridge, whose ports the host's own hooks cannot tell apart.
func (f *fixedRules) filterBridgePorts() {
	const filter = -200
	sender := stmt.Payload(expr.PayloadBaseNetworkHeader, 14, 4)
	f.hooked(onBridgeNamed("prerouting"), nftables.ChainHookPrerouting, beforeBridgeNAT,
		slices.Concat([]stmt.Clause{f.filterMACs()}, f.filterNeighbourDiscovery(), f.sourceFilter(true, onBridge,
			rule(etherType(unix.ETH_P_ARP), stmt.MemberOf(sourcesSet(true, kernel.IPv4).Text, stmt.InputLink, sender), stmt.Accept),
			rule(etherType(unix.ETH_P_ARP), sender.Compare(expr.CmpOpEq, make([]byte, 4)), stmt.Accept)))...)

	// A neighbour could also reach a pod by broadcast, multicast or its link-local address, which no policy is looked up for.
	f.denial(true, string(policy.Ingress))
	rules := []stmt.Clause{rule(stmt.NotMemberOf(f.set(isolatedPorts, nftables.TypeIFName), stmt.OutputLink), stmt.Accept)}
	for _, family := range kernel.Families {
		rules = append(rules, rule(onBridge(family),
			stmt.MemberOf(sourcesSet(true, family).Text, stmt.OutputLink, stmt.Destination(family)), stmt.Accept))
	}
	rules = append(rules, rule(etherType(unix.ETH_P_ARP), stmt.Accept),
		rule(onBridge(kernel.IPv6), neighbourDiscovery(), stmt.Accept))
	// What every pod announces as it starts is not worth a report.
	for _, kinds := range []stmt.Clause{icmpTypes(131, 133), icmpTypes(143, 143)} {
		rules = append(rules, rule(onBridge(kernel.IPv6), kinds, stmt.Accept))
	}
	f.hooked(onBridgeNamed("forward"), nftables.ChainHookForward, filter, append(rules, stmt.Goto(DeniedChain(string(policy.Ingress))))...)
}

// filterMACs returns the rule that keeps the bridge from learning a pod's MAC address on another port.
// Any other address passes, since a pod may change its own, or run a virtual machine.
func (f *fixedRules) filterMACs() stmt.Clause {
	source := stmt.Payload(expr.PayloadBaseLLHeader, 6, 6)
	return rule(stmt.NotMemberOf(f.set(portMACs, nftables.TypeIFName, nftables.TypeEtherAddr), stmt.InputLink, source),
		stmt.MemberOf(f.set(podMACs, nftables.TypeEtherAddr), source), stmt.MemberOf(linksSet(true).Text,
			stmt.InputLink), stmt.Goto(DeniedChain(policy.Forged)))
}

// filterNeighbourDiscovery returns the rules that keep a pod from planting its MAC address for another's IPv6 address in a
// neighbour's cache. A cache learns from the source of a solicitation and the target of an advertisement, and a duplicate
// address check can make the target's owner give its address up.
func (f *fixedRules) filterNeighbourDiscovery() (rules []stmt.Clause) {
	ipv6, source := onBridge(kernel.IPv6), stmt.Source(kernel.IPv6)
	f.sets = append(f.sets, ruleset.Set{Name: portTargets, Key: []string{nftables.TypeIFName.Name}, Verdicts: true})
	f.chain(noTargets, discard(f.Settings))
	f.chain(onBridgeNamed("discovery"),
		rule(ipv6, source.Within(expr.CmpOpEq, linkLocal),
			stmt.NotMemberOf(f.set(linkLocals, nftables.TypeIFName, nftables.TypeIP6Addr), stmt.InputLink, source), discard(f.Settings)),
		rule(ipv6, icmpTypes(routerSolicitation, routerSolicitation), stmt.Leave),
		rule(ipv6, icmpTypes(neighbourSolicitation, neighbourSolicitation), source.Within(expr.CmpOpNeq, unspecified), stmt.Leave),
		stmt.LookUp(portTargets.Text, unix.NFT_REG_VERDICT, stmt.InputLink))
	for _, kinds := range []stmt.Clause{icmpTypes(routerSolicitation, routerSolicitation), neighbourDiscovery()} {
		rules = append(rules, rule(ipv6, kinds, stmt.MemberOf(linksSet(true).Text, stmt.InputLink), stmt.Jump("discovery")))
	}
	return rules
}

// discard drops a packet with no report. A pod may have made up a link-local address in good faith, and loses nothing by that.
func discard(s policy.Settings) stmt.Clause {
	if s.Audit {
		return stmt.Accept
	}
	return stmt.Drop
}

// targets returns the chain that lets a pod answer for its own addresses. They are in rules, and in no set,
// since nft before 1.0.9 has no name for the field, and could not load its own listing of such a set again.
func targets(s policy.Settings, own []netip.Addr) ruleset.Chain {
	chain := ruleset.Chain{Name: targetsChain(own)}
	ipv6 := rule(onBridge(kernel.IPv6), neighbourDiscovery())
	for _, addr := range own {
		chain.Rules = append(chain.Rules, rule(ipv6, target.Compare(expr.CmpOpEq, addr.AsSlice()), stmt.Leave))
	}
	chain.Rules = append(chain.Rules, rule(ipv6, target.Within(expr.CmpOpEq, linkLocal), discard(s)), stmt.Goto(DeniedChain(policy.Forged)))
	return chain
}

// linkLocalOf returns the address that the kernel makes from a MAC address.
func linkLocalOf(mac net.HardwareAddr) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]})
}

// sourceFilter is the elements and chains that keep each pod's link to the pod's own addresses.
type sourceFilter struct {
	elements map[ruleset.Element]bool
	// targets has the addresses that each chain lets a pod answer for.
	targets map[ruleset.Name][]netip.Addr
}

func (g sourceFilter) add(set ruleset.Name, fields ...[]byte) {
	key := fields[0]
	if len(fields) > 1 {
		key = stmt.Concat(fields...)
	}
	g.elements[ruleset.Element{Set: set, Key: ruleset.Key(key)}] = true
}

// updateSourceFilter adds to the change what updates the source filter, and the other sets of this node's own addresses.
func (c *Compiler) updateSourceFilter(cluster *policy.Cluster, change *ruleset.Change) {
	now := sourceFilter{make(map[ruleset.Element]bool, len(c.sourceFilter.elements)), map[ruleset.Name][]netip.Addr{}}
	addresses := func(set func(kernel.Family) ruleset.Name, all []netip.Addr) {
		for _, addr := range all {
			if family := kernel.FamilyOf(addr); slices.Contains(c.settings.Families, family) {
				now.add(set(family), addr.AsSlice())
			}
		}
	}
	addresses(attachedSet, cluster.LocalAddresses())
	for _, d := range policy.Directions {
		r := cluster.Reused(d)
		addresses(func(family kernel.Family) ruleset.Name { return reusedSet(d, family) }, r.Addresses)
		addresses(func(family kernel.Family) ruleset.Name { return trustingSet(d, family) }, r.Trusting)
	}
	for _, l := range cluster.Links() {
		if !l.Bridged || c.settings.Bridges {
			now.addLink(l)
		}
	}

	for element := range c.sourceFilter.elements {
		if !now.elements[element] {
			change.RemoveElements = append(change.RemoveElements, element)
		}
	}
	for element := range now.elements {
		if !c.sourceFilter.elements[element] {
			change.AddElements = append(change.AddElements, element)
		}
	}
	for name := range c.sourceFilter.targets {
		if now.targets[name] == nil {
			change.RemoveChains = append(change.RemoveChains, name)
		}
	}
	for name, own := range now.targets {
		if c.sourceFilter.targets[name] == nil {
			change.AddChains = append(change.AddChains, targets(c.settings, own))
		}
	}
	c.sourceFilter = now
}

func (g sourceFilter) addLink(l policy.Link) {
	link := stmt.LinkName(l.Name)
	g.add(linksSet(l.Bridged), link)
	var own []netip.Addr
	for _, addr := range l.Sources {
		if g.add(sourcesSet(l.Bridged, kernel.FamilyOf(addr)), link, addr.AsSlice()); addr.Is6() {
			own = append(own, addr)
		}
	}
	if !l.Bridged {
		return
	} else if l.Restricted {
		g.add(isolatedPorts, link)
	}
	chain := noTargets
	for _, mac := range l.MACs {
		g.add(podMACs, mac)
		g.add(portMACs, link, mac)
		if len(own) > 0 {
			own = append(own, linkLocalOf(mac))
			g.add(linkLocals, link, linkLocalOf(mac).AsSlice())
		}
	}
	if len(own) > 0 {
		chain = targetsChain(own)
		g.targets[chain] = own
	}
	g.elements[ruleset.Element{Set: portTargets, Key: ruleset.Key(link), Chain: chain.Text}] = true
}

func targetsChain(own []netip.Addr) ruleset.Name { return onBridgeNamed("targets_" + hashed(own)) }
