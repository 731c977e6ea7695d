package firewall

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/firewalld"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// The links on which kube-proxy in IPVS mode and NodeLocal DNSCache keep their addresses.
const ipvsLink, dnsCacheLink = "kube-ipvs0", "nodelocaldns"

// KeepZone gives a node's pod network its zone in firewalld, if that is running. former are the ranges that it had before.
// Unless thorough is set, it assumes that the ranges and the permanent configuration have not changed since the last call.
func (f *Firewall) KeepZone(node ledger.Node, former []netip.Prefix, thorough bool) error {
	s, err := f.begin()
	if err != nil {
		return err
	}
	defer s.end()
	if !s.firewalld.Blocks {
		return nil
	}
	others, _, err := s.nodesApartFrom(node.Slot)
	if err != nil {
		return err
	}
	return s.keepZone(append(others, &node), former, thorough)
}

// keepZone puts all overlays in the one zone. Each overlay's agent must arrive at the same result, so the nodes are sorted.
func (s *session) keepZone(nodes []*ledger.Node, former []netip.Prefix, thorough bool) error {
	pods := firewalld.Pods{Former: former}
	for _, node := range slices.SortedFunc(slices.Values(nodes), func(a, b *ledger.Node) int { return int(a.Slot - b.Slot) }) {
		if node.Forward {
			pods.Networks, pods.Segments = append(pods.Networks, node.Networks...), append(pods.Segments, node.Segments...)
			pods.Uplink, pods.KubeletPort = cmp.Or(pods.Uplink, node.Uplink), cmp.Or(pods.KubeletPort, node.KubeletPort)
		}
		if node.Calico != nil {
			pods.OfCalico = node.Networks
		}
	}
	pods.Networks, pods.Segments = kernel.Aggregate(pods.Networks), kernel.Aggregate(pods.Segments)
	if !s.firewalld.Blocks {
		return nil
	} else if len(pods.Networks) == 0 {
		return s.firewalld.Erase(former)
	}
	addresses, err := link.AddressesByLink()
	if err != nil {
		return err
	}
	for _, address := range addresses[dnsCacheLink] {
		if !address.Addr().Is6() || !address.Addr().IsLinkLocalUnicast() {
			pods.Resolvers = append(pods.Resolvers, address.Addr())
		}
	}
	if len(addresses[ipvsLink]) > 0 {
		pods.HostAddresses = hostAddresses(addresses)
	}
	warning, err := s.firewalld.Keep(pods, thorough)
	if warning != nil {
		first, _, _ := strings.Cut(warning.Error(), "\n")
		s.Owners.Report(ledger.Warned, nil,
			"firewalld forwards the pods' traffic, but may leave this host's services open to them, or forget them at a reload: "+first)
	}
	if len(pods.Segments) > 0 && s.firewalld.AwaitsReload() {
		s.Owners.Report(ledger.Warned, nil,
			"firewalld may keep the other nodes themselves from this node's pods until it has loaded the zone cleat; run `firewall-cmd --reload`")
	}
	return err
}

// ZoneAwaitsReload reports whether firewalld filters here, and has yet to load the pod network's zone.
func (v View) ZoneAwaitsReload() bool {
	var service firewalld.Backend
	defer service.Close()
	return v.Firewalld && service.AwaitsReload()
}

// hostAddresses returns all addresses by which the host's own services can be reached.
func hostAddresses(byLink map[string][]netip.Prefix) []netip.Prefix {
	all := []netip.Prefix{netip.MustParsePrefix("224.0.0.0/3"), netip.MustParsePrefix("fe80::/10"), kernel.IPv6.Multicast()}
	for name, addresses := range byLink {
		for _, address := range addresses {
			if name == ipvsLink {
				break
			}
			if all = append(all, kernel.SingleIP(address.Addr())); address.Addr().Is4() {
				all = append(all, kernel.SingleIP(kernel.LastOf(address)))
			}
		}
	}
	return kernel.Aggregate(all)
}

// podNetworks returns the ranges that the agents last had.
func (s *session) podNetworks() (networks []netip.Prefix) {
	nodes, _ := s.Ledger.WholeNodes()
	for _, node := range nodes {
		networks = append(networks, node.Networks...)
	}
	return networks
}
