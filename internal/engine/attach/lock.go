package attach

import (
	"errors"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// lock locks an attachment for a change, and shares the host's lock until unlock.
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

// outside lets go of the host's lock while the call waits for another program. Its record tells an import of all that it has made.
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

// loadLatest reads a locked attachment's record, and first puts it back if it is lost or out of date.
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

// locked is a locked attachment.
type locked struct {
	*Engine
	lock   *ledger.Lock
	record *ledger.Record
	// shares says that the host's lock was taken for this attachment.
	shares bool
	// reapOptions and reason are set unless the runtime has asked for the removal.
	reaper reapOptions
	reason string
}
