package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// IsOwn reports whether a link bears Cleat's alias.
func IsOwn(found netlink.Link) bool { return strings.HasPrefix(found.Attrs().Alias, aliasPrefix) }

// Owned is a link that Cleat made.
type Owned struct {
	ledger.HostLink
	Kind string
	// Gateway is set for either end of a VLAN's gateway.
	Gateway bool
	// ForeignPorts are the ports of a bridge, or of a gateway's bridge, that are not Cleat's.
	ForeignPorts []string
}

// ListOwned finds Cleat's links by their alias alone, bridges last.
func ListOwned() (owned []Owned, err error) {
	links, err := All()
	if err != nil {
		return nil, err
	}
	var bridges []Owned
	for _, found := range links {
		if one := (Owned{HostLink: Identify(found), Kind: found.Type(), Gateway: isVLANGateway(found)}); IsOwn(found) && one.Kind == "bridge" {
			one.ForeignPorts = lodgers(links, one.Name)
			bridges = append(bridges, one)
		} else if IsOwn(found) {
			if one.Gateway {
				one.ForeignPorts = lodgers(links, bridgeOfGateway(found, links))
			}
			owned = append(owned, one)
		}
	}
	return append(owned, bridges...), nil
}

func lodgers(links []netlink.Link, bridge string) (names []string) {
	i := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().Name == bridge })
	for _, port := range links {
		if i >= 0 && port.Attrs().MasterIndex == links[i].Attrs().Index && !IsOwn(port) {
			names = append(names, port.Attrs().Name)
		}
	}
	return names
}

// HasForeignPorts reports whether a bridge has, or may have, ports that are not Cleat's.
func HasForeignPorts(bridge string) bool {
	links, err := kernel.Dump(netlink.LinkList)
	return err != nil || len(lodgers(links, bridge)) > 0
}

// ClaimSubnets is for a bridge that is about to get its gateways. Another link
// with one of their subnets would take the replies, so it is deleted if it is an
// empty bridge of Cleat's, as a renamed network leaves, and else is the error.
func ClaimSubnets(want ledger.Bridge) error {
	// Listing addresses walks every link, and is needless while the host's routes lead here.
	if !slices.ContainsFunc(want.Gateways, func(gateway netip.Prefix) bool {
		route := Toward(gateway.Addr().Next())
		return route == nil || route.Attrs().Name != want.GatewayLink()
	}) {
		return nil
	}
	all, err := allAddresses()
	for _, address := range all {
		subnet := kernel.Prefix(address.IPNet).Masked()
		if address.Label == want.GatewayLink() || !slices.ContainsFunc(want.Gateways, func(gateway netip.Prefix) bool { return gateway.Masked() == subnet }) {
			continue
		}
		rival, _ := netlink.LinkByIndex(address.LinkIndex)
		if rival == nil || rival.Attrs().Name == want.GatewayLink() {
			continue
		}
		ports, err := portsOf(rival)
		inUse := slices.ContainsFunc(ports, func(port netlink.Link) bool { return !ending(port) })
		if err != nil || !IsOwn(rival) || rival.Type() != "bridge" || inUse {
			return fmt.Errorf("%s is in use on the link %s, so replies may not reach %s; use another subnet", subnet, rival.Attrs().Name, want.Name)
		}
		if err := Delete(Identify(rival)); err != nil {
			return err
		}
	}
	return err
}

// RefuseForeignOverlap fails if a link that is neither Cleat's nor the one named has an address whose subnet overlaps this one.
func RefuseForeignOverlap(subnet netip.Prefix, except string) error {
	all, err := allAddresses()
	for _, address := range all {
		if theirs := kernel.Prefix(address.IPNet); theirs.Overlaps(subnet) {
			if holder, _ := netlink.LinkByIndex(address.LinkIndex); holder != nil && !IsOwn(holder) && holder.Attrs().Name != except {
				return fmt.Errorf("%s overlaps %s on the link %s; choose another", subnet, theirs, holder.Attrs().Name)
			}
		}
	}
	return err
}

// HasAddress reports whether a link that is not Cleat's has the address.
func HasAddress(name string, address netip.Prefix) bool {
	found, _ := byName(name)
	if found == nil || IsOwn(found) {
		return false
	}
	have, _ := addressesOf(found)
	return slices.Contains(prefixes(have), address)
}

// RemoveAddress takes an address off a link.
func RemoveAddress(name string, address netip.Prefix) error {
	found, err := byName(name)
	if found == nil {
		return err
	}
	if err := netlink.AddrDel(found, &netlink.Addr{IPNet: kernel.IPNet(address)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove %s from %s: %w", address, name, err)
	}
	return nil
}

// DeleteForeignLink deletes the interface that another plugin made for a container, if
// it has this MAC address or one of these IP addresses: a path alone may lead to anybody.
func DeleteForeignLink(ns *kernel.Namespace, ifName, mac string, addresses []netip.Addr) error {
	outer, _, _ := Peer(ns, ifName)
	return ns.Do(func() error {
		inner, err := byName(ifName)
		if inner == nil || IsOwn(inner) || outer != nil && IsOwn(outer) {
			return err
		}
		switch inner.Type() {
		case "macvlan", "dummy", "tuntap":
		case "ipvlan", "vlan":
			mac = "" // It has its master's.
		default:
			if outer == nil {
				return nil
			}
		}
		if identified, err := hasAny(inner, mac, addresses); !identified {
			return err
		}
		return Delete(Identify(inner))
	})
}

// DeleteReferenceVeth deletes a veth to which the reference plugins gave this random name and address.
func DeleteReferenceVeth(name, mac string) error {
	found, err := byName(name)
	if found == nil || found.Type() != "veth" || !strings.HasPrefix(name, vethPrefix) || bearsMark(found) || !strings.EqualFold(mac, macOf(found)) {
		return err
	}
	return Delete(Identify(found))
}

func hasAny(found netlink.Link, mac string, addresses []netip.Addr) (bool, error) {
	have, err := addressesOf(found)
	return mac != "" && strings.EqualFold(mac, macOf(found)) ||
		slices.ContainsFunc(prefixes(have), func(p netip.Prefix) bool { return slices.Contains(addresses, p.Addr()) }), err
}
