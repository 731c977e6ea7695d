package link

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// DeleteIdleBridge deletes a bridge of Cleat's that has no port. The caller must keep ADDs away from it meanwhile.
func DeleteIdleBridge(name string) error {
	bridge, err := byName(name)
	if bridge == nil || bridge.Type() != "bridge" || !IsOwn(bridge) {
		return err
	}
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("list the ports of %s: %w", name, err)
	}
	if slices.ContainsFunc(links, func(port netlink.Link) bool { return port.Attrs().MasterIndex == bridge.Attrs().Index }) {
		return nil
	}
	return Delete(Identify(bridge))
}
