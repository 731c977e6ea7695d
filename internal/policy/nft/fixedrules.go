package nft

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// The fixed rules are those that no pod and no policy changes.

const (
	// LogGroup is the netfilter log's group that denied packets are copied to.
	LogGroup = 0xc1ea
	// LogsPerSecond limits how many packets are logged for each reason.
	LogsPerSecond = 20
	// VacantChain counts the new connections with addresses of this node's that no attachment has. They are tracked like any other.
	VacantChain = "vacant_address"
)

// DeniedChain returns the chain that logs and counts the packets that are denied for a reason.
func DeniedChain(reason string) string { return "denied_" + reason }

// isolatedSet has the pods whose policies can deny a connection in a direction.
func isolatedSet(d policy.Direction, family kernel.Family) ruleset.Name {
	return named(fmt.Sprintf("isolated_%s%s", d, digit(family)))
}

// policyMap leads from a pod's address to the chain with its policies.
func policyMap(s side, family kernel.Family) ruleset.Name {
	return named(fmt.Sprintf("policies_%s%s", s.reason(), digit(family)))
}

func selfSet(family kernel.Family) ruleset.Name { return named("self" + digit(family)) }

func attachedSet(family kernel.Family) ruleset.Name {
	return named("attached" + digit(family))
}

func podNetworkSet(family kernel.Family) ruleset.Name {
	return named("pod_network" + digit(family))
}

// subnetsSet has the ranges that this node gives addresses from. They can change with any ADD.
func subnetsSet(family kernel.Family) ruleset.Name { return named("subnets" + digit(family)) }

// reusedSet has this node's reused addresses, and trustingSet the remote pods that trust their previous holders.
func reusedSet(d policy.Direction, family kernel.Family) ruleset.Name {
	return named(fmt.Sprintf("reused_%s%s", d, digit(family)))
}

func trustingSet(d policy.Direction, family kernel.Family) ruleset.Name {
	return named(fmt.Sprintf("trusting_%s%s", d, digit(family)))
}

// fixedRules collects the chains and sets of the fixed rules.
type fixedRules struct {
	policy.Settings
	chains []ruleset.Chain
	sets   []ruleset.Set
}

func (f *fixedRules) set(name ruleset.Name, key ...nftables.SetDatatype) string {
	set := ruleset.Set{Name: name}
	for _, field := range key {
		set.Key = append(set.Key, field.Name)
	}
	f.sets = append(f.sets, set)
	return name.Text
}

func (f *fixedRules) chain(name ruleset.Name, rules ...stmt.Clause) {
	f.chains = append(f.chains, ruleset.Chain{Name: name, Rules: rules})
}

func (f *fixedRules) hooked(name ruleset.Name, hook *nftables.ChainHook, priority nftables.ChainPriority, rules ...stmt.Clause) {
	f.chains = append(f.chains, ruleset.Chain{Name: name, Hook: hook, Priority: priority, Rules: rules})
}

const (
	// At hookPriority, Services have been translated, and masquerade is still to come. An accept ends only its own chain.
	hookPriority = -10
	// IPVS takes a Service's packets from the input hook at priority 99, translates them, and sends them through the output
	// hook with their clients' sources. So a packet that is still in the input hook after that is for the host, and the
	// output hook checks every packet but the host's own.
	afterIPVS = 100
)

func newFixedRules(settings policy.Settings) *fixedRules {
	f := &fixedRules{Settings: settings}
	for _, d := range policy.Directions {
		enforced, trial := side{direction: d}, side{direction: d, trial: true}
		f.denials(enforced, trial)
		for _, family := range f.Families {
			f.set(isolatedSet(d, family), addressType(family))
			for _, s := range []side{enforced, trial} {
				f.sets = append(f.sets, ruleset.Set{Name: policyMap(s, family), Key: []string{addressType(family).Name}, Verdicts: true})
			}
			// A packet comes back from the map only if its pod's chain was replaced on its way.
			f.chain(named(string(d)+digit(family)), rule(stmt.IsFamily(family), lookUpPolicies(enforced, family)), enforced.deny())
		}
	}
	for _, family := range kernel.Families {
		for _, name := range []ruleset.Name{podNetworkSet(family), subnetsSet(family)} {
			f.sets = append(f.sets, ruleset.Set{Name: name, Key: []string{addressType(family).Name}, Intervals: true})
		}
	}
	for _, family := range f.Families {
		f.set(selfSet(family), addressType(family), addressType(family))
		f.set(attachedSet(family), addressType(family))
	}
	f.chain(named(VacantChain), stmt.Clause{&expr.Counter{}})
	tunnel, reuse, revoked := f.denyTunnelPorts(), f.reuse(), f.revoked()
	egress, ingress, fromHost := side{direction: policy.Egress}, side{direction: policy.Ingress}, f.fromHost()
	f.hooked(named("forward_egress"), nftables.ChainHookForward, hookPriority,
		f.dispatch(egress, tunnel.elsewhere, f.dropResumed(policy.Ingress), f.dropResumed(policy.Egress), revoked, reuse)...)
	f.hooked(named("forward_ingress"), nftables.ChainHookForward, hookPriority+1,
		f.dispatch(ingress, f.countUnassigned(policy.Ingress, policy.Egress))...)
	f.hooked(named("input_egress"), nftables.ChainHookInput, afterIPVS, f.dispatch(egress, tunnel.here, f.denyLinkLocal())...)
	f.hooked(named("output"), nftables.ChainHookOutput, hookPriority, f.dispatch(egress,
		f.dropResumed(policy.Egress), revoked, f.countUnassigned(policy.Ingress), fromHost, tunnel.elsewhere, reuse)...)
	f.hooked(named("output_ingress"), nftables.ChainHookOutput, hookPriority+1,
		f.dispatch(ingress, fromHost, f.countUnassigned(policy.Egress))...)
	if f.Secondary {
		f.set(separateBridges, nftables.TypeIFName, nftables.TypeIFName)
	}
	f.filterRoutedSources()
	if f.Host.DenyFromPods {
		f.denyFromPods()
	}
	if f.Bridges {
		f.filterBridgePorts()
	}
	return f
}

func lookUpPolicies(s side, family kernel.Family) stmt.Clause {
	return stmt.LookUp(policyMap(s, family).Text, unix.NFT_REG_VERDICT, own(s.direction, family))
}

func logging(reason string) stmt.Clause {
	return stmt.Clause{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: LogsPerSecond, Unit: expr.LimitTimeSecond, Burst: 5 * LogsPerSecond},
		&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX, Group: LogGroup, Data: []byte(reason)},
	}
}

func (f *fixedRules) denial(bridge bool, reason string) {
	f.chain(ruleset.Name{Bridge: bridge, Text: DeniedChain(reason)},
		logging(reason), rule(stmt.Clause{&expr.Counter{}}, discard(f.Settings)))
}

// denials adds the chain to which each side sends what it denies. A trial's only logs and counts.
func (f *fixedRules) denials(sides ...side) {
	for _, s := range sides {
		if s.trial {
			f.chain(named(DeniedChain(s.reason())), logging(s.reason()), rule(stmt.Clause{&expr.Counter{}}, stmt.Accept))
		} else {
			f.denial(false, s.reason())
		}
	}
}

func icmpTypes(first, last byte) stmt.Clause {
	return rule(stmt.IsProtocol(unix.IPPROTO_ICMPV6),
		stmt.Payload(expr.PayloadBaseTransportHeader, 0, 1).Between([]byte{first}, []byte{last}))
}

// neighbourDiscovery is IPv6's ARP.
func neighbourDiscovery() stmt.Clause {
	return icmpTypes(neighbourSolicitation, neighbourAdvertisement)
}

// acceptEstablished accepts the packets of connections that have already been allowed.
func acceptEstablished() stmt.Clause {
	return rule(stmt.InState(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), stmt.Accept)
}

// countUnassigned returns rules that count new connections from or to an address of this node's subnets that no attachment
// has.
func (f *fixedRules) countUnassigned(sides ...policy.Direction) (rules []stmt.Clause) {
	for _, family := range f.Families {
		for _, d := range sides {
			rules = append(rules, rule(stmt.IsFamily(family), stmt.NotMemberOf(attachedSet(family).Text, own(d, family)),
				stmt.MemberOf(subnetsSet(family).Text, own(d, family)), stmt.Jump(VacantChain)))
		}
	}
	return rules
}

// dispatch returns the rules that lead a direction's new connections to their pod's policies.
func (f *fixedRules) dispatch(s side, more ...[]stmt.Clause) []stmt.Clause {
	rules := append([]stmt.Clause{acceptEstablished()}, f.skipSeparateBridges()...)
	for _, some := range more {
		rules = append(rules, some...)
	}
	for _, family := range f.Families {
		if family == kernel.IPv6 {
			// Its hop limit shows that no router has passed it on.
			rules = append(rules, rule(stmt.IsFamily(family), neighbourDiscovery(),
				stmt.Payload(expr.PayloadBaseNetworkHeader, 7, 1).Compare(expr.CmpOpEq, []byte{255}), stmt.Accept))
		}
		d, notSelf := s.direction, stmt.NotMemberOf(selfSet(family).Text, stmt.Source(family), stmt.Destination(family))
		if s.trial {
			rules = append(rules, rule(stmt.IsFamily(family), notSelf, lookUpPolicies(s, family)))
		} else {
			rules = append(rules, rule(stmt.IsFamily(family), stmt.MemberOf(isolatedSet(d, family).Text, own(d, family)),
				notSelf, stmt.Goto(string(d)+digit(family))))
		}
	}
	return rules
}

// fromHost lets the host's own packets pass. The kernel does not count a link-local source as local where no link is named.
func (f *fixedRules) fromHost() []stmt.Clause {
	return []stmt.Clause{
		rule(stmt.FromHost, stmt.Accept),
		rule(stmt.IsFamily(kernel.IPv6), stmt.Source(kernel.IPv6).Within(expr.CmpOpEq, linkLocal), stmt.Accept),
	}
}

// denyTunnelPorts stops pods from sending to the overlay's port or protocol on any node, since the packet inside could have
// any source address.
func (f *fixedRules) denyTunnelPorts() (rules struct{ here, elsewhere []stmt.Clause }) {
	for _, family := range kernel.Families {
		network := podNetworkSet(family)
		var tunnels []stmt.Clause
		for _, port := range f.TunnelPorts {
			tunnels = append(tunnels, rule(stmt.IsProtocol(unix.IPPROTO_UDP), stmt.DestinationPort.Equals(stmt.Port(port))))
		}
		if f.IPIP && family == kernel.IPv4 {
			tunnels = append(tunnels, stmt.IsProtocol(unix.IPPROTO_IPIP))
		}
		for _, tunnel := range tunnels {
			match := rule(stmt.IsFamily(family), tunnel, stmt.MemberOf(network.Text, stmt.Source(family)))
			rules.here = append(rules.here, rule(match, stmt.Goto(DeniedChain(policy.Forged))))
			rules.elsewhere = append(rules.elsewhere,
				rule(match, stmt.NotMemberOf(network.Text, stmt.Destination(family)), stmt.Goto(DeniedChain(policy.Forged))))
		}
	}
	return rules
}

// denyLinkLocal keeps a pod whose egress is restricted from the node's link-local addresses, since no rule for nodes has those.
// The source filter stops the pod only if it sends from a link-local address too.
func (f *fixedRules) denyLinkLocal() []stmt.Clause {
	if !slices.Contains(f.Families, kernel.IPv6) {
		return nil
	}
	return []stmt.Clause{rule(stmt.IsFamily(kernel.IPv6), stmt.Destination(kernel.IPv6).Within(expr.CmpOpEq, linkLocal),
		stmt.Protocol.Compare(expr.CmpOpNeq, []byte{unix.IPPROTO_ICMPV6}),
		stmt.MemberOf(isolatedSet(policy.Egress, kernel.IPv6).Text, stmt.Source(kernel.IPv6)), stmt.Goto(DeniedChain(policy.Forged)))}
}

// reuse denies the connections that another node would judge by an address's earlier holder.
func (f *fixedRules) reuse() (rules []stmt.Clause) {
	for _, d := range policy.Directions {
		for _, family := range f.Families {
			rules = append(rules,
				rule(stmt.IsFamily(family), stmt.MemberOf(f.set(reusedSet(d, family), addressType(family)), other(d, family)),
					stmt.MemberOf(f.set(trustingSet(d, family), addressType(family)), own(d, family)), stmt.Goto(DeniedChain(string(d)))))
		}
	}
	return rules
}

// dropResumed stops a TCP connection that was cut from resuming. Conntrack would take the server's next segment for the start
// of a connection in the opposite direction, which may be allowed.
func (f *fixedRules) dropResumed(d policy.Direction) (rules []stmt.Clause) {
	const syn, ack = 0x02, 0x10
	for _, family := range f.Families {
		if f.Cuts() {
			rules = append(rules, rule(stmt.InState(expr.CtStateBitNEW), stmt.IsFamily(family), stmt.IsProtocol(unix.IPPROTO_TCP),
				stmt.Payload(expr.PayloadBaseTransportHeader, 13, 1).Masked([]byte{syn | ack}, expr.CmpOpNeq, []byte{syn}),
				stmt.MemberOf(isolatedSet(d, family).Text, other(d, family)), stmt.Drop))
		}
	}
	return rules
}
