package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/ledger"
)

// backend is one of the back ends that the node runs.
type backend struct {
	ledger.Backend
	driver mesh.Backend
	// tunnel is valid only while the node runs several back ends.
	tunnel mesh.Tunnel
}

// backends are those that the node runs, the oldest first. The last is the configured one, and is usually the only one.
//
// Several act as one mesh.PeerRouter. A peer's Backend says which of them carries the packets for it. Each of the others that
// the peer offers has its entries too, so that it takes the peer's packets, and a standby route by which it can be tried.
type backends []*backend

func (b backends) wanted() *backend { return b[len(b)-1] }

func (b backends) formerTypes() (types []string) {
	for _, former := range b[:len(b)-1] {
		types = append(types, former.Type)
	}
	return types
}

// forMesh returns what the mesh is to use.
func (b backends) forMesh() mesh.Backend {
	if len(b) == 1 {
		return b[0].driver
	}
	return b
}

// unfitBackend is the error of a former back end that cannot work on the host as it is now.
type unfitBackend struct {
	backendType string
	cause       error
}

func (u unfitBackend) Error() string {
	return fmt.Sprintf("the former back end %s: %s", u.backendType, u.cause)
}

// EnsureDevices takes the oldest first, so that a port which two of them want stays with the one that is in use.
func (b backends) EnsureDevices(host mesh.Host) (all mesh.Tunnel, err error) {
	var former []mesh.Tunnel
	var repaired []string
	for _, one := range b {
		host.Published = publishedOver(host.Published, one.Type)
		all, err = one.driver.EnsureDevices(host)
		if _, invalid := errors.AsType[cluster.Invalid](err); invalid && one != b.wanted() {
			return all, unfitBackend{one.Type, err}
		} else if err != nil {
			return all, err
		}
		one.tunnel, former, repaired = all, append(former, all), append(repaired, all.Repaired...)
	}
	all.Former, all.Repaired = former[:len(former)-1], repaired
	return all, nil
}

// publishedOver returns the node as one back end has published it, if that one has.
func publishedOver(node cluster.Node, backendType string) cluster.Node {
	if offer, made := cluster.ChangeOf(node).Offer(backendType); made {
		return node.Over(offer)
	}
	return node
}

func (b backends) Entries(peer cluster.Node, family kernel.Family) (all []mesh.Entry, _ error) {
	change := cluster.ChangeOf(peer)
	for i, one := range b {
		offer, made := change.Offer(one.Type)
		if !made {
			continue
		}
		route, rest, err := one.path(peer.Over(offer), family)
		// A VXLAN peer's gateway is in its own subnet, and IPv6 refuses a gateway that another route leads to by another link.
		ownGateway := route.Dst.Contains(route.Via)
		switch chosen := one.Type == peer.BackendType(); {
		case chosen && err != nil:
			return nil, err
		case err != nil:
			continue
		case chosen && ownGateway:
			all = append(all, mesh.Route{Dst: kernel.SingleIP(route.Via), Link: route.Link})
		case chosen:
		case ownGateway:
			route = mesh.Route{Dst: route.Dst, Link: route.Link, Standby: uint8(i + 1)}
		default:
			route.Standby = uint8(i + 1)
		}
		all = append(append(all, rest...), route)
	}
	return all, nil
}

// path returns the route to a peer's subnet over this back end, and the other entries that it needs.
func (b *backend) path(peer cluster.Node, family kernel.Family) (route mesh.Route, rest []mesh.Entry, _ error) {
	entries, err := b.driver.Entries(peer, family)
	route = mesh.Route{Dst: peer.Ends.Of(family).Subnet, Link: b.tunnel.Families.Of(family).Index} // A PeerRouter returns none.
	for _, entry := range entries {
		if own, is := entry.(mesh.Route); is {
			route = own
		} else {
			rest = append(rest, entry)
		}
	}
	return route, rest, err
}

func (b backends) TunnelPeers() (all []mesh.TunnelPeer, _ error) {
	for _, one := range b {
		if router, is := one.driver.(mesh.PeerRouter); is {
			peers, err := router.TunnelPeers()
			if err != nil {
				return nil, err
			}
			all = append(all, peers...)
		}
	}
	return all, nil
}

func (b backends) Change(add, remove []mesh.TunnelPeer) (err error) {
	for _, one := range b {
		elsewhere := func(peer mesh.TunnelPeer) bool {
			return peer.Link != one.tunnel.Families.V4.Index && peer.Link != one.tunnel.Families.V6.Index
		}
		if router, is := one.driver.(mesh.PeerRouter); is {
			added, removed := slices.DeleteFunc(slices.Clone(add), elsewhere), slices.DeleteFunc(slices.Clone(remove), elsewhere)
			err = errors.Join(err, router.Change(added, removed))
		}
	}
	return err
}

func (b backends) Close() {
	for _, one := range b {
		one.driver.Close()
	}
}

// typeOf returns the name that the configuration has for a tunnel's back end.
func typeOf(tunnel mesh.Tunnel) string { return cluster.Node{Backend: tunnel.Type}.BackendType() }

func offerOf(tunnel mesh.Tunnel) cluster.Offer {
	v4, v6 := tunnel.Families.V4, tunnel.Families.V6
	return cluster.Offer{Type: typeOf(tunnel), Port: cmp.Or(v4.Port, v6.Port), Data: []byte(v4.Data), V6Data: []byte(v6.Data)}
}
