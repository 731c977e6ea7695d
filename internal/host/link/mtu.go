package link

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

const (
	minIPv6MTU  = 1280
	ethernetMTU = 1500
	maxMTU      = 65535
)

// DefaultMTU returns the MTU for a new port of a bridge with these gateways. That is the bridge's MTU if somebody has
// chosen one, and otherwise the uplink's.
func DefaultMTU(name string, gateways []netip.Prefix, book *ledger.Ledger) (int, error) {
	bridge, err := byName(name)
	switch {
	case err != nil:
		return 0, err
	case bridge != nil && !IsOwn(bridge):
		return foreignMTU(bridge, book)
	// A bridge returns to 1500 when its last port leaves, so on an empty bridge that value is not a choice.
	case bridge != nil && (bridge.Attrs().MTU != ethernetMTU || hasActivePort(bridge)):
		return bridge.Attrs().MTU, nil
	}
	var mtus []int
	for _, gateway := range gateways {
		if mtu := uplinkMTU(kernel.FamilyOf(gateway.Addr())); mtu != 0 {
			mtus = append(mtus, mtu)
		}
	}
	if len(mtus) == 0 {
		mtus = append(mtus, cmp.Or(uplinkMTU(kernel.IPv4), uplinkMTU(kernel.IPv6), ethernetMTU))
	}
	if anyIPv6(gateways) {
		return max(slices.Min(mtus), minIPv6MTU), nil
	}
	return slices.Min(mtus), nil
}

// ForeignBridgeMTU returns the MTU that a new port needs to match a bridge that Cleat did not make, or 0 if it needs none.
// A bridge silently drops the frames that are too large for a port. The result is large enough for IPv6.
func ForeignBridgeMTU(name string, book *ledger.Ledger) (int, error) {
	bridge, err := byName(name)
	if bridge == nil || bridge.Type() != "bridge" || IsOwn(bridge) {
		return 0, err
	}
	mtu, err := foreignMTU(bridge, book)
	if err != nil || mtu == ethernetMTU {
		return 0, err
	}
	return max(mtu, minIPv6MTU), nil
}

// foreignMTU returns a foreign bridge's MTU. It takes the lock and reads the ledger, so that it never returns the
// temporary value that pinMTU sets.
func foreignMTU(bridge netlink.Link, book *ledger.Ledger) (int, error) {
	lock, err := book.LockSettings()
	if err != nil {
		return 0, err
	}
	defer lock.Release()
	now, err := linkMTU.get(bridge)
	if err != nil {
		return 0, fmt.Errorf("read the MTU of %s: %w", bridge.Attrs().Name, err)
	}
	return strconv.Atoi(linkMTU.original(bridge, now, book))
}

// uplinkMTU returns the MTU of the host's default route in a family, or 0 if there is none. It asks the kernel to look up
// a route, since a VPN's default route may be in a table that comes before main.
func uplinkMTU(family kernel.Family) int {
	// Nobody has a reason to give these global addresses a route of their own. Nothing is sent to them.
	routes, _ := netlink.RouteGet(net.ParseIP(kernel.Pick(family, "192.88.99.1", "2000::1")))
	if len(routes) == 0 {
		return 0
	}
	uplink, _ := netlink.LinkByIndex(routes[0].LinkIndex)
	if uplink == nil || uplink.Attrs().Flags&net.FlagLoopback != 0 {
		return 0
	}
	return min(uplink.Attrs().MTU, cmp.Or(routes[0].MTU, maxMTU), maxMTU)
}
