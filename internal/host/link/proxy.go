package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// While a node switches between plugin types, one subnet has both routed and bridged containers. The bridged ones look
// for the routed ones on their own link, so the host answers ARP and neighbour solicitations for them on the bridge.

func proxyEntry(bridge netlink.Link, addr netip.Addr) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: bridge.Attrs().Index, Flags: netlink.NTF_PROXY, IP: addr.AsSlice()}
}

// enableProxyNDP must come before addProxyEntry. It does nothing for IPv4, which needs no such setting.
func enableProxyNDP(addr netip.Addr, bridge netlink.Link, book *ledger.Ledger) error {
	if addr.Is4() || bridge == nil {
		return nil
	}
	return proxyNDP.ensure(bridge, "1", book)
}

func addProxyEntry(addr netip.Addr, bridge netlink.Link) error {
	if err := netlink.NeighSet(proxyEntry(bridge, addr)); err != nil {
		return fmt.Errorf("answer for %s on bridge %s: %w", addr, bridge.Attrs().Name, err)
	}
	// Neighbours that have cached the address's previous holder would otherwise take some seconds to ask again.
	_ = kernel.Pick(kernel.FamilyOf(addr), announceByARP, announceByND)(addr, bridge.Attrs())
	return nil
}

// removeProxyEntry stops the host from answering for an address. The address's own route must be gone already,
// since that hides the bridge.
func removeProxyEntry(addr netip.Addr) error {
	if bridge := new(RouteCache).bridgeToward(addr); bridge != nil {
		if err := netlink.NeighDel(proxyEntry(bridge, addr)); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("stop answering for %s on bridge %s: %w", addr, bridge.Attrs().Name, err)
		}
	}
	return nil
}

// missingProxyEntries returns the bridges that have the subnet of addr, but no proxy entry for it.
func (s *Snapshot) missingProxyEntries(addr netip.Addr) (bridges []netlink.Link) {
	s.once.Do(s.take)
	for _, gateway := range s.gateways {
		if gateway.prefix.Contains(addr) && !s.proxies[onLink{gateway.bridge.Attrs().Index, kernel.SingleIP(addr)}] {
			bridges = append(bridges, gateway.bridge)
		}
	}
	return bridges
}

func announceByARP(addr netip.Addr, link *netlink.LinkAttrs) error {
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Closing a packet socket blocks until an RCU grace period has passed.
	defer kernel.CloseInBackground(socket, func() { _ = unix.Close(socket) })
	// A gratuitous ARP request: Ethernet, IPv4, their address lengths, and a sender that asks for its own address.
	request := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, link.HardwareAddr, addr.AsSlice(), make([]byte, 6), addr.AsSlice())
	everybody := &unix.SockaddrLinklayer{
		Protocol: binary.NativeEndian.Uint16([]byte{8, 6}), Ifindex: link.Index,
		Halen: 6, Addr: [8]byte{255, 255, 255, 255, 255, 255},
	}
	return unix.Sendto(socket, request, 0, everybody)
}

func announceByND(addr netip.Addr, link *netlink.LinkAttrs) error {
	socket, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	// A neighbour advertisement with the override flag, and the option that has the MAC address.
	advertisement := slices.Concat([]byte{136, 0, 0, 0, 0x20, 0, 0, 0}, addr.AsSlice(), []byte{2, 1}, link.HardwareAddr)
	everybody := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(link.Index)}
	return errors.Join(unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255),
		unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0), unix.Sendto(socket, advertisement, 0, everybody))
}
