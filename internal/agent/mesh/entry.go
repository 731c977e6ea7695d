package mesh

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
)

// Entry is a route, a neighbour or the like that the overlay needs for a peer or for this node. Entries are comparable.
type Entry interface {
	fmt.Stringer
	key() entryKey
}

// entryKey identifies an entry. The kernel should have only one entry with each key.
type entryKey struct {
	kind   kind
	link   int32
	prefix netip.Prefix
	mac    MAC
}

// kind also gives the order of creation, so that no route is added before its next hop is known.
type kind uint8

const (
	addressKind kind = iota
	neighbourKind
	forwardingKind
	tunnelPeerKind
	routeKind
	// A standby route with no ordinary one before it would take the packets of a wider route.
	standbyKind
	blackholeKind
	ruleKind
)

// MAC is an Ethernet address.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// Route is a route to a subnet. One with no Link is a blackhole, which drops what no other route takes.
type Route struct {
	Dst  netip.Prefix
	Via  netip.Addr
	Link int
	// OnLink says that Via is on the link, although no route says so.
	OnLink bool
	// Standby, from 1 to MaxStandby, puts the route behind the subnet's ordinary one. Only packets that are bound to Link take it.
	Standby uint8

	// protocol is the number that marks another program's route, and 0 for Cleat's.
	protocol uint8
}

func (r Route) key() entryKey {
	if r.Link == 0 {
		return entryKey{kind: blackholeKind, prefix: r.Dst}
	} else if r.Standby != 0 {
		return entryKey{kind: standbyKind, link: int32(r.Standby), prefix: r.Dst}
	}
	return entryKey{kind: routeKind, prefix: r.Dst}
}

func (r Route) String() string {
	if r.Via.IsValid() {
		return fmt.Sprintf("route %s via %s", r.Dst, r.Via)
	}
	return "route " + r.Dst.String()
}

// foreignRoute has the metric of Cleat's routes, and a shape that none of them has. It is never touched.
type foreignRoute struct{ dst netip.Prefix }

func (s foreignRoute) key() entryKey { return entryKey{kind: routeKind, prefix: s.dst} }

func (s foreignRoute) String() string { return "another's route " + s.dst.String() }

// Neighbour is a permanent ARP or ND entry.
type Neighbour struct {
	Link int
	Addr netip.Addr
	MAC  MAC
}

func (n Neighbour) key() entryKey {
	return entryKey{kind: neighbourKind, link: int32(n.Link), prefix: netip.PrefixFrom(n.Addr, 0)}
}

func (n Neighbour) String() string { return fmt.Sprintf("neighbour %s at %s", n.Addr, n.MAC) }

// Forwarding tells a VXLAN device where to send a MAC address's frames.
type Forwarding struct {
	Link int
	MAC  MAC
	To   netip.Addr
}

func (f Forwarding) key() entryKey {
	return entryKey{kind: forwardingKind, link: int32(f.Link), mac: f.MAC}
}

func (f Forwarding) String() string { return fmt.Sprintf("forwarding entry %s to %s", f.MAC, f.To) }

// TunnelPeer tells a PeerRouter where to send a subnet's packets, and which sender to accept them from.
type TunnelPeer struct {
	Link     int
	Subnet   netip.Prefix
	Endpoint netip.AddrPort
	// Key is the peer's public key, where the tunnel has keys.
	Key [32]byte
}

func (r TunnelPeer) key() entryKey {
	return entryKey{kind: tunnelPeerKind, link: int32(r.Link), prefix: r.Subnet}
}

func (r TunnelPeer) String() string {
	return fmt.Sprintf("tunnel peer %s for %s", r.Endpoint, r.Subnet)
}

// Address is the node's address on a tunnel device. It is the source of what the host sends to other nodes' pods.
type Address struct {
	Link   int
	Prefix netip.Prefix
}

func (a Address) key() entryKey {
	return entryKey{kind: addressKind, link: int32(a.Link), prefix: a.Prefix}
}

func (a Address) String() string { return "address " + a.Prefix.String() }

// rule is a routing rule. A rule for the main table suppresses the routes that are wider than dst, since those lead to no pod.
type rule struct {
	// src is the zero Prefix for any.
	src, dst netip.Prefix
	// port, if set, is the UDP port that packets come from.
	port            uint16
	priority, table int
}

func (r rule) key() entryKey {
	// A key must stay small, so its field for a MAC address holds a hash of the rule's other fields.
	rest := sha256.Sum256(fmt.Append(nil, r.src, r.port, r.table))
	return entryKey{kind: ruleKind, link: int32(r.priority), prefix: r.dst, mac: MAC(rest[:len(MAC{})])}
}

func (r rule) suppressed() []byte { return word(max(r.dst.Bits()-1, 0)) }

func (r rule) String() string { return fmt.Sprintf("routing rule %d for %s", r.priority, r.dst) }
