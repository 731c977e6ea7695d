package dhcp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Unicast addresses a message to the server of a grant.
func Unicast(grant ledger.Grant, message []byte) Datagram {
	nextHop, _ := net.ParseMAC(grant.NextHop)
	return Datagram{grant.Address.Addr(), grant.Server, nextHop, message}
}

// Release tells the server that a lease has ended. It sends through the container's interface, or from the host if that
// is gone or down, or if ns is nil. DHCP has no answer to a release.
func Release(ns *kernel.Namespace, iface ledger.DHCPLink, grant ledger.Grant) error {
	send := func(index int, vlan uint16) error {
		socket, err := Open(index)
		if err != nil {
			return err
		}
		defer socket.Close()
		return socket.Send(Unicast(grant, grant.Release), vlan)
	}
	if ns != nil && ns.Do(func() error { return send(iface.Index, 0) }) == nil {
		return nil
	} else if iface.Via == "" {
		return errors.New("its interface is gone, and the host has no link on that network")
	}
	via, err := netlink.LinkByName(iface.Via)
	if err != nil {
		return fmt.Errorf("its interface is gone, and so is %s: %w", iface.Via, err)
	}
	// A frame that leaves the host's link never reaches a server on the host.
	if routes, _ := netlink.RouteGet(grant.Server.AsSlice()); len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL {
		conn, err := net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(grant.Server, serverPort)))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write(grant.Release)
		return err
	}
	return send(via.Attrs().Index, iface.VLAN)
}
