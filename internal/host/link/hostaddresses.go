package link

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// HostAddresses returns the addresses of each of the host's links, by the link's name.
func HostAddresses() (map[string][]netip.Addr, error) {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the host's links: %w", err)
	}
	addresses, err := allAddresses()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	byIndex, byName := map[int][]netip.Addr{}, make(map[string][]netip.Addr, len(links))
	for _, address := range addresses {
		byIndex[address.LinkIndex] = append(byIndex[address.LinkIndex], kernel.Addr(address.IP))
	}
	for _, link := range links {
		byName[link.Attrs().Name] = byIndex[link.Attrs().Index]
	}
	return byName, nil
}
