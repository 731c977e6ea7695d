package ipam

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// tunnel is one of a node's tunnel devices. Its address is the source of the node's own packets to other nodes' pods.
type tunnel struct {
	encapsulation calico.Encapsulation
	family        kernel.Family
	// annotation publishes the address, and published is its value.
	annotation string
	published  netip.Addr
	owner      owner
}

func tunnelsOf(node *calico.Node) []tunnel {
	named := func(handle, kind string) owner {
		return owner{Handle: handle + "-tunnel-addr-" + node.Name, Secondary: map[string]string{nodeKey: node.Name, typeKey: kind}}
	}
	return []tunnel{
		{calico.IPIP, kernel.IPv4, calico.IPIPAddressKey, node.IPIPAddress, named("ipip", "ipipTunnelAddress")},
		{calico.VXLAN, kernel.IPv4, calico.VXLANAddressKey(kernel.IPv4), node.VXLANAddress.V4, named("vxlan", "vxlanTunnelAddress")},
		{calico.VXLAN, kernel.IPv6, calico.VXLANAddressKey(kernel.IPv6), node.VXLANAddress.V6, named("vxlan-v6", "vxlanV6TunnelAddress")},
	}
}

// isPublished reports whether the Node has an address as that of a tunnel.
func (a *Allocator) isPublished(addr netip.Addr) bool {
	node := a.view.Nodes[a.Node]
	return node != nil && (addr == node.IPIPAddress || addr == node.VXLANAddress.V4 || addr == node.VXLANAddress.V6)
}

// KeepTunnelAddresses gives the node an address for each tunnel that its pools need, publishes them on its Node, and
// frees those that it no longer needs. It sends nothing while the view shows all in order.
func (a *Allocator) KeepTunnelAddresses(ctx context.Context) error {
	return a.locked(ctx, func() error {
		node := a.view.Nodes[a.Node]
		if node == nil {
			return nil
		}
		err := a.readOwnBlocks(ctx, false)
		if err != nil && !errors.Is(err, errMalformed) {
			return err
		}
		err = nil // Repair reports a malformed block.
		for _, t := range tunnelsOf(node) {
			if failure := a.keepTunnel(ctx, node, t); failure != nil {
				err = errors.Join(err, fmt.Errorf("the %s address of this node's %s tunnel: %w", t.family, t.encapsulation, failure))
			}
		}
		return err
	})
}

// keepTunnel publishes an address only while it is allocated.
func (a *Allocator) keepTunnel(ctx context.Context, node *calico.Node, t tunnel) error {
	addr, err := a.tunnelAddress(ctx, node, t)
	if err != nil {
		return err
	}
	if addr != t.published {
		var value *string
		if addr.IsValid() {
			value = new(addr.String())
		}
		change := map[string]map[string]map[string]*string{"metadata": {"annotations": {t.annotation: value}}}
		if err := a.API.Patch(ctx, kube.Path("api/v1", "", "nodes", a.Node)+"/status", change, nil); err != nil {
			return fmt.Errorf("annotate the Node: %w", err)
		}
	}
	for other, o := range a.held {
		if o.is(t.owner) && other != addr {
			return a.release(ctx, t.owner.Handle, nil, func(found netip.Addr, _ owner) bool { return found != addr })
		}
	}
	return nil
}

// tunnelAddress returns the zero Addr if the node needs none.
func (a *Allocator) tunnelAddress(ctx context.Context, node *calico.Node, t tunnel) (netip.Addr, error) {
	pools := slices.DeleteFunc(a.view.poolsOfNode(node, t.family, calico.Tunnel), func(pool calico.Pool) bool {
		return pool.Encapsulation != t.encapsulation
	})
	h := a.handle(t.owner.Handle)
	if kernel.Covers(rangesOf(pools), kernel.SingleIP(t.published)) || len(pools) == 0 && a.podsNeed(t) {
		if listed, found := a.listedOwner(t.published); found && listed.is(t.owner) {
			return t.published, nil
		}
		// The oldest releases allocated it with no handle, and a restore from a backup can lose it.
		err := a.takeFixed(ctx, t.published, t.owner, h, func(_ *block, found *attribute) bool {
			holder, held := a.held[t.published]
			return (found == nil || found.Handle == "" && len(found.Secondary) == 0) && (!held || holder.is(t.owner))
		})
		if !errors.Is(err, errTaken) {
			return t.published, err
		}
	}
	if len(pools) == 0 {
		return netip.Addr{}, nil
	}
	return (&search{Allocator: a, pools: pools, owner: t.owner, handle: h}).find(ctx)
}

// podsNeed reports whether the node's pods still use a tunnel whose pools are disabled, or no longer select the node.
func (a *Allocator) podsNeed(t tunnel) bool {
	tunnelled := func(addr netip.Addr) bool {
		pool, found := calico.PoolOf(a.view.Pools, kernel.SingleIP(addr))
		return found && pool.Spec.Encapsulation == t.encapsulation && kernel.FamilyOf(addr) == t.family
	}
	for addr, o := range a.held {
		if !o.isTunnel() && tunnelled(addr) {
			return t.published.IsValid() && tunnelled(t.published)
		}
	}
	return false
}
