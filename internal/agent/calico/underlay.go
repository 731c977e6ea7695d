package calico

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agent/instance"
	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

// locate finds the node's link and its address, with the subnet's length, in each family that has a pool. A node can lack a
// family that the cluster has, so lacking is no error while another family is left.
func (n *network) locate(t *topology, want needs) (host mesh.Host, addresses kernel.PerFamily[netip.Prefix], lacking error) {
	host.Slot, host.Others = n.own.Slot, instance.OtherSlots(n.agent.Ledger, n.own.Slot)
	assigned, err := hostAddresses()
	if err != nil {
		return host, addresses, err
	}
	onHost := func(addr netip.Addr) netip.Prefix {
		for _, one := range assigned {
			if one.Addr() == addr {
				return one.Prefix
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
		published, chooser := *want.published.Of(family), n.choosers.Of(family)
		at.Families = []kernel.Family{family}
		*at.Profile.Registered.Of(family) = chooser.choose(published, *want.registered.Of(family), assigned, t.peerAddresses(family))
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
		chooser.noteUse(underlay.Public)
		host.Families, *host.Underlays.Of(family) = append(host.Families, family), underlay
		if *addresses.Of(family) = published; published.Addr() != underlay.Public {
			*addresses.Of(family) = cmp.Or(onHost(underlay.Public), kernel.SingleIP(underlay.Public))
		}
	}
	return host, addresses, lacking
}

func hostAddresses() (all []hostAddress, _ error) {
	assigned, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, one := range assigned {
		// The flag for a secondary address also marks a temporary one.
		if bits, _ := one.Mask.Size(); one.Flags&unix.IFA_F_DADFAILED == 0 {
			all = append(all, hostAddress{netip.PrefixFrom(kernel.Addr(one.IP), bits), one.Flags&(unix.IFA_F_SECONDARY|unix.IFA_F_DEPRECATED) != 0})
		}
	}
	return all, nil
}
