package attach

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Lease reserves addresses, and reaps the dead if they are in the way.
func (a *Attachment) Lease(request ipam.Request) (ips []cni.IP, err error) {
	request = a.withSiblings(request)
	request.Preferred = a.previous
	owner := ipam.OwnerOf(a.record.Key)
	dropOwn := func() { a.dropEarlierLeases(request.Store) }
	if _, err := os.Stat(request.Store.Dir); errors.Is(err, fs.ErrNotExist) {
		a.Ledger.NoteShared(ledger.Shared{Store: request.Store.Dir})
	}
	if !slices.Contains(a.searchedStores(), request.Store.Dir) {
		dropOwn()
		// A search that freed one lease may have passed over another, so only an idle one is the last.
		if result, err := a.evictOrphans(a.record.Network, request.Store, nil); result == stuck && err == nil {
			a.noteSearched(request.Store.Dir)
		}
	}
	err = a.despiteTheDead(a.record.Network, request, dropOwn, func() error {
		if request.NodeWide {
			lock, err := a.Ledger.LockSubnet()
			if err != nil {
				return err
			}
			defer lock.Release()
			request = a.withSiblings(request) // Another network's first lease may have come since.
		}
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

// dropEarlierLeases frees the leases in this attachment's name that its record lacks, unless they are in use.
func (a *Attachment) dropEarlierLeases(store ledger.Store) {
	owner := ipam.OwnerOf(a.record.Key)
	found, _ := ipam.Find(store.Dir, owner)
	if len(found) == 0 {
		return
	}
	census, err := a.census()
	if err != nil {
		return
	}
	_ = release(store, owner, slices.DeleteFunc(found, func(addr netip.Addr) bool {
		// Cleat's veth of an earlier life does not outlast this ADD.
		holder, held := census.Holder(addr)
		return held && holder != link.NewVeth(a.Tag()).Name || a.unmapIncumbent(a.record.Key, addr) != nil
	}))
}

// despiteTheDead repeats try for as long as reaping frees addresses that are in its way.
func (e *Engine) despiteTheDead(network string, request ipam.Request, onObstacle func(), try func() error) error {
	for progress := true; ; {
		err := try()
		unavailable, blocked := errors.AsType[*ipam.UnavailableError](err)
		if !blocked {
			return err
		}
		recorded, listErr := e.leaseHolders(append(request.Siblings, request.Store.Dir)...)
		if listErr != nil {
			return listErr
		}
		if !progress {
			code := cni.NoAddress
			if unavailable.Full() {
				code = cni.TryAgainLater
			}
			return code.Errorf("%w; %s", err, describeHolders(request, unavailable, recorded))
		}
		onObstacle()
		var holders []ledger.Tag
		for addr, record := range recorded {
			if unavailable.Blocks(addr) {
				holders = append(holders, record.Tag())
			}
		}
		progress = e.clear(holders) || makeRoom(func() outcome { return e.evictInTheWay(network, request, unavailable) })
	}
}

// evictInTheWay frees the dead's unrecorded leases in a request's store and its siblings.
func (e *Engine) evictInTheWay(network string, request ipam.Request, unavailable *ipam.UnavailableError) outcome {
	result, _ := e.evictOrphans(network, request.Store, nil)
	for _, dir := range request.Siblings {
		more, _ := e.evictSeen(filepath.Base(dir), ledger.Store{Dir: dir}, nil, func(addr netip.Addr) ledger.Store {
			if unavailable.Blocks(addr) {
				return link.NetworkOf(addr)
			}
			return ledger.Store{}
		})
		result = max(result, more)
	}
	return result
}

// leaseHolders returns the record that speaks for each address of some stores.
func (e *Engine) leaseHolders(dirs ...string) (map[netip.Addr]*ledger.Record, error) {
	entries, err := e.Ledger.All()
	holders := map[netip.Addr]*ledger.Record{}
	for _, entry := range entries {
		if entry.Record == nil {
			continue
		}
		if leases := entry.Record.Leases(); leases != nil && slices.Contains(dirs, leases.Dir) {
			for _, address := range leases.Addresses {
				holders[address.Addr()] = entry.Record
			}
		}
	}
	return holders, err
}

func describeHolders(request ipam.Request, unavailable *ipam.UnavailableError, recorded map[netip.Addr]*ledger.Record) string {
	const shown = 8
	leases, _ := ipam.ListAll(request)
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
		holders = append(holders, fmt.Sprintf("and %d more in %s", more, request.Store.Dir))
	}
	return strings.Join(append(holders, "stop a container or widen the range"), "; ")
}

// releaseLeases frees the leases of a step whose link is gone. A killed DEL may have done
// so already, and a torn file may then be a successor's. In doubt it is left to the reaper.
func (h *held) releaseLeases(parts ledger.Parts) error {
	census := sync.OnceValues(h.census)
	return ipam.Release(*parts.Leases, ipam.OwnerOf(h.record.Key), func(addr netip.Addr) bool {
		entries, err := h.Ledger.All()
		if err != nil || slices.ContainsFunc(entries, func(entry ledger.Entry) bool {
			other := entry.Record
			return other != nil && other.Created.After(h.record.Created) && other.Has(addr) && other.Leases() != nil && other.Leases().Dir == parts.Leases.Dir
		}) {
			return true
		} else if parts.Veth == nil && parts.Sublink == nil {
			return false // Another plugin's link may have the address for a moment yet.
		}
		seen, err := census()
		if err != nil {
			return true
		}
		_, inUse := seen.Holder(addr)
		return inUse
	})
}

// release frees leases that were found by their owner's name, with no record to go by.
func release(store ledger.Store, owner ipam.Owner, found []netip.Addr) error {
	if len(found) == 0 {
		return nil
	}
	part := ledger.Leases{Store: store}
	for _, addr := range found {
		part.Addresses = append(part.Addresses, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return ipam.Release(part, owner, nil)
}
