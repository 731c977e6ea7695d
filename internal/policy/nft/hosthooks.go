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

// Host endpoints use bits 7 to 11 of the packet mark. The uplinks' marks and Cleat's others are in bits 0 to 6, 12 and 13,
// kube-proxy has 14 and 15, and Felix all the rest.
const (
	// allowedBit says that an early stage has allowed the packet, and trialAllowedBit that it would with the policies on trial.
	// The mark that wg-quick gives its packets has neither.
	allowedBit, trialAllowedBit = 10, 8
	// arrivalMask has the number of the chain for the link that a packet came by. lastArrival stands for too many chains.
	arrivalMask, lastArrival = 1<<7 | 1<<9 | 1<<11, 7
)

func arrivalMark(number int) uint32 { return uint32(number&1<<7 | number&2<<8 | number&4<<9) }

func (s side) allowedBit() int {
	if s.trial {
		return trialAllowedBit
	}
	return allowedBit
}

// allow is the verdict of an Allow rule.
func (s side) allow() stmt.Clause {
	switch {
	case s.stage == policy.Untracked && !s.trial:
		return rule(stmt.Clause{&expr.Notrack{}}, stmt.SetMark(s.allowedBit()), stmt.Accept)
	case s.stage.Early():
		return rule(stmt.SetMark(s.allowedBit()), stmt.Accept)
	}
	return stmt.Accept
}

func hostMap(s side) ruleset.Name    { return named("links_" + s.reason()) }
func arrivalMap(s side) ruleset.Name { return named("arrival_" + s.reason()) }
func proxiedMap(s side) ruleset.Name { return named("proxied_" + s.reason()) }

func tunnelPeersSet(family kernel.Family) ruleset.Name { return named("tunnel_peers" + digit(family)) }

func tunnelPeers(settings policy.Settings) *object {
	return fixedObject("tunnel_peers", settings, func(f *fixedRules) {
		for _, family := range kernel.Families {
			f.sets = append(f.sets, ruleset.Set{Name: tunnelPeersSet(family), Key: []string{addressType(family).Name}, Intervals: true})
		}
	})
}

// The priorities of the early stages. The first is between the source filter and conntrack. The second is before DNAT, and
// after the mangle table, whose rules may overwrite the mark.
const untrackedPriority, preDNATPriority = -298, -140

// hostHooks returns the base chains of one side of the host endpoints.
func hostHooks(settings policy.Settings, s side) *object {
	// A packet keeps its mark when a tunnel unwraps it.
	unmark := fixedObject("host_unmark", settings, func(f *fixedRules) {
		f.hooked(named("host_unmark"), nftables.ChainHookPrerouting, untrackedPriority-1,
			stmt.SetMarkBits(0, 1<<allowedBit|1<<trialAllowedBit))
	})
	return fixedObject("hooks_"+s.reason(), settings, func(f *fixedRules) { f.hostHooks(s) }, tunnelPeers(settings), unmark)
}

func (f *fixedRules) hostHooks(s side) {
	f.denials(s)
	d, link := s.direction, hostLink(s.direction)
	hook := func(name string, hook *nftables.ChainHook, priority nftables.ChainPriority, rules ...[]stmt.Clause) {
		if s.trial {
			priority++
		}
		if f.Host.SkipIPv6 {
			rules = slices.Insert(rules, 0, accepting(stmt.IsFamily(kernel.IPv6)))
		}
		f.hooked(named(name+"_"+s.reason()), hook, priority, slices.Concat(rules...)...)
	}
	// A packet comes back from the map only if the chain was replaced on its way.
	judge := func(set ruleset.Name) []stmt.Clause { return []stmt.Clause{byFamily(set), s.deny()} }
	established, policies := []stmt.Clause{acceptEstablished()}, judge(f.familyMap(hostMap(s)))
	basic := append(accepting(link.Equals(stmt.LinkName("lo"))), acceptIPv6LinkControl()...)
	pods, allowed := accepting(stmt.MemberOf(linksSet(false).Text, link)), accepting(stmt.HasMark(s.allowedBit()))
	failsafe := accepting(s.toPorts(f.Host.Failsafe)...)

	switch ingress := d == policy.Ingress; {
	case s.stage == policy.Untracked:
		if ingress {
			hook("prerouting", nftables.ChainHookPrerouting, untrackedPriority, basic, pods, failsafe, policies)
		} else {
			hook("output", nftables.ChainHookOutput, untrackedPriority, basic, failsafe, policies)
		}
	case s.stage == policy.PreDNAT:
		hook("prerouting", nftables.ChainHookPrerouting, preDNATPriority, established, allowed, basic, failsafe, policies)
	case s.stage == policy.Terminating && ingress:
		hook("input", nftables.ChainHookInput, afterIPVS, established, allowed, basic, pods, f.tunnels(d), failsafe, policies)
	case s.stage == policy.Terminating:
		// The output hook still has the link of a Service's own address. A program can set any mark, so that alone is no proof.
		if !s.trial {
			allowed = accepting(rule(stmt.InState(expr.CtStateBitUNTRACKED), stmt.HasMark(allowedBit)))
		}
		hook("postrouting", nftables.ChainHookPostrouting, hookPriority, established, allowed, basic, pods,
			accepting(notFromHost()...), f.tunnels(d), failsafe, policies)
	case ingress:
		hook("forward", nftables.ChainHookForward, hookPriority-2, established, allowed, basic, policies)
		hook("input", nftables.ChainHookInput, afterIPVS-3, established, []stmt.Clause{byFamily(f.familyMap(arrivalMap(s)))})
		hook("output", nftables.ChainHookOutput, hookPriority-2, established, f.ownPackets(), allowed, judge(f.familyMap(proxiedMap(s))))
	default:
		hook("forward", nftables.ChainHookForward, hookPriority+4, established, basic, policies)
		hook("output", nftables.ChainHookOutput, hookPriority+4, established, f.ownPackets(), basic, policies)
	}
}

func accepting(matches ...stmt.Clause) (rules []stmt.Clause) {
	for _, match := range matches {
		rules = append(rules, rule(match, stmt.Accept))
	}
	return rules
}

// familyMap adds a map from a packet's family to a chain.
func (f *fixedRules) familyMap(name ruleset.Name) ruleset.Name {
	f.sets = append(f.sets, ruleset.Set{Name: name, Key: []string{nftables.TypeNFProto.Name}, Verdicts: true})
	return name
}

func byFamily(set ruleset.Name) stmt.Clause {
	return stmt.LookUp(set.Text, unix.NFT_REG_VERDICT, stmt.Meta(expr.MetaKeyNFPROTO, 1))
}

var unspecifiedIPv4 = netip.MustParsePrefix("0.0.0.0/32")

// ownPackets accepts what the host itself sends, which leaves in the output hook only what IPVS forwards.
func (f *fixedRules) ownPackets() []stmt.Clause {
	return append(f.fromHost(), accepting(
		rule(stmt.IsFamily(kernel.IPv4), stmt.Source(kernel.IPv4).Within(expr.CmpOpEq, unspecifiedIPv4)),
		rule(stmt.IsFamily(kernel.IPv6), stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, unspecified)))...)
}

// notFromHost matches the packets that ownPackets does not accept.
func notFromHost() []stmt.Clause {
	v4, v6 := stmt.Source(kernel.IPv4), stmt.Source(kernel.IPv6)
	return []stmt.Clause{
		rule(stmt.IsFamily(kernel.IPv4), v4.Within(expr.CmpOpNeq, unspecifiedIPv4), stmt.NotFromHost),
		rule(stmt.IsFamily(kernel.IPv6), v6.Within(expr.CmpOpNeq, unspecified), v6.Within(expr.CmpOpNeq, linkLocal), stmt.NotFromHost),
	}
}

// toPorts returns a match for each port of the side's direction. Before conntrack it adds the replies of the other direction's
// ports, which must be tracked too.
func (s side) toPorts(lists policy.PortLists) (matches []stmt.Clause) {
	add := func(list policy.Direction, field stmt.Field) {
		for _, port := range lists[list] {
			var peers stmt.Clause
			if family := kernel.FamilyOf(port.Peers.Addr()); port.Peers.IsValid() {
				peers = rule(stmt.IsFamily(family), other(s.direction, family).Within(expr.CmpOpEq, port.Peers))
			}
			matches = append(matches, rule(peers, stmt.IsProtocol(port.Protocol.Number()), field.Equals(stmt.Port(port.Number))))
		}
	}
	if add(s.direction, stmt.DestinationPort); s.stage == policy.Untracked {
		add(s.direction.Opposite(), stmt.SourcePort)
	}
	return matches
}

// tunnels accepts the outer packets of the tunnels between nodes.
func (f *fixedRules) tunnels(d policy.Direction) (rules []stmt.Clause) {
	for _, family := range kernel.Families {
		is, node := stmt.IsFamily(family), stmt.MemberOf(tunnelPeersSet(family).Text, other(d, family))
		if f.IPIP && family == kernel.IPv4 {
			rules = append(rules, rule(is, stmt.IsProtocol(unix.IPPROTO_IPIP), node, stmt.Accept))
		}
		for _, port := range f.TunnelPorts {
			rules = append(rules, rule(is, stmt.IsProtocol(unix.IPPROTO_UDP), stmt.DestinationPort.Equals(stmt.Port(port)), node, stmt.Accept))
		}
	}
	return rules
}

// denyFromPods keeps pods from opening connections to their node.
func (f *fixedRules) denyFromPods() {
	f.denial(false, policy.PodToHost)
	f.hooked(named("input_"+policy.PodToHost), nftables.ChainHookInput, afterIPVS, slices.Concat(
		[]stmt.Clause{acceptEstablished()}, acceptIPv6LinkControl(),
		[]stmt.Clause{rule(stmt.MemberOf(linksSet(false).Text, stmt.InputLink), stmt.Goto(DeniedChain(policy.PodToHost)))})...)
}
