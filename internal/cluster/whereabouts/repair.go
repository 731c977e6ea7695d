package whereabouts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleatnet/cleat/internal/cni"
)

// Join tells the pools that they run in an agent, which publishes its node's addresses as a claim. Call it before any other
// method.
func (p *Pools) Join(node Node) {
	p.own = &ownAddresses{
		Node: node, ledger: p.ledger, claims: p.claims, namespace: p.namespace,
		writeLock: make(chan struct{}, 1), audits: map[string]audit{}, returned: map[returnKey]time.Time{},
	}
}

// NoteNode is told of each Node that the agent's watch brings. One that is deleted has existed until now.
func (p *Pools) NoteNode(name string, annotations map[string]string, deleted bool) {
	if seen := p.claims.noteNode(name, annotations[claimAnnotation]); name == p.own.Name && !deleted {
		p.own.watch(seen)
	}
}

// NodesListed is told once NoteNode has been given every Node.
func (p *Pools) NodesListed() { p.listed.Store(true) }

// Save stores the nodes' claims and this node's own addresses for the next run of the agent.
func (p *Pools) Save() {
	p.loadCaches()
	p.claims.store(p.ledger)
	p.own.repairCache()
}

// Keep brings the node's claim up to date, frees what the node no longer has, and puts back what the pools have lost. It
// looks at the reservations too once in each period, or if a pool has lost anything. nodes yields the nodes that the watch
// shows. The node's pods must have been listed.
func (p *Pools) Keep(ctx context.Context, nodes iter.Seq[string]) error {
	p.Save()
	exists := map[string]bool{p.own.Name: true}
	for node := range nodes {
		exists[node] = true
	}
	if p.claims.absences.prune(); p.listed.Load() {
		p.claims.age(func(node string) bool { return exists[node] })
	}
	if err := p.own.load(ctx); err != nil {
		return err
	}
	if lost, err := p.own.renew(ctx); err != nil {
		return err
	} else if lost {
		// The pools may have been rolled back with it.
		p.own.nextSweep = time.Time{}
		clear(p.own.audits)
	}
	scanned, err := p.scanPools(ctx, len(exists))
	// A record is written before its address is allocated, so only a later reading of the ledger proves an absence.
	earlier := p.own.list()
	entries, ledgerErr := p.own.readLedger()
	if ledgerErr != nil {
		return ledgerErr
	}
	host := hostView{entries, sync.OnceValue(p.own.Scan)}
	dropped, dropErr := p.dropEnded(ctx, earlier, host)
	if err = cmp.Or(err, dropErr); dropped && scanned == nil {
		p.own.nextSweep = time.Time{}
	}
	switch publishErr := p.own.publish(ctx); {
	case apierrors.IsNotFound(publishErr):
		// The pods of a deleted Node run on.
	case isRefusal(publishErr):
		err = cmp.Or(err, fmt.Errorf("%w; apply this release's manifest or chart, and let admission policies allow that write, or a lost pool could give them out again", publishErr))
	case publishErr != nil:
		return publishErr
	}
	err = errors.Join(err, p.sweep(ctx, scanned))
	byPool := map[string][]ownAddress{}
	for _, one := range p.own.list() {
		if one.Namespace == p.namespace {
			byPool[one.pool()] = append(byPool[one.pool()], one)
		}
	}
	maps.DeleteFunc(p.own.audits, func(name string, _ audit) bool { return byPool[name] == nil })
	for _, name := range slices.Sorted(maps.Keys(byPool)) {
		err = errors.Join(err, p.keepPool(ctx, name, byPool[name], host))
	}
	return err
}

// AddPlaceholders gives placeholders to the addresses that other nodes claim and have not put back. That protects them from
// whoever cannot know of the claim: Whereabouts itself, or an agent that started after the cluster was restored.
func (p *Pools) AddPlaceholders(ctx context.Context) (err error) {
	for name, claimed := range p.claims.pools() {
		found, poolErr := p.load(ctx, name)
		if poolErr == nil && (found == nil || len(p.claims.lostBy(found)) > 0) {
			_, poolErr = p.editOrCreate(ctx, claimed.Network, claimed.Range, p.claims.confirm,
				func(now *pool) error { p.claims.addPlaceholders(now); return nil })
		}
		// The nodes concerned report that the kind is missing.
		if !apierrors.IsNotFound(poolErr) {
			err = errors.Join(err, poolErr)
		}
	}
	return err
}

// audit has when a pool that was found in order is next read, and when its reservations are.
type audit struct{ pool, reservations time.Time }

// pausePerAllocation spaces a node's readings of a pool. A pool has at most as many readers
// as allocations, so the whole cluster reads it about ten times a second at the most.
const pausePerAllocation = 100 * time.Millisecond

// keepPool returns the first failure, since a pool that cannot be written fails all its addresses alike.
func (p *Pools) keepPool(ctx context.Context, name string, own []ownAddress, host hostView) error {
	due, now := p.own.audits[name], p.claims.absences.now()
	thorough := !now.Before(due.reservations)
	if !thorough && now.Before(due.pool) {
		return nil
	}
	seen, err := p.load(ctx, name)
	if err != nil {
		return err
	}
	blocked := false
	for _, one := range own {
		lost := seen == nil || !p.keeps(seen, one)
		if !lost && !thorough {
			continue
		}
		switch failure := p.repairAddress(ctx, one, lost); {
		case errors.Is(failure, errTaken):
			if blocked = true; p.disputed(ctx, seen, one.Address.Addr()) && host.shows(one) {
				err = cmp.Or(err, fmt.Errorf("%w; restart one of the two", failure))
			}
		case failure != nil:
			return fmt.Errorf("put the node's addresses back in the IPPool %s: %w", name, failure)
		}
	}
	if blocked {
		return err
	} else if thorough {
		due.reservations = now.Add(p.claims.absences.period)
	}
	due.pool = now.Add(pausePerAllocation * time.Duration(len(cmp.Or(seen, new(pool)).Spec.Allocations)))
	p.own.audits[name] = due
	return nil
}

// keeps reports whether a pool lists one of this node's addresses. For a placeholder, any allocation of this node's is as
// good.
func (p *Pools) keeps(in *pool, one ownAddress) bool {
	offset := in.offsetOf(one.Address.Addr())
	id := in.Spec.Allocations[offset].ID
	return id == one.Allocation.ID || one.Allocation.isPlaceholder() && id != parked && in.nodeOf(offset) == p.own.Name
}

// disputed reports whether the holder that a pool has for an address seems to live. Otherwise it is one that a rollback has
// brought back, which needs no report, and keeps the address safe until its node frees it.
func (p *Pools) disputed(ctx context.Context, in *pool, addr netip.Addr) bool {
	if in == nil {
		return false
	}
	offset := in.offsetOf(addr)
	if theirs := p.claims.of(in.nodeOf(offset)); !theirs.Time.IsZero() {
		return theirs.has(in.network(), in.prefixAt(offset))
	} else if pod := in.Spec.Allocations[offset].pod(); pod.Name != "" {
		gone, _ := p.newExistsCache().podGone(ctx, pod)
		return !gone
	}
	return true
}

// repairAddress puts back one address's allocation, if that is lost, and its reservation.
func (p *Pools) repairAddress(ctx context.Context, one ownAddress, lost bool) error {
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
	if one.Unreserved || one.Allocation.isPlaceholder() {
		return nil
	}
	name := objectName(one.Network, one.Address.Addr().String())
	if err = p.client.Get(ctx, p.path(reservationsResource, name), nil); apierrors.IsNotFound(err) {
		_, err = p.reserve(ctx, name, one.Allocation, false)
	}
	return err
}

var errTaken = errors.New("the pool has given it to another")

// putBack makes a pool list one of this node's addresses. It never replaces another node's allocation, since only that node
// knows whether it is in use.
func (p *Pools) putBack(ctx context.Context, one ownAddress) error {
	addr, ownHolder := one.Address.Addr(), holder{p.own.Name, one.Set}
	if one.Foreign || one.Allocation.isPlaceholder() {
		ownHolder = holder{}
	}
	for {
		now, err := p.editOrCreate(ctx, one.Network, one.Address.Masked(), nil, func(now *pool) error {
			offset := now.offsetOf(addr)
			a, taken := now.Spec.Allocations[offset]
			if a.ID != one.Allocation.ID &&
				(!taken || a.ID == parked || now.nodeOf(offset) == p.own.Name && !p.own.has(p.ownAddressAt(now, offset))) {
				now.give(offset, one.Allocation, ownHolder)
			}
			return nil
		})
		if err != nil {
			return err
		}
		// A later change in the same write may have freed it again.
		if a, taken := now.Spec.Allocations[now.offsetOf(addr)]; a.ID == one.Allocation.ID {
			return nil
		} else if taken {
			return cni.TryAgainLater.Errorf("%s has %s, but %w, %s",
				cmp.Or(one.Allocation.PodRef, one.Allocation.ID), addr, errTaken, cmp.Or(a.PodRef, a.ID))
		}
	}
}
