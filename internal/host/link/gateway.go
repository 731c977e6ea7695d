package link

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Gateway is an address of a bridge.
type Gateway struct {
	Bridge  string
	Address netip.Prefix
	// ForPods says that the bridge is known to be the pods': it is Cleat's own, has
	// Flannel's name, or has the gateway of one of the node's subnets too.
	ForPods bool
}

// flannelBridge is that of the flannel plugin's delegate, unless it names another.
const flannelBridge = "cni0"

// FormerGateways finds those of subnets that are in a cluster's networks, and are no longer this node's.
// Other programs' bridges, such as virbr0, can lie in those networks too.
func FormerGateways(networks, subnets []netip.Prefix) (former []Gateway, _ error) {
	addresses, err := allAddresses()
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, found := range addresses {
		address := kernel.Prefix(found.IPNet)
		if address.Addr() != address.Masked().Addr().Next() || !kernel.Covers(networks, address) || slices.ContainsFunc(subnets, address.Overlaps) {
			continue
		}
		if holder, _ := netlink.LinkByIndex(found.LinkIndex); holder != nil && holder.Type() == "bridge" {
			current := slices.ContainsFunc(addresses, func(other netlink.Addr) bool {
				return other.LinkIndex == found.LinkIndex && slices.Contains(subnets, kernel.Prefix(other.IPNet).Masked())
			})
			former = append(former, Gateway{holder.Attrs().Name, address, current || IsOwn(holder) || holder.Attrs().Name == flannelBridge})
		}
	}
	return former, nil
}

// Serves reports whether a container on the bridge may be using the gateway.
func (c *AddressScan) Serves(gateway Gateway) bool {
	for addr, links := range c.holders {
		if gateway.Address.Contains(addr) && slices.ContainsFunc(links, func(name string) bool { return c.bridgeOf[name] == gateway.Bridge }) {
			return true
		}
	}
	return len(c.unknown[gateway.Bridge]) > 0
}
