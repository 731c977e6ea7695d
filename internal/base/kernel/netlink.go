package kernel

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// Dump repeats a netlink listing until no concurrent change disturbs it.
func Dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 100 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

// Addr converts an address from the netlink library. Nil gives the zero Addr.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts a network from the netlink library.
func Prefix(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(Addr(network.IP), bits)
}

// IPNet converts a prefix for the netlink library.
func IPNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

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

// Alone returns the prefix that holds nothing but addr.
func Alone(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// LastOf returns the highest address in a prefix.
func LastOf(prefix netip.Prefix) netip.Addr {
	raw := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < 8*len(raw); bit++ {
		raw[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(raw)
	return last
}

// Covers reports whether one of the networks holds all of prefix.
func Covers(networks []netip.Prefix, prefix netip.Prefix) bool {
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Bits() <= prefix.Bits() && n.Contains(prefix.Addr()) })
}

// OfFamily returns those of the prefixes that belong to a family.
func OfFamily(prefixes []netip.Prefix, family Family) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return FamilyOf(p.Addr()) != family })
}
