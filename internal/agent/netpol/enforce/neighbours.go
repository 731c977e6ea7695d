package enforce

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// DropQueued discards the packets that are queued on a bridge until these addresses answer ARP or ND.
// They passed the rules while nobody had the address, and would reach its next holder.
func DropQueued(bridge string, addresses []netip.Addr) error {
	found, err := netlink.LinkByName(bridge)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil
	} else if err != nil {
		return fmt.Errorf("find the bridge %s: %w", bridge, err)
	}
	for _, addr := range addresses {
		err := netlink.NeighDel(&netlink.Neigh{LinkIndex: found.Attrs().Index, IP: addr.AsSlice()})
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the neighbour %s of %s: %w", addr, bridge, err)
		}
	}
	return nil
}
