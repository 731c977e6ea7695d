package policy

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// group is pods that rules refer to, in a set for each family. Its name comes from its meaning, so policies share it.
type group struct {
	names kernel.PerFamily[ruleset.Name]
	// peer picks the pods, for a policy in namespace.
	peer      Peer
	namespace string
	// With a port's name, the group is the pods that have it, each with its number.
	port     string
	protocol ledger.Protocol
	onlyHere bool
}

func (g group) named(kind string) *group {
	hash := hashed(g.peer, g.namespace, g.port, g.protocol, g.onlyHere)
	g.names = kernel.PerFamily[ruleset.Name]{V4: ruleset.Name{Text: kind + "4_" + hash}, V6: ruleset.Name{Text: kind + "6_" + hash}}
	return &g
}

func (g *group) set(family kernel.Family) ruleset.Set {
	set := ruleset.Set{Name: *g.names.Of(family), Key: []string{addressType(family).Name}}
	if g.port != "" {
		set.Key = append(set.Key, nftables.TypeInetService.Name)
	}
	return set
}

// concerns reports whether a namespace's pods can be in the group.
func (g *group) concerns(namespace string, labels Labels) bool {
	return g.port != "" || g.peer.covers(g.namespace, namespace, labels)
}

// elements returns the elements that an address contributes to the group's set.
func (g *group) elements(addr netip.Addr, h holder) (all []ruleset.Element) {
	name := *g.names.Of(kernel.FamilyOf(addr))
	switch {
	case g.onlyHere && !h.here:
	case g.port != "":
		for _, number := range h.portsNamed(g.port, g.protocol) {
			all = append(all, ruleset.Element{Set: name, Key: ruleset.Key(stmt.Concat(addr.AsSlice(), stmt.Port(number)))})
		}
	case h.isPeer(g.peer, g.namespace):
		all = append(all, ruleset.Element{Set: name, Key: ruleset.Key(addr.AsSlice())})
	}
	return all
}

// translation is one direction of a policy. Its chains accept what it allows, and else return.
type translation struct {
	// entry is the first of the chains, or empty if it allows nothing.
	entry  string
	chains []ruleset.Chain
	groups []*group
}

func translate(policy *Policy, d Direction, families []kernel.Family) (t translation) {
	var rules []stmt.Clause
	for _, r := range policy.rules(d) {
		allow := t.ports(r.Ports, d, families)
		if len(r.peers(d)) == 0 {
			rules = append(rules, allow)
		}
		for _, peer := range r.peers(d) {
			for _, match := range t.peer(peer, policy.Namespace, d, families) {
				rules = append(rules, rule(match, allow))
			}
		}
	}
	if len(rules) == 0 {
		return translation{}
	}
	t.entry = "policy_" + hashed(policy.String(), d, policy.rules(d))
	t.chains = append(t.chains,
		ruleset.Chain{Name: ruleset.Name{Text: t.entry}, Comment: fmt.Sprintf("%s of %.110s", d, policy), Rules: rules})
	return t
}

// peer returns a match for each way to be that peer.
func (t *translation) peer(peer Peer, namespace string, d Direction, families []kernel.Family) (matches []stmt.Clause) {
	if peer.IPBlock != nil {
		for _, s := range peer.IPBlock.spans() {
			if family := kernel.FamilyOf(s.first); slices.Contains(families, family) {
				matches = append(matches, rule(stmt.IsFamily(family), d.other(family).Between(s.first.AsSlice(), s.last.AsSlice())))
			}
		}
		return matches
	}
	if peer.NamespaceSelector != nil {
		namespace = ""
	}
	pods := group{peer: peer, namespace: namespace}.named("pods")
	t.groups = append(t.groups, pods)
	for _, family := range families {
		matches = append(matches, rule(stmt.IsFamily(family), stmt.MemberOf(pods.names.Of(family).Text, d.other(family))))
	}
	return matches
}

// ports returns the verdict that accepts them. A chain of their own keeps peers and ports from multiplying.
func (t *translation) ports(ports []Port, d Direction, families []kernel.Family) stmt.Clause {
	if len(ports) == 0 {
		return stmt.Accept
	}
	chain := ruleset.Chain{Name: ruleset.Name{Text: "ports_" + hashed(ports, d)}}
	for _, port := range ports {
		protocol, id := ProtocolNamed(port.Protocol), port.Port
		match := stmt.IsProtocol(protocol.Number())
		switch {
		case protocol.Number() == 0:
		case id.Name != "":
			named := group{port: id.Name, protocol: protocol, onlyHere: d == Ingress}.named("port")
			t.groups = append(t.groups, named)
			for _, family := range families {
				chain.Rules = append(chain.Rules, rule(stmt.IsFamily(family), match,
					stmt.MemberOf(named.names.Of(family).Text, stmt.Destination(family), stmt.DestinationPort), stmt.Accept))
			}
		case id.Number != 0:
			chain.Rules = append(chain.Rules, rule(match,
				stmt.DestinationPort.Between(stmt.Port(id.Number), stmt.Port(max(id.Number, port.EndPort))), stmt.Accept))
		default:
			chain.Rules = append(chain.Rules, rule(match, stmt.Accept))
		}
	}
	t.chains = append(t.chains, chain)
	return stmt.Jump(chain.Text)
}
