package netavark

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
)

// podmanNetworks is where Podman keeps root's networks. The driver reads them there, because Podman does not tell a
// driver about other networks.
const podmanNetworks = "/etc/containers/networks"

// create validates a new network and fills in its defaults. It changes nothing on the host, because Podman does not
// call the driver when it removes a network.
func create(input []byte) (cni.Object, error) {
	var n network
	var all cni.Object // It keeps the fields that this release does not know.
	if err := cmp.Or(decode(input, &n), decode(input, &all)); err != nil {
		return nil, err
	}
	if err := n.complete(otherNetworks(n.Name)); err != nil {
		return nil, err
	}
	c, err := n.translate()
	if err := cmp.Or(err, plugin.ValidateNative(cni.JSON(c))); err != nil {
		return nil, err
	}
	all.Set("network_interface", c.Bridge)
	all.Set("subnets", n.Subnets)
	all.Set("ipv6_enabled", n.IPv6)
	all.Set("ipam_options", map[string]string{"driver": "host-local"})
	// netavark starts its name server only for its own drivers.
	all.Set("dns_enabled", false)
	return all, nil
}

// complete gives the network its subnets and gateways, as Podman does for its own bridge networks.
func (n *network) complete(others []network) error {
	used, err := hostSubnets()
	if err != nil {
		return err
	}
	for _, other := range others {
		if n.Interface != "" && n.Interface == other.Interface {
			return fmt.Errorf("--interface-name %s is that of network %s; choose another", n.Interface, other.Name)
		}
		for _, theirs := range other.Subnets {
			if i := slices.IndexFunc(n.Subnets, func(own subnet) bool { return own.Subnet.Overlaps(theirs.Subnet) }); i >= 0 {
				return fmt.Errorf("--subnet %s overlaps %s of network %s; choose another",
					n.Subnets[i].Subnet, theirs.Subnet, other.Name)
			}
			used = append(used, theirs.Subnet)
		}
	}
	// A subnet that overlaps one of the host's links would cut the host off from its neighbours on that link.
	for _, own := range n.Subnets {
		if err := link.RefuseForeignOverlap(own.Subnet, n.Interface); err != nil {
			return fmt.Errorf("--subnet: %w", err)
		}
	}
	has := func(family kernel.Family) bool {
		return slices.ContainsFunc(n.Subnets, func(s subnet) bool { return kernel.FamilyOf(s.Subnet.Addr()) == family })
	}
	for _, family := range kernel.Families {
		if has(family) || !n.IPv6 && len(n.Subnets) > 0 {
			continue
		}
		free, err := n.freeSubnet(family, used)
		if err != nil {
			return err
		}
		n.Subnets = append(n.Subnets, subnet{Subnet: free})
	}
	for i := range n.Subnets {
		s := &n.Subnets[i]
		if s.Subnet = s.Subnet.Masked(); ipam.IsPointToPoint(s.Subnet) {
			// Podman allocates the addresses itself, and never uses the first address of a subnet.
			return fmt.Errorf("--subnet %s is too small for Podman to allocate from; use /%d or larger",
				s.Subnet, s.Subnet.Bits()-1)
		}
		s.Gateway = cmp.Or(s.Gateway, s.Subnet.Addr().Next())
		if s.Gateway.IsValid() && !s.Subnet.Contains(s.Gateway) {
			return fmt.Errorf("--gateway %s is not in the subnet %s", s.Gateway, s.Subnet)
		}
	}
	n.IPv6 = has(kernel.IPv6)
	return nil
}

// freeSubnet returns a subnet that overlaps none of used. The search starts at a position that is derived from the
// network's ID. So two networks seldom collide, even if Podman keeps them in a directory that the driver does not read.
func (n network) freeSubnet(family kernel.Family, used []netip.Prefix) (netip.Prefix, error) {
	const blocks = 3 << 8 // This counts the /24s from 10.89 to 10.91, where Podman's own pools begin.
	seed := n.seed()
	for i := range blocks {
		block := (int(binary.BigEndian.Uint16(seed[:])) + i) % blocks
		candidate := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(89 + block>>8), byte(block)}), 24)
		if family == kernel.IPv6 {
			bytes := [16]byte{0xfd, seed[2], seed[3], seed[4], seed[5], seed[6], byte(block >> 8), byte(block)}
			candidate = netip.PrefixFrom(netip.AddrFrom16(bytes), 64)
		}
		if !slices.ContainsFunc(used, candidate.Overlaps) {
			return candidate, nil
		}
	}
	return netip.Prefix{}, fmt.Errorf("the host's routes and Podman's networks leave no %s subnet free in %s; give one with --subnet",
		family, kernel.Pick(family, "10.89.0.0 to 10.91.255.255", "fd00::/8"))
}

// hostSubnets returns the subnets that the host has a route to. It leaves out very wide routes, such as the two halves
// into which VPNs split the default route.
func hostSubnets() (subnets []netip.Prefix, _ error) {
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the host's routes: %w", err)
	}
	for _, route := range routes {
		if route.Dst != nil && kernel.Prefix(route.Dst).Bits() >= 8 {
			subnets = append(subnets, kernel.Prefix(route.Dst))
		}
	}
	return subnets, nil
}

// otherNetworks returns Podman's networks, except the one named own. It skips files that it cannot read, as Podman
// does.
func otherNetworks(own string) []network {
	// The default network has no file.
	others := []network{{Name: "podman", Interface: "podman0", Subnets: []subnet{{Subnet: netip.MustParsePrefix("10.88.0.0/16")}}}}
	paths, _ := filepath.Glob(filepath.Join(podmanNetworks, "*.json"))
	for _, path := range paths {
		var other network
		if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &other) == nil && other.Name != own {
			others = append(slices.DeleteFunc(others, func(known network) bool { return known.Name == other.Name }), other)
		}
	}
	return others
}
