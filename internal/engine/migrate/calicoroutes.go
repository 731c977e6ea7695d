package migrate

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// RemoveCalicoRoutes removes the routes that outlive calico-node's Felix and BIRD, and counts them. The routes to pods stay.
// So do BIRD's if the host runs a BIRD of its own, since they may be that one's.
func RemoveCalicoRoutes() (removed int, _ error) {
	routes, err := link.MainRoutes()
	ownBIRD := runsHere(process.isBIRD)
	for _, route := range routes {
		if route.Protocol != link.FelixProtocol && (route.Protocol != unix.RTPROT_BIRD || ownBIRD) {
			continue
		}
		failure := link.RemoveRoute(route)
		if err = errors.Join(err, failure); failure == nil {
			removed++
		}
	}
	return removed, err
}

// LeaveRoutesToCalico ends Cleat's hold on its tunnels and routes, once Felix is in force. A route goes if Calico has its own to
// the same place. Any other stays in use, with the mark of the program that will correct or remove it.
func LeaveRoutesToCalico() error {
	routes, err := link.MainRoutes()
	links, linksErr := link.All()
	if err := errors.Join(err, linksErr); err != nil {
		return err
	}
	next := heirs{vxlan: map[int]bool{}, bgp: runsHere(process.isCalicoBGP)}
	for _, found := range links {
		if device, isVXLAN := found.(*netlink.Vxlan); isVXLAN && link.IsTunnel(found) {
			next.vxlan[device.Index], *next.hasVXLAN.Of(kernel.FamilyOf(kernel.Addr(device.SrcAddr))) = true, true
		} else if link.IsTunnel(found) {
			next.hasIPIP = true
		}
	}
	calicos := map[netip.Prefix]bool{}
	for _, route := range routes {
		if route.Protocol == link.FelixProtocol || route.Protocol == unix.RTPROT_BIRD || route.Protocol == unix.RTPROT_BOOT && next.vxlan[route.LinkIndex] {
			calicos[kernel.Prefix(route.Dst)] = true
		}
	}
	return link.LeaveOverlay(func(route netlink.Route) (_ netlink.RouteProtocol, replaced bool) {
		return next.of(route), calicos[kernel.Prefix(route.Dst)]
	})
}

// heirs says which of calico-node's programs takes over each route.
type heirs struct {
	// vxlan has the indexes of the VXLAN devices.
	vxlan    map[int]bool
	hasVXLAN kernel.PerFamily[bool]
	hasIPIP  bool
	// bgp says that calico-node runs BIRD.
	bgp bool
}

// of returns the mark for a route. Neither BIRD nor Felix before 3.28 can replace a route that has another's, and BIRD prunes
// those with its own that it has no use for, once it has heard from its peers.
func (h heirs) of(route netlink.Route) netlink.RouteProtocol {
	family := kernel.FamilyOf(kernel.Prefix(route.Dst).Addr())
	// The routes from BGP and the blackholes have higher metrics.
	fromBlock := route.Priority == kernel.Pick(family, 0, 1024)
	switch {
	case h.vxlan[route.LinkIndex]:
		return unix.RTPROT_BOOT
	case !h.bgp, fromBlock && *h.hasVXLAN.Of(family) && (family == kernel.IPv6 || !h.hasIPIP):
		return link.FelixProtocol
	}
	return unix.RTPROT_BIRD
}
