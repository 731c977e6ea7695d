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
	vxlan := map[int]bool{}
	for _, found := range links {
		vxlan[found.Attrs().Index] = found.Type() == "vxlan" && link.IsTunnel(found)
	}
	calicos := map[netip.Prefix]bool{}
	for _, route := range routes {
		if route.Protocol == link.FelixProtocol || route.Protocol == unix.RTPROT_BIRD || route.Protocol == unix.RTPROT_BOOT && vxlan[route.LinkIndex] {
			calicos[kernel.Prefix(route.Dst)] = true
		}
	}
	// BIRD prunes the routes with its mark only when it has heard from its peers, and cannot replace one with another mark.
	heir := netlink.RouteProtocol(link.FelixProtocol)
	if runsHere(process.isCalicoBGP) {
		heir = unix.RTPROT_BIRD
	}
	return link.LeaveOverlay(func(route netlink.Route) (_ netlink.RouteProtocol, replaced bool) {
		if vxlan[route.LinkIndex] {
			return unix.RTPROT_BOOT, calicos[kernel.Prefix(route.Dst)]
		}
		return heir, calicos[kernel.Prefix(route.Dst)]
	})
}
