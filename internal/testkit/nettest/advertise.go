package nettest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Advertisement is what a router advertisement offers.
type Advertisement struct {
	// Lifetime is that of the default route through the sender. With zero, there is none.
	Lifetime time.Duration
	// Prefix, if set, is a /64 that is on the link, and in which listeners make an address that lasts an hour.
	Prefix netip.Prefix
}

// Advertise sends one router advertisement to all nodes on a link, once the link has a link-local address to send it from.
// Listeners may act on it a moment after this returns.
func (n *Namespace) Advertise(link string, offer Advertisement) {
	n.t.Helper()
	var sender netlink.Link
	n.Must(func() (err error) {
		if sender, err = netlink.LinkByName(link); err != nil {
			return fmt.Errorf("look up %s: %w", link, err)
		}
		return nil
	})
	n.await("a link-local address on "+link, func() bool { return hasLinkLocal(sender) })
	n.Must(func() error {
		socket, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		if err != nil {
			return fmt.Errorf("open an ICMPv6 socket: %w", err)
		}
		defer unix.Close(socket)
		allNodes := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(sender.Attrs().Index)}
		return errors.Join(
			unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255),
			unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0),
			unix.Sendto(socket, offer.encode(), 0, allNodes))
	})
}

// encode follows RFC 4861, sections 4.2 and 4.6.2. The kernel fills in the checksum.
func (a Advertisement) encode() []byte {
	const routerAdvertisement, hopLimit, prefixOption, onLinkAndAutonomous, hour = 134, 64, 3, 0xc0, 3600
	packet := []byte{routerAdvertisement, 0, 0, 0, hopLimit, 0}
	packet = binary.BigEndian.AppendUint16(packet, uint16(a.Lifetime.Seconds()))
	packet = append(packet, make([]byte, 8)...) // The neighbour timers are left as they are.
	if !a.Prefix.IsValid() {
		return packet
	}
	packet = append(packet, prefixOption, 4, byte(a.Prefix.Bits()), onLinkAndAutonomous)
	packet = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(packet, hour), hour)
	return slices.Concat(packet, make([]byte, 4), a.Prefix.Addr().AsSlice())
}
