package whereabouts

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Pools is a node's way to them. It is safe for concurrent use.
type Pools struct {
	store
	pods *kube.Pods
	editor
	order
}

// New returns those of a namespace.
func New(pods *kube.Pods, namespace string) *Pools {
	return &Pools{store: store{pods.Client, namespace}, pods: pods, editor: editor{turn: make(chan struct{}, 1)}}
}

// drawing is one request in hand.
type drawing struct {
	*Pools
	agentapi.DrawRequest
	holder
	own allocation
	// reserved is read once an overlapping pool has been in the way.
	reserved map[string]bool
}

// Draw returns an address from each span. Asking again gives the same.
func (p *Pools) Draw(ctx context.Context, request agentapi.DrawRequest, node string) (drawn agentapi.Drawn, _ error) {
	leave, err := p.enter(ctx, request.Key)
	if err != nil {
		return drawn, err
	}
	defer leave()
	d := &drawing{Pools: p, DrawRequest: request, holder: holder{node: node}, own: allocation{ID: request.Key.ContainerID, IfName: request.Key.IfName}}
	if request.Pod.Namespace != "" {
		pod, err := p.pods.Get(ctx, request.Pod)
		if err != nil {
			return drawn, err
		}
		if d.own.PodRef, d.node = request.Pod.String(), cmp.Or(pod.Spec.NodeName, node); request.Sticky {
			d.set = pod.StatefulSet()
		}
	}
	drawn.Namespace = p.namespace
	for _, span := range request.Spans {
		for _, earlier := range drawn.Addresses {
			span.Exclude = append(span.Exclude, kernel.Alone(earlier.Addr()))
		}
		addr, err := d.take(ctx, span)
		if cni.CodeOf(err) == cni.NoAddress && p.reclaim(ctx, poolName(request.Network, span.Subnet), new(census).evidence) == nil {
			addr, err = d.take(ctx, span)
		}
		if err != nil {
			return drawn, err
		}
		drawn.Addresses = append(drawn.Addresses, netip.PrefixFrom(addr, span.Subnet.Bits()))
	}
	return drawn, nil
}

// take allocates until it has an address that no overlapping pool has.
func (d *drawing) take(ctx context.Context, span agentapi.Span) (netip.Addr, error) {
	for {
		p, err := d.allocate(ctx, span)
		if err != nil {
			return netip.Addr{}, err
		}
		addr := d.held(p, span)
		if !d.Exclusive {
			return addr, nil
		}
		if alone, err := d.reserve(ctx, objectName(d.Network, addr.String()), d.own, d.set == ""); alone || err != nil {
			return addr, err
		}
		if d.reserved, err = d.reservations(ctx); err != nil {
			return addr, err
		}
		if _, err := d.rewrite(ctx, d.store, p, p.offsetOf(addr), (*pool).vacate); err != nil {
			return addr, err
		}
	}
}

func (d *drawing) held(p *pool, span agentapi.Span) netip.Addr {
	return p.find(span, func(a allocation) bool { return a.of(d.Key) })
}

// allocate returns a pool in which the request holds an address of the span. The first to ask makes the pool.
func (d *drawing) allocate(ctx context.Context, span agentapi.Span) (*pool, error) {
	name := poolName(d.Network, span.Subnet)
	for {
		p, err := d.edit(ctx, d.store, name, func(p *pool) error {
			if p.Spec.Range.Masked() != span.Subnet {
				return cni.InvalidConfig.Errorf("the IPPool %s has the range %s, not %s; delete it", name, p.Spec.Range, span.Subnet)
			} else if d.held(p, span).IsValid() {
				return nil
			}
			addr, err := d.choose(p, span)
			if err == nil {
				p.give(p.offsetOf(addr), d.own, d.holder)
			}
			return err
		})
		if p == nil && err == nil {
			err = d.createPool(ctx, name, span.Subnet)
		}
		// A later change in the same write may have taken the address back.
		if err != nil || p != nil && d.held(p, span).IsValid() {
			return p, err
		}
	}
}

func (d *drawing) choose(p *pool, span agentapi.Span) (netip.Addr, error) {
	former := p.find(span, func(a allocation) bool { return d.set != "" && a.PodRef == d.own.PodRef && a.IfName == d.own.IfName })
	if holder := p.Spec.Allocations[p.offsetOf(former)]; former.IsValid() && holder.ID != parked {
		// The plugin reaps on this code, and that sandbox may be a dead one of its node's.
		return former, cni.NoAddress.Errorf("%s is still held by the pod's earlier sandbox %.12s; the pod gets it once that has ended", former, holder.ID)
	}
	addr := former
	if !addr.IsValid() {
		addr = p.free(span, func(addr netip.Addr) bool { return d.reserved[objectName(d.Network, addr.String())] })
	}
	if !addr.IsValid() {
		return addr, cni.NoAddress.Errorf("no address is free from %s to %s; see the holders with `kubectl -n %s get ippool %s -o yaml`, or widen the range",
			span.First, span.Last, d.namespace, p.Metadata.Name)
	}
	return addr, nil
}
