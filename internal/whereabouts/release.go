package whereabouts

import (
	"cmp"
	"context"
	"errors"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Return frees what an attachment has in the pools.
func (p *Pools) Return(ctx context.Context, request agentapi.ReturnRequest) error {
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
		return p.rewrite(ctx, in, seen, offset, func(now *pool, offset string) { now.give(offset, a, h) })
	}
	if addr := seen.addressAt(offset); addr.IsValid() {
		if err := in.unreserve(ctx, objectName(seen.network(), addr.String()), a, known && h.set == ""); err != nil {
			return err
		}
	}
	return p.rewrite(ctx, in, seen, offset, (*pool).vacate)
}
