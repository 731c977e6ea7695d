package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
)

// returnLimit bounds a return that nobody waits for, and so how long it can keep others from the pools.
const returnLimit = 20 * time.Second

// Return frees what an attachment has in the pools. Once begun, it goes on when ctx ends:
// a burst of returns shares its writes, while the reaper would repeat them one by one.
func (p *Pools) Return(ctx context.Context, request agentapi.ReturnRequest) error {
	leave, err := p.enter(ctx, request.Key)
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() {
		defer leave()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), returnLimit)
		defer cancel()
		done <- p.releaseAll(ctx, request)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return cni.TryAgainLater.Errorf("the API server has not taken them back yet: %w", ctx.Err())
	}
}

func (p *Pools) releaseAll(ctx context.Context, request agentapi.ReturnRequest) error {
	in := store{p.client, cmp.Or(request.Namespace, p.namespace)}
	var failures []error
	for _, subnet := range request.Subnets {
		seen, err := p.read(ctx, in, poolName(request.Network, subnet))
		if failures = append(failures, err); seen == nil {
			continue
		}
		for offset, a := range seen.Spec.Allocations {
			if a.of(request.Key) {
				failures = append(failures, p.release(ctx, in, seen, offset, true))
			}
		}
	}
	return errors.Join(failures...)
}

// release frees an offset, or with park keeps it for a StatefulSet's next pod.
func (p *Pools) release(ctx context.Context, in store, seen *pool, offset string, park bool) error {
	a := seen.Spec.Allocations[offset]
	h, known := seen.holderOf(offset)
	if park && known && h.set != "" {
		a.ID = parked
		_, err := p.rewrite(ctx, in, seen, offset, func(now *pool, offset string) { now.give(offset, a, h) })
		return err
	}
	addr, exact := seen.addressAt(offset), known && h.set == ""
	name := objectName(seen.network(), addr.String())
	if addr.IsValid() {
		if err := in.unreserve(ctx, name, a, exact); err != nil {
			return err
		}
	}
	now, err := p.rewrite(ctx, in, seen, offset, (*pool).vacate)
	if now == nil || exact || !addr.IsValid() {
		return err
	}
	// The pod's next sandbox may have taken the address over meanwhile, and counted on that reservation.
	if heir := now.Spec.Allocations[offset]; a.PodRef != "" && heir.PodRef == a.PodRef {
		_, err = in.reserve(ctx, name, heir, false)
	}
	return err
}
