package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Dump repeats a netlink dump until no concurrent change interrupts it.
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

// Attributes is a sequence of netlink attributes, which it reads in place.
//
// The libraries' decoders allocate at each level of nesting, which is too slow for dumps of conntrack or nftables.
// Reading a conntrack entry's addresses and ports takes 0.25 µs here. The decoder of mdlayher/netlink takes
// 1.2 µs in a single pass, or 3.5 µs by path as At does, and that of vishvananda/netlink takes 4.3 µs.
type Attributes []byte

// All yields each attribute's type and value.
func (a Attributes) All() iter.Seq2[uint16, Attributes] {
	return func(yield func(uint16, Attributes) bool) {
		for len(a) >= unix.SizeofNlAttr {
			length := int(binary.NativeEndian.Uint16(a))
			kind := binary.NativeEndian.Uint16(a[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if length < unix.SizeofNlAttr || length > len(a) || !yield(kind, a[unix.SizeofNlAttr:length]) {
				return
			}
			a = a[min(len(a), (length+3)&^3):]
		}
	}
}

// At returns the value at a path of nested attribute types, or nil if there is none.
func (a Attributes) At(path ...uint16) Attributes {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.All() {
		if kind == path[0] {
			return value.At(path[1:]...)
		}
	}
	return nil
}

// Text reads a value as a string.
func (a Attributes) Text() string { return strings.TrimRight(string(a), "\x00") }

// Number reads a value as a 32-bit big-endian number, as netfilter encodes them.
func (a Attributes) Number() uint32 {
	if len(a) < 4 {
		return 0
	}
	return binary.BigEndian.Uint32(a)
}

// OwnAddresses returns a function that reports whether an address is the host's.
func OwnAddresses() (func(netip.Addr) bool, error) {
	all, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	own := map[netip.Addr]bool{}
	for _, address := range all {
		if network, ok := address.(*net.IPNet); ok {
			own[Addr(network.IP)] = true
		}
	}
	return func(addr netip.Addr) bool { return own[addr] }, nil
}
