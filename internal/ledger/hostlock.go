package ledger

import (
	"errors"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// A call holds the host's lock shared while it changes an attachment, and an import holds it exclusive.
// The kernel lets new sharers pass a waiter, so a waiter first closes the turnstile, which every sharer goes through.
const hostByte, turnstileByte = 1<<62 + 8, 1<<62 + 9

// ShareHost keeps imports out. No lock but an attachment's is held while waiting for it.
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
