package link

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ConnectVeth joins what EnsureVeth returned to what EnsureBridge did, or to no bridge.
// When it returns, packets pass. It also completes a veth that was connected with Down set.
func ConnectVeth(veth ledger.Veth, port, bridge netlink.Link, ns *kernel.Namespace, ifName string) (err error) {
	if !veth.Down {
		if err := ns.Do(func() error { return configure(veth.Inside, ifName, veth.Routed != nil) }); err != nil {
			return fmt.Errorf("in the container: %w", err)
		}
	}
	if veth.Routed != nil {
		err = connectRouted(port, veth, new(RouteCache))
	} else {
		err = enslave(port, bridge, veth)
	}
	if err == nil && !veth.Down {
		err = finishVeth(veth, port, ns, ifName)
	}
	if err != nil {
		return err
	}
	// Last, or the container hears its own announcement, which the kernel logs as an address conflict.
	return ensureHairpin(port, veth)
}

// finishVeth waits until both ends can be used, and has the container's neighbours know it.
func finishVeth(veth ledger.Veth, port netlink.Link, ns *kernel.Namespace, ifName string) (err error) {
	if _, err := awaitCarrier(veth.Host.Name, settleTimeout); err != nil {
		return err
	}
	if veth.Routed == nil {
		err = awaitBridge(veth.Bridge)
	} else if anyIPv6(veth.Addresses) {
		err = awaitIPv6(port)
	}
	if err != nil {
		return err
	}
	if err := ns.Do(func() error {
		inner, err := awaitUsable(veth.Inside, ifName)
		if err != nil {
			return err
		} else if veth.Routed != nil {
			return pinGateway(inner, veth)
		}
		return announce(inner, veth.Addresses)
	}); err != nil {
		return fmt.Errorf("in the container: %w", err)
	}
	return nil
}

// awaitBridge gives a bridge the second that the kernel may take to see its first
// port. One that takes longer runs STP, whose half minute is the administrator's choice.
func awaitBridge(want ledger.Bridge) error {
	bridge, err := awaitCarrier(want.GatewayLink(), 1500*time.Millisecond)
	switch {
	case bridge == nil:
		return err
	case err == nil && anyIPv6(want.Gateways):
		return awaitIPv6(bridge)
	}
	return nil
}

// EnsureVeth returns the host's end of a veth. A new one is down at both ends.
func EnsureVeth(veth ledger.Veth, ns *kernel.Namespace, ifName string) (netlink.Link, error) {
	if port, err := findByName(veth.Host); port != nil || err != nil {
		return port, err
	}
	attrs, hostErr := Attributes(veth.Host, veth.MTU)
	peerMAC, peerErr := net.ParseMAC(veth.MAC)
	if err := errors.Join(hostErr, peerErr); err != nil {
		return nil, err
	}
	// Two things that each save a wait for the kernel: the peer is born in the
	// container, and the pair with the one queue that it ends up with anyway.
	attrs.NumTxQueues, attrs.NumRxQueues = max(1, veth.Queues), max(1, veth.Queues)
	port := netlink.NewVeth(attrs)
	port.PeerName, port.PeerHardwareAddr, port.PeerNamespace = ifName, peerMAC, netlink.NsFd(ns.FD())
	if err := Create(port); errors.Is(err, unix.EEXIST) && !Exists(veth.Host.Name) {
		return nil, errNameTaken(ifName)
	} else if err != nil {
		return nil, err
	}
	return port, disablePortIPv6(veth.Host.Name)
}

// disablePortIPv6 is for a port, which needs no IPv6 of its own. Each one that has it slows the next ADD.
func disablePortIPv6(port string) error {
	return errors.Join(ensureIPv6(port, "accept_ra", "0"), ensureIPv6(port, "disable_ipv6", "1"))
}

// enslave makes port a port of the bridge, with the VLANs and isolation of veth, and raises it.
func enslave(port, bridge netlink.Link, veth ledger.Veth) error {
	if err := netlink.LinkSetMaster(port, bridge); errors.Is(err, unix.EXFULL) {
		return fmt.Errorf("bridge %s has the 1,023 ports that Linux allows; use a second network", veth.Bridge.Name)
	} else if err != nil {
		return fmt.Errorf("attach %s to bridge %s: %w", veth.Host.Name, veth.Bridge.Name, err)
	}
	if veth.VLANs != nil {
		if err := joinVLANs(port, *veth.VLANs); err != nil {
			return err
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

func ensureHairpin(port netlink.Link, veth ledger.Veth) error {
	if !veth.Hairpin {
		return nil
	}
	if err := netlink.LinkSetHairpin(port, true); err != nil {
		return fmt.Errorf("set hairpin mode on %s: %w", veth.Host.Name, err)
	}
	return nil
}

// Peer returns the host's end of a container's veth, and the larger MTU of the two ends.
func Peer(ns *kernel.Namespace, ifName string) (_ netlink.Link, mtu int, _ error) {
	var inner netlink.Link
	if err := ns.Do(func() (err error) { inner, err = requireLink(ifName); return err }); err != nil {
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

// DeleteVeth removes all that EnsureVeth and ConnectVeth made for one container.
func DeleteVeth(veth ledger.Veth) error {
	err := Delete(veth.Host)
	for _, address := range veth.Addresses {
		if veth.Routed != nil && err == nil {
			err = removeProxyEntry(address.Addr())
		}
	}
	return err
}
