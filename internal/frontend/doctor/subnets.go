package doctor

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// subnet describes a subnet that the host routes to containers, or will route after the first ADD.
type subnet struct {
	network string
	// bridge is empty where each container has a route of its own.
	bridge string
}

func (d *doctor) containerSubnets() map[netip.Prefix]subnet {
	subnets := map[netip.Prefix]subnet{}
	for _, network := range d.setup.Networks {
		for _, review := range network.Reviews {
			for _, set := range review.Sets {
				for _, one := range set {
					if review.Routes && review.Err == nil {
						subnets[one.Subnet.Masked()] = subnet{network.Name, review.Store.Bridge}
					}
				}
			}
		}
	}
	for _, item := range d.living {
		if veth := item.Record.Veth(); veth != nil && (veth.Routed != nil || len(veth.Bridge.Gateways) > 0) {
			for _, address := range veth.Addresses {
				if !address.IsSingleIP() {
					subnets[address.Masked()] = subnet{item.Network, veth.Bridge.Name}
				}
			}
		}
	}
	return subnets
}

// subnets reports the host's routes that overlap a network's subnet. It compares the routes directly, because a look-up
// cannot show a route that the subnet hides.
func (d *doctor) subnets() {
	const fix = "if those addresses are in use there, give the network a subnet that the host has no route to"
	var pods []netip.Prefix
	if node, _ := d.engine.Ledger.Node(); node != nil {
		pods = node.Networks
	}
	subnets := d.containerSubnets()
	for _, prefix := range slices.SortedFunc(maps.Keys(subnets), netip.Prefix.Compare) {
		one := subnets[prefix]
		i := slices.IndexFunc(*d.routes.Of(kernel.FamilyOf(prefix.Addr())), func(entry netlink.Route) bool {
			dst := kernel.Prefix(entry.Dst)
			return dst.Bits() > maxDefaultRouteBits && dst.Overlaps(prefix) && !kernel.Covers(pods, dst) &&
				d.foreign(entry, prefix, one)
		})
		if i < 0 {
			continue
		}
		entry := (*d.routes.Of(kernel.FamilyOf(prefix.Addr())))[i]
		if kernel.Prefix(entry.Dst).Bits() < prefix.Bits() {
			d.add(Note, routingTopic, fix,
				"the subnet %s of network %s lies inside the route %s, so the host and its containers cannot reach those addresses there",
				prefix, one.network, d.host.describeRoute(entry))
		} else {
			d.add(Note, routingTopic, fix,
				"the route %s lies inside the subnet %s of network %s, and a container with one of its addresses would be cut off",
				d.host.describeRoute(entry), prefix, one.network)
		}
	}
}

// foreign reports whether a route leads to something other than containers, and has not been reported yet.
func (d *doctor) foreign(entry netlink.Route, prefix netip.Prefix, one subnet) bool {
	name, dst := d.host.name(entry.LinkIndex), kernel.Prefix(entry.Dst)
	switch {
	case entry.Protocol == link.RouteProtocol, d.containerLinks[entry.LinkIndex],
		slices.Contains(d.reportedRoutes, d.host.describeRoute(entry)):
		return false
	case one.bridge == "":
		// Other nodes may have parts of a routed subnet, and a bridge the whole of it.
		return dst.Bits() < prefix.Bits()
	}
	// A container on a routed link may have an address of the bridge's subnet.
	return name != one.bridge && !strings.HasPrefix(name, one.bridge+".") && (!dst.IsSingleIP() || entry.Gw != nil)
}
