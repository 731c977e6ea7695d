package filelock

import (
	"errors"
	"math"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"
)

// A write lock needs a file that is open for writing, which a read-only file system refuses. It does allow read locks,
// and asking who else has one. So on such a file system, a lock is exclusive if it is the byte's only read lock, and its
// holder takes a second read lock on a flag byte, which tells later shared lockers to back off. Each side locks before it
// checks, so in a race at least one sees the other. The kernel itself excludes processes that see the file as writable.

// flagOf returns the offset of a byte's flag, counted from the far end of the file. No lock may use another
// lock's flag as its offset.
func flagOf(offset int64) int64 { return math.MaxInt64 - 1 - offset }

func lockExclusive(fd uintptr, offset int64, block bool) error {
	return set(fd, unix.F_WRLCK, offset, block)
}

func lockExclusiveReadOnly(fd uintptr, offset int64, block bool) error {
	return lockForReading(fd, offset, block, func() error {
		if err := set(fd, unix.F_RDLCK, flagOf(offset), false); err != nil {
			return err
		}
		return probe(fd, offset)
	})
}

func lockShared(fd uintptr, offset int64, block bool) error {
	return lockForReading(fd, offset, block, func() error { return probe(fd, flagOf(offset)) })
}

// lockForReading takes a read lock, and keeps it if confirm succeeds.
func lockForReading(fd uintptr, offset int64, block bool, confirm func() error) error {
	for {
		if err := set(fd, unix.F_RDLCK, offset, block); err != nil {
			return err
		}
		err := confirm()
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		// A length of zero reaches the end of the file, and so frees the flag too.
		if unlockErr := unix.FcntlFlock(fd, unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}); unlockErr != nil {
			return unlockErr
		} else if !block {
			return err
		}
		// The pause is random, so that two lockers that have both backed off do not collide again.
		time.Sleep(time.Millisecond + rand.N(10*time.Millisecond))
	}
}

func set(fd uintptr, kind int16, offset int64, block bool) error {
	command := unix.F_OFD_SETLK
	if block {
		command = unix.F_OFD_SETLKW
	}
	return unix.FcntlFlock(fd, command, &unix.Flock_t{Type: kind, Start: offset, Len: 1})
}

// probe fails with EAGAIN if another open file has any lock on the byte.
func probe(fd uintptr, offset int64) error {
	other := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	if err := unix.FcntlFlock(fd, unix.F_OFD_GETLK, &other); err != nil || other.Type == unix.F_UNLCK {
		return err
	}
	return unix.EAGAIN
}
