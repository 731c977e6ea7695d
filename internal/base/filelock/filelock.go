// Package filelock takes file locks, which the kernel releases when the process dies. Every wait has a timeout.
package filelock

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Timeout is the longest wait for a lock.
const Timeout = time.Minute

var (
	// ErrBusy means that somebody else holds a lock, and the caller chose not to wait.
	ErrBusy = errors.New("another call holds the lock")
	// ErrTimeout means that a wait ran out. The error that wraps it names the holder.
	ErrTimeout = errors.New("timed out")
	// ErrOpen means that the lock's file could not be opened or created.
	ErrOpen = errors.New("open a lock")
)

// Lock is a held lock.
type Lock struct{ file *os.File }

// Release frees the lock. It may be called again.
func (l *Lock) Release() { _ = l.file.Close() }

// Deleted reports whether the lock's file has been deleted or replaced, so that the lock no longer excludes anybody.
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
	return errors.Is(probe(file.Fd(), offset), unix.EAGAIN)
}

// Whole waits for an flock on a whole file, which is the kind of lock that host-local and iptables take.
func Whole(path string, mode os.FileMode) (*Lock, error) {
	return flock(os.OpenFile(path, os.O_RDONLY|os.O_CREATE, mode))
}

// Directory waits for an flock on a directory, which leaves no file behind.
func Directory(path string) (*Lock, error) { return flock(os.Open(path)) }

func flock(file *os.File, err error) (*Lock, error) {
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOpen, err)
	}
	return take(file, target{offset: wholeFile}, Timeout, func(fd uintptr, block bool) error {
		if block {
			return unix.Flock(int(fd), unix.LOCK_EX)
		}
		return unix.Flock(int(fd), unix.LOCK_EX|unix.LOCK_NB)
	})
}

// Byte locks one byte of a file, so that one empty file can hold any number of locks and none needs
// cleaning up. Unless wait is set, it may return ErrBusy. A file that exists may be on a read-only file system.
func Byte(path string, offset int64, wait bool) (*Lock, error) {
	return ByteWithin(path, offset, timeoutIf(wait))
}

// SharedByte is like Byte, but allows many holders at once. They exclude a holder of Byte, but a caller that is merely
// waiting in Byte does not exclude them.
func SharedByte(path string, offset int64, wait bool) (*Lock, error) {
	return SharedByteWithin(path, offset, timeoutIf(wait))
}

// ByteWithin is Byte with a shorter wait, which may end in ErrTimeout. With a timeout of zero it only tries.
func ByteWithin(path string, offset int64, timeout time.Duration) (*Lock, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	lock := lockExclusive
	if errors.Is(err, unix.EROFS) {
		if readable, readErr := os.Open(path); readErr == nil {
			file, lock, err = readable, lockExclusiveReadOnly, nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOpen, err)
	}
	return take(file, target{offset: offset}, timeout, func(fd uintptr, block bool) error { return lock(fd, offset, block) })
}

// SharedByteWithin is SharedByte with a timeout, as for ByteWithin.
func SharedByteWithin(path string, offset int64, timeout time.Duration) (*Lock, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOpen, err)
	}
	return take(file, target{offset: offset, shared: true}, timeout, func(fd uintptr, block bool) error {
		return lockShared(fd, offset, block)
	})
}

func timeoutIf(wait bool) time.Duration {
	if wait {
		return Timeout
	}
	return 0
}

// take locks a file, and closes it on failure. lock must fail with EAGAIN if block is false and there is another holder.
func take(file *os.File, what target, timeout time.Duration, lock func(fd uintptr, block bool) error) (*Lock, error) {
	err := lock(file.Fd(), false)
	switch {
	case !errors.Is(err, unix.EAGAIN):
	case timeout <= 0:
		err = ErrBusy
	default:
		err = await(file, what, timeout, func() error { return lock(file.Fd(), true) })
		if errors.Is(err, ErrTimeout) {
			return nil, fmt.Errorf("lock %s: %w", file.Name(), err) // await closes the file.
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("lock %s: %w", file.Name(), err)
	}
	return &Lock{file}, nil
}
