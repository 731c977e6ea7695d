package bgp

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/host/link"
)

// view returns the host as BIRD under Calico would read it: the networks of its addresses, and other programs' routes.
func (t *kernelTable) view() (peering.Host, error) {
	links, err := link.All()
	if err != nil {
		return peering.Host{}, err
	}
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return peering.Host{}, fmt.Errorf("list the addresses: %w", err)
	}
	names, host := map[int]string{}, t.host
	for _, one := range links {
		names[one.Attrs().Index] = one.Attrs().Name
	}
	nameOf := func(hops []hop) string {
		if len(hops) == 0 {
			return ""
		}
		return names[hops[0].link]
	}
	view := peering.Host{LinkTo: func(addr netip.Addr) string { return nameOf(host.resolve(addr)) }}
	for _, address := range addresses {
		if prefix := kernel.Prefix(address.IPNet); prefix.Addr().IsGlobalUnicast() {
			view.Routes = append(view.Routes, peering.HostRoute{Prefix: prefix.Masked(), Link: names[address.LinkIndex], Connected: true})
		}
	}
	for prefix, route := range host.routes {
		global := prefix.Bits() == 0 || prefix.Addr().IsGlobalUnicast()
		if global && route.protocol != unix.RTPROT_KERNEL && route.protocol != unix.RTPROT_BIRD {
			view.Routes = append(view.Routes, peering.HostRoute{Prefix: prefix, Link: nameOf(route.hops)})
		}
	}
	slices.SortStableFunc(view.Routes, func(a, b peering.HostRoute) int { return a.Prefix.Compare(b.Prefix) })
	return view, nil
}
