package policy

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
)

// The fixed rules are those that no pod and no policy changes.
//
// A new connection's pod is looked up in one map after another. Each leads to the next policy that selects the pod, and the
// last to a denial. So a packet meets only its own pods' policies, and adding a pod adds only set elements.

const (
	// Forged is the reason for denying a packet whose source address is not its sender's. The other two reasons are the
	// directions.
	Forged = "forged"
	// LogGroup is the netfilter log's group that denied packets are copied to.
	LogGroup = 0xc1ea
	// LogsPerSecond limits how many packets are logged for each reason.
	LogsPerSecond = 20
	// VacantChain counts the new connections with addresses of this node's that no attachment has. They are tracked like any other.
	VacantChain = "vacant_address"
)

// DeniedChain returns the chain that logs and counts the packets that are denied for a reason.
func DeniedChain(reason string) string { return "denied_" + reason }

func isolatedSet(d Direction, family kernel.Family) ruleset.Name {
	return ruleset.Name{Text: fmt.Sprintf("isolated_%s%s", d, digit(family))}
}

func policyMap(d Direction, family kernel.Family, index int) ruleset.Name {
	return ruleset.Name{Text: fmt.Sprintf("%s%s_policy_%d", d, digit(family), index)}
}

func selfSet(family kernel.Family) ruleset.Name { return ruleset.Name{Text: "self" + digit(family)} }

func attachedSet(family kernel.Family) ruleset.Name {
	return ruleset.Name{Text: "attached" + digit(family)}
}

func podNetworkSet(family kernel.Family) ruleset.Name {
	return ruleset.Name{Text: "pod_network" + digit(family)}
}

// reusedSet has this node's reused addresses, and trustingSet the remote pods that trust their previous holders.
func (d Direction) reusedSet(family kernel.Family) ruleset.Name {
	return ruleset.Name{Text: fmt.Sprintf("reused_%s%s", d, digit(family))}
}

func (d Direction) trustingSet(family kernel.Family) ruleset.Name {
	return ruleset.Name{Text: fmt.Sprintf("trusting_%s%s", d, digit(family))}
}

// fixedRules collects the chains and sets of the fixed rules.
type fixedRules struct {
	Settings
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

func newFixedRules(settings Settings, policyMaps int) *fixedRules {
	f := &fixedRules{Settings: settings}
	for _, d := range directions {
		f.denial(false, string(d))
		for _, family := range f.Families {
			f.set(isolatedSet(d, family), addressType(family))
			var rules []stmt.Clause
			for index := range policyMaps {
				f.sets = append(f.sets,
					ruleset.Set{Name: policyMap(d, family, index), Key: []string{addressType(family).Name}, Verdicts: true})
				rules = append(rules, rule(stmt.IsFamily(family),
					stmt.LookUp(policyMap(d, family, index).Text, unix.NFT_REG_VERDICT, d.own(family))))
			}
			// A packet gets this far only if its pod's policies became fewer on its way.
			f.chain(ruleset.Name{Text: string(d) + digit(family)}, append(rules, stmt.Goto(DeniedChain(string(d))))...)
		}
	}
	for _, family := range f.Families {
		f.set(selfSet(family), addressType(family), addressType(family))
		f.set(attachedSet(family), addressType(family))
	}
	f.chain(ruleset.Name{Text: VacantChain}, stmt.Clause{&expr.Counter{}})
	tunnel, reuse, revoked := f.denyTunnelPorts(), f.reuse(), f.revoked()
	// Services have been translated by now, and masquerade is still to come. An accept ends only its own chain.
	const priority = -10
	f.hooked(ruleset.Name{Text: "forward_egress"}, nftables.ChainHookForward, priority,
		f.dispatch(Egress, tunnel.elsewhere, f.dropResumed(Ingress), f.dropResumed(Egress), revoked, reuse)...)
	f.hooked(ruleset.Name{Text: "forward_ingress"}, nftables.ChainHookForward,
		priority+1, f.dispatch(Ingress, f.countUnassigned(Ingress, Egress))...)

	// IPVS takes a Service's packets from the input hook at priority 99, translates them, and sends them through the output
	// hook with their clients' sources. So a packet that is still in the input hook after that is for the host, and the
	// output hook checks every packet but the host's own.
	const afterIPVS = 100
	own := f.fromHost()
	f.hooked(ruleset.Name{Text: "input_egress"}, nftables.ChainHookInput, afterIPVS, f.dispatch(Egress, tunnel.here)...)
	f.hooked(ruleset.Name{Text: "output"}, nftables.ChainHookOutput, priority,
		f.dispatch(Egress, f.dropResumed(Egress), revoked, f.countUnassigned(Ingress), own, tunnel.elsewhere, reuse)...)
	f.hooked(ruleset.Name{Text: "output_ingress"}, nftables.ChainHookOutput,
		priority+1, f.dispatch(Ingress, own, f.countUnassigned(Egress))...)
	f.filterRoutedSources()
	if f.Bridges {
		f.filterBridgePorts()
	}
	return f
}

func (f *fixedRules) denial(bridge bool, reason string) {
	f.chain(ruleset.Name{Bridge: bridge, Text: DeniedChain(reason)},
		stmt.Clause{
			&expr.Limit{Type: expr.LimitTypePkts, Rate: LogsPerSecond, Unit: expr.LimitTimeSecond, Burst: 5 * LogsPerSecond},
			&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX, Group: LogGroup, Data: []byte(reason)},
		},
		rule(stmt.Clause{&expr.Counter{}}, f.discard()))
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
func (f *fixedRules) countUnassigned(sides ...Direction) (rules []stmt.Clause) {
	for _, subnet := range f.Subnets {
		for _, d := range sides {
			if family := kernel.FamilyOf(subnet.Addr()); slices.Contains(f.Families, family) {
				rules = append(rules, rule(stmt.IsFamily(family), d.own(family).Within(expr.CmpOpEq, subnet),
					stmt.NotMemberOf(attachedSet(family).Text, d.own(family)), stmt.Jump(VacantChain)))
			}
		}
	}
	return rules
}

// dispatch returns the rules that lead a direction's new connections to their pod's policies.
func (f *fixedRules) dispatch(d Direction, more ...[]stmt.Clause) []stmt.Clause {
	rules := []stmt.Clause{acceptEstablished()}
	for _, some := range more {
		rules = append(rules, some...)
	}
	for _, family := range f.Families {
		if family == kernel.IPv6 {
			// Its hop limit shows that no router has passed it on.
			rules = append(rules, rule(stmt.IsFamily(family), neighbourDiscovery(),
				stmt.Payload(expr.PayloadBaseNetworkHeader, 7, 1).Compare(expr.CmpOpEq, []byte{255}), stmt.Accept))
		}
		rules = append(rules, rule(stmt.IsFamily(family), stmt.MemberOf(isolatedSet(d, family).Text, d.own(family)),
			stmt.NotMemberOf(selfSet(family).Text, stmt.Source(family),
				stmt.Destination(family)), stmt.Goto(string(d)+digit(family))))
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

// denyTunnelPorts stops pods from sending to the overlay's port on any node, since the packet inside could have any source
// address.
func (f *fixedRules) denyTunnelPorts() (rules struct{ here, elsewhere []stmt.Clause }) {
	for _, family := range kernel.Families {
		network := podNetworkSet(family)
		if len(f.TunnelPorts) > 0 {
			f.sets = append(f.sets, ruleset.Set{Name: network, Key: []string{addressType(family).Name}, Intervals: true})
		}
		for _, port := range f.TunnelPorts {
			match := rule(stmt.IsFamily(family), stmt.IsProtocol(unix.IPPROTO_UDP),
				stmt.DestinationPort.Compare(expr.CmpOpEq, stmt.Port(port)),
				stmt.MemberOf(network.Text, stmt.Source(family)))
			rules.here = append(rules.here, rule(match, stmt.Goto(DeniedChain(Forged))))
			rules.elsewhere = append(rules.elsewhere,
				rule(match, stmt.NotMemberOf(network.Text, stmt.Destination(family)), stmt.Goto(DeniedChain(Forged))))
		}
	}
	return rules
}

// reuse denies the connections that another node would judge by an address's earlier holder.
func (f *fixedRules) reuse() (rules []stmt.Clause) {
	for _, d := range directions {
		for _, family := range f.Families {
			rules = append(rules,
				rule(stmt.IsFamily(family), stmt.MemberOf(f.set(d.reusedSet(family), addressType(family)), d.other(family)),
					stmt.MemberOf(f.set(d.trustingSet(family), addressType(family)), d.own(family)), stmt.Goto(DeniedChain(string(d)))))
		}
	}
	return rules
}

// dropResumed stops a TCP connection that was cut from resuming. Conntrack would take the server's next segment for the start
// of a connection in the opposite direction, which may be allowed.
func (f *fixedRules) dropResumed(d Direction) (rules []stmt.Clause) {
	const syn, ack = 0x02, 0x10
	for _, family := range f.Families {
		if f.Cuts() {
			rules = append(rules, rule(stmt.InState(expr.CtStateBitNEW), stmt.IsFamily(family), stmt.IsProtocol(unix.IPPROTO_TCP),
				stmt.Payload(expr.PayloadBaseTransportHeader, 13, 1).Masked([]byte{syn | ack}, expr.CmpOpNeq, []byte{syn}),
				stmt.MemberOf(isolatedSet(d, family).Text, d.other(family)), stmt.Drop))
		}
	}
	return rules
}
