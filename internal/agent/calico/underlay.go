package calico

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// locate finds the node's link and its address, with the subnet's length, in each family that has a pool. A node can lack a
// family that the cluster has, so lacking is no error while another family is left.
func (n *network) locate(t *topology, want needs) (host mesh.Host, addresses kernel.PerFamily[netip.Prefix], lacking error) {
	host.Slot, host.Others = n.own.Slot, instance.OtherSlots(n.agent.Ledger, n.own.Slot)
	assigned, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return host, addresses, fmt.Errorf("list the host's addresses: %w", err)
	}
	onHost := func(addr netip.Addr) netip.Prefix {
		for _, one := range assigned {
			if bits, _ := one.Mask.Size(); kernel.Addr(one.IP) == addr {
				return netip.PrefixFrom(addr, bits)
			}
		}
		return netip.Prefix{}
	}
	at := mesh.ClusterInfo{Profile: t.Kubelet, Pods: t.networks()}
	for name, peer := range t.Nodes {
		ends := kernel.PerFamily[cluster.End]{V4: cluster.End{Address: peer.Address.V4.Addr()}, V6: cluster.End{Address: peer.Address.V6.Addr()}}
		at.Nodes = append(at.Nodes, cluster.Node{Name: name, Ends: ends})
	}
	for _, family := range kernel.Families {
		// Routers are set up to peer with the published address, so it outranks the kubelet's.
		published := *want.published.Of(family)
		if at.Families = []kernel.Family{family}; onHost(published.Addr()).IsValid() {
			*at.Profile.Registered.Of(family) = published.Addr()
		}
		// BGP takes its router ID from the IPv4 address, also in a cluster with no such pool.
		if !*want.families.Of(family) && family != kernel.IPv4 {
			continue
		}
		found, _, err := n.locator.Locate(at)
		if err != nil {
			if *want.families.Of(family) {
				lacking = errors.Join(lacking, fmt.Errorf("this node cannot route the %s pools: %w", family, err))
			}
			continue
		}
		underlay := *found.Underlays.Of(family)
		host.Families, *host.Underlays.Of(family) = append(host.Families, family), underlay
		if *addresses.Of(family) = published; published.Addr() != underlay.Public {
			*addresses.Of(family) = cmp.Or(onHost(underlay.Public), kernel.SingleIP(underlay.Public))
		}
	}
	return host, addresses, lacking
}
