package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

var loopback = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo", Index: 1}}

// SetLoopback sets a container's lo up or down.
func SetLoopback(ns *kernel.Namespace, up bool) error {
	set := netlink.LinkSetDown
	if up {
		set = netlink.LinkSetUp
	}
	if err := ns.Do(func() error { return set(loopback) }); err != nil {
		return fmt.Errorf("set the container's lo up or down: %w", err)
	}
	return nil
}

// LoopbackAddresses returns the first address of each family on a container's lo, which must be up.
func LoopbackAddresses(ns *kernel.Namespace) (first []netip.Prefix, err error) {
	err = ns.Do(func() error {
		link, err := requireLink(loopback.Name)
		if err != nil {
			return err
		} else if link.Attrs().Flags&net.FlagUp == 0 {
			return errors.New("the container's lo is down")
		}
		addresses, err := addressesOf(link)
		for _, address := range prefixes(addresses) {
			if !address.Addr().IsLoopback() {
				return fmt.Errorf("the container's lo has %s, which is not a loopback address", address)
			}
			if len(first) == 0 || first[len(first)-1].Addr().Is4() != address.Addr().Is4() {
				first = append(first, address)
			}
		}
		return err
	})
	return first, err
}
