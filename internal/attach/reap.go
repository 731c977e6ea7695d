package attach

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/filelock"
	"github.com/cleatnet/cleat/internal/ledger"
)

// sentence is what a reaper may remove of an attachment, and why.
type sentence struct {
	evidence string
	// doomed is nil for an attachment with no readable record.
	doomed func(ledger.Step) bool
	// ordered means that the runtime or the operator asked, whatever the reaper's mode.
	ordered bool
	// forced gives up on a third party that fails, and patience, if set, limits the wait for one.
	forced   bool
	patience time.Duration
}

// holdsBack reports whether the reaper may only report, and if so does.
func (e *Engine) holdsBack(about *ledger.Record, evidence string) bool {
	if !e.Ledger.ReportOnly() {
		return false
	}
	e.Report(ledger.Spared, about, "the reaper only reports, and would have removed this; "+evidence)
	return true
}

// judge passes sentence on what Load returned. No evidence means that all stays.
type judge func(tag ledger.Tag, record *ledger.Record, loadErr error) sentence

// byEvidence condemns the dead, and steps whose call has ended without finishing them.
func (e *Engine) byEvidence(tag ledger.Tag, record *ledger.Record, loadErr error) sentence {
	switch {
	case record == nil && (loadErr == nil || isDamaged(loadErr)):
		return sentence{evidence: e.deadWithoutRecord(tag)}
	case record == nil || !e.judges(record):
		return sentence{}
	}
	if evidence := e.dead(record); evidence != "" {
		return sentence{evidence: evidence, doomed: everything}
	} else if i := slices.IndexFunc(record.Steps, unfinished); i >= 0 {
		return sentence{evidence: fmt.Sprintf("a call of %s ended before it had finished", record.Steps[i].Plugin), doomed: unfinished}
	}
	return sentence{}
}

// reap carries out a judge's sentence. It fails with filelock.ErrBusy while a
// call about the attachment is in flight.
func (e *Engine) reap(tag ledger.Tag, judge judge) (reaped bool, err error) {
	// Most are alive, and a lock would only get in the way of their own calls.
	record, err := e.Ledger.Load(tag)
	if judge(tag, record, err).evidence == "" {
		return false, nil
	}
	lock, err := e.Ledger.Lock(tag, ledger.Try)
	if err != nil {
		return false, err
	}
	defer lock.Release()
	record, err = e.Ledger.Load(tag)
	if record == nil && err == nil {
		if ruled, _ := e.Firewall.Addresses(tag); len(ruled) == 0 {
			return true, e.Ledger.Delete(tag) // Another was quicker, or there is only a draft.
		}
	}
	verdict := judge(tag, record, err)
	switch {
	case verdict.evidence == "", !verdict.ordered && e.holdsBack(record, verdict.evidence):
		return false, nil
	case record == nil:
		if err != nil {
			verdict.evidence = fmt.Sprintf("%v; %s", err, verdict.evidence)
		}
		err = e.salvage(tag)
	default:
		err = (&held{e, lock, record, verdict}).remove(verdict.doomed)
	}
	if err != nil {
		e.Report(ledger.Failed, record, fmt.Sprintf("could not reap it (%s): %v", verdict.evidence, err))
		return false, err
	}
	e.Report(ledger.Reaped, record, verdict.evidence)
	return true, nil
}

func unlessBusy(err error) error {
	if errors.Is(err, filelock.ErrBusy) {
		return nil
	}
	return err
}

// sweep reaps on the side of another call, which it must not fail or hold up.
// What it passes over is reaped later, or when it is in the way, or on GC.
// more says that some were left only for lack of time.
func (e *Engine) sweep(tags []ledger.Tag) (more bool) {
	const budget, patience = time.Second, 5 * time.Second
	for _, tag := range tags {
		started := time.Now()
		_, _ = e.reap(tag, func(tag ledger.Tag, record *ledger.Record, loadErr error) sentence {
			if record != nil && slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
				return waitsForOthers(step) && time.Since(step.Failed).Abs() < e.RetryAfter
			}) {
				return sentence{}
			}
			verdict := e.byEvidence(tag, record, loadErr)
			if verdict.doomed != nil && e.sideWork > budget && slices.ContainsFunc(record.Steps, waitsForOthers) {
				more = true
				return sentence{}
			}
			verdict.patience = patience
			return verdict
		})
		e.sideWork += time.Since(started)
	}
	return more
}

// waitsForOthers reports whether removing a step can take a third party's or the cluster's time.
func waitsForOthers(step ledger.Step) bool {
	return step.Delegate != nil || step.Pooled != nil || step.Family != nil
}

// sweepFew keeps an ADD's cost flat, and still reaps faster than ADDs can leak.
func (e *Engine) sweepFew(own ledger.Tag) {
	tags, _ := e.Ledger.NextFew(4, own)
	e.sweep(tags)
}

func (e *Engine) sweepNoticed() {
	noticed := e.noticed
	e.noticed = nil
	e.sweep(noticed)
}

func (e *Engine) sweepAll() (more bool) {
	tags, _ := e.Ledger.Tags()
	return e.sweep(tags)
}

// outcome is what came of trying to make room. Of several tries, the highest counts.
type outcome int

const (
	stuck outcome = iota
	// pending means that room may come in a moment.
	pending
	freed
)

func outcomeOf(removed bool, err error) outcome {
	switch {
	case removed:
		return freed
	case errors.Is(err, filelock.ErrBusy):
		return pending
	}
	return stuck
}

// makeRoom repeats try while its outcome is pending, and reports whether it freed anything.
func makeRoom(try func() outcome) bool {
	deadline := time.Now().Add(2 * time.Second)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if result := try(); result != pending || time.Now().After(deadline) {
			return result == freed
		}
		time.Sleep(pause)
	}
}

// clear reaps those of the holders that are dead, and reports whether any was.
// A namespace ends a moment after its runtime lets go of it, so one whose path
// is gone gets that moment; so does another reaper that is at work already.
func (e *Engine) clear(holders []ledger.Tag) (progress bool) {
	return makeRoom(func() (result outcome) {
		holders = slices.DeleteFunc(holders, func(tag ledger.Tag) bool {
			reaped, err := e.reap(tag, e.byEvidence)
			record, loadErr := e.Ledger.Load(tag)
			// On a full disk a record keeps the steps that were removed, and could be reaped for ever.
			one := outcomeOf(reaped && (record == nil || !slices.ContainsFunc(record.Steps, unfinished)), err)
			if err == nil && (isDamaged(loadErr) || record != nil && record.Sandbox != nil && !e.atPath(record)) {
				one = max(one, pending)
			}
			result = max(result, one)
			return one == stuck
		})
		return result
	})
}
