// Package instance tells apart the agents that run on one host: the locks that each holds, and the slot of each overlay.
package instance

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ErrAnotherAgent means that another process holds a lock.
var ErrAnotherAgent = errors.New("another cleatd is running on this host")

// Locks is a set of the ledger's agent locks. It is not safe for concurrent use.
type Locks struct {
	ledger *ledger.Ledger
	// held has nil for a lock that was lost with its file, and could not be taken again yet.
	held map[ledger.AgentLock]*filelock.Lock
}

// NewLocks returns an empty set.
func NewLocks(book *ledger.Ledger) *Locks {
	return &Locks{ledger: book, held: map[ledger.AgentLock]*filelock.Lock{}}
}

// Hold takes each lock, unless the set has it already in a file that still exists.
func (l *Locks) Hold(wanted ...ledger.AgentLock) error {
	for _, which := range wanted {
		if lock := l.held[which]; lock != nil && !lock.Deleted() {
			continue
		} else if lock != nil {
			lock.Release()
			l.held[which] = nil
		}
		lock, err := l.ledger.LockAgent(which)
		if errors.Is(err, filelock.ErrBusy) {
			return fmt.Errorf("%w; stop it first (it holds %s)", ErrAnotherAgent, l.ledger.AgentLockPath())
		} else if err != nil {
			return err
		}
		l.held[which] = lock
	}
	return nil
}

// Release takes locks out of the set. It ignores those that are not in it.
func (l *Locks) Release(unwanted ...ledger.AgentLock) {
	for _, which := range unwanted {
		if lock := l.held[which]; lock != nil {
			lock.Release()
		}
		delete(l.held, which)
	}
}

// Renew takes the set's locks again if their file was deleted.
func (l *Locks) Renew() error { return l.Hold(slices.Collect(maps.Keys(l.held))...) }

// ReleaseAll empties the set.
func (l *Locks) ReleaseAll() { l.Release(slices.Collect(maps.Keys(l.held))...) }
