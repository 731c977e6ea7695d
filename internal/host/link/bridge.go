package link

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// EnsureBridge makes the bridge and its gateways, or mends them, for a port with that MTU. Concurrent calls agree.
// book is told of each change to the host that outlives the attachment and bears no mark.
func EnsureBridge(want ledger.Bridge, mtu int, book *ledger.Ledger) (netlink.Link, error) {
	bridge, err := byName(want.Name)
	if err == nil && (bridge == nil || !IsOwn(bridge)) {
		bridge, err = createOrShare(want, mtu, book)
	}
	if err != nil {
		return nil, err
	}
	if IsOwn(bridge) {
		if err := cmp.Or(requireBridge(bridge), prepareOwn(bridge, want)); err != nil {
			return nil, err
		}
	}
	if want.Promisc && bridge.Attrs().RawFlags&unix.IFF_PROMISC == 0 {
		if err := promiscuous.ensure(bridge, "1", book); err != nil {
			return nil, err
		}
	}
	if bridge.Attrs().Flags&net.FlagUp == 0 {
		if err := raised.ensure(bridge, "1", book); err != nil {
			return nil, err
		}
	}
	holder := bridge
	if want.GatewayVLAN != 0 && len(want.Gateways) > 0 {
		if holder, err = ensureVLANGateway(bridge, want, mtu); err != nil {
			return nil, err
		}
	}
	return bridge, ensureGateways(holder, want, book)
}

// createOrShare creates the bridge, or prepares somebody else's. Under the lock, no bridge of Cleat's lacks its mark.
func createOrShare(want ledger.Bridge, mtu int, book *ledger.Ledger) (netlink.Link, error) {
	lock, err := book.LockSettings()
	if err != nil {
		return nil, err
	}
	defer lock.Release()
	bridge, err := byName(want.Name)
	if bridge == nil && err == nil {
		if bridge, err = createBridge(want, mtu); err == nil {
			err = book.ForgetSetting(earlierPorts.record(bridge, "", "")) // It may have been somebody else's before.
		}
	}
	if err != nil || IsOwn(bridge) {
		return bridge, err
	}
	if err := cmp.Or(requireBridge(bridge), refuseUnfiltered(bridge, want.Filtering)); err != nil {
		return nil, err
	}
	return bridge, prepareForeign(bridge, mtu, book)
}

func createBridge(want ledger.Bridge, mtu int) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	// An address that is given stays; any other follows the ports.
	attrs.Name, attrs.MTU, attrs.HardwareAddr = want.Name, mtu, RandomMAC()
	if known, err := net.ParseMAC(want.MAC); err == nil && want.GatewayVLAN == 0 {
		attrs.HardwareAddr = known
	}
	added := &netlink.Bridge{LinkAttrs: attrs}
	err := netlink.LinkAdd(added)
	if err == nil {
		err = mark(added)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("create bridge %s (this needs the kernel module bridge): %w", want.Name, err)
	}
	return need(want.Name)
}

func prepareOwn(bridge netlink.Link, want ledger.Bridge) (err error) {
	if want.Filtering {
		err = ensureFiltering(bridge)
	}
	if !hasLivePort(bridge) {
		prepareQdisc(bridge)
	}
	if bridge.Attrs().Flags&net.FlagUp == 0 {
		// Until its link-local address is tested, the host cannot find its IPv6 neighbours.
		err = cmp.Or(err, ensureIPv6(want.Name, "accept_dad", "0"))
	}
	// Containers must not be able to give the host routes or addresses.
	return cmp.Or(err, ensureIPv6(want.Name, "accept_ra", ignoreRA))
}

func requireBridge(link netlink.Link) error {
	if link.Type() != "bridge" {
		return cni.InvalidConfig.Errorf("bridge: %s is a %s, not a bridge; choose another name", link.Attrs().Name, link.Type())
	}
	return nil
}

// BridgeAvailable returns the refusal that EnsureBridge would, and changes nothing.
// A bridge that has one of the gateways is taken to be the network's.
func BridgeAvailable(want ledger.Bridge) error {
	bridge, err := byName(want.Name)
	if bridge == nil {
		return err
	}
	if err := cmp.Or(requireBridge(bridge), refuseUnfiltered(bridge, want.Filtering)); err != nil {
		return err
	}
	holder, err := byName(want.GatewayLink())
	if holder == nil {
		return err
	}
	have, err := addressesOf(holder)
	for _, gateway := range want.Gateways {
		if slices.Contains(prefixes(have), gateway) {
			return nil
		}
		_, refusal := inTheWay(gateway, want, prefixes(have))
		err = cmp.Or(err, refusal)
	}
	return err
}

// ensureIPv6 sets an IPv6 setting of a link that Cleat made, unless it has no IPv6.
func ensureIPv6(link, setting, value string) error {
	if err := kernel.LinkSysctl("ipv6", link, setting).Ensure(value); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func enableIPv6(link string) error {
	err := kernel.LinkSysctl("ipv6", link, "disable_ipv6").Ensure("0")
	if errors.Is(err, fs.ErrNotExist) {
		return errNoIPv6(link)
	}
	return err
}

func errNoIPv6(link string) error {
	return fmt.Errorf("%s cannot have an IPv6 address: the kernel has IPv6 off, or the MTU is under 1280", link)
}

func ensureGateways(bridge netlink.Link, want ledger.Bridge, book *ledger.Ledger) error {
	have := want.Gateways
	if slices.ContainsFunc(have, func(gateway netip.Prefix) bool { return !surelyHas(bridge, gateway) }) {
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
		if err := enableForwarding(gateway.Addr(), book); err != nil {
			return err
		}
	}
	return nil
}

// inTheWay returns the addresses that must go for gateway to be added, or the refusal to remove them.
func inTheWay(gateway netip.Prefix, want ledger.Bridge, have []netip.Prefix) (doomed []netip.Prefix, _ error) {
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
			doomed = append(doomed, other)
		}
	}
	return doomed, nil
}

func addGateway(bridge netlink.Link, gateway netip.Prefix, want ledger.Bridge, have []netip.Prefix, book *ledger.Ledger) error {
	others, err := inTheWay(gateway, want, have)
	if err == nil && len(others) > 0 {
		err = displace(bridge, others, book)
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

// Isolate cuts a bridge port off from the other isolated ports, or joins it again.
func Isolate(host ledger.HostLink, isolated bool) error {
	port, err := Find(host)
	if port == nil || port.Attrs().MasterIndex == 0 {
		return err
	}
	if err := netlink.LinkSetIsolated(port, isolated); err != nil {
		return fmt.Errorf("isolate port %s: %w", host.Name, err)
	}
	if !isolated {
		return nil
	}
	// An old kernel ignores the flag.
	isolated, err = isIsolated(port)
	if err == nil && !isolated {
		err = cni.UnsupportedField.Errorf("isolating a bridge port needs Linux 4.18")
	}
	return err
}

// isIsolated asks about the one port, where the library would list them all.
func isIsolated(port netlink.Link) (bool, error) {
	attributes, err := linkAttributes(0, nameAttribute(port.Attrs().Name))
	if err != nil {
		return false, fmt.Errorf("read the flags of port %s: %w", port.Attrs().Name, err)
	}
	flag := attributes.At(unix.IFLA_LINKINFO, unix.IFLA_INFO_SLAVE_DATA, unix.IFLA_BRPORT_ISOLATED)
	return len(flag) > 0 && flag[0] != 0, nil
}
