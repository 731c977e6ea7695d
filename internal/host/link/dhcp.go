package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// An interface with a DHCP lease is the only thing in a container that Cleat changes after ADD.

// DescribeLeased describes a container's interface, whichever plugin made it, and the host's link to the same network.
func DescribeLeased(ns *kernel.Namespace, ifName string) (iface ledger.DHCPLink, _ error) {
	host, err := kernel.OpenOwnNamespace()
	if err != nil {
		return iface, err
	}
	defer host.Close()
	var inner netlink.Link
	var hostID kernel.NamespaceID
	err = ns.Do(func() (err error) {
		if inner, err = byName(ifName); inner != nil {
			hostID, err = host.ID()
		}
		return err
	})
	switch {
	case err != nil:
		return iface, err
	case inner == nil:
		return iface, cni.InvalidConfig.Errorf("dhcp needs the container's interface %s, which does not exist yet; use it under a plugin such as bridge or macvlan", ifName)
	case len(inner.Attrs().HardwareAddr) != 6:
		return iface, cni.InvalidConfig.Errorf("dhcp needs an Ethernet interface, and %s is a %s; use another IPAM",
			ifName, inner.Attrs().EncapType)
	}
	attrs := inner.Attrs()
	iface = ledger.DHCPLink{Index: attrs.Index, MAC: attrs.HardwareAddr.String(), Shared: inner.Type() == "ipvlan"}
	if hostID == kernel.NoID || attrs.NetNsID != int(hostID) {
		return iface, nil
	}
	outer, err := netlink.LinkByIndex(attrs.ParentIndex)
	if err == nil && inner.Type() == "veth" {
		outer, err = netlink.LinkByIndex(outer.Attrs().MasterIndex)
	}
	// A bridge with VLAN filtering would put the host's frame on another network than the container's.
	if bridge, ok := outer.(*netlink.Bridge); ok && inner.Type() == "veth" && *cmp.Or(bridge.VlanFiltering, new(false)) {
		return iface, nil
	} else if err == nil {
		iface.Via = outer.Attrs().Name
	}
	if vlan, ok := inner.(*netlink.Vlan); ok {
		iface.VLAN = uint16(vlan.VlanId)
	}
	return iface, nil
}

// The functions below work in the calling thread's namespace.

func leased(iface ledger.DHCPLink) (netlink.Link, error) {
	found, err := netlink.LinkByIndex(iface.Index)
	if err != nil {
		return nil, fmt.Errorf("find the container's interface: %w", err)
	}
	return found, nil
}

// BringUpLeased sets the interface up, and waits until it passes packets.
func BringUpLeased(iface ledger.DHCPLink) error {
	found, err := leased(iface)
	if err != nil {
		return err
	} else if err := netlink.LinkSetUp(found); err != nil {
		return fmt.Errorf("set %s up: %w", found.Attrs().Name, err)
	} else if _, err := awaitCarrier(found.Attrs().Name, settleTimeout); err != nil {
		return fmt.Errorf("%w; see that the link below it is up and has a carrier", err)
	}
	return nil
}

// LeasedMAC returns the interface's current MAC address. It fails if the interface is down.
func LeasedMAC(iface ledger.DHCPLink) (string, error) {
	found, err := leased(iface)
	if err != nil {
		return "", err
	} else if found.Attrs().Flags&net.FlagUp == 0 {
		return "", fmt.Errorf("the container's %s is down", found.Attrs().Name)
	}
	return found.Attrs().HardwareAddr.String(), nil
}

// LeasedRoutes reports whether the interface has an address, and returns the routes that removing the address would
// delete, in whichever tables later plugins have put them.
func LeasedRoutes(iface ledger.DHCPLink, address netip.Prefix) (routes []ledger.Route, has bool, _ error) {
	found, err := leased(iface)
	if err != nil {
		return nil, false, err
	}
	addresses, addressErr := addressesOf(found)
	routes, err = routesInAnyTable(found)
	routes = slices.DeleteFunc(routes, func(route ledger.Route) bool { return !route.Dst.Addr().Is4() })
	return routes, slices.Contains(prefixes(addresses), address), cmp.Or(addressErr, err)
}

// WithdrawLeased removes an address from the interface. The interface stays up, for IPv6 and for the next lease.
func WithdrawLeased(iface ledger.DHCPLink, address netip.Prefix) error {
	found, err := leased(iface)
	if err != nil {
		return err
	}
	if err := netlink.AddrDel(found, &netlink.Addr{IPNet: kernel.IPNet(address)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("take %s off %s: %w", address, found.Attrs().Name, err)
	}
	return nil
}

// RestoreLeased gives the interface an address and as many of the routes as it can.
func RestoreLeased(iface ledger.DHCPLink, address netip.Prefix, routes []ledger.Route) error {
	found, err := leased(iface)
	if err != nil {
		return err
	} else if err := addAddress(found, address, false, false); err != nil {
		return err
	}
	err = restoreRoutes(found, routes)
	// The kernel has given the main table a route to the subnet, which sbr may have moved out of there.
	direct := slices.DeleteFunc(slices.Clone(routes), func(route ledger.Route) bool { return route.Dst != address.Masked() })
	if len(direct) > 0 && !slices.ContainsFunc(direct, ledger.Route.InMainTable) {
		err = errors.Join(err, deleteRoutes(found, inTable(unix.RT_TABLE_MAIN, direct[:1])))
	}
	return errors.Join(err, announceByARP(address.Addr(), found.Attrs()))
}

// MoveSourceRule changes the source address that a rule of the sbr plugin matches.
func MoveSourceRule(rule ledger.SourceRule, to netip.Addr) error {
	_ = netlink.RuleDel(ruleRequest(rule)) // The container may have deleted it.
	rule.From = to
	if err := netlink.RuleAdd(ruleRequest(rule)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add the rule for %s: %w", to, err)
	}
	return nil
}
