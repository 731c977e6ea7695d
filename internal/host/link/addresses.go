package link

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// AddressesByLink returns the host's addresses by the names of their links.
func AddressesByLink() (map[string][]netip.Prefix, error) {
	links, linksErr := kernel.Dump(netlink.LinkList)
	addresses, err := allAddresses()
	if err := errors.Join(linksErr, err); err != nil {
		return nil, fmt.Errorf("list links and addresses: %w", err)
	}
	names, byLink := map[int]string{}, map[string][]netip.Prefix{}
	for _, found := range links {
		names[found.Attrs().Index] = found.Attrs().Name
	}
	for _, address := range addresses {
		byLink[names[address.LinkIndex]] = append(byLink[names[address.LinkIndex]], kernel.Prefix(address.IPNet))
	}
	return byLink, nil
}
