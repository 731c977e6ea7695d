package ledger

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/ipproto"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Driver names the firewall back end that holds a part's rules.
type Driver string

// The drivers. The iptables driver serves two back ends.
const (
	NFT            Driver = "nft"
	IPTablesLegacy Driver = "iptables-legacy"
	IPTablesNFT    Driver = "iptables-nft"
)

// Firewall is what an attachment wants of the host's firewall.
type Firewall struct {
	Driver Driver `json:"driver"`
	// Masquerade lists addresses to hide from all but their own subnet.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
	// Exempt lists more destinations that see those addresses as they are.
	Exempt    []netip.Prefix `json:"exempt,omitempty"`
	Ports     *Ports         `json:"ports,omitempty"`
	Forward   *Forward       `json:"forward,omitempty"`
	Isolation *Isolation     `json:"isolation,omitempty"`
}

// Mappings returns the part's mappings, if it has any.
func (f Firewall) Mappings() []Mapping { return cmp.Or(f.Ports, &Ports{}).Mappings }

// Localnet returns the link that the part needs route_localnet on, if any.
func (f Firewall) Localnet() string { return cmp.Or(f.Ports, &Ports{}).Localnet }

// Ports are published ports. The record holds a mapping only while its claim says so.
type Ports struct {
	// Targets has at most one entry for each family.
	Targets  []Target  `json:"targets"`
	Mappings []Mapping `json:"mappings"`
	SNAT     SNAT      `json:"snat,omitempty"`
	// Packets to masquerade get the mark MarkBit, or are sent to MarkChain if set.
	MarkBit   int    `json:"markBit"`
	MarkChain string `json:"markChain,omitempty"`
	// Localnet is the host link that needs route_localnet, for clients on 127.0.0.1.
	Localnet string `json:"localnet,omitempty"`
}

// TargetOf returns the address that a mapping leads to.
func (p Ports) TargetOf(mapping Mapping) netip.Addr {
	for _, target := range p.Targets {
		if addr := target.Address.Addr(); addr.Is4() == mapping.HostIP.Is4() {
			return addr
		}
	}
	return netip.Addr{}
}

// Masquerades reports whether a client beyond the host and the container's subnet is masqueraded.
func (p Ports) Masquerades(client netip.Addr) bool {
	return p.SNAT == SNATAll ||
		slices.ContainsFunc(p.Targets, func(target Target) bool { return kernel.Covers(target.Bypassing, kernel.SingleIP(client)) })
}

// Clash returns one of p's mappings that takes traffic which one of other's takes too.
func (p Ports) Clash(other *Ports) (Mapping, bool) {
	theirs := (Firewall{Ports: other}).Mappings()
	for _, mapping := range p.Mappings {
		if span := mapping.Span(); slices.ContainsFunc(theirs, func(m Mapping) bool { return m.Span().Overlaps(span) }) {
			return mapping, true
		}
	}
	return Mapping{}, false
}

// SNAT says which clients of a published port are masqueraded.
type SNAT string

// The choices. The zero value masquerades none.
const (
	// SNATHairpin covers those whose replies would bypass the host: its loopback, the subnet, and a Target's Bypassing.
	SNATHairpin SNAT = "hairpin"
	SNATAll     SNAT = "all"
)

// Target is the container's address for the mappings of one family.
type Target struct {
	Address netip.Prefix `json:"address"`
	// Conditions are extra match words, in the syntax of the part's driver.
	Conditions []string `json:"conditions,omitempty"`
	// Bypassing are more clients for SNATHairpin: those whom the container answers by another of its networks.
	Bypassing []netip.Prefix `json:"bypassing,omitempty"`
}

// Protocol is a transport protocol.
type Protocol = ipproto.Name

// The protocols that have ports.
const (
	TCP  = ipproto.TCP
	UDP  = ipproto.UDP
	SCTP = ipproto.SCTP
)

// ProtocolOf returns the protocol that has a number.
func ProtocolOf(number uint8) Protocol { return ipproto.Of(number) }

// Forward lets a container's traffic through a firewall that drops forwarded packets.
type Forward struct {
	Addresses []netip.Prefix `json:"addresses"`
	// AdminChain is the administrator's iptables chain. If empty, iptables is left alone.
	AdminChain string `json:"adminChain,omitempty"`
	// Zone is the firewalld zone. If empty, firewalld is left alone.
	Zone string `json:"zone,omitempty"`
	// AskBus has no effect. Records of format 1 have it.
	AskBus bool `json:"askBus,omitempty"`
}

// Isolation drops traffic between this bridge and others that ask the same.
type Isolation struct {
	Bridge string `json:"bridge"`
	// Within also drops what the host would forward between the bridge's own ports.
	Within bool `json:"within,omitempty"`
	// Closed drops what the host would forward between the bridge and any other link.
	Closed bool `json:"closed,omitempty"`
	// Families are the container's, since a host may have no iptables for the other.
	Families []kernel.Family `json:"families"`
}
