package reclaim

import (
	"fmt"
	"path/filepath"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// On a network such as macvlan the host cannot see that an address is unused. So an import notes which namespace has a
// lease that no record names, and a later one takes the end of that namespace for proof.

const lastSeenCache = "last-seen"

// lastSeen is the namespace in which the holder of a lease was last seen.
type lastSeen struct {
	Owner ipam.Owner
	ID    kernel.NamespaceID
}

func pathOf(lease ipam.Lease) string { return filepath.Join(lease.Dir, lease.Addr.String()) }

// locate finds the holders of leases that no record names. For one that it does not find, the earlier note stays.
func (m *importer) locate(leases []ipam.Lease) {
	var earlier map[string]lastSeen
	m.Ledger.LoadCache(lastSeenCache, &earlier)
	m.lastSeen = map[string]lastSeen{}
	for _, lease := range leases {
		seen, noted := earlier[pathOf(lease)]
		if id, found := m.holderOf(lease); found {
			seen, noted = lastSeen{lease.Owner(), id}, id != kernel.NoID
		}
		if noted && lease.TruncatedFrom(seen.Owner) {
			m.lastSeen[pathOf(lease)] = seen
		}
	}
}

// holderOf returns the namespace that has the sublink which a lease names. A corrupt lease belongs to whoever has its address.
func (m *importer) holderOf(lease ipam.Lease) (_ kernel.NamespaceID, found bool) {
	if lease.Owner().IfName != "" {
		return m.scan.NamespaceOfSublink(lease.Key(filepath.Base(lease.Dir)).Tag())
	} else if ids := m.scan.NamespacesWith(lease.Addr); len(ids) == 1 {
		return ids[0], true
	}
	return kernel.NoID, false
}

// holderEnded returns the proof that the namespace which last had a lease has ended, or "".
func (m *importer) holderEnded(lease ipam.Lease) string {
	if seen, noted := m.lastSeen[pathOf(lease)]; noted {
		if known, err := seen.ID.Known(); !known && err == nil {
			return fmt.Sprintf("the kernel no longer knows the namespace that had %s (ID %d)", lease.Addr, seen.ID)
		}
	}
	return ""
}

// NoteHolders stores where the snapshot has seen the holders of leases that no record names. The caller has locked the host.
func (s *Snapshot) NoteHolders(book *ledger.Ledger) {
	if len(s.lastSeen) > 0 {
		book.StoreCache(lastSeenCache, s.lastSeen)
	} else if book.HasCache(lastSeenCache) {
		_ = book.DropCache(lastSeenCache) // A note counts only for a lease that names its owner.
	}
}
