package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/ledger"
)

// reapOptions say on what terms a record is reaped. With the zero value, only the host's evidence counts.
type reapOptions struct {
	// omitted, if not nil, returns the reason to remove a record that the runtime no longer lists, and otherwise "".
	omitted func(*ledger.Record) string
	// asked says that the runtime or the operator has asked for the removal, so that it happens in report-only mode too.
	asked bool
	// forced needs no proof of death, and gives up on a third party that fails. timeout, if set, limits the wait for one.
	forced  bool
	timeout time.Duration
}

const forced = "the operator forced it"

// decide selects all steps of a dead attachment, or else those whose call has ended without finishing them. The reason
// is empty if it selects none.
func (e *Engine) decide(record *ledger.Record, options reapOptions) (reason string, selected func(ledger.Step) bool) {
	if options.forced {
		return forced, everything
	} else if options.omitted != nil {
		reason = options.omitted(record)
	}
	if reason = e.Death(record, reason); reason != "" {
		return reason, everything
	} else if i := slices.IndexFunc(record.Steps, unfinished); i >= 0 && e.Sees(record) && !e.Superseded(record) {
		return fmt.Sprintf("a call of %s ended before it had finished", record.Steps[i].Plugin), unfinished
	}
	return "", nil
}

// reportsOnly reports whether the operator has told the reaper to remove nothing. If so, it logs what would have been
// removed.
func (e *Engine) reportsOnly(about *ledger.Record, reason string) bool {
	if !e.Ledger.ReportOnly() {
		return false
	}
	e.Report(ledger.Spared, about, "the reaper only reports, and would have removed this; "+reason)
	return true
}

// reap removes what decide selects, and reports whether that is gone. It fails with
// filelock.ErrBusy while a call about the attachment is in flight.
func (e *Engine) reap(record *ledger.Record, options reapOptions) (gone bool, err error) {
	// Most are alive, and a lock would only get in the way of their own calls.
	if reason, _ := e.decide(record, options); reason == "" {
		return false, nil
	}
	l, err := e.lock(record.Tag(), ledger.Try)
	if err != nil {
		return false, err
	}
	defer l.unlock()
	if l.record, err = e.loadLatest(record.Tag()); l.record == nil {
		return err == nil, err // Another reaper was quicker.
	}
	var selected func(ledger.Step) bool
	l.reaper = options
	if l.reason, selected = e.decide(l.record, options); l.reason == "" || !options.asked && e.reportsOnly(l.record, l.reason) {
		return false, nil
	} else if err := l.remove(selected); err != nil {
		e.Report(ledger.Failed, l.record, fmt.Sprintf("could not reap it (%s): %v", l.reason, err))
		return false, err
	}
	e.Report(ledger.Reaped, l.record, l.reason)
	return true, nil
}

// sweep reaps the dead among some attachments on the side of another call, which it must not fail or hold up. What it
// passes over is reaped by a later sweep, by an ADD that it is in the way of, or on GC. more says that it left some
// only for lack of time.
func (e *Engine) sweep(tags []ledger.Tag) (more bool) {
	const budget, timeout = time.Second, 5 * time.Second
	e.Refresh()
	for _, tag := range tags {
		started := time.Now()
		record, _ := e.Ledger.Load(tag)
		switch {
		case record == nil:
			e.dropDraft(tag)
		case slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
			return isRemote(step) && time.Since(step.Failed).Abs() < e.RetryAfter
		}):
		case e.sweepTime > budget && slices.ContainsFunc(record.Steps, isRemote):
			reason, _ := e.decide(record, reapOptions{})
			more = more || reason != ""
		default:
			_, _ = e.reap(record, reapOptions{timeout: timeout})
		}
		e.sweepTime += time.Since(started)
	}
	return more
}

// dropDraft removes the draft of a record that a call has left when it was killed in its first Save.
func (e *Engine) dropDraft(tag ledger.Tag) {
	if l, err := e.lock(tag, ledger.Try); err == nil {
		defer l.unlock()
		if record, err := e.loadLatest(tag); record == nil && err == nil {
			_ = e.Ledger.Delete(tag)
		}
	}
}

// sweepFew looks at only four records, which keeps an ADD's cost flat and still reaps faster than ADDs can leak.
func (e *Engine) sweepFew(own ledger.Tag) {
	tags, _ := e.Ledger.NextFew(4, own)
	e.sweep(tags)
}

func (e *Engine) sweepAll() {
	tags, _ := e.Ledger.Tags()
	e.sweep(tags)
}

// endTime is how long a namespace may take to end once its runtime has let go of it, or another reaper to finish.
const endTime = 2 * time.Second

// reapHolders reaps those of the holders that are dead, and reports whether any has gone. Until one has, it waits up
// to wait for those whose namespace may be about to end.
func (e *Engine) reapHolders(holders []ledger.Tag, wait time.Duration) (gone bool) {
	holders, deadline := slices.Clone(holders), time.Now().Add(wait)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		e.Refresh()
		holders = slices.DeleteFunc(holders, func(tag ledger.Tag) bool {
			record, err := e.Ledger.Load(tag)
			if record == nil {
				gone = gone || err == nil
				return true
			}
			reaped, err := e.reap(record, reapOptions{})
			gone = gone || reaped
			return !errors.Is(err, filelock.ErrBusy) && (err != nil || record.Sandbox == nil || e.AtPath(record))
		})
		if gone || len(holders) == 0 || !time.Now().Before(deadline) {
			return gone
		}
		time.Sleep(pause)
	}
}

// The agent calls the three methods below. None begins an epoch, which is left to the first call of a plugin.

// Sweep reaps the attachments that are provably dead. more says that it had no time for some.
func (e *Engine) Sweep() (more bool) {
	if e.hasBadRecords() {
		e.needImport = true
		e.Finish()
	}
	// The attachments whose third party has failed most lately come last, so that hung plugins cannot take all the time.
	failed := map[ledger.Tag]time.Time{}
	for _, record := range e.Records() {
		for _, step := range record.Steps {
			failed[record.Tag()] = cmp.Or(step.Failed, failed[record.Tag()])
		}
	}
	tags, _ := e.Ledger.Tags()
	slices.SortStableFunc(tags, func(a, b ledger.Tag) int { return failed[a].Compare(failed[b]) })
	return e.sweep(tags)
}

// SweepLeftovers removes all that has no record and is provably dead. configured has the lease stores of the
// configured networks.
func (e *Engine) SweepLeftovers(configured map[string]ledger.Store) error {
	return e.importIfNeeded(importOptions{
		Scope: reclaim.Scope{Stores: configured},
		reaps: func(*reclaim.Attachment) bool { return true },
	})
}

// ReapContainer reaps the attachments of a container that its runtime no longer lists.
func (e *Engine) ReapContainer(containerID, reason string) (err error) {
	for _, record := range e.Records() {
		if record.ContainerID == containerID {
			_, reapErr := e.reap(record, reapOptions{omitted: func(*ledger.Record) string { return reason }})
			err = errors.Join(err, unlessBusy(reapErr))
		}
	}
	return err
}
