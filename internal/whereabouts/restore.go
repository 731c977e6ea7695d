package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cni"
)

// Join makes the pools an agent's, which claims its node's addresses. It comes before all other calls.
func (p *Pools) Join(node Node) {
	p.own = &holdings{Node: node, claims: p.claims, turn: make(chan struct{}, 1), audits: map[string]audit{}, returned: map[departure]time.Time{}}
}

// NoteNode is told of each Node that the agent's watch brings.
func (p *Pools) NoteNode(name string, annotations map[string]string, deleted bool) {
	var seen claim
	if deleted {
		p.claims.forget(name)
	} else {
		seen = parseClaim(annotations[claimAnnotation])
		p.claims.note(name, seen)
	}
	if name == p.own.Name {
		p.own.watch(seen)
	}
}

// NodesListed is told once NoteNode has been given every Node.
func (p *Pools) NodesListed() { p.listed.Store(true) }

// Adopt takes on the addresses that the node's pods have with no record: those that Whereabouts gave them, and those
// of a ledger that was lost. It is needed once after a start, when the node's pods have been listed.
func (p *Pools) Adopt(ctx context.Context) error {
	names, err := p.poolNames(ctx)
	if apierrors.IsNotFound(err) {
		return nil
	} else if err := cmp.Or(err, p.own.load()); err != nil {
		return err
	}
	for _, name := range names {
		found, err := p.load(ctx, name)
		if err != nil {
			return err
		} else if found != nil {
			p.adoptFrom(found)
		}
	}
	// Only a node with a claim can be known not to have an address.
	p.own.renew(true)
	return nil
}

func (p *Pools) adoptFrom(found *pool) {
	for offset, a := range found.Spec.Allocations {
		h, known := found.holderOf(offset)
		_, here := p.pods.Known(a.pod())
		if addr := found.addressAt(offset); a.ID != parked && addr.IsValid() && (known && h.node == p.own.Name || !known && here) {
			one := holding{Namespace: p.namespace, Network: found.network(), Address: netip.PrefixFrom(addr, found.Spec.Range.Bits()), Allocation: a, Foreign: !known}
			if known {
				one.Set = h.set
			}
			p.own.adopt(one)
		}
	}
}

// Keep brings the node's claim up to date, and puts back what the pools have lost of it.
// It looks at the reservations too once in each period, or if a pool has lost anything.
func (p *Pools) Keep(ctx context.Context, period time.Duration) error {
	if err := p.own.load(); err != nil {
		return err
	}
	// A record is written before its address is drawn, so only a later reading of the ledger proves an absence.
	earlier := p.own.list()
	recorded, err := p.own.readLedger()
	if err != nil {
		return err
	}
	for _, one := range earlier {
		if !recorded(one.Allocation.ID) {
			err = cmp.Or(err, p.dropIfGone(ctx, one))
		}
	}
	p.own.renew(false)
	switch publishErr := p.own.publish(ctx); {
	case apierrors.IsNotFound(publishErr):
		return err // The other nodes free a deleted node's addresses.
	case isRefusal(publishErr):
		err = cmp.Or(err, fmt.Errorf("%w; apply this release's manifest or chart, and let admission policies allow that write, or a lost pool could give them out again", publishErr))
	case publishErr != nil:
		return publishErr
	}
	byPool := map[string][]holding{}
	for _, one := range p.own.list() {
		if one.Namespace == p.namespace {
			byPool[one.pool()] = append(byPool[one.pool()], one)
		}
	}
	maps.DeleteFunc(p.own.audits, func(name string, _ audit) bool { return byPool[name] == nil })
	for _, name := range slices.Sorted(maps.Keys(byPool)) {
		err = errors.Join(err, p.keepPool(ctx, name, byPool[name], period, recorded))
	}
	return err
}

// Cover gives placeholders to the addresses that other nodes claim and have not put back. That protects them from
// whoever cannot know of the claim: Whereabouts itself, or an agent that started after the cluster was restored.
func (p *Pools) Cover(ctx context.Context) (err error) {
	for name, claimed := range p.claims.pools() {
		found, poolErr := p.load(ctx, name)
		if poolErr == nil && (found == nil || len(p.claims.lostBy(found)) > 0) {
			_, poolErr = p.editOrCreate(ctx, claimed.Network, claimed.Range, p.claims.confirm, func(now *pool) error { p.claims.cover(now); return nil })
		}
		// The nodes concerned report that the kind is missing.
		if !apierrors.IsNotFound(poolErr) {
			err = errors.Join(err, poolErr)
		}
	}
	return err
}

// dropIfGone ends the claim to an address with no record once its pod has left the node. Reclaim then frees it.
func (p *Pools) dropIfGone(ctx context.Context, one holding) error {
	if pod := one.Allocation.pod(); pod.Name != "" {
		if _, here := p.pods.Known(pod); here {
			return nil
		} else if found, err := p.pods.Fetch(ctx, pod); !apierrors.IsNotFound(err) && (err != nil || found.Spec.NodeName == p.own.Name) {
			return err
		}
	}
	p.own.drop(one.same)
	return nil
}

// audit has when a pool that was found in order is next read, and when its reservations are.
type audit struct{ pool, reservations time.Time }

// pausePerAllocation spaces a node's readings of a pool. A pool has at most as many readers
// as allocations, so the whole cluster reads it about ten times a second at the most.
const pausePerAllocation = 100 * time.Millisecond

// keepPool returns the first failure, since a pool that cannot be written fails all its addresses alike.
func (p *Pools) keepPool(ctx context.Context, name string, own []holding, period time.Duration, recorded func(string) bool) error {
	due, now := p.own.audits[name], time.Now()
	thorough := !now.Before(due.reservations)
	if !thorough && now.Before(due.pool) {
		return nil
	}
	seen, err := p.load(ctx, name)
	if err != nil {
		return err
	}
	for _, one := range own {
		lost := seen == nil || seen.Spec.Allocations[seen.offsetOf(one.Address.Addr())].ID != one.Allocation.ID
		if !lost && !thorough {
			continue
		}
		switch failure := p.restore(ctx, one, lost); {
		case errors.Is(failure, errTaken) && !recorded(one.Allocation.ID):
			p.own.drop(one.same) // Nothing but the pool ever spoke for it.
		case errors.Is(failure, errTaken):
			err = cmp.Or(err, fmt.Errorf("%w; restart one of the two", failure))
		case failure != nil:
			return fmt.Errorf("put the node's addresses back in the IPPool %s: %w", name, failure)
		}
	}
	if err != nil {
		return err
	} else if thorough {
		due.reservations = now.Add(period)
	}
	due.pool = now.Add(pausePerAllocation * time.Duration(len(cmp.Or(seen, new(pool)).Spec.Allocations)))
	p.own.audits[name] = due
	return nil
}

// restore puts back one address's allocation, if that is lost, and its reservation.
func (p *Pools) restore(ctx context.Context, one holding, lost bool) error {
	leave, err := p.enter(ctx, one.Allocation.ID)
	if err != nil {
		return err
	}
	defer leave()
	if !p.own.has(one) {
		return nil
	} else if lost {
		if err := p.putBack(ctx, one); err != nil {
			return err
		}
		slog.Info("put an address back in its pool", "address", one.Address.Addr(), "pod", one.Allocation.PodRef)
	}
	if one.Unreserved {
		return nil
	}
	name := objectName(one.Network, one.Address.Addr().String())
	if err = p.client.Get(ctx, p.path(reservationsResource, name), nil); apierrors.IsNotFound(err) {
		_, err = p.reserve(ctx, name, one.Allocation, false)
	}
	return err
}

var errTaken = errors.New("the pool has given it to another")

// putBack makes a pool list a holding. It takes the place only of an allocation whose node has no claim to the address.
func (p *Pools) putBack(ctx context.Context, one holding) error {
	addr, keeper := one.Address.Addr(), holder{p.own.Name, one.Set}
	if one.Foreign {
		keeper = holder{}
	}
	for stale := (allocation{}); ; {
		now, err := p.editOrCreate(ctx, one.Network, one.Address.Masked(), nil, func(now *pool) error {
			if a, taken := now.Spec.Allocations[now.offsetOf(addr)]; !taken || a.ID == parked || a == stale {
				now.give(now.offsetOf(addr), one.Allocation, keeper)
			}
			return nil
		})
		if err != nil {
			return err
		}
		offset := now.offsetOf(addr)
		if stale = now.Spec.Allocations[offset]; stale.ID == one.Allocation.ID {
			return nil
		} else if disowned, err := p.disowned(ctx, now, offset); err != nil {
			return err
		} else if !disowned {
			return cni.TryAgainLater.Errorf("%s has %s, but %w, %s", cmp.Or(one.Allocation.PodRef, one.Allocation.ID), addr, errTaken, cmp.Or(stale.PodRef, stale.ID))
		}
	}
}

// disowned reports whether an allocation's own node says that no pod has it, or is gone.
func (p *Pools) disowned(ctx context.Context, in *pool, offset string) (bool, error) {
	a := in.Spec.Allocations[offset]
	switch node := in.nodeOf(offset); node {
	case "":
		return a == allocation{}, nil // It was freed again in the same write.
	case p.own.Name:
		return !p.own.has(holding{Network: in.network(), Address: netip.PrefixFrom(in.addressAt(offset), in.Spec.Range.Bits()), Allocation: a}), nil
	default:
		exists, err := p.claims.refresh(ctx, node)
		return !exists || p.claims.of(node).disowns(in, offset), err
	}
}
