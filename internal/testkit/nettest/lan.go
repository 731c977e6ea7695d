package nettest

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
)

// LAN is a switch with hosts on it. Its own namespace is their default gateway,
// and has no route to containers, so it answers only what was masqueraded.
type LAN struct {
	*Host
	joined int
}

// The gateway's addresses.
const (
	LANV4 = "192.0.2.254"
	LANV6 = "2001:db8::fe"
)

// NewLAN makes a LAN with no hosts.
func NewLAN(t TB) *LAN {
	t.Helper()
	l := &LAN{Host: NewHost(t, "")}
	l.Must(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.HardwareAddr = "lan", net.HardwareAddr{2, 0, 0, 0, 0, 0xfe}
		return errors.Join(skipDAD("default"), netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}),
			configureLink("lan", LANV4, LANV6))
	})
	return l
}

// Join boots a host that runs the plugins in binDir. The first has the addresses 192.0.2.1 and 2001:db8::1.
func (l *LAN) Join(binDir string) *Node {
	l.t.Helper()
	l.joined++
	n := &Node{
		Host: NewHost(l.t, binDir), T: l.t, LAN: l, Port: fmt.Sprint("port", l.joined),
		V4: fmt.Sprint("192.0.2.", l.joined), V6: fmt.Sprint("2001:db8::", l.joined),
	}
	n.Plug()
	return n
}

// Plug gives a node on a LAN a new eth0, as it needs after Reboot or after that link was deleted.
func (n *Node) Plug() {
	n.t.Helper()
	n.LAN.Must(func() error {
		if old, err := netlink.LinkByName(n.Port); err == nil {
			_ = netlink.LinkDel(old) // After a reboot the kernel may be removing it already.
		}
		bridge, err := netlink.LinkByName("lan")
		if err != nil {
			return fmt.Errorf("look up the LAN's bridge: %w", err)
		}
		port, err := addVeth(n.Port, n.Namespace)
		if err != nil {
			return err
		}
		return errors.Join(netlink.LinkSetMaster(port, bridge), netlink.LinkSetUp(port))
	})
	n.Must(func() error { return configureLink("eth0", n.V4, n.V6, LANV4, LANV6) })
	n.await("the link to the LAN", func() bool {
		link, err := netlink.LinkByName("eth0")
		return err == nil && link.Attrs().OperState == netlink.OperUp
	})
}
