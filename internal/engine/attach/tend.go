package attach

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/ledger"
)

// These are the agent's rounds. None begins an epoch: that is left to the first call of a plugin.

// Sweep reaps the attachments that are provably dead. more says that it had no time for some.
func (e *Engine) Sweep() (more bool) {
	if e.hasBadRecords() {
		e.needImport = true
		e.Finish()
	}
	// Those whose third party has failed most lately come last, so that hung ones cannot take all the time.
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

// SweepLeftovers removes all that has no record and is provably dead. configured is as for Inventory.
func (e *Engine) SweepLeftovers(configured map[string]ledger.Store) error {
	_, err := e.importHost(importing{Scope: reclaim.Scope{Stores: configured}, onTheSide: true, reaps: func(*reclaim.Attachment) bool { return true }})
	return err
}

// ReapContainer reaps a container's attachments on its runtime's word.
func (e *Engine) ReapContainer(containerID, reason string) (err error) {
	for _, record := range e.Records() {
		if record.ContainerID == containerID {
			_, reapErr := e.reap(record, reaper{omitted: func(*ledger.Record) string { return reason }})
			err = errors.Join(err, unlessBusy(reapErr))
		}
	}
	return err
}
