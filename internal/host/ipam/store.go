package ipam

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// DefaultDataDir holds a store for each network.
const DefaultDataDir = "/var/lib/cni/networks"

// Owner is the attachment that a lease file names. Very old files have no IfName.
type Owner struct{ ContainerID, IfName string }

// OwnerOf returns the name under which an attachment holds leases.
func OwnerOf(key ledger.Key) Owner { return Owner{key.ContainerID, key.IfName} }

func (o Owner) content() string { return o.ContainerID + "\r\n" + o.IfName }

// Lease is one lease file.
type Lease struct {
	Dir     string
	Addr    netip.Addr
	Written time.Time
	content string
}

// Key returns the attachment that the file names.
func (l Lease) Key(network string) ledger.Key {
	return ledger.Key{Network: network, ContainerID: l.Owner().ContainerID, IfName: l.Owner().IfName}
}

// Owner returns the owner that the file names. For a truncated file, that is empty or incomplete.
func (l Lease) Owner() Owner {
	id, ifName, _ := strings.Cut(l.content, "\n")
	return Owner{strings.TrimSpace(id), ifName}
}

// TruncatedFrom reports whether the file names owner, or holds the start of owner's name, as a crash can leave it.
func (l Lease) TruncatedFrom(owner Owner) bool { return strings.HasPrefix(owner.content(), l.content) }

// isPartialCopyOf reports whether the file holds only the start of owner's name.
func (l Lease) isPartialCopyOf(owner Owner) bool { return l.TruncatedFrom(owner) && l.Owner() != owner }

// store is a locked directory of leases.
type store string

func absent(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }

// locked runs fn under the store's lock. It does nothing if there is no store.
func locked(dir string, fn func(store) error) error {
	if dir == "" { // It would mean the runtime's working directory.
		return nil
	}
	lock, err := filelock.Whole(filepath.Join(dir, "lock"), 0o750)
	if absent(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Release()
	_ = syscall.Unlink(store(dir).tempPath()) // Only a killed call leaves one.
	return fn(store(dir))
}

// Stores changes leases, and updates the stamps by which Cleat tells its own changes from other programs'.
type Stores struct{ Ledger *ledger.Ledger }

func (st Stores) change(dir string, fn func(store) error) error {
	return locked(dir, func(s store) error {
		_, _, renew := st.Ledger.LeasesStamp(dir).Verify()
		defer renew()
		return fn(s)
	})
}

// changedByOthers reports whether a store's stamp shows a change by another program. It is false if the store has no
// stamp. Unless the caller holds the store's lock, it may mistake a change that Cleat is still making for one.
func (st Stores) changedByOthers(dir string) bool {
	stamp := st.Ledger.LeasesStamp(dir)
	verified, _, _ := stamp.Verify()
	return !verified && stamp.Exists()
}

// Verified reports whether a request can be served with no import.
func (st Stores) Verified(request Request) bool {
	return st.Ledger.LeasesStamp(request.Store.Dir).Verified() && !slices.ContainsFunc(request.Siblings, st.changedByOthers)
}

// Complete reports whether every address in use is known to have its lease.
func (st Stores) Complete(dir string) bool {
	verified, unleased, _ := st.Ledger.LeasesStamp(dir).Verify()
	return verified && len(unleased) == 0
}

func (s store) tempPath() string { return filepath.Join(string(s), ".draft") }

func (s store) path(addr netip.Addr) string { return filepath.Join(string(s), addr.String()) }

func (s store) read(addr netip.Addr) (lease Lease, held bool, err error) {
	data, err := os.ReadFile(s.path(addr))
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(s.path(addr))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return Lease{}, false, nil
	} else if err != nil {
		return Lease{}, false, cni.IOFailure.Errorf("read a lease: %w", err)
	}
	return Lease{string(s), addr, info.ModTime(), strings.Trim(string(data), "\x00 \t\r\n")}, true, nil
}

func (s store) list() ([]Lease, error) {
	entries, err := os.ReadDir(string(s))
	if err != nil {
		return nil, cni.IOFailure.Errorf("list leases: %w", err)
	}
	var leases []Lease
	for _, entry := range entries {
		addr, err := netip.ParseAddr(entry.Name())
		if err != nil {
			continue
		}
		lease, held, err := s.read(addr)
		if err != nil {
			return nil, err
		}
		if held {
			leases = append(leases, lease)
		}
	}
	return leases, nil
}

// unlinkIf frees an address if its lease, read afresh, passes the test.
func (s store) unlinkIf(addr netip.Addr, test func(Lease) bool) error {
	lease, held, err := s.read(addr)
	if err != nil || !held || !test(lease) {
		return err
	}
	if err := os.Remove(s.path(addr)); err != nil {
		return cni.IOFailure.Errorf("free %s: %w", addr, err)
	}
	return nil
}

// List returns a store's leases.
func List(dir string) (leases []Lease, err error) {
	// Listing must not create the lock file. If there is none, nobody can be writing.
	if _, err := os.Lstat(filepath.Join(dir, "lock")); absent(err) {
		if leases, err = store(dir).list(); absent(err) {
			return nil, nil
		}
		return leases, err
	}
	err = locked(dir, func(s store) error {
		leases, err = s.list()
		return err
	})
	return leases, err
}

// ListAll returns the leases of a request's store and of its siblings.
func ListAll(request Request) (all []Lease, err error) {
	for _, dir := range append([]string{request.Store.Dir}, request.Siblings...) {
		leases, listErr := List(dir)
		all, err = append(all, leases...), errors.Join(err, listErr)
	}
	return all, err
}

// StoresIn lists the stores in a data directory.
func StoresIn(dataDir string) (dirs []string) {
	entries, _ := os.ReadDir(dataDir)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(dataDir, entry.Name()))
		}
	}
	return dirs
}

// Find returns the leases that name owner. Like the reference plugin, it falls back to files that have only the container
// ID if no file matches exactly.
func Find(dir string, owner Owner) ([]Lease, error) {
	leases, err := List(dir)
	var exact, bare []Lease
	for _, lease := range leases {
		switch lease.Owner() {
		case owner:
			exact = append(exact, lease)
		case Owner{ContainerID: owner.ContainerID}:
			bare = append(bare, lease)
		}
	}
	if len(exact) == 0 {
		return bare, err
	}
	return exact, err
}

// Release frees each of the addresses that has not passed to another owner. If successors is not nil, it also keeps each
// lease that seems to be owner's but that successors attributes to a later container.
func (st Stores) Release(part ledger.Leases, owner Owner, successors func(Lease) bool) error {
	return st.change(part.Dir, func(s store) error {
		var errs []error
		for _, address := range part.Addresses {
			err := s.unlinkIf(address.Addr(), func(lease Lease) bool {
				return lease.TruncatedFrom(owner) && (successors == nil || !successors(lease))
			})
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	})
}

// Evict frees a lease that List returned, unless it has been written since.
func (st Stores) Evict(lease Lease) error {
	return st.change(lease.Dir, func(s store) error {
		return s.unlinkIf(lease.Addr, func(now Lease) bool {
			return now.content == lease.content && now.Written.Equal(lease.Written)
		})
	})
}

// Check reports a lease that no longer names its owner.
func Check(part ledger.Leases, owner Owner) error {
	for _, address := range part.Addresses {
		lease, held, err := store(part.Dir).read(address.Addr())
		if err != nil {
			return err
		}
		if !held || lease.Owner() != owner {
			return cni.Internal.Errorf("the lease on %s in %s is missing or names another container", address.Addr(), part.Dir)
		}
	}
	return nil
}
