package link

import (
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Unaddressed reports whether the host is known to have no global address on a link. That holds for a missing link too.
func Unaddressed(name string) bool {
	found, err := byName(name)
	if found == nil {
		return err == nil
	}
	addresses, err := allAddresses()
	return err == nil && !slices.ContainsFunc(addresses, func(address netlink.Addr) bool {
		return address.LinkIndex == found.Attrs().Index && kernel.Addr(address.IP).IsGlobalUnicast()
	})
}

// ExistsInside reports whether a container has, or may have, an interface.
func ExistsInside(ns *kernel.Namespace, ifName string) bool {
	var found netlink.Link
	err := ns.Do(func() (err error) { found, err = byName(ifName); return err })
	return found != nil || err != nil
}
