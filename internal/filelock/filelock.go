// Package filelock takes locks that die with the process and never waits for ever.
package filelock

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
)

// Patience is how long a call waits for any one lock.
const Patience = time.Minute

// ErrBusy means that a lock which was only tried has another holder.
var ErrBusy = errors.New("another call holds the lock")

// Lock is a held lock.
type Lock struct{ file *os.File }

// Release frees the lock. It may be called again.
func (l *Lock) Release() { _ = l.file.Close() }

// Deleted reports whether the lock's file has gone from its path, so that the lock keeps nobody out.
func (l *Lock) Deleted() bool {
	own, _ := l.file.Stat()
	current, _ := os.Stat(l.file.Name())
	return !os.SameFile(own, current)
}

// Held reports whether anybody has locked a byte of a file. It makes no file and takes no lock.
func Held(path string, offset int64) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	probe := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &probe) == nil && probe.Type != unix.F_UNLCK
}

// Whole waits for flock on a file, as host-local and iptables take it.
func Whole(path string, mode os.FileMode) (*Lock, error) {
	return take(path, os.O_RDONLY, mode, true, func(fd uintptr, block bool) error {
		if block {
			return unix.Flock(int(fd), unix.LOCK_EX)
		}
		return unix.Flock(int(fd), unix.LOCK_EX|unix.LOCK_NB)
	})
}

// Byte locks one byte of a file, so that one empty file can hold any number of
// locks and none needs cleaning up. Unless wait is set, it may return ErrBusy.
func Byte(path string, offset int64, wait bool) (*Lock, error) {
	return take(path, os.O_RDWR, 0o600, wait, func(fd uintptr, block bool) error {
		command := unix.F_OFD_SETLK
		if block {
			command = unix.F_OFD_SETLKW
		}
		return unix.FcntlFlock(fd, command, &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1})
	})
}

func take(path string, access int, mode os.FileMode, wait bool, lock func(fd uintptr, block bool) error) (*Lock, error) {
	file, err := os.OpenFile(path, access|os.O_CREATE, mode)
	if err != nil {
		return nil, cni.IOFailure.Errorf("open a lock: %w", err)
	}
	err = lock(file.Fd(), false)
	if errors.Is(err, unix.EAGAIN) {
		err = ErrBusy
		if wait {
			// The kernel's wait cannot be interrupted from Go, so it is abandoned instead.
			done := make(chan struct{})
			var waitErr error
			go func() { waitErr = lock(file.Fd(), true); close(done) }()
			select {
			case <-done:
				err = waitErr
			case <-time.After(Patience):
				go func() { <-done; _ = file.Close() }()
				return nil, cni.TryAgainLater.Errorf("lock %s: still held after %v; look for a stuck plugin with lslocks", path, Patience)
			}
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return &Lock{file}, nil
}
