package enforce

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// DropQueued discards the packets that wait for addresses to answer on a bridge. They
// passed the rules while nobody had the address, and would be its next holder's first.
func DropQueued(bridge string, addresses []netip.Addr) error {
	found, err := netlink.LinkByName(bridge)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil
	} else if err != nil {
		return fmt.Errorf("find the bridge %s: %w", bridge, err)
	}
	for _, addr := range addresses {
		if err := netlink.NeighDel(&netlink.Neigh{LinkIndex: found.Attrs().Index, IP: addr.AsSlice()}); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the neighbour %s of %s: %w", addr, bridge, err)
		}
	}
	return nil
}
