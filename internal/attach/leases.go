package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Lease reserves addresses, and reaps the dead if they are in the way.
func (a *Attachment) Lease(request ipam.Request) (ips []cni.IP, err error) {
	request.Preferred = a.previous
	owner := ipam.OwnerOf(a.record.Key)
	// A lease in this attachment's name that its record lacks is from an earlier life.
	dropOwn := func() { _ = releaseByName(request.Store, owner) }
	if a.orphansLikely {
		dropOwn()
		_, _ = a.evictOrphans(a.record.Network, request.Store, nil)
	}
	err = a.despiteTheDead(a.record.Network, request.Store, dropOwn, func() error {
		ips, err = ipam.Reserve(request, owner, func(ips []cni.IP) error {
			leases := &ledger.Leases{Store: request.Store}
			for _, ip := range ips {
				leases.Addresses = append(leases.Addresses, ip.Address)
			}
			return a.note(func(parts *ledger.Parts) { parts.Leases = leases })
		})
		return err
	})
	return ips, err
}

// Available reports why an ADD would get no address, after reaping as that ADD would.
func (e *Engine) Available(network string, request ipam.Request) error {
	return e.despiteTheDead(network, request.Store, func() {}, func() error { return ipam.Available(request) })
}

// despiteTheDead repeats try for as long as reaping frees addresses that are in its way.
func (e *Engine) despiteTheDead(network string, store ledger.Store, onObstacle func(), try func() error) error {
	for progress := true; ; {
		err := try()
		unavailable, blocked := errors.AsType[*ipam.UnavailableError](err)
		if !blocked {
			return err
		}
		recorded, listErr := e.leaseHolders(store)
		if listErr != nil {
			return listErr
		}
		if !progress {
			return cni.NoAddress.Errorf("%w; %s", err, describeHolders(store, unavailable, recorded))
		}
		onObstacle()
		var holders []ledger.Tag
		for addr, record := range recorded {
			if unavailable.Blocks(addr) {
				holders = append(holders, record.Tag())
			}
		}
		cleared := e.clear(holders)
		evicted, _ := e.evictOrphans(network, store, nil)
		progress = cleared || evicted > 0
	}
}

// leaseHolders returns the record that speaks for each address of a store.
func (e *Engine) leaseHolders(store ledger.Store) (map[netip.Addr]*ledger.Record, error) {
	entries, err := e.Ledger.All()
	holders := map[netip.Addr]*ledger.Record{}
	for _, entry := range entries {
		if entry.Record == nil {
			continue
		}
		if leases := entry.Record.Leases(); leases != nil && leases.Dir == store.Dir {
			for _, address := range leases.Addresses {
				holders[address.Addr()] = entry.Record
			}
		}
	}
	return holders, err
}

func describeHolders(store ledger.Store, unavailable *ipam.UnavailableError, recorded map[netip.Addr]*ledger.Record) string {
	const shown = 8
	leases, _ := ipam.List(store.Dir)
	leases = slices.DeleteFunc(leases, func(lease ipam.Lease) bool { return !unavailable.Blocks(lease.Addr) })
	var holders []string
	for _, lease := range leases[:min(shown, len(leases))] {
		holder := fmt.Sprintf("container %q, which has no record", lease.Owner().ContainerID)
		if record := recorded[lease.Addr]; record != nil {
			holder = record.String()
		}
		holders = append(holders, fmt.Sprintf("%s is held by %s", lease.Addr, holder))
	}
	if more := len(leases) - shown; more > 0 {
		holders = append(holders, fmt.Sprintf("and %d more in %s", more, store.Dir))
	}
	return strings.Join(append(holders, "stop a container or widen the range"), "; ")
}

// releaseByName frees the leases whose files name the owner, with no record to go by.
func releaseByName(store ledger.Store, owner ipam.Owner) error {
	found, err := ipam.Find(store.Dir, owner)
	part := ledger.Leases{Store: store}
	for _, addr := range found {
		part.Addresses = append(part.Addresses, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return errors.Join(err, ipam.Release(part, owner))
}

// Orphan is a lease that no readable record speaks for.
type Orphan struct {
	ipam.Lease
	Dead     bool
	Evidence string
}

// A routed network's plugin leases the address before it makes the route.
const routeGrace = time.Minute

// Orphans judges a store's unrecorded leases. keep, if not nil, is a GC list.
func (e *Engine) Orphans(network string, store ledger.Store, keep *KeepList) (orphans []Orphan, err error) {
	// Cleat records a lease before it writes it, so the leases are read first.
	leases, err := ipam.List(store.Dir)
	if err != nil || len(leases) == 0 {
		return nil, err
	}
	recorded, err := e.leaseHolders(store)
	if err != nil {
		return nil, err
	}
	var census *link.Census
	for _, lease := range leases {
		if _, err := e.Ledger.Load(lease.Key(network).Tag()); recorded[lease.Addr] != nil || isNewer(err) || keep.spares(lease) {
			continue
		}
		if census == nil {
			if census, err = e.census(); err != nil {
				return nil, err
			}
		}
		orphan := Orphan{Lease: lease}
		orphan.Dead, orphan.Evidence = census.Vacant(lease.Addr, store)
		switch _, inUse := census.Holder(lease.Addr); {
		case !e.epoch.Host.Matches(e.host):
			orphan.Dead, orphan.Evidence = false, "this is not the host's network namespace"
		case keep != nil && !inUse && lease.Owner().ContainerID != "" && lease.Written.Before(keep.AsOf):
			orphan.Dead, orphan.Evidence = true, unlisted
		case orphan.Dead && store.Bridge == "" && time.Since(lease.Written) < routeGrace:
			orphan.Dead, orphan.Evidence = false, "its ADD may still be running"
		}
		orphans = append(orphans, orphan)
	}
	return orphans, nil
}

// evictOrphans frees the unrecorded leases that are provably dead.
func (e *Engine) evictOrphans(network string, store ledger.Store, keep *KeepList) (count int, err error) {
	orphans, err := e.Orphans(network, store, keep)
	for _, orphan := range orphans {
		if orphan.Dead {
			evicted, evictErr := e.Evict(network, store, orphan)
			if err = errors.Join(err, evictErr); evicted {
				count++
			}
		}
	}
	return count, err
}

// Evict frees an orphan's lease, unless it has changed or a call about its owner is in flight.
func (e *Engine) Evict(network string, store ledger.Store, orphan Orphan) (evicted bool, err error) {
	key := orphan.Key(network)
	lock, err := e.Ledger.Lock(key.Tag(), ledger.Try)
	if err != nil {
		return false, unlessBusy(err)
	}
	defer lock.Release()
	if evicted, err = ipam.Evict(store.Dir, orphan.Lease); evicted {
		e.Report(ledger.Reaped, &ledger.Record{Key: key}, fmt.Sprintf("freed the unrecorded lease on %s: %s", orphan.Addr, orphan.Evidence))
	}
	return evicted, err
}
