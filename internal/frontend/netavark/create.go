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

// podmanNetworks is where Podman keeps root's networks. It does not tell a driver of the others.
const podmanNetworks = "/etc/containers/networks"

// create completes a network and changes nothing, as no call comes when one is removed.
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

// complete gives the network its subnets and gateways, as Podman would a bridge.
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
				return fmt.Errorf("--subnet %s overlaps %s of network %s; choose another", n.Subnets[i].Subnet, theirs.Subnet, other.Name)
			}
			used = append(used, theirs.Subnet)
		}
	}
	// Its route would take the host's neighbours away.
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
			// Podman picks the addresses, and not the first of a subnet.
			return fmt.Errorf("--subnet %s is too small for Podman to allocate from; use /%d or larger", s.Subnet, s.Subnet.Bits()-1)
		}
		s.Gateway = cmp.Or(s.Gateway, s.Subnet.Addr().Next())
		if s.Gateway.IsValid() && !s.Subnet.Contains(s.Gateway) {
			return fmt.Errorf("--gateway %s is not in the subnet %s", s.Gateway, s.Subnet)
		}
	}
	n.IPv6 = has(kernel.IPv6)
	return nil
}

// freeSubnet starts at a place that follows from the network's ID. So two networks
// seldom meet even where Podman keeps them in a directory that is unknown here.
func (n network) freeSubnet(family kernel.Family, used []netip.Prefix) (netip.Prefix, error) {
	const blocks = 3 << 8 // The /24s of 10.89 to 10.91, with which Podman's own pools begin.
	seed := n.seed()
	for i := range blocks {
		block := (int(binary.BigEndian.Uint16(seed[:])) + i) % blocks
		candidate := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(89 + block>>8), byte(block)}), 24)
		if family == kernel.IPv6 {
			candidate = netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfd, seed[2], seed[3], seed[4], seed[5], seed[6], byte(block >> 8), byte(block)}), 64)
		}
		if !slices.ContainsFunc(used, candidate.Overlaps) {
			return candidate, nil
		}
	}
	return netip.Prefix{}, fmt.Errorf("the host's routes and Podman's networks leave no %s subnet free in %s; give one with --subnet",
		family, kernel.Pick(family, "10.89.0.0 to 10.91.255.255", "fd00::/8"))
}

// hostSubnets returns those that the host has a route to. The halves into which VPNs cut the default route do not count.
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

// otherNetworks passes over what it cannot read, as Podman does.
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
