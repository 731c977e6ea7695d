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

// EnsureBridge makes or repairs a bridge and its gateway addresses, for a new port with the given MTU. Concurrent calls
// are safe. Each change to the host that outlives the attachment and has no mark is recorded in book.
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

// createOrShare creates the bridge, or prepares a foreign bridge of that name for Cleat's ports. It holds the lock, so it
// never sees a bridge of Cleat's that has yet to be marked.
func createOrShare(want ledger.Bridge, mtu int, book *ledger.Ledger) (netlink.Link, error) {
	lock, err := book.LockSettings()
	if err != nil {
		return nil, err
	}
	defer lock.Release()
	bridge, err := byName(want.Name)
	if bridge == nil && err == nil {
		if bridge, err = createBridge(want, mtu); err == nil {
			err = book.ForgetSetting(earlierPorts.record(bridge, "", "")) // A foreign bridge may have had this name before.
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
	// A bridge keeps a MAC address that was set explicitly. Otherwise its address changes as ports come and go.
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
		// The host cannot find its IPv6 neighbours until duplicate address detection has passed the link-local address.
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

// BridgeAvailable returns the error with which EnsureBridge would refuse the bridge, and changes nothing. A bridge that
// already has one of the gateway addresses is assumed to belong to the network.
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

// Isolate sets or clears a bridge port's isolation, which blocks traffic to and from other isolated ports.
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

// isIsolated asks the kernel about this one port, whereas vishvananda/netlink would list all ports.
func isIsolated(port netlink.Link) (bool, error) {
	attributes, err := linkAttributes(0, nameAttribute(port.Attrs().Name))
	if err != nil {
		return false, fmt.Errorf("read the flags of port %s: %w", port.Attrs().Name, err)
	}
	flag := attributes.At(unix.IFLA_LINKINFO, unix.IFLA_INFO_SLAVE_DATA, unix.IFLA_BRPORT_ISOLATED)
	return len(flag) > 0 && flag[0] != 0, nil
}

// DeleteIdleBridge deletes a bridge of Cleat's if it has no port. The caller must make sure that no ADD
// uses the bridge meanwhile.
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

// hasActivePort reports whether a bridge has a port that is up, going by its carrier. A new bridge has a carrier too, but
// its operational state is unknown.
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

// BridgeMAC returns a bridge's current MAC address. A foreign bridge's may have changed with its
// ports, so it is read again.
func BridgeMAC(bridge netlink.Link) (_ string, err error) {
	if !IsOwn(bridge) {
		if bridge, err = requireLink(bridge.Attrs().Name); err != nil {
			return "", err
		}
	}
	return macOf(bridge), nil
}

// RequireBridge returns an error unless the named link is a bridge. It must run in the container's namespace.
func RequireBridge(name string) error {
	bridge, err := byName(name)
	if bridge == nil {
		return cmp.Or(err, cni.InvalidConfig.Errorf("bridge: the container has no link %s; have an earlier plugin make it", name))
	}
	return requireBridge(bridge)
}
