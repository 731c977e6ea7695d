package link

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// MakeVeth joins a container to what EnsureBridge returned. When it returns, packets pass.
func MakeVeth(veth ledger.Veth, bridge netlink.Link, ns *kernel.Namespace, ifName string) error {
	attrs, hostErr := Attributes(veth.Host, veth.MTU)
	peerMAC, peerErr := net.ParseMAC(veth.MAC)
	if err := errors.Join(hostErr, peerErr); err != nil {
		return err
	}
	// Two things that each save a wait for the kernel: the peer is born in the
	// container, and the pair with the one queue that it ends up with anyway.
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1
	port := netlink.NewVeth(attrs)
	port.PeerName, port.PeerHardwareAddr, port.PeerNamespace = ifName, peerMAC, netlink.NsFd(ns.FD())
	if err := Create(port); errors.Is(err, unix.EEXIST) && !Exists(veth.Host.Name) {
		return fmt.Errorf("the container already has an interface %s, which is not this attachment's; use another CNI_IFNAME", ifName)
	} else if err != nil {
		return err
	}
	// A port needs no IPv6 of its own, and each one that has it slows the next ADD.
	if err := errors.Join(ensureIPv6(veth.Host.Name, "accept_ra", "0"), ensureIPv6(veth.Host.Name, "disable_ipv6", "1")); err != nil {
		return err
	}
	if !veth.Down {
		if err := ns.Do(func() error { return configure(veth, ifName) }); err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
	}
	if err := enslave(port, bridge, veth); err != nil || veth.Down {
		return err
	}
	for _, name := range []string{veth.Host.Name, veth.Bridge.Name} {
		if _, err := awaitCarrier(name); err != nil {
			return err
		}
	}
	if anyIPv6(veth.Bridge.Gateways) {
		if err := awaitIPv6(bridge); err != nil {
			return err
		}
	}
	if err := ns.Do(func() error { return finish(veth, ifName) }); err != nil {
		return fmt.Errorf("in the container: %w", err)
	}
	return nil
}

// enslave makes port a port of the bridge, as veth describes it, and raises it.
func enslave(port, bridge netlink.Link, veth ledger.Veth) error {
	if err := netlink.LinkSetMaster(port, bridge); errors.Is(err, unix.EXFULL) {
		return fmt.Errorf("bridge %s has the 1,023 ports that Linux allows; use a second network", veth.Bridge.Name)
	} else if err != nil {
		return fmt.Errorf("attach %s to bridge %s: %w", veth.Host.Name, veth.Bridge.Name, err)
	}
	if veth.Hairpin {
		if err := netlink.LinkSetHairpin(port, true); err != nil {
			return fmt.Errorf("set hairpin mode on %s: %w", veth.Host.Name, err)
		}
	}
	if veth.Isolated {
		if err := Isolate(veth.Host, true); err != nil {
			return err
		}
	}
	if err := netlink.LinkSetUp(port); err != nil {
		return fmt.Errorf("raise %s: %w", veth.Host.Name, err)
	}
	return nil
}

// configure gives the container's end its addresses and routes.
func configure(veth ledger.Veth, ifName string) error {
	link, err := need(ifName)
	if err != nil {
		return err
	}
	if veth.DAD {
		// The enhanced form knows its own probe when hairpin mode reflects it.
		err = errors.Join(ensureIPv6(ifName, "enhanced_dad", "1"), ensureIPv6(ifName, "accept_dad", "1"))
	} else if len(veth.Addresses) > 0 {
		err = ensureIPv6(ifName, "accept_dad", "0")
	}
	if anyIPv6(veth.Addresses) {
		err = errors.Join(err, enableIPv6(ifName), ensureIPv6("lo", "disable_ipv6", "0"), ensureIPv6(ifName, "keep_addr_on_down", "1"))
	}
	if err != nil {
		return err
	}
	for _, address := range veth.Addresses {
		if err := addAddress(link, address, veth.DAD); err != nil {
			return err
		}
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("raise %s: %w", ifName, err)
	}
	for _, route := range veth.Routes {
		if err := addRoute(link, route); err != nil {
			return err
		}
	}
	return nil
}

// finish waits for the container's end, and tells the neighbours, who may
// remember the last holder of its addresses.
func finish(veth ledger.Veth, ifName string) error {
	link, err := awaitCarrier(ifName)
	if err != nil || len(veth.Addresses) == 0 {
		return err
	}
	if anyIPv6(veth.Addresses) {
		if err := errors.Join(awaitIPv6(link), ensureIPv6(ifName, "ndisc_notify", "1")); err != nil {
			return err
		}
	}
	// The kernel announces a link's addresses when its MAC address is set, even to the same.
	if err := errors.Join(kernel.LinkSysctl("ipv4", ifName, "arp_notify").Set("1"), netlink.LinkSetHardwareAddr(link, link.Attrs().HardwareAddr)); err != nil {
		return fmt.Errorf("announce %s: %w", ifName, err)
	}
	return nil
}

// Peer returns the host's end of a container's veth, and the larger MTU of the two ends.
func Peer(ns *kernel.Namespace, ifName string) (_ netlink.Link, mtu int, _ error) {
	var inner netlink.Link
	if err := ns.Do(func() (err error) { inner, err = need(ifName); return err }); err != nil {
		return nil, 0, fmt.Errorf("in the container: %w", err)
	}
	// Indexes mean nothing across namespaces, so the host's link must point back.
	outer, _ := netlink.LinkByIndex(inner.Attrs().ParentIndex)
	id, err := ns.ID()
	if err != nil {
		return nil, 0, err
	}
	if inner.Type() != "veth" || outer == nil || outer.Attrs().ParentIndex != inner.Attrs().Index || outer.Attrs().NetNsID != int(id) {
		return nil, 0, cni.InvalidConfig.Errorf("%s is not a veth with its other end on the host; put this plugin after bridge or ptp", ifName)
	}
	return outer, max(outer.Attrs().MTU, inner.Attrs().MTU), nil
}

// BridgeMAC returns the address that a bridge has now. One that is not Cleat's may follow its ports.
func BridgeMAC(bridge netlink.Link) (_ string, err error) {
	if !IsOwn(bridge) {
		if bridge, err = need(bridge.Attrs().Name); err != nil {
			return "", err
		}
	}
	return Identify(bridge).MAC, nil
}
