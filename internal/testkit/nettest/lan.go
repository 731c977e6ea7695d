package nettest

import (
	"fmt"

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

// NewLAN makes one with no hosts.
func NewLAN(t TB) *LAN {
	t.Helper()
	l := &LAN{Host: NewHost(t, "")}
	l.Sh(`echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
		exec ip -batch - <<-EOF
		link add lan address 02:00:00:00:00:fe type bridge mcast_snooping 0
		addr add %s/24 dev lan
		addr add %s/64 dev lan nodad
		link set lan up
		EOF`, LANV4, LANV6)
	return l
}

// Node is a host on a LAN, which it reaches by its link eth0.
type Node struct {
	*Host
	LAN    *LAN
	V4, V6 string
	// Port is the switch's end of eth0.
	Port string
}

// Join boots a host that runs the plugins in binDir. The first has the addresses 192.0.2.1 and 2001:db8::1.
func (l *LAN) Join(binDir string) *Node {
	l.t.Helper()
	l.joined++
	n := &Node{Host: NewHost(l.t, binDir), LAN: l, V4: fmt.Sprint("192.0.2.", l.joined), V6: fmt.Sprint("2001:db8::", l.joined), Port: fmt.Sprint("port", l.joined)}
	n.Plug()
	return n
}

// Plug gives the node a new eth0, as it needs after Reboot or after that link was deleted.
func (n *Node) Plug() {
	n.t.Helper()
	n.LAN.Sh(`test ! -e /proc/sys/net/ipv4/conf/%[1]s || ip link del %[1]s 2>/dev/null || true
		exec ip link add %[1]s up master lan type veth peer name eth0 netns %s`, n.Port, n.Path())
	n.Sh(`echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
		exec ip -batch - <<-EOF
		addr add %s/24 dev eth0
		addr add %s/64 dev eth0 nodad
		link set eth0 up
		route add default via %s
		route add default via %s
		EOF`, n.V4, n.V6, LANV4, LANV6)
	Eventually(n.t, "the link to the LAN", func() (up bool) {
		_ = n.Do(func() error {
			link, err := netlink.LinkByName("eth0")
			up = err == nil && link.Attrs().OperState == netlink.OperUp
			return err
		})
		return up
	})
}
