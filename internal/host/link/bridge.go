package link

import (
	"cmp"
	"errors"
	"fmt"
	"net"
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
		if err := adminUp.ensure(bridge, "1", book); err != nil {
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
	return requireLink(want.Name)
}

func prepareOwn(bridge netlink.Link, want ledger.Bridge) (err error) {
	if want.Filtering {
		err = ensureFiltering(bridge)
	}
	if !hasActivePort(bridge) {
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
		_, refusal := conflictingAddresses(gateway, want, prefixes(have))
		err = cmp.Or(err, refusal)
	}
	return err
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

// DeleteIdleBridge deletes a bridge of Cleat's that has no port. The caller must keep ADDs away from it meanwhile.
func DeleteIdleBridge(name string) error {
	bridge, err := byName(name)
	if bridge == nil || bridge.Type() != "bridge" || !IsOwn(bridge) {
		return err
	}
	if ports, err := portsOf(bridge); err != nil || len(ports) > 0 {
		return err
	}
	return Delete(Identify(bridge))
}

func portsOf(bridge netlink.Link) ([]netlink.Link, error) {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the ports of %s: %w", bridge.Attrs().Name, err)
	}
	return slices.DeleteFunc(links, func(port netlink.Link) bool { return port.Attrs().MasterIndex != bridge.Attrs().Index }), nil
}

// hasActivePort goes by the carrier. A new bridge has that too, but in an unknown state.
func hasActivePort(bridge netlink.Link) bool {
	return bridge.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 && bridge.Attrs().OperState != netlink.OperUnknown
}

func foreignPortsOf(links []netlink.Link, bridge string) (names []string) {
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
	return err != nil || len(foreignPortsOf(links, bridge)) > 0
}

// BridgeMAC returns the address that a bridge has now. One that is not Cleat's may follow its ports.
func BridgeMAC(bridge netlink.Link) (_ string, err error) {
	if !IsOwn(bridge) {
		if bridge, err = requireLink(bridge.Attrs().Name); err != nil {
			return "", err
		}
	}
	return macOf(bridge), nil
}

// RequireBridge refuses a name that is not that of a bridge in the container, where it runs.
func RequireBridge(name string) error {
	bridge, err := byName(name)
	if bridge == nil {
		return cmp.Or(err, cni.InvalidConfig.Errorf("bridge: the container has no link %s; have an earlier plugin make it", name))
	}
	return requireBridge(bridge)
}
