package filelock

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// wholeFile is the pseudo-offset of an flock on the whole file.
const wholeFile = -1

// target identifies the lock that a wait is for.
type target struct {
	device, inode uint64
	offset        int64
	shared        bool
}

// waiter is a thread that is blocked in the kernel, waiting for a lock. Go cannot interrupt it, so on a timeout it is
// abandoned, and it releases the lock as soon as it gets it.
type waiter struct {
	since time.Time
	done  chan struct{}
	// holders describes the lock's holders as of the time searched. The search reads all of /proc, so its
	// answer is cached for a while.
	holders  string
	searched time.Time
}

// waits is the state of all waits in this process.
var waits = struct {
	sync.Mutex
	abandoned map[target]*waiter
	// longest is the value of Timeout. least is the time that a wait gets even when the shared timeout has been
	// spent. Tests shorten both.
	longest, least time.Duration
	shareTimeout   bool
	spent          time.Duration
}{abandoned: map[target]*waiter{}, longest: Timeout, least: 2 * time.Second}

// ShareTimeout makes all the waits of this process share one Timeout. It is for a process that serves a single
// call. Once the time is spent, each further wait is brief, but long enough to roll the call back if the locks
// are only busy and not stuck.
func ShareTimeout() {
	waits.Lock()
	defer waits.Unlock()
	waits.shareTimeout = true
}

// await runs block, which waits for the lock. If await returns ErrTimeout, it takes care of closing the file.
func await(file *os.File, what target, timeout time.Duration, block func() error) error {
	var info unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &info); err != nil {
		return err
	}
	what.device, what.inode = uint64(info.Dev), info.Ino //nolint:unconvert // Dev is narrower on MIPS.
	own := &waiter{since: time.Now(), done: make(chan struct{})}

	waits.Lock()
	earlier, longest := waits.abandoned[what], waits.longest
	if earlier != nil && timeout >= longest {
		// If the lock is already known to be stuck, the earlier wait counts towards Timeout. A caller with a shorter
		// timeout still gets all of its time.
		longest -= time.Since(earlier.since)
	}
	if timeout = min(timeout, longest); waits.shareTimeout {
		timeout = min(timeout, max(waits.longest-waits.spent, waits.least))
	}
	waits.Unlock()
	defer func() {
		waits.Lock()
		defer waits.Unlock()
		waits.spent += time.Since(own.since)
	}()

	// An abandoned thread is already blocked on this lock, so wait for that thread instead of blocking another.
	if earlier != nil && !earlier.endsWithin(timeout) {
		defer file.Close()
		return earlier.timedOut(file.Name(), what)
	}
	var err error
	go func() { err = block(); close(own.done) }()
	if own.endsWithin(max(timeout-time.Since(own.since), timeout/2)) {
		return err
	}
	own.abandon(file, what)
	return own.timedOut(file.Name(), what)
}

func (w *waiter) endsWithin(timeout time.Duration) bool {
	select {
	case <-w.done:
		return true
	case <-time.After(timeout):
		return false
	}
}

func (w *waiter) abandon(file *os.File, what target) {
	waits.Lock()
	defer waits.Unlock()
	if waits.abandoned[what] == nil {
		waits.abandoned[what] = w
	}
	go func() {
		<-w.done
		waits.Lock()
		defer waits.Unlock()
		if waits.abandoned[what] == w {
			delete(waits.abandoned, what)
		}
		_ = file.Close()
	}()
}

func (w *waiter) timedOut(path string, what target) error {
	waits.Lock()
	text, fresh := w.holders, time.Since(w.searched) < 10*time.Second
	waits.Unlock()
	if !fresh {
		text = describeHolders(path, what.offset)
		waits.Lock()
		w.holders, w.searched = text, time.Now()
		waits.Unlock()
	}
	return fmt.Errorf("%w after %v: %s", ErrTimeout, time.Since(w.since).Round(100*time.Millisecond), text)
}
