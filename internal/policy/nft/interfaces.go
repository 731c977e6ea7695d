package nft

import (
	"encoding/binary"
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

// The addresses of secondary networks can overlap, so their packets find their policies by the link that they pass.

// CutMark is the conntrack mark of a connection on a secondary network that a change has forbidden. The entry stays, so that
// neither end can open the connection again as a new one, and the rules drop its packets.
const CutMark = 0xc1ea7c07

// lookup is one way to tell from a packet which interface it belongs to.
type lookup struct {
	name string
	// family is set if the key has an address after the link's name. With byMAC, that is a MAC address.
	family kernel.Family
	byMAC  bool
	// inside says that the link is the pod's own, on which egress leaves. On the host's end it arrives.
	inside bool
}

func (l lookup) keyTypes() []string {
	if l.family == 0 {
		return []string{nftables.TypeIFName.Name}
	} else if l.byMAC {
		return []string{nftables.TypeIFName.Name, nftables.TypeEtherAddr.Name}
	}
	return []string{nftables.TypeIFName.Name, addressType(l.family).Name}
}

// link is the field with the link that a direction's packets pass.
func (l lookup) link(d policy.Direction) stmt.Field {
	if l.inside == (d == policy.Egress) {
		return stmt.OutputLink
	}
	return stmt.InputLink
}

// key returns the match that must come before a direction's key, and the key's fields.
func (l lookup) key(d policy.Direction) (stmt.Clause, []stmt.Field) {
	if l.family == 0 {
		return nil, []stmt.Field{l.link(d)}
	} else if l.byMAC {
		ethernet := stmt.Meta(expr.MetaKeyIIFTYPE, 2).Equals(binary.NativeEndian.AppendUint16(nil, unix.ARPHRD_ETHER))
		return rule(stmt.IsFamily(l.family), ethernet), []stmt.Field{l.link(d), ownMAC(d)}
	}
	return stmt.IsFamily(l.family), []stmt.Field{l.link(d), own(d, l.family)}
}

// ownMAC is the MAC address of the pod that a direction's policies select.
func ownMAC(d policy.Direction) stmt.Field {
	if d == policy.Egress {
		return stmt.Payload(expr.PayloadBaseLLHeader, 6, 6)
	}
	return stmt.Payload(expr.PayloadBaseLLHeader, 0, 6)
}

// policies leads from an interface to its chain, and isolated has the same keys. restricted has those of both directions.
func (l lookup) policies(s side) ruleset.Name { return named(l.name + "_policies_" + s.reason()) }
func (l lookup) isolated(s side) ruleset.Name { return named(l.name + "_isolated_" + s.reason()) }
func (l lookup) restricted() ruleset.Name     { return named(l.name + "_restricted") }

// gatewaysSet has each link with the node's addresses on its network.
func gatewaysSet(family kernel.Family) ruleset.Name { return named("gateways" + digit(family)) }

// declareLookups adds the sets and chains that dispatchByLink needs.
func (f *fixedRules) declareLookups(lookups []lookup, sides ...side) {
	for _, l := range lookups {
		f.sets = append(f.sets, ruleset.Set{Name: l.restricted(), Key: l.keyTypes()})
		for _, s := range sides {
			if l.byMAC {
				f.chain(l.again(s), append(acceptLinkControl(s.direction), l.lookUp(s)...)...)
			}
			f.sets = append(f.sets, ruleset.Set{Name: l.policies(s), Key: l.keyTypes(), Verdicts: true},
				ruleset.Set{Name: l.isolated(s), Key: l.keyTypes()})
		}
	}
}

// dispatchByLink returns the rules that lead a direction's new connections to their interface's policies.
func (f *fixedRules) dispatchByLink(s side, lookups []lookup, exceptions ...stmt.Clause) (rules []stmt.Clause) {
	for _, l := range lookups {
		if match, key := l.key(s.direction); !s.trial && f.Cuts() {
			rules = append(rules, rule(stmt.ConnectionMark.Equals(stmt.Word(CutMark)), match,
				stmt.MemberOf(l.restricted().Text, key...), stmt.Drop))
			if l.byMAC {
				rules = append(rules, rule(match, stmt.MemberOf(l.isolated(s).Text, key...), stmt.InState(expr.CtStateBitESTABLISHED),
					stmt.IsOriginal, stmt.Goto(l.again(s).Text)))
			}
		}
	}
	rules = slices.Concat(rules, []stmt.Clause{acceptEstablished()}, acceptLinkControl(s.direction), exceptions)
	for _, l := range lookups {
		rules = append(rules, l.lookUp(s)...)
	}
	return rules
}

// lookUp returns the rules that give an isolated interface's verdict. A packet comes back from the map only if its chain was
// replaced on its way.
func (l lookup) lookUp(s side) []stmt.Clause {
	match, key := l.key(s.direction)
	return []stmt.Clause{
		rule(match, stmt.LookUp(l.policies(s).Text, unix.NFT_REG_VERDICT, key...)),
		rule(match, stmt.MemberOf(l.isolated(s).Text, key...), s.deny()),
	}
}

// again is the chain that judges every packet of a connection's client. Conntrack has no MAC addresses, so nothing else could cut
// the connections of an interface that is known only by that.
func (l lookup) again(s side) ruleset.Name { return named(l.name + "_again_" + s.reason()) }

// dhcpPorts returns the ports of a family's DHCP clients and servers.
func dhcpPorts(family kernel.Family) (client, server uint16) {
	return kernel.Pick[uint16](family, 68, 546), kernel.Pick[uint16](family, 67, 547)
}

// IsDHCP reports whether a UDP flow is between a DHCP client and its server. No policy applies to that.
func IsDHCP(from, to netip.AddrPort) bool {
	client, server := dhcpPorts(kernel.FamilyOf(from.Addr()))
	return from.Port() == client && to.Port() == server || from.Port() == server && to.Port() == client
}

// dhcp matches the packets of a pod that is a DHCP client.
func dhcp(family kernel.Family, d policy.Direction) stmt.Clause {
	from, to := dhcpPorts(family)
	if d == policy.Ingress {
		from, to = to, from
	}
	return rule(stmt.IsProtocol(unix.IPPROTO_UDP), stmt.SourcePort.Equals(stmt.Port(from)),
		stmt.DestinationPort.Equals(stmt.Port(to)))
}

const listenerQuery, listenerDone, listenerReport = 130, 132, 143

// acceptLinkControl accepts what a pod needs to get its addresses, to find its neighbours and routers, and to join multicast groups.
func acceptLinkControl(d policy.Direction) []stmt.Clause {
	ipv4, ipv6 := stmt.IsFamily(kernel.IPv4), stmt.IsFamily(kernel.IPv6)
	return append(acceptIPv6LinkControl(),
		rule(ipv4, stmt.IsProtocol(unix.IPPROTO_IGMP), stmt.Payload(expr.PayloadBaseNetworkHeader, 8, 1).Equals([]byte{1}),
			stmt.Accept),
		rule(ipv4, dhcp(kernel.IPv4, d), stmt.Accept),
		rule(ipv6, dhcp(kernel.IPv6, d), stmt.Accept),
	)
}

// acceptIPv6LinkControl accepts the discovery of neighbours, routers and multicast listeners, which does ARP's work in IPv6.
func acceptIPv6LinkControl() []stmt.Clause {
	ipv6, hopLimit := stmt.IsFamily(kernel.IPv6), stmt.Payload(expr.PayloadBaseNetworkHeader, 7, 1)
	return []stmt.Clause{
		rule(ipv6, icmpTypes(routerSolicitation, neighbourAdvertisement), hopLimit.Equals([]byte{255}), stmt.Accept),
		rule(ipv6, icmpTypes(listenerQuery, listenerDone), hopLimit.Equals([]byte{1}), stmt.Accept),
		rule(ipv6, icmpTypes(listenerReport, listenerReport), hopLimit.Equals([]byte{1}), stmt.Accept),
	}
}

// interfaceRules collects the elements and objects that some interfaces need.
type interfaceRules struct {
	elements map[ruleset.Element]bool
	uses     []*object
}

func (r *interfaceRules) add(set ruleset.Name, chain *object, fields ...[]byte) {
	element := ruleset.Element{Set: set, Key: ruleset.Key(stmt.Concat(fields...))}
	if chain != nil {
		element.Chain, r.uses = chain.name, append(r.uses, chain)
	}
	r.put(element)
}

func (r *interfaceRules) put(element ruleset.Element) {
	if r.elements == nil {
		r.elements = map[ruleset.Element]bool{}
	}
	r.elements[element] = true
}

// lead leads one side of an interface to its policies.
func (r *interfaceRules) lead(l lookup, s side, chain *object, key ...[]byte) {
	r.add(l.policies(s), chain, key...)
	r.add(l.isolated(s), nil, key...)
	r.add(l.restricted(), nil, key...)
}

// chainOf translates policies that policy.Cluster.Resolved has returned. They are made anew each time, so nothing is cached.
func chainOf(resolved policy.Selection, s side) *object {
	return translator{families: kernel.Families, fragments: map[fragmentKey]fragment{}}.selection(resolved, s)
}

// replace adds to a change what turns the rules into the new ones. The caller must call release after its last retain.
func (r *interfaceRules) replace(now interfaceRules, loaded objects, change *ruleset.Change) (release func()) {
	old := *r
	*r = now
	for _, used := range now.uses {
		loaded.retain(used, change)
	}
	for element := range old.elements {
		if !now.elements[element] {
			change.RemoveElements = append(change.RemoveElements, element)
		}
	}
	for element := range now.elements {
		if !old.elements[element] {
			change.AddElements = append(change.AddElements, element)
		}
	}
	return func() {
		for _, used := range old.uses {
			loaded.release(used, change)
		}
	}
}
