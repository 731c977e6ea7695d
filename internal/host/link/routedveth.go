package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A routed veth has no bridge: the host has a route to each of the container's
// addresses, and the container sends everything to the host's end.

// usesProxyARP reports whether the host's end answers ARP for a gateway instead of having the address. If it had a
// link-local IPv4 address, the host would use that as the source of everything that it sends to the container.
func usesProxyARP(gateway netip.Addr) bool { return gateway.Is4() && gateway.IsLinkLocalUnicast() }

func assignedGateways(routed ledger.Routed) (held []netip.Prefix) {
	for _, gateway := range routed.Gateways {
		if gateway.Is6() && gateway.IsLinkLocalUnicast() {
			held = append(held, netip.PrefixFrom(gateway, 64))
		} else if !usesProxyARP(gateway) {
			held = append(held, kernel.SingleIP(gateway))
		}
	}
	return held
}

// connectRouted sets the host's end of a routed veth up, and routes the container's addresses to it.
func connectRouted(port netlink.Link, veth ledger.Veth, routes *RouteCache) (err error) {
	name := veth.Host.Name
	if mac, _ := net.ParseMAC(veth.HostMAC()); macOf(port) != veth.HostMAC() {
		err = netlink.LinkSetHardwareAddr(port, mac)
	}
	if anyIPv6(veth.Addresses) {
		err = errors.Join(err, ensureIPv6(name, "accept_dad", "0"), enableIPv6(name))
	}
	if slices.ContainsFunc(veth.Routed.Gateways, usesProxyARP) {
		err = errors.Join(err, kernel.LinkSysctl("ipv4", name, "proxy_arp").Set("1"),
			kernel.Sysctl("net/ipv4/neigh/"+name+"/proxy_delay").Set("0"))
	}
	if err := errors.Join(err, netlink.LinkSetUp(port)); err != nil {
		return fmt.Errorf("set %s up: %w", name, err)
	}
	for _, gateway := range assignedGateways(*veth.Routed) {
		if err := addAddress(port, gateway, false, gateway.IsSingleIP()); err != nil {
			return err
		}
	}
	for _, address := range veth.Addresses {
		bridge := routes.bridgeToward(address.Addr())
		dst := kernel.IPNet(kernel.SingleIP(address.Addr()))
		err := netlink.RouteAdd(&netlink.Route{LinkIndex: port.Attrs().Index, Dst: dst, Scope: netlink.SCOPE_LINK})
		if errors.Is(err, unix.EEXIST) {
			// The route may be newer than the cache, so only a fresh look-up can show that it is another link's.
			isPort := func(holder netlink.Link) bool { return holder != nil && holder.Attrs().Index == port.Attrs().Index }
			if !isPort(routes.Toward(address.Addr())) && !isPort(Toward(address.Addr())) {
				return fmt.Errorf("the host has another route to %s already, so another container may have that address; see `ip route get %[1]s`", address.Addr())
			}
		} else if err != nil {
			return fmt.Errorf("add the route to %s: %w", address.Addr(), err)
		}
		if bridge != nil {
			if err := addProxyEntry(address.Addr(), bridge); err != nil {
				return err
			}
		}
	}
	return nil
}

// pinGateway gives the container a static neighbour entry for a gateway that uses proxy ARP, since the host answers for
// such a gateway only while it has a default route.
func pinGateway(inner netlink.Link, veth ledger.Veth) error {
	mac, err := net.ParseMAC(veth.HostMAC())
	for _, gateway := range veth.Routed.Gateways {
		if err == nil && usesProxyARP(gateway) {
			err = netlink.NeighSet(&netlink.Neigh{
				LinkIndex: inner.Attrs().Index, State: netlink.NUD_PERMANENT, IP: gateway.AsSlice(), HardwareAddr: mac,
			})
		}
	}
	if err != nil {
		return fmt.Errorf("add the gateway's neighbour entry: %w", err)
	}
	return nil
}
