package link

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/kernel"
)

// Gateway is an address of a bridge.
type Gateway struct {
	Bridge  string
	Address netip.Prefix
}

// FormerGateways finds those of subnets that are in a cluster's networks, and are no longer this node's.
func FormerGateways(networks, subnets []netip.Prefix) (former []Gateway, _ error) {
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, found := range addresses {
		address := kernel.Prefix(found.IPNet)
		if address.Addr() != address.Masked().Addr().Next() || !kernel.Covers(networks, address) || slices.ContainsFunc(subnets, address.Overlaps) {
			continue
		}
		if holder, _ := netlink.LinkByIndex(found.LinkIndex); holder != nil && holder.Type() == "bridge" {
			former = append(former, Gateway{holder.Attrs().Name, address})
		}
	}
	return former, nil
}

// Serves reports whether a container on the bridge may be using the gateway.
func (c *Census) Serves(gateway Gateway) bool {
	for addr, links := range c.holders {
		if gateway.Address.Contains(addr) && slices.ContainsFunc(links, func(name string) bool { return c.bridgeOf[name] == gateway.Bridge }) {
			return true
		}
	}
	return c.strangers[gateway.Bridge] != ""
}
