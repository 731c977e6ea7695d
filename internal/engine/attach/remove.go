package attach

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

func everything(ledger.Step) bool { return true }

func unfinished(step ledger.Step) bool { return !step.Done }

// removal is what one teardown takes off the host: some steps of a locked record, or things that no record names.
type removal struct {
	*locked
	// steps are those of the record's that are selected, from the last to the first.
	steps    []ledger.Step
	selected func(ledger.Step) bool
	// unrecorded is what an import has found.
	unrecorded unrecorded
}

// run is the one teardown, behind DEL, rollback, GC, the reaper and uninstall. It tries every part, whatever becomes
// of the others, but frees addresses only once all else has gone.
func (r *removal) run() error {
	err := r.removeStage(dependents)
	unlinked := start(func() error { return r.removeStage(hostLinks) })
	err = errors.Join(err, r.removeStage(rules), unlinked())
	if unlinked() == nil {
		err = errors.Join(err, r.updateSpoofCheck(r.remaining()))
	}
	if err = errors.Join(err, r.removeStage(settings)); err != nil {
		return err
	}
	r.placePorts(&ledger.Record{Key: r.record.Key, Steps: r.steps}, false)
	return r.removeStage(addresses)
}

func (r *removal) removeStage(now stage) (err error) {
	for _, step := range r.steps {
		for _, k := range kindsIn(step.Parts) {
			if k.stage == now {
				err = errors.Join(err, k.remove(r, step.Parts))
			}
		}
	}
	return errors.Join(err, r.unrecorded.removeStage(r.Engine, now))
}

// remaining returns the record as it will be without the selected steps.
func (r *removal) remaining() *ledger.Record {
	record := *r.record
	record.Steps = slices.DeleteFunc(slices.Clone(record.Steps), r.selected)
	return &record
}

// remove takes the selected steps off the host, and then out of the record. If that fails they stay in the record,
// marked as unfinished, for the next try.
func (l *locked) remove(selected func(ledger.Step) bool) error {
	r := &removal{locked: l, selected: selected}
	for _, step := range slices.Backward(l.record.Steps) {
		if selected(step) {
			r.steps = append(r.steps, step)
		}
	}
	if len(r.steps) == 0 && len(l.record.Steps) > 0 {
		return nil
	}
	if err := r.run(); err != nil {
		for i, step := range l.record.Steps {
			if selected(step) {
				l.record.Steps[i].Done, l.record.Steps[i].Failed = false, time.Now().UTC()
			}
		}
		_ = l.Ledger.Save(l.record)
		return err
	}
	if l.record.Steps = slices.DeleteFunc(l.record.Steps, selected); len(l.record.Steps) == 0 {
		return l.Ledger.Delete(l.record.Tag())
	}
	// On a full disk the record keeps steps that are gone, and removing them again is harmless.
	_ = l.Ledger.Save(l.record)
	return nil
}

// inContainer runs change if the record's path certainly still leads to its container.
func (r *removal) inContainer(change func(*kernel.Namespace) error) error {
	ns, certain := r.Enter(r.record)
	if ns == nil {
		return nil
	}
	defer ns.Close()
	if !certain {
		return nil
	}
	return change(ns)
}

func (l *locked) unlessForced(holder string, err error) error {
	if err != nil && l.reaper.forced {
		l.Report(ledger.Warned, l.record, fmt.Sprintf("%s may still hold its addresses: %v", holder, err))
		return nil
	}
	return err
}

// errOffHost marks a removal that failed only for something off the host.
var errOffHost = errors.New("the record is kept, and the reaper will try again")

// deferred reports whether every failure in err is one that a later try can make up for. DEL then succeeds.
func deferred(err error) bool {
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // Every branch must qualify, where errors.Is would be content with one.
		for _, one := range joined.Unwrap() {
			if !deferred(one) {
				return false
			}
		}
		return true
	}
	if inner := errors.Unwrap(err); inner != nil {
		return deferred(inner)
	}
	return errors.Is(err, errOffHost) || errors.Is(err, delegate.ErrNotFound) || errors.Is(err, unix.EROFS)
}

// onlyFilesLeft reports whether a removal has succeeded, or has failed only for a read-only disk.
func onlyFilesLeft(err error) bool {
	return err == nil || deferred(err) && !errors.Is(err, errOffHost) && !errors.Is(err, delegate.ErrNotFound)
}
