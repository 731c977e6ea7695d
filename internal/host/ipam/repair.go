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

// Lost reports whether every one of the leases has been freed, or given to another.
func Lost(part ledger.Leases, owner Owner) bool {
	return !slices.ContainsFunc(part.Addresses, func(address netip.Prefix) bool {
		lease, held, err := store(part.Dir).read(address.Addr())
		return err != nil || held && lease.TruncatedFrom(owner)
	})
}

// NamesAnother reports whether one of the leases is another's.
func NamesAnother(part ledger.Leases, owner Owner) bool {
	return slices.ContainsFunc(part.Addresses, func(address netip.Prefix) bool {
		lease, held, _ := store(part.Dir).read(address.Addr())
		return held && !lease.TruncatedFrom(owner)
	})
}

// Reassign puts leases in an owner's name, whoever has them.
func (st Stores) Reassign(part ledger.Leases, owner Owner) error {
	return st.change(part.Dir, func(s store) (err error) {
		for _, address := range part.Addresses {
			err = errors.Join(err, s.create(address.Addr(), owner))
		}
		return err
	})
}

// Rewrite puts back the leases that are missing or torn.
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
				err = errors.Join(err, fmt.Errorf("%s has been leased to container %q as well; restart one of the two", lease.Addr, lease.Owner().ContainerID))
			default:
				err = errors.Join(err, overwrite(s.path(address.Addr()), owner.content()))
			}
		}
		return err
	})
}

// RewriteCorrupt is Rewrite for only the leases whose file is still there.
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

// Verify ends an import. inUse has the addresses that containers have, each with its owner if that is
// known. One whose lease is missing gets it back, and Reserve passes over any that then has none in its owner's name.
// A sibling that somebody else has changed loses its stamp, and so has an import of its own before its next lease.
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

// Usage counts the leases in a set, and its addresses up to a million.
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
