package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
)

// returnLimit bounds a Return that nobody waits for, and so how long it can block other calls.
const returnLimit = 20 * time.Second

// Return frees what an attachment has in the pools. Once begun, it goes on when ctx ends:
// a burst of returns shares its writes, while the reaper would repeat them one by one.
func (p *Pools) Return(ctx context.Context, request agentapi.ReturnRequest) error {
	leave, err := p.enter(ctx, request.Key.ContainerID)
	if err != nil {
		return err
	}
	p.loadCaches()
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

func (p *Pools) releaseAll(ctx context.Context, request agentapi.ReturnRequest) (err error) {
	var held bool
	if p.own != nil {
		if held, err = p.own.withdraw(ctx, request); err != nil {
			return err
		}
	}
	in := store{p.client, cmp.Or(request.Namespace, p.namespace)}
	for _, subnet := range request.Subnets {
		seen, readErr := p.read(ctx, in, poolName(request.Network, subnet))
		if readErr != nil {
			err = errors.Join(err, readErr)
			continue
		}
		for _, address := range request.Addresses {
			if address.Masked() == subnet {
				err = errors.Join(err, p.releaseLost(ctx, in, seen, request, address.Addr()))
			}
		}
		for offset, a := range cmp.Or(seen, new(pool)).Spec.Allocations {
			if a.of(request.Key) {
				err = errors.Join(err, p.release(ctx, in, seen, offset, held))
			}
		}
	}
	return err
}

// releaseLost removes what is left of an address whose allocation was lost and not yet put back. seen is nil if the pool is gone.
func (p *Pools) releaseLost(ctx context.Context, in store, seen *pool, request agentapi.ReturnRequest, addr netip.Addr) error {
	if seen != nil {
		offset := seen.offsetOf(addr)
		a, taken := seen.Spec.Allocations[offset]
		if node, _ := a.standsFor(); p.own != nil && node == p.own.Name {
			if err := p.release(ctx, in, seen, offset, false); err != nil {
				return err
			}
		} else if taken {
			return nil
		}
	}
	return in.unreserve(ctx, objectName(request.Network, addr.String()), func(r reservationSpec) bool {
		return r.ContainerID == request.Key.ContainerID && r.IfName == request.Key.IfName
	})
}

// release frees an offset, or keeps it for a StatefulSet's next pod. The allocation may be one that a rollback has brought
// back, and hide a claim. A known claim gets a placeholder. Unless this node held the address until now, the next allocation
// checks all nodes' claims.
func (p *Pools) release(ctx context.Context, in store, seen *pool, offset string, held bool) error {
	a := seen.Spec.Allocations[offset]
	h, known := seen.holderOf(offset)
	if a.ID != parked && known && h.set != "" {
		a.ID = parked
		_, err := p.rewrite(ctx, in, seen, offset, func(now *pool, offset string) {
			now.give(offset, a, h)
			now.checked = now.checked && held
		})
		return err
	}
	addr, exact := seen.addressAt(offset), known && h.set == ""
	name := objectName(seen.network(), addr.String())
	if addr.IsValid() {
		if err := in.unreserve(ctx, name, func(r reservationSpec) bool { return r.of(a, exact) }); err != nil {
			return err
		}
	}
	now, err := p.rewrite(ctx, in, seen, offset, func(now *pool, offset string) {
		now.clearOffset(offset)
		if nodes := p.claims.claimants(now.network(), now.prefixAt(offset)); len(nodes) > 0 {
			now.give(offset, p.claims.placeholderOf(nodes[0]), holder{})
		}
		now.checked = now.checked && held
	})
	if now == nil || exact || !addr.IsValid() {
		return err
	}
	// The pod's next sandbox may have taken the address over meanwhile, and counted on that reservation.
	if successor := now.Spec.Allocations[offset]; a.PodRef != "" && successor.PodRef == a.PodRef {
		_, err = in.reserve(ctx, name, successor, false)
	}
	return err
}
