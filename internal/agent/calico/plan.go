package calico

import (
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cluster/calico"
)

// planner works out the kernel's entries from a topology. It touches no host.
type planner struct {
	host   mesh.Host
	tunnel mesh.Tunnel
	// routes and neighbours have the paths of the last plan, since the mesh is quicker with a path that it knows.
	routes     map[mesh.Route]*mesh.Path
	neighbours map[vtep]*mesh.Path
}

// vtep is the entries that lead to another node's VXLAN device.
type vtep struct {
	mesh.Neighbour
	mesh.Forwarding
}

// plan is what the kernel is to have.
type plan struct {
	own   []mesh.Entry
	paths []*mesh.Path
	// peers names the node of each path.
	peers []string
	// refusals says why a node's routes are missing, all or some of them.
	refusals map[string]error
}

func (p *planner) plan(t *topology) plan {
	next := plan{own: p.tunnelAddresses(t.Nodes[t.Self]), refusals: map[string]error{}}
	routes, neighbours := make(map[mesh.Route]*mesh.Path, len(p.routes)), make(map[vtep]*mesh.Path, len(p.neighbours))
	add := func(dst netip.Prefix, name string, in pool) {
		route, end, err := p.routeTo(t, dst, name, in)
		if err != nil {
			next.refusals[name] = err
		}
		if end != (vtep{}) && neighbours[end] == nil {
			if neighbours[end] = p.neighbours[end]; neighbours[end] == nil {
				neighbours[end] = &mesh.Path{Entries: []mesh.Entry{end.Neighbour, end.Forwarding}}
			}
			next.paths, next.peers = append(next.paths, neighbours[end]), append(next.peers, name)
		}
		if route != (mesh.Route{}) && routes[route] == nil {
			if routes[route] = p.routes[route]; routes[route] == nil {
				routes[route] = &mesh.Path{Entries: []mesh.Entry{route}}
			}
			next.paths, next.peers = append(next.paths, routes[route]), append(next.peers, name)
		}
	}
	for _, b := range t.Blocks {
		in, found := t.poolOf(b.CIDR)
		if !found {
			continue
		}
		switch {
		case b.CIDR.IsSingleIP() && (b.Node == t.Self || len(b.Borrowed) > 0):
			// The route to its one address would clash with the block's.
		case b.Node == t.Self:
			next.own = append(next.own, mesh.Route{Dst: b.CIDR})
		case b.Node != "":
			add(b.CIDR, b.Node, in)
			// Before Linux 7.0, IPv6 refuses a next hop that is routed by another link, as a block of a CrossSubnet pool may be.
			if via := t.Nodes[b.Node].VXLANAddress.V6; b.CIDR.Contains(via) && !b.lends(via) {
				add(kernel.SingleIP(via), b.Node, in)
			}
		}
		for _, borrowed := range b.Borrowed {
			if borrowed.Node != t.Self {
				add(kernel.SingleIP(borrowed.Addr), borrowed.Node, in)
			}
		}
	}
	p.routes, p.neighbours = routes, neighbours
	return next
}

func (p *planner) tunnelAddresses(self node) (entries []mesh.Entry) {
	for _, device := range devicesOf(&p.tunnel) {
		if addr := self.tunnelAddress(device.encapsulation, device.family); device.Index != 0 && addr.IsValid() {
			entries = append(entries, mesh.Address{Link: device.Index, Prefix: kernel.SingleIP(addr)})
		}
	}
	return entries
}

// routeTo returns the route to a range on another node, and the entries that its next hop needs. They are zero if the range is
// BGP's to route, or if either node is not part of that family's network.
func (p *planner) routeTo(t *topology, dst netip.Prefix, name string, in pool) (mesh.Route, vtep, error) {
	family := kernel.FamilyOf(dst.Addr())
	underlay, self := p.host.Underlays.Of(family), t.Nodes[t.Self]
	peer, exists := t.Nodes[name]
	addr, own := peer.Address.Of(family).Addr(), *self.Address.Of(family)
	switch {
	case !exists, !underlay.Local.IsValid(), in.Encapsulation == calico.Unencapsulated && !t.Settings.routesUnencapsulated():
		return mesh.Route{}, vtep{}, nil
	case !addr.IsGlobalUnicast():
		return mesh.Route{}, vtep{}, fmt.Errorf("its annotation %s has no usable address", calico.AddressKey(family))
	case addr == underlay.Local || addr == underlay.Public:
		return mesh.Route{}, vtep{}, fmt.Errorf("it publishes this node's address, %s; "+
			"give each node an address of its own with --iface, or remove the stale one", addr)
	case dst.Contains(addr) || dst.Contains(underlay.Local):
		return mesh.Route{}, vtep{}, fmt.Errorf("its block %s holds its own or this node's address", dst)
	}
	// The next hop of another pool's routes must itself be routed through the tunnel.
	isNextHop := dst == kernel.SingleIP(peer.VXLANAddress.V6) && t.alwaysTunnels(family)
	direct, adjacent := underlay.DirectRoute(cluster.End{Subnet: dst, Address: addr})
	switch vxlan := p.tunnel.Families.Of(family).Index; {
	case adjacent && (in.Encapsulation == calico.Unencapsulated || in.CrossSubnet && own.Contains(addr) && !isNextHop):
		return direct, vtep{}, nil
	case in.Encapsulation == calico.IPIP && p.tunnel.IPIP.Index != 0:
		return mesh.Route{Dst: dst, Via: addr, Link: p.tunnel.IPIP.Index, OnLink: true}, vtep{}, nil
	case in.Encapsulation != calico.VXLAN || vxlan == 0:
		return mesh.Route{}, vtep{}, nil
	case !peer.VXLANAddress.Of(family).IsValid():
		return mesh.Route{}, vtep{}, fmt.Errorf("it has no annotation %s yet", calico.VXLANAddressKey(family))
	default:
		via, mac := *peer.VXLANAddress.Of(family), *peer.VXLANMAC.Of(family)
		route := mesh.Route{Dst: dst, Via: via, Link: vxlan, OnLink: true}
		if dst == kernel.SingleIP(via) {
			route = mesh.Route{Dst: dst, Link: vxlan}
		}
		return route, vtep{mesh.Neighbour{Link: vxlan, Addr: via, MAC: mac}, mesh.Forwarding{Link: vxlan, MAC: mac, To: addr}}, nil
	}
}
