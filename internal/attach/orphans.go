package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// orphan is a lease that no readable record speaks for.
type orphan struct {
	ipam.Lease
	state    State
	evidence string
}

const (
	// A routed network's plugin leases the address before it makes the route. This
	// is how long that may take, where its process cannot be looked for.
	routeGrace = time.Minute
	notTheHost = "this is not the host's network namespace"
	addRunning = "its ADD is running"
)

// Reading every lease is slow, so an ADD searches its store for orphans only if none has since records
// may last have been lost. This memo lists the stores that were searched.
const searchedMemo, searchedLimit = "searched-stores", 256

func (e *Engine) searchedStores() (dirs []string) {
	e.Ledger.Recall(searchedMemo, &dirs)
	return dirs
}

func (e *Engine) noteSearched(dir string) {
	dirs := append(e.searchedStores(), dir)
	e.Ledger.Remember(searchedMemo, dirs[max(0, len(dirs)-searchedLimit):])
}

// suspectOrphans has each store searched again, by whichever ADD comes to it next.
func (e *Engine) suspectOrphans() { _ = e.Ledger.Forget(searchedMemo) }

// orphans judges a store's unrecorded leases. keep, if not nil, is a GC list.
// seen tells how the host would see an address's holder.
func (e *Engine) orphans(network string, store ledger.Store, keep *KeepList, seen func(netip.Addr) ledger.Store) (found []orphan, err error) {
	// Cleat records a lease before it writes it, so the leases are read first.
	leases, err := ipam.List(store.Dir)
	if err != nil || len(leases) == 0 {
		return nil, err
	}
	recorded, err := e.leaseHolders(store.Dir)
	leases = slices.DeleteFunc(leases, func(lease ipam.Lease) bool {
		if recorded[lease.Addr] != nil || keep.spares(lease) {
			return true
		}
		// A third party's lease goes by that plugin's DEL.
		record, err := e.Ledger.Load(lease.Key(network).Tag())
		return isNewer(err) || record != nil && slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return step.Delegate != nil && !step.Delegate.Chained })
	})
	if err != nil || len(leases) == 0 {
		return nil, err
	}
	// An ADD that has ended by now has left its link or route for the census.
	adding, seesAll := adopt.Adding()
	isHost := e.isHost()
	census, err := e.census()
	if err != nil {
		return nil, err
	}
	for _, lease := range leases {
		o, id, where := orphan{Lease: lease, state: Unknown}, lease.Owner().ContainerID, seen(lease.Addr)
		vacant, evidence := census.Vacant(lease.Addr, where)
		switch _, inUse := census.Holder(lease.Addr); {
		case !isHost:
			evidence = notTheHost
		case inUse:
			o.state = Alive
		case slices.Contains(adding, id):
			evidence = addRunning
		case keep != nil && id != "" && lease.Written.Before(keep.AsOf):
			o.state, evidence = Dead, unlisted
		case vacant && where.Bridge == "" && !seesAll && time.Since(lease.Written) < routeGrace:
			evidence = "its ADD may still be running"
		case vacant:
			o.state = Dead
		}
		o.evidence = evidence
		found = append(found, o)
	}
	return found, nil
}

// evictOrphans frees the unrecorded leases that are provably dead.
func (e *Engine) evictOrphans(network string, store ledger.Store, keep *KeepList) (outcome, error) {
	return e.evictSeen(network, store, keep, func(netip.Addr) ledger.Store { return store })
}

func (e *Engine) evictSeen(network string, store ledger.Store, keep *KeepList, seen func(netip.Addr) ledger.Store) (result outcome, err error) {
	orphans, err := e.orphans(network, store, keep, seen)
	for _, o := range orphans {
		if o.evidence == addRunning {
			result = max(result, pending) // That ADD may be about to drop it.
		}
		about := &ledger.Record{Key: o.Key(network)}
		if o.state != Dead || o.evidence != unlisted && e.holdsBack(about, fmt.Sprintf("the lease on %s: %s", o.Addr, o.evidence)) {
			continue
		}
		evicted, evictErr := e.evict(network, store, o)
		result, err = max(result, outcomeOf(evicted, evictErr)), errors.Join(err, unlessBusy(evictErr))
		if !evicted && evictErr == nil {
			result = max(result, pending) // It has changed, and is to be judged again.
		}
	}
	return result, err
}

// evict frees an orphan's lease, unless it has changed. It fails with
// filelock.ErrBusy while a call about its owner is in flight.
func (e *Engine) evict(network string, store ledger.Store, o orphan) (evicted bool, err error) {
	if o.state == Dead {
		// An address is not given out again while the rules of a torn or lost record may lead to it.
		for _, tag := range e.Firewall.Users(o.Addr) {
			if record, _ := e.Ledger.Load(tag); record == nil {
				e.clear([]ledger.Tag{tag})
			}
		}
	}
	key := o.Key(network)
	lock, err := e.Ledger.Lock(key.Tag(), ledger.Try)
	if err != nil {
		return false, err
	}
	defer lock.Release()
	if err := e.unmapIncumbent(key, o.Addr); err != nil {
		return false, err
	}
	if evicted, err = ipam.Evict(store.Dir, o.Lease); evicted {
		adopt.ForgetFlannelPod(key)
		e.Report(ledger.Reaped, &ledger.Record{Key: key}, fmt.Sprintf("freed the unrecorded lease on %s: %s", o.Addr, o.evidence))
	}
	return evicted, err
}
