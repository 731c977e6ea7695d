package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/kernel"
)

// Pools is a node's way to them. It is safe for concurrent use.
type Pools struct {
	store
	pods *kube.Pods
	// turn lets one of the node's calls through at a time, since more would only get in each other's way.
	turn chan struct{}
}

// New returns those of a namespace.
func New(pods *kube.Pods, namespace string) *Pools {
	return &Pools{store{pods.Client, namespace}, pods, make(chan struct{}, 1)}
}

func (p *Pools) inTurn(ctx context.Context, work func() error) error {
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
		return untilAgreed(ctx, work)
	case <-ctx.Done():
		return cni.TryAgainLater.Errorf("too many calls are waiting for the cluster's pools: %w", ctx.Err())
	}
}

// drawing is one request in hand.
type drawing struct {
	store
	agentapi.DrawRequest
	holder
	own allocation
	// reserved is read once an overlapping pool has been in the way.
	reserved map[string]bool
}

var errOverlap = errors.New("an overlapping pool has the address")

// Draw returns an address from each span. Asking again gives the same.
func (p *Pools) Draw(ctx context.Context, request agentapi.DrawRequest, node string) (drawn agentapi.Drawn, _ error) {
	d := &drawing{store: p.store, DrawRequest: request, holder: holder{node: node}, own: allocation{ID: request.Key.ContainerID, IfName: request.Key.IfName}}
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
		var addr netip.Addr
		take := func() (err error) {
			for addr, err = d.take(ctx, span); errors.Is(err, errOverlap); {
				addr, err = d.take(ctx, span)
			}
			return err
		}
		err := p.inTurn(ctx, take)
		if cni.CodeOf(err) == cni.NoAddress && p.reclaim(ctx, poolName(request.Network, span.Subnet), new(census).evidence) == nil {
			err = p.inTurn(ctx, take)
		}
		if err != nil {
			return drawn, err
		}
		drawn.Addresses = append(drawn.Addresses, netip.PrefixFrom(addr, span.Subnet.Bits()))
	}
	return drawn, nil
}

func (d *drawing) take(ctx context.Context, span agentapi.Span) (netip.Addr, error) {
	p, err := d.ensure(ctx, d.Network, span.Subnet)
	if err != nil {
		return netip.Addr{}, err
	}
	addr := p.find(span, func(a allocation) bool { return a.of(d.Key) })
	if !addr.IsValid() {
		if addr, err = d.choose(p, span); err == nil {
			err = d.write(ctx, p, p.offsetOf(addr), &d.own, d.holder)
		}
	}
	if err != nil || !d.Exclusive {
		return addr, err
	}
	if alone, err := d.reserve(ctx, objectName(d.Network, addr.String()), d.own, d.set == ""); alone || err != nil {
		return addr, err
	}
	if d.reserved, err = d.reservations(ctx); err != nil {
		return addr, err
	}
	return addr, cmp.Or(d.write(ctx, p, p.offsetOf(addr), nil, holder{}), errOverlap)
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

// Return frees what an attachment has in the pools.
func (p *Pools) Return(ctx context.Context, request agentapi.ReturnRequest) (err error) {
	in := store{p.client, cmp.Or(request.Namespace, p.namespace)}
	for _, subnet := range request.Subnets {
		err = errors.Join(err, p.inTurn(ctx, func() error {
			found, err := in.load(ctx, poolName(request.Network, subnet))
			if found == nil {
				return err
			}
			for _, offset := range slices.Collect(maps.Keys(found.Spec.Allocations)) {
				if err == nil && found.Spec.Allocations[offset].of(request.Key) {
					err = in.release(ctx, found, offset, true)
				}
			}
			return err
		}))
	}
	return err
}
