package ipam

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Lost reports whether every one of the leases has been freed, or given to another owner.
func Lost(part ledger.Leases, owner Owner) bool {
	return !slices.ContainsFunc(part.Addresses, func(address netip.Prefix) bool {
		lease, held, err := store(part.Dir).read(address.Addr())
		return err != nil || held && lease.TruncatedFrom(owner)
	})
}

// LostAny is Lost for at least one of the leases.
func LostAny(part ledger.Leases, owner Owner) bool {
	return slices.ContainsFunc(part.Addresses, func(address netip.Prefix) bool {
		return Lost(ledger.Leases{Store: part.Store, Addresses: []netip.Prefix{address}}, owner)
	})
}

// NamesAnother reports whether any of the leases belongs to another owner.
func NamesAnother(part ledger.Leases, owner Owner) bool {
	return slices.ContainsFunc(part.Addresses, func(address netip.Prefix) bool {
		lease, held, _ := store(part.Dir).read(address.Addr())
		return held && !lease.TruncatedFrom(owner)
	})
}

// Reassign gives the leases to owner, whoever holds them now.
func (st Stores) Reassign(part ledger.Leases, owner Owner) error {
	return st.change(part.Dir, func(s store) (err error) {
		for _, address := range part.Addresses {
			err = errors.Join(err, s.create(address.Addr(), owner))
		}
		return err
	})
}

// Rewrite puts back the leases whose files are missing or corrupt.
func (st Stores) Rewrite(part ledger.Leases, owner Owner) error {
	if err := os.MkdirAll(part.Dir, 0o755); err != nil {
		return cni.IOFailure.Errorf("make the lease directory: %w", err)
	}
	return st.change(part.Dir, func(s store) (err error) {
		for _, address := range part.Addresses {
			switch lease, held, readErr := s.read(address.Addr()); {
			case readErr != nil:
				err = errors.Join(err, readErr)
			case !held:
				err = errors.Join(err, s.create(address.Addr(), owner))
			case !lease.TruncatedFrom(owner):
				err = errors.Join(err, fmt.Errorf("%s has been leased to container %q as well; restart one of the two",
					lease.Addr, lease.Owner().ContainerID))
			default:
				err = errors.Join(err, overwrite(s.path(address.Addr()), owner.content()))
			}
		}
		return err
	})
}

// RewriteCorrupt is like Rewrite, but leaves out the leases whose files are missing.
func (st Stores) RewriteCorrupt(part ledger.Leases, owner Owner) error {
	return st.change(part.Dir, func(s store) (err error) {
		for _, address := range part.Addresses {
			lease, held, readErr := s.read(address.Addr())
			if err = errors.Join(err, readErr); held && lease.isPartialCopyOf(owner) {
				err = errors.Join(err, overwrite(s.path(address.Addr()), owner.content()))
			}
		}
		return err
	})
}

// Verify completes an import of a store. inUse has the addresses that containers have, each with its owner if that
// is known. An address whose lease is missing gets it back. Reserve then skips any address in use that still has no
// lease in its owner's name. A sibling store that another program has changed loses its stamp, so that it is
// imported before its next lease.
func (st Stores) Verify(dir string, inUse map[netip.Addr]Owner, siblings ...string) error {
	for _, sibling := range siblings {
		if st.changedByOthers(sibling) {
			st.Ledger.LeasesStamp(sibling).Drop()
		}
	}
	return locked(dir, func(s store) error {
		var unleased []netip.Addr
		for addr, owner := range inUse {
			lease, held, err := s.read(addr)
			if err != nil {
				return err
			} else if held && lease.TruncatedFrom(owner) || !held && owner != (Owner{}) && s.create(addr, owner) == nil {
				continue
			}
			unleased = append(unleased, addr)
		}
		st.Ledger.LeasesStamp(dir).Set(unleased)
		return nil
	})
}

// Usage counts the leases in a set, and the set's addresses. It stops counting addresses at about a million.
func (s RangeSet) Usage(leases []Lease) (used, size int) {
	for _, lease := range leases {
		if s.Leasable(lease.Addr) {
			used++
		}
	}
	for range s.After(netip.Addr{}) {
		if size++; size == 1<<20 {
			break
		}
	}
	return used, size
}

// RemoveEmpty removes a store that has no leases.
func RemoveEmpty(dir string) error {
	return locked(dir, func(s store) error {
		if leases, err := s.list(); err != nil || len(leases) > 0 {
			return err
		}
		cursors, _ := filepath.Glob(filepath.Join(dir, "last_reserved_ip.*"))
		var err error
		for _, path := range append(cursors, filepath.Join(dir, "lock"), dir) {
			err = errors.Join(err, os.Remove(path))
		}
		return err
	})
}
