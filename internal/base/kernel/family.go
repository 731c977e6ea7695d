package kernel

import (
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Family is an address family, numbered as both netlink and netfilter number it.
type Family int

// The two families.
const (
	IPv4 Family = netlink.FAMILY_V4
	IPv6 Family = netlink.FAMILY_V6
)

// Families lists both.
var Families = []Family{IPv4, IPv6}

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Pick returns the value that belongs to the family.
func Pick[T any](family Family, v4, v6 T) T {
	if family == IPv4 {
		return v4
	}
	return v6
}

func (f Family) String() string { return Pick(f, "IPv4", "IPv6") }

// Any returns the family's wildcard address.
func (f Family) Any() netip.Addr { return Pick(f, netip.IPv4Unspecified(), netip.IPv6Unspecified()) }

// Loopback returns the family's loopback addresses.
func (f Family) Loopback() netip.Prefix {
	return netip.MustParsePrefix(Pick(f, "127.0.0.0/8", "::1/128"))
}

// Multicast returns the family's multicast addresses.
func (f Family) Multicast() netip.Prefix {
	return netip.MustParsePrefix(Pick(f, "224.0.0.0/4", "ff00::/8"))
}

// PerFamily holds a value for each family. It is comparable if they are.
type PerFamily[T any] struct{ V4, V6 T }

// Of returns the family's value.
func (p *PerFamily[T]) Of(family Family) *T { return Pick(family, &p.V4, &p.V6) }
