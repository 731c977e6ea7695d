package ledger

import (
	"errors"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// Locks are taken in one order: attachment, then the host's, then the node's subnet, then host-local's,
// then the firewall's. A call only ever tries the lock of another attachment.

const lockFile = "lock"

// Access is a way to lock an attachment.
type Access int

const (
	// Wait is for a call about this attachment.
	Wait Access = iota
	// Nested is for host-local, which may be running below a call that holds the lock.
	Nested
	// Try is for reapers. It fails with filelock.ErrBusy if any call is in flight.
	Try
)

// Lock is the lock of an attachment. It has two halves: one says that a call is in flight, and one protects the
// record. Yield lets go of the second alone.
type Lock struct {
	ledger       *Ledger
	offset       int64
	call, record *filelock.Lock
}

// callByte returns where the first half of an attachment's lock is.
func callByte(tag Tag) int64 {
	number, _ := strconv.ParseInt(string(tag[:15]), 16, 64) // A tag is hex.
	return 1 + 2*number
}

// InFlight reports whether a call about the attachment is running.
func (l *Ledger) InFlight(tag Tag) bool {
	path := l.path(lockFile)
	if !exists(path) {
		path = filepath.Join(l.RunDir, lockFile)
	}
	return filelock.Held(path, callByte(tag)) || filelock.Held(path, callByte(tag)+1)
}

// Lock locks an attachment.
func (l *Ledger) Lock(tag Tag, access Access) (_ *Lock, err error) {
	lock := &Lock{ledger: l, offset: callByte(tag)}
	if access != Nested {
		if lock.call, err = l.lockByte(lock.offset, access == Wait); err != nil {
			return nil, err
		}
	}
	if lock.record, err = l.lockByte(lock.offset+1, access != Try); err != nil {
		lock.Release()
		return nil, err
	}
	return lock, nil
}

// Yield runs a third-party plugin with the record unlocked, since that plugin
// may run Cleat's host-local. The caller must load the record again.
func (k *Lock) Yield(run func()) (err error) {
	k.record.Release()
	run()
	k.record, err = k.ledger.lockByte(k.offset+1, true)
	return err
}

// Release unlocks the attachment.
func (k *Lock) Release() {
	for _, half := range []*filelock.Lock{k.record, k.call} {
		if half != nil {
			half.Release()
		}
	}
}

// LockFirewall locks the claims, together with the rules that follow from them.
func (l *Ledger) LockFirewall() (*filelock.Lock, error) { return l.lockByte(0, true) }

// LockSubnet is held while leasing from the node's subnet, whichever store the lease goes in.
func (l *Ledger) LockSubnet() (*filelock.Lock, error) { return l.lockByte(1<<62, true) }

// LockSettings is held while turning IP forwarding on, making a bridge, changing Cleat's routing rules, or changing a
// link that Cleat did not make. No other lock is taken under it.
func (l *Ledger) LockSettings() (*filelock.Lock, error) { return l.lockByte(1<<62+1, true) }

func (l *Ledger) lockByte(offset int64, wait bool) (*filelock.Lock, error) {
	return l.lockWith(func(path string) (*filelock.Lock, error) { return filelock.Byte(path, offset, wait) })
}

func (l *Ledger) lockWith(take func(path string) (*filelock.Lock, error)) (lock *filelock.Lock, err error) {
	path := l.path(lockFile)
	if l.ReadOnly && !exists(path) {
		return new(filelock.Lock), nil // No call has been here.
	}
	takeAt := func(path string) error {
		return inDirectory(path, func() (err error) {
			lock, err = take(path)
			return err
		})
	}
	// If the ledger was deleted and the disk is read-only or full, no call can make the file, so all meet in RunDir.
	err = takeAt(path)
	if (errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) && !exists(path) {
		err = takeAt(filepath.Join(l.RunDir, lockFile))
	}
	return lock, err
}

// A call holds the host's lock shared while it changes an attachment, and an import holds it exclusive.
// The kernel lets new sharers pass a waiter, so a waiter first closes the turnstile, which every sharer goes through.
const hostByte, turnstileByte = 1<<62 + 8, 1<<62 + 9

// ShareHost takes the host's lock shared, which keeps imports out. The caller holds no other lock than an
// attachment's.
func (l *Ledger) ShareHost() (*filelock.Lock, error) {
	return l.lockHost(filelock.SharedByteWithin, filelock.Timeout)
}

// LockHost waits until no call is changing an attachment, and keeps all calls out. It opens the turnstile
// now and then, ever more seldom, so that one call which is stuck does not stop all others for the whole wait.
func (l *Ledger) LockHost(timeout time.Duration) (*filelock.Lock, error) {
	deadline := time.Now().Add(timeout)
	for turn := 2 * time.Second; ; turn *= 2 {
		left := time.Until(deadline)
		lock, err := l.lockHost(filelock.ByteWithin, max(min(turn, left), time.Millisecond))
		if !errors.Is(err, filelock.ErrTimeout) || left <= turn {
			return lock, err
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (l *Ledger) lockHost(take func(string, int64, time.Duration) (*filelock.Lock, error), timeout time.Duration) (*filelock.Lock, error) {
	deadline := time.Now().Add(timeout)
	turnstile, err := l.lockWith(func(path string) (*filelock.Lock, error) { return take(path, turnstileByte, timeout) })
	if err != nil {
		return nil, err
	}
	defer turnstile.Release()
	return l.lockWith(func(path string) (*filelock.Lock, error) {
		return take(path, hostByte, max(time.Until(deadline), time.Millisecond))
	})
}
