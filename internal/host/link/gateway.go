package link

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

func ensureGateways(bridge netlink.Link, want ledger.Bridge, book *ledger.Ledger) error {
	have := want.Gateways
	if slices.ContainsFunc(have, func(gateway netip.Prefix) bool { return !isKnownToHave(bridge, gateway) }) {
		addresses, err := addressesOf(bridge)
		if err != nil {
			return err
		}
		have = prefixes(addresses)
	}
	for _, gateway := range want.Gateways {
		if !slices.Contains(have, gateway) {
			if err := addGateway(bridge, gateway, want, have, book); err != nil {
				return err
			}
		}
		if err := EnableForwarding(kernel.FamilyOf(gateway.Addr()), book); err != nil {
			return err
		}
	}
	return nil
}

// conflictingAddresses returns the addresses that must be removed before gateway is added, or an error if the
// configuration forbids removing them.
func conflictingAddresses(gateway netip.Prefix, want ledger.Bridge, have []netip.Prefix) (conflicting []netip.Prefix, _ error) {
	for _, other := range have {
		conflicts := other.Addr().Is4() && gateway.Addr().Is4() || other.Overlaps(gateway)
		if !conflicts || slices.Contains(want.Gateways, other) || slices.Contains(want.Siblings, other) {
			continue
		}
		switch want.OnConflict {
		case ledger.Refuse:
			return nil, cni.InvalidConfig.Errorf("bridge %s already has an IP address different from %s (%s); "+
				"use another bridge, or set forceAddress to replace it", want.GatewayLink(), gateway, other)
		case ledger.Replace:
			conflicting = append(conflicting, other)
		}
	}
	return conflicting, nil
}

func addGateway(bridge netlink.Link, gateway netip.Prefix, want ledger.Bridge, have []netip.Prefix, book *ledger.Ledger) error {
	others, err := conflictingAddresses(gateway, want, have)
	if err == nil && len(others) > 0 {
		err = replaceAddresses(bridge, others, book)
	}
	if err == nil && gateway.Addr().Is6() {
		if _, err := disableIPv6.get(bridge); errors.Is(err, fs.ErrNotExist) {
			return errNoIPv6(want.GatewayLink())
		}
		err = disableIPv6.ensure(bridge, "0", book)
	}
	if err != nil {
		return err
	}
	if !IsOwn(bridge) {
		book.NoteShared(ledger.Shared{Bridge: want.GatewayLink(), Gateway: gateway})
	}
	return addAddress(bridge, gateway, false, false)
}

// ClaimSubnets makes sure that no other link has the subnets of a bridge that is about to get its gateways, since
// that link would get the replies. An empty bridge of Cleat's, which a renamed network leaves behind, is deleted. Any
// other such link is an error.
func ClaimSubnets(want ledger.Bridge) error {
	// Listing addresses makes the kernel walk every link, so it is skipped if the subnets are
	// already routed to this bridge.
	if !slices.ContainsFunc(want.Gateways, func(gateway netip.Prefix) bool {
		route := Toward(gateway.Addr().Next())
		return route == nil || route.Attrs().Name != want.GatewayLink()
	}) {
		return nil
	}
	all, err := allAddresses()
	for _, address := range all {
		subnet := kernel.Prefix(address.IPNet).Masked()
		wanted := slices.ContainsFunc(want.Gateways, func(gateway netip.Prefix) bool { return gateway.Masked() == subnet })
		if address.Label == want.GatewayLink() || !wanted {
			continue
		}
		other, _ := netlink.LinkByIndex(address.LinkIndex)
		if other == nil || other.Attrs().Name == want.GatewayLink() {
			continue
		}
		ports, err := portsOf(other)
		inUse := slices.ContainsFunc(ports, func(port netlink.Link) bool { return !peerIsGone(port) })
		if err != nil || !IsOwn(other) || other.Type() != "bridge" || inUse {
			return fmt.Errorf("%s is in use on the link %s, so replies may not reach %s; use another subnet",
				subnet, other.Attrs().Name, want.Name)
		}
		if err := Delete(Identify(other)); err != nil {
			return err
		}
	}
	return err
}

// RefuseForeignOverlap fails if a foreign link, other than the one named by except, has an address
// whose subnet overlaps subnet.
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

// GatewayInUse reports whether others may depend on a gateway address that Cleat put on a foreign bridge. They may if a
// foreign port has been added since, or if the host has a neighbour in that subnet behind an older port.
func GatewayInUse(name string, gateway netip.Prefix, book *ledger.Ledger) bool {
	bridge, err := byName(name)
	if bridge == nil {
		return err != nil
	}
	if later, err := laterPorts(bridge, book); err != nil || len(later) > 0 {
		return true
	}
	list := func(index, family int) ([]netlink.Neigh, error) {
		return kernel.Dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(index, family) })
	}
	ports, portsErr := portsOf(bridge)
	neighbours, neighboursErr := list(bridge.Attrs().Index, int(kernel.FamilyOf(gateway.Addr())))
	learned, err := list(0, unix.AF_BRIDGE)
	if portsErr != nil || neighboursErr != nil || err != nil {
		return true
	}
	return slices.ContainsFunc(learned, func(entry netlink.Neigh) bool {
		behindForeignPort := slices.ContainsFunc(ports, func(port netlink.Link) bool {
			return port.Attrs().Index == entry.LinkIndex && isForeign(port)
		})
		return behindForeignPort && slices.ContainsFunc(neighbours, func(neighbour netlink.Neigh) bool {
			return gateway.Contains(kernel.Addr(neighbour.IP)) && slices.Equal(neighbour.HardwareAddr, entry.HardwareAddr)
		})
	})
}

// Gateway is an address of a bridge.
type Gateway struct {
	Bridge  string
	Address netip.Prefix
	// ForPods is true if the bridge is known to be the pods' bridge: it is Cleat's own, has Flannel's name, or also has
	// the gateway of one of the node's current subnets.
	ForPods bool
}

// flannelBridge is the default name of the bridge that the flannel plugin uses.
const flannelBridge = "cni0"

// FormerGateways finds bridges' gateway addresses in subnets that are within a cluster's networks but no longer belong to
// this node. Other programs' bridges, such as virbr0, can be in those networks too, so callers must check ForPods.
func FormerGateways(networks, subnets []netip.Prefix) (former []Gateway, _ error) {
	addresses, err := allAddresses()
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, found := range addresses {
		address := kernel.Prefix(found.IPNet)
		if address.Addr() != address.Masked().Addr().Next() || !kernel.Covers(networks, address) ||
			slices.ContainsFunc(subnets, address.Overlaps) {
			continue
		}
		if holder, _ := netlink.LinkByIndex(found.LinkIndex); holder != nil && holder.Type() == "bridge" {
			current := slices.ContainsFunc(addresses, func(other netlink.Addr) bool {
				return other.LinkIndex == found.LinkIndex && slices.Contains(subnets, kernel.Prefix(other.IPNet).Masked())
			})
			forPods := current || IsOwn(holder) || holder.Attrs().Name == flannelBridge
			former = append(former, Gateway{holder.Attrs().Name, address, forPods})
		}
	}
	return former, nil
}

// Serves reports whether a container on the bridge may be using the gateway.
func (c *AddressScan) Serves(gateway Gateway) bool {
	onBridge := func(name string) bool { return c.bridgeOf[name] == gateway.Bridge }
	for addr, links := range c.holders {
		if gateway.Address.Contains(addr) && slices.ContainsFunc(links, onBridge) {
			return true
		}
	}
	return len(c.unknown[gateway.Bridge]) > 0
}

// replacedAddresses is the setting that records the addresses which forceAddress has deleted from
// a link, with their routes.
var replacedAddresses = setting{name: "addresses"}

// replaceAddresses deletes addresses that conflict with a gateway. Those that Cleat did not add are recorded first, so
// that uninstalling can put them back.
func replaceAddresses(link netlink.Link, addresses []netip.Prefix, book *ledger.Ledger) error {
	name := link.Attrs().Name
	remove := func() (err error) {
		for _, address := range addresses {
			if err = RemoveAddress(name, address); err != nil {
				return err
			}
			err = book.ForgetShared(ledger.Shared{Bridge: name, Gateway: address})
		}
		return err
	}
	if IsOwn(link) {
		return remove()
	}
	lock, err := book.LockSettings()
	if err != nil {
		return err
	}
	defer lock.Release()
	have, addressesErr := addressesOf(link)
	before, routesErr := staticRoutesOf(link)
	notes, err := book.AllShared()
	if err := cmp.Or(addressesErr, routesErr, err); err != nil {
		return err
	}
	record, found := replacedAddresses.recorded(link, book)
	if !found {
		record = replacedAddresses.record(link, "", "")
	}
	theirs := false
	for _, address := range have {
		prefix := kernel.Prefix(address.IPNet)
		if slices.Contains(addresses, prefix) && !slices.Contains(notes, ledger.Shared{Bridge: name, Gateway: prefix}) {
			record.Addresses = slices.DeleteFunc(record.Addresses, func(a ledger.Address) bool { return a.Prefix == prefix })
			record.Addresses, theirs = append(record.Addresses, describeAddress(address)), true
		}
	}
	if !theirs {
		return remove()
	}
	// Which routes the kernel deletes with the addresses is known only afterwards, so all are recorded first.
	earlier := record.Routes
	record.Routes = slices.Concat(earlier, before)
	if err := book.SaveSetting(record); err != nil {
		return err
	}
	removeErr := remove()
	after, err := staticRoutesOf(link)
	record.Routes = slices.Concat(earlier, slices.DeleteFunc(before, func(route ledger.Route) bool {
		return slices.ContainsFunc(slices.Concat(earlier, after), func(other ledger.Route) bool {
			return reflect.DeepEqual(route, other)
		})
	}))
	return cmp.Or(removeErr, err, book.SaveSetting(record))
}

// staticRoutesOf lists a link's routes in every table, but not those that come with an address or an advertisement.
func staticRoutesOf(link netlink.Link) (routes []ledger.Route, _ error) {
	all, err := allRoutes()
	tables := map[int]bool{}
	for _, route := range all {
		if route.LinkIndex == link.Attrs().Index && !tables[route.Table] {
			tables[route.Table] = true
			found, tableErr := routesOf(link, route.Table)
			routes, err = append(routes, found...), errors.Join(err, tableErr)
		}
	}
	return slices.DeleteFunc(routes, func(route ledger.Route) bool {
		return route.Protocol == unix.RTPROT_KERNEL || route.Protocol == unix.RTPROT_RA
	}), err
}

func describeAddress(address netlink.Addr) ledger.Address {
	described := ledger.Address{
		Prefix: kernel.Prefix(address.IPNet), Broadcast: kernel.Addr(address.Broadcast), Label: address.Label, Scope: address.Scope,
		Flags: address.Flags & (unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_MANAGETEMPADDR),
	}
	if address.Flags&unix.IFA_F_PERMANENT == 0 {
		described.Expires = time.Now().Add(time.Duration(address.ValidLft) * time.Second).UTC()
	}
	return described
}

// restoreAddresses puts back the addresses that have not expired, and then the routes whose gateways can be reached.
func restoreAddresses(link netlink.Link, record ledger.Setting) (err error) {
	for _, address := range record.Addresses {
		request := &netlink.Addr{
			IPNet: kernel.IPNet(address.Prefix), Label: address.Label, Flags: address.Flags, Scope: address.Scope,
		}
		if request.Broadcast = address.Broadcast.AsSlice(); request.Broadcast == nil && address.Prefix.Addr().Is4() {
			request.Broadcast = net.IPv4zero // Otherwise vishvananda/netlink would compute one.
		}
		if !address.Expires.IsZero() {
			left := int(time.Until(address.Expires).Seconds())
			if request.ValidLft, request.PreferedLft = left, left; left <= 0 {
				continue
			}
		}
		if addErr := netlink.AddrAdd(link, request); addErr != nil && !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, fmt.Errorf("put %s back on %s: %w", address.Prefix, link.Attrs().Name, addErr))
		}
	}
	// The error is dropped: the kernel refuses a route whose address has expired or whose link is down, and would
	// do so on every later try.
	_ = addRoutes(link, record.Routes)
	return err
}
