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

// A pod with NET_ADMIN can remove the table inside it. So where a secondary interface is a veth, the host enforces its policies
// too, and checks its source addresses. Audit mode and trials only report, which the pod's table does already.

// A routed veth is known by its name. The host's hooks see only the bridge of any other, so that is known by its address there.
var routedVeth = lookup{name: "veth"}

func bridgedVeth(family kernel.Family) lookup {
	return lookup{name: "bridged" + digit(family), family: family}
}

// updateVeths adds to a change what updates the host's rules for secondary interfaces. See interfaceRules.replace for release.
func (c *Compiler) updateVeths(cluster *policy.Cluster, change *ruleset.Change) (release func()) {
	var now interfaceRules
	veths := slices.DeleteFunc(slices.Clone(cluster.Interfaces()), func(i policy.Interface) bool {
		return !c.settings.Secondary || i.HostLink == "" || len(i.Bridges) > 0 && !c.settings.Bridges
	})
	hooks, claims := fixedObject("veths", c.settings, (*fixedRules).besideVeths), claimsOf(veths)
	for _, i := range veths {
		if i.Separate {
			now.separate(i, c.settings)
		}
		if cluster.Guarded(i) {
			now.filterSources(i, claims, c.settings)
		}
		for _, d := range policy.Directions {
			enforced, s := cluster.Resolved(i, d).Enforced(), side{direction: d}
			if c.settings.Audit || !enforced.CanDeny(d) {
				continue
			}
			chain := chainOf(enforced, s)
			if now.uses = append(now.uses, hooks); len(i.Bridges) == 0 {
				now.lead(routedVeth, s, chain, stmt.LinkName(i.HostLink))
			}
			for _, bridge := range i.Bridges {
				for _, addr := range i.Addresses {
					if claims.identifies(i, bridge, addr) {
						now.lead(bridgedVeth(kernel.FamilyOf(addr)), s, chain, stmt.LinkName(bridge), addr.AsSlice())
					}
				}
			}
		}
	}
	return c.veths.replace(now, c.objects, change)
}

// claims has the interfaces with each address on each bridge, oldest first.
type claims map[bridgedAddress][]policy.Interface

type bridgedAddress struct {
	bridge string
	addr   netip.Addr
}

func claimsOf(veths []policy.Interface) claims {
	all := claims{}
	for _, i := range slices.SortedStableFunc(slices.Values(veths), func(a, b policy.Interface) int { return a.Created.Compare(b.Created) }) {
		for _, bridge := range i.Bridges {
			for _, addr := range i.Addresses {
				all[bridgedAddress{bridge, addr}] = append(all[bridgedAddress{bridge, addr}], i)
			}
		}
	}
	return all
}

// identifies reports whether a bridge's packets with an address are an interface's. Two VLANs of a bridge can both have it.
func (all claims) identifies(i policy.Interface, bridge string, addr netip.Addr) bool {
	claimants := all[bridgedAddress{bridge, addr}]
	return claimants[0].HostLink == i.HostLink &&
		!slices.ContainsFunc(claimants, func(other policy.Interface) bool { return other.Network != i.Network })
}

// taken reports whether another pod on the same network and bridge had an interface's address first.
func (all claims) taken(i policy.Interface, addr netip.Addr) bool {
	if len(i.Bridges) == 0 {
		return false
	}
	claimants := all[bridgedAddress{i.Bridges[0], addr}]
	return !claimants[slices.IndexFunc(claimants, func(other policy.Interface) bool { return other.Network == i.Network })].Pod.Same(i.Pod)
}

// besideVeths leads the packets of secondary veths to their policies. The output hook of IPVS does not say by which link a packet
// has come, so the input hook checks a pod's packets before IPVS can take them.
func (f *fixedRules) besideVeths() {
	lookups := []lookup{routedVeth, bridgedVeth(kernel.IPv4), bridgedVeth(kernel.IPv6)}
	egress, ingress := side{direction: policy.Egress}, side{direction: policy.Ingress}
	f.declareLookups(lookups, egress, ingress)
	f.hooked(named("veths_forward_egress"), nftables.ChainHookForward, hookPriority, f.dispatchByLink(egress, lookups)...)
	f.hooked(named("veths_forward_ingress"), nftables.ChainHookForward, hookPriority+1, f.dispatchByLink(ingress, lookups)...)
	f.hooked(named("veths_input"), nftables.ChainHookInput, hookPriority, f.dispatchByLink(egress, lookups)...)
	f.hooked(named("veths_output"), nftables.ChainHookOutput, hookPriority, f.dispatchByLink(ingress, lookups, f.fromHost()...)...)
}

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
	} else if bridge {
		r.uses = append(r.uses, fixedObject("bridged_sources", settings, (*fixedRules).filterBridgedVeths))
	} else {
		r.uses = append(r.uses, fixedObject("routed_sources", settings, (*fixedRules).filterRoutedVeths))
	}
	var own []netip.Addr
	for _, addr := range i.Addresses {
		if !all.taken(i, addr) {
			r.add(vethSources(bridge, kernel.FamilyOf(addr)), nil, link, addr.AsSlice())
			own = append(own, addr)
		}
	}
	for _, family := range kernel.Families {
		if !bridge || slices.ContainsFunc(i.Addresses, func(addr netip.Addr) bool { return kernel.FamilyOf(addr) == family }) {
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
	chain.Rules = append(chain.Rules, rule(ipv6, target.Within(expr.CmpOpEq, linkLocal), stmt.Leave), stmt.Goto(DeniedChain(policy.Forged)))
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
	exceptions := []stmt.Clause{rule(ipv4, stmt.Source(kernel.IPv4).Equals(make([]byte, 4)), dhcp(kernel.IPv4, policy.Egress), stmt.Accept)}
	for _, source := range []netip.Prefix{linkLocal, unspecified} {
		for _, kinds := range []stmt.Clause{
			icmpTypes(listenerQuery, neighbourAdvertisement), icmpTypes(listenerReport, listenerReport), dhcp(kernel.IPv6, policy.Egress),
		} {
			exceptions = append(exceptions, rule(ipv6, stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, source), kinds, stmt.Accept))
		}
	}
	f.chain(other, append(exceptions, stmt.Goto(DeniedChain(policy.Forged)))...)
	return rules
}

func (f *fixedRules) filterRoutedVeths() {
	f.hooked(named("veths_prerouting"), nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw-10, f.vethSourceFilter(false, stmt.IsFamily)...)
}

// filterBridgedVeths also keeps a pod from answering for its neighbours. A frame with the tag of VLAN 0 counts as untagged where
// it arrives, and no other rule would see what it carries.
func (f *fixedRules) filterBridgedVeths() {
	const beforeNAT = -310
	sender, forged := stmt.Payload(expr.PayloadBaseNetworkHeader, 14, 4), stmt.Goto(DeniedChain(policy.Forged))
	f.sets = append(f.sets, ruleset.Set{Name: vethTargets, Key: []string{nftables.TypeIFName.Name}, Verdicts: true})
	rules := []stmt.Clause{
		rule(etherType(unix.ETH_P_ARP), stmt.MemberOf(checkedVeths(true, kernel.IPv4).Text, stmt.InputLink),
			sender.Compare(expr.CmpOpNeq, make([]byte, 4)), stmt.NotMemberOf(vethSources(true, kernel.IPv4).Text, stmt.InputLink, sender), forged),
		rule(onBridge(kernel.IPv6), icmpTypes(neighbourAdvertisement, neighbourAdvertisement),
			stmt.LookUp(vethTargets.Text, unix.NFT_REG_VERDICT, stmt.InputLink)),
	}
	for _, family := range kernel.Families {
		for _, tag := range []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD} {
			rules = append(rules, rule(etherType(tag), stmt.MemberOf(checkedVeths(true, family).Text, stmt.InputLink),
				stmt.Payload(expr.PayloadBaseLLHeader, 14, 2).Masked(stmt.Port(0x0fff), expr.CmpOpEq, stmt.Port(0)), forged))
		}
	}
	f.hooked(onBridgeNamed("veths_prerouting"), nftables.ChainHookPrerouting, beforeNAT, append(rules, f.vethSourceFilter(true, onBridge)...)...)
}
