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

// ConnectVeth attaches a port from EnsureVeth to a bridge from EnsureBridge, or routes to it if the veth is routed. When
// it returns, packets pass. It also finishes setting up a veth that was connected with Down set.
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
	// Hairpin mode comes last. Otherwise the container would hear its own announcement, which the kernel
	// logs as an address conflict.
	return ensureHairpin(port, veth)
}

// finishVeth waits until both ends can be used, and announces the container to its neighbours.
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

// awaitBridge waits for the second that the kernel may take to notice a bridge's first port. A bridge that takes longer
// is running STP. That delay of half a minute is the administrator's choice, so it is not an error.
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

// EnsureVeth creates the veth unless it exists, and returns its host end. A new veth is down at both ends.
func EnsureVeth(veth ledger.Veth, ns *kernel.Namespace, ifName string) (netlink.Link, error) {
	if port, err := findByName(veth.Host); port != nil || err != nil {
		return port, err
	}
	attrs, hostErr := Attributes(veth.Host, veth.MTU)
	peerMAC, peerErr := net.ParseMAC(veth.MAC)
	if err := errors.Join(hostErr, peerErr); err != nil {
		return nil, err
	}
	// Two things each save a wait for the kernel: the peer is created directly in the container, and the pair is created
	// with its final number of queues.
	attrs.NumTxQueues, attrs.NumRxQueues = max(1, veth.Queues), max(1, veth.Queues)
	port := netlink.NewVeth(attrs)
	port.PeerName, port.PeerHardwareAddr, port.PeerNamespace = ifName, peerMAC, netlink.NsFd(ns.FD())
	if err := Create(port, veth.Addresses...); errors.Is(err, unix.EEXIST) && !Exists(veth.Host.Name) {
		return nil, errNameTaken(ifName)
	} else if err != nil {
		return nil, err
	}
	return port, disablePortIPv6(veth.Host.Name)
}

// disablePortIPv6 turns IPv6 off on a port, which needs none of its own. Each link that has IPv6
// makes the next ADD slower.
func disablePortIPv6(port string) error {
	return errors.Join(ensureIPv6(port, "accept_ra", "0"), ensureIPv6(port, "disable_ipv6", "1"))
}

// enslave attaches port to the bridge with the VLANs and the isolation of veth, and sets it up.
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
		return fmt.Errorf("set %s up: %w", veth.Host.Name, err)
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
	if inner.Type() != "veth" || outer == nil || outer.Attrs().ParentIndex != inner.Attrs().Index ||
		outer.Attrs().NetNsID != int(id) {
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
