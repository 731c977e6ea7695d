package policy

import (
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Policies know a pod by its address, so each pod's link may use only the pod's own.

func linksSet(bridge bool) ruleset.Name { return ruleset.Name{Bridge: bridge, Text: "links"} }

func sourcesSet(bridge bool, family kernel.Family) ruleset.Name {
	return ruleset.Name{Bridge: bridge, Text: "addresses" + digit(family)}
}

// isolatedPorts has the ports of the pods that are isolated for ingress.
var isolatedPorts = ruleset.Name{Bridge: true, Text: "isolated_ports"}

func etherType(kind uint16) stmt.Clause {
	return stmt.Payload(expr.PayloadBaseLLHeader, 12, 2).Compare(expr.CmpOpEq, stmt.Port(kind))
}

// onBridge matches a family's frames. One with a VLAN tag is of neither, and would pass the host's filters unseen.
func onBridge(family kernel.Family) stmt.Clause {
	return etherType(kernel.Pick[uint16](family, unix.ETH_P_IP, unix.ETH_P_IPV6))
}

// guard returns the rules that let a link's own addresses pass, and sends the rest of its packets to a chain that it adds.
func (f *frame) guard(bridge bool, isFamily func(kernel.Family) stmt.Clause, exceptions ...stmt.Clause) (rules []stmt.Clause) {
	for _, family := range kernel.Families {
		sources := f.set(sourcesSet(bridge, family), nftables.TypeIFName, addressType(family))
		rules = append(rules, rule(isFamily(family), stmt.MemberOf(sources, stmt.InputLink, stmt.Source(family)), stmt.Accept))
	}
	// IPv6 finds its neighbours and joins groups from addresses of the link's own.
	for _, source := range []netip.Prefix{netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("::/128")} {
		for _, kinds := range []stmt.Clause{neighbourDiscovery(), icmpTypes(131, 133), icmpTypes(143, 143)} {
			exceptions = append(exceptions, rule(isFamily(kernel.IPv6), stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, source), kinds, stmt.Accept))
		}
	}
	f.denial(bridge, Forged)
	f.chain(ruleset.Name{Bridge: bridge, Text: "other_source"}, append(exceptions, stmt.Goto(DeniedChain(Forged)))...)
	return append(rules, rule(stmt.MemberOf(f.set(linksSet(bridge), nftables.TypeIFName), stmt.InputLink), stmt.Goto("other_source")))
}

// guardLinks is for routed pods. It comes before tracking, which a forged packet must not reach.
func (f *frame) guardLinks() {
	f.hooked(ruleset.Name{Text: "prerouting"}, nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw-10, f.guard(false, stmt.IsFamily)...)
}

// guardPorts is for pods on a bridge, whose ports the host's own hooks cannot tell apart.
func (f *frame) guardPorts() {
	const beforeNAT, filter = -310, -200
	sender := stmt.Payload(expr.PayloadBaseNetworkHeader, 14, 4)
	f.hooked(ruleset.Name{Bridge: true, Text: "prerouting"}, nftables.ChainHookPrerouting, beforeNAT, f.guard(true, onBridge,
		rule(etherType(unix.ETH_P_ARP), stmt.MemberOf(sourcesSet(true, kernel.IPv4).Text, stmt.InputLink, sender), stmt.Accept),
		rule(etherType(unix.ETH_P_ARP), sender.Compare(expr.CmpOpEq, make([]byte, 4)), stmt.Accept))...)

	// A neighbour could also reach a pod by broadcast, multicast or its link-local address, which no policy is looked up for.
	f.denial(true, string(Ingress))
	rules := []stmt.Clause{rule(stmt.NotMemberOf(f.set(isolatedPorts, nftables.TypeIFName), stmt.OutputLink), stmt.Accept)}
	for _, family := range kernel.Families {
		rules = append(rules, rule(onBridge(family), stmt.MemberOf(sourcesSet(true, family).Text, stmt.OutputLink, stmt.Destination(family)), stmt.Accept))
	}
	rules = append(rules, rule(etherType(unix.ETH_P_ARP), stmt.Accept), rule(onBridge(kernel.IPv6), neighbourDiscovery(), stmt.Accept))
	// What every pod announces as it starts is not worth a report.
	for _, kinds := range []stmt.Clause{icmpTypes(131, 133), icmpTypes(143, 143)} {
		rules = append(rules, rule(onBridge(kernel.IPv6), kinds, stmt.Accept))
	}
	f.hooked(ruleset.Name{Bridge: true, Text: "forward"}, nftables.ChainHookForward, filter, append(rules, stmt.Goto(DeniedChain(string(Ingress))))...)
}
