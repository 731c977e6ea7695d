package attach

import (
	"errors"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// lock locks an attachment for a change. It also takes the host's lock, shared, until unlock.
func (e *Engine) lock(tag ledger.Tag, access ledger.Access) (l *locked, err error) {
	l = &locked{Engine: e}
	take := func() { l.lock, err = e.Ledger.Lock(tag, access) }
	if access == ledger.Try {
		take()
	} else {
		e.outside(take)
	}
	if l.shares = e.shared == nil; err == nil && l.shares {
		if e.shared, err = e.Ledger.ShareHost(); err != nil {
			l.lock.Release()
		}
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (l *locked) unlock() {
	if l.shares && l.shared != nil {
		l.shared.Release()
		l.shared = nil
	}
	l.lock.Release()
}

// lockHost keeps all calls out until unlock, for an import.
func (e *Engine) lockHost(timeout time.Duration) (unlock func(), _ error) {
	lock, err := e.Ledger.LockHost(timeout)
	if err != nil {
		return nil, err
	}
	return func() {
		// The lock's file goes with the ledger, perhaps after the import has read that. The next call must then import again.
		if !e.Ledger.ReadOnly && lock.Deleted() {
			e.Ledger.ClaimsStamp().Drop()
		}
		lock.Release()
	}, nil
}

// outside runs wait without the host's lock, so that no import waits for another program. An import that runs
// meanwhile learns from the call's record what the call has made.
func (e *Engine) outside(wait func()) {
	if e.shared == nil {
		wait()
		return
	}
	e.shared.Release()
	e.shared = nil
	wait()
	var err error
	if e.shared, err = e.Ledger.ShareHost(); err != nil {
		e.Report(ledger.Warned, nil, "went on beside an import that is stuck: "+err.Error())
	}
}

// loadLatest reads a locked attachment's record. If that is lost, corrupt or out of date, it is first put back from
// its copy.
func (e *Engine) loadLatest(tag ledger.Tag) (*ledger.Record, error) {
	record, copied, err := e.Ledger.Latest(tag)
	if copied && e.Ledger.Save(record) == nil {
		e.needImport = true
		e.Report(ledger.Restored, record, "put back its record, which was lost, corrupt or out of date")
	}
	return record, err
}

func unlessBusy(err error) error {
	if errors.Is(err, filelock.ErrBusy) {
		return nil
	}
	return err
}

func isCorrupt(err error) bool { return errors.Is(err, ledger.ErrCorrupt) }

// locked is an attachment whose lock the caller holds.
type locked struct {
	*Engine
	lock   *ledger.Lock
	record *ledger.Record
	// shares says that the host's lock was taken together with this one, and is released with it.
	shares bool
	// reaper and reason are set when Cleat itself has decided on the removal. Both are empty on a runtime's DEL.
	reaper reapOptions
	reason string
}
