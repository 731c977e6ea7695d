package policy

import (
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// End is one end of a connection, whichever of them the policy selects.
type End string

// The ends.
const (
	Source      End = "source"
	Destination End = "destination"
)

// Own returns the end that a direction's policies select.
func (d Direction) Own() End {
	if d == Egress {
		return Source
	}
	return Destination
}

func (e End) of(flow agentapi.Flow) (netip.Addr, uint16) {
	if e == Source {
		return flow.From.Address, flow.SourcePort
	}
	return flow.To.Address, flow.Port
}

// Condition is a test that a connection must pass to match a rule. It has exactly one of Peers, Ports, Protocol and ICMP.
type Condition struct {
	// Not turns the result round. What is in doubt stays in doubt.
	Not bool `json:",omitempty"`
	// End is the end whose address must be one of the Peers', or whose port must be one of the Ports. Peers have no Domains here.
	End   End    `json:",omitempty"`
	Peers []Peer `json:",omitempty"`
	Ports *Ports `json:",omitempty"`
	// Protocol is an IP protocol's number.
	Protocol uint8 `json:",omitempty"`
	// ICMP needs a rule whose Protocol is ICMP or ICMPv6.
	ICMP *ICMP `json:",omitempty"`
}

// Ports is some ports of one end of a connection.
type Ports struct {
	// Numbers need a rule whose Protocol has ports.
	Numbers []PortRange `json:",omitempty"`
	// Names stand for the ports of those names, in any protocol, of the pod or the address set that has the end's address.
	Names []string `json:",omitempty"`
	// Owners are the pods and the address sets whose names count.
	Owners []Peer `json:",omitempty"`
}

// PortRange has both of its ends.
type PortRange struct{ First, Last uint16 }

// ICMP is a type of message, with one code or with any.
type ICMP struct {
	Type uint8
	Code *uint8 `json:",omitempty"`
}

// ProtocolNumber returns the number of a flow's protocol, or zero if that is not known. "icmp" is that of the flow's family.
func ProtocolNumber(flow agentapi.Flow) uint8 {
	if number := flow.Protocol.Number(); number != 0 {
		return number
	} else if flow.Protocol == "icmp" {
		return kernel.Pick[uint8](kernel.FamilyOf(flow.From.Address), unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6)
	}
	number, err := strconv.ParseUint(string(flow.Protocol), 10, 8)
	if err != nil {
		return 0
	}
	return uint8(number)
}

// HasPorts reports whether a protocol's header starts with two ports.
func HasPorts(protocol uint8) bool {
	return slices.Contains([]uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_UDPLITE}, protocol)
}

// matchConditions tests all of a rule but its Peers and Ports.
func (c *Cluster) matchConditions(rule *Rule, flow agentapi.Flow) Match {
	if rule.Family != 0 && rule.Family != kernel.FamilyOf(flow.From.Address) || rule.Protocol != 0 && rule.Protocol != ProtocolNumber(flow) {
		return No
	}
	match := Yes
	for i := 0; i < len(rule.Conditions) && match != No; i++ {
		own := c.matchCondition(rule.Conditions[i], flow)
		if rule.Conditions[i].Not {
			own = own.Opposite()
		}
		match = min(match, own)
	}
	return match
}

func (c *Cluster) matchCondition(test Condition, flow agentapi.Flow) Match {
	addr, port := test.End.of(flow)
	switch {
	case test.Protocol != 0:
		return matchOf(test.Protocol == ProtocolNumber(flow))
	case test.ICMP != nil:
		return matchOf(test.ICMP.Type == flow.ICMPType && (test.ICMP.Code == nil || *test.ICMP.Code == flow.ICMPCode))
	case test.Ports != nil:
		return c.matchPorts(test.Ports, Socket{addr, ProtocolNumber(flow), port})
	}
	h := c.At(addr)
	return anyOf(test.Peers, func(p Peer) Match { return c.matchPeer(p, addr, h) })
}

// matchPeer is Peer.Match for any peer, including one of address sets.
func (c *Cluster) matchPeer(p Peer, addr netip.Addr, h Holder) Match {
	if p.Sets == nil {
		return p.Match(addr, h)
	}
	return certainty(func(needs Match) bool { return c.Members(*p.Sets, needs).Contains(addr) })
}

// certainty returns the strongest result at which a test holds.
func certainty(holds func(needs Match) bool) Match {
	if !holds(Maybe) {
		return No
	}
	return max(Maybe, matchOf(holds(Yes)))
}

func (c *Cluster) matchPorts(ports *Ports, at Socket) Match {
	if slices.ContainsFunc(ports.Numbers, func(r PortRange) bool { return r.First <= at.Port && at.Port <= r.Last }) {
		return Yes
	} else if len(ports.Names) == 0 {
		return No
	}
	h, best := c.At(at.Address), No
	for _, owner := range ports.Owners {
		if owner.Pods != nil {
			best = max(best, h.matchSocket(owner.Pods, ports.Names, at))
		} else if owner.Sets != nil {
			best = max(best, certainty(func(needs Match) bool {
				return slices.ContainsFunc(ports.Names, func(name string) bool {
					return slices.Contains(c.Members(*owner.Sets, needs).Sockets[name], at)
				})
			}))
		}
	}
	return best
}

// Socket is a port of an address.
type Socket struct {
	Address  netip.Addr
	Protocol uint8
	Port     uint16
}

// matchSocket says whether the holder is one of some pods, and gives a port one of some names.
func (h Holder) matchSocket(pods *Pods, names []string, at Socket) Match {
	return h.match(func(c candidate) Match {
		named := slices.ContainsFunc(c.Ports, func(port NamedPort) bool {
			return port.Number == at.Port && port.Protocol.Number() == at.Protocol && slices.Contains(names, port.Name)
		})
		return min(matchOf(named), c.matchPeer(pods))
	})
}

// SocketsNamed returns the ports at an address that have one of the names, if its holder is one of the owners with at least the
// given certainty.
func (h Holder) SocketsNamed(addr netip.Addr, owners []Peer, names []string, needs Match) (all []Socket) {
	for _, one := range h.candidates {
		for _, port := range one.Ports {
			at := Socket{addr, port.Protocol.Number(), port.Number}
			owns := func(owner Peer) bool { return h.matchSocket(owner.Pods, names, at) >= needs }
			if slices.Contains(names, port.Name) && !slices.Contains(all, at) && slices.ContainsFunc(owners, owns) {
				all = append(all, at)
			}
		}
	}
	return all
}

// peers returns the peers that its result depends on.
func (test Condition) peers() []Peer {
	if test.Ports != nil {
		return test.Ports.Owners
	}
	return test.Peers
}

// Needs returns how certainly the test itself must hold, or with Not must fail to hold, for a result of at least the given one.
func (test Condition) Needs(result Match) Match {
	if test.Not {
		return Yes + Maybe - result
	}
	return result
}
