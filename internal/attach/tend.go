package attach

import (
	"errors"
	"fmt"

	"github.com/cleatnet/cleat/internal/ledger"
)

// These are the agent's rounds. None begins an epoch: that is left to the first
// call of a plugin, which then knows to look for unrecorded leases.

// Sweep reaps the attachments that are provably dead. more says that it had no time for some.
func (e *Engine) Sweep() (more bool) { return e.sweepAll() }

// SweepLeftovers removes the unrecorded leases and the reference plugins' rules
// that are provably dead. configured is as for Inventory.
func (e *Engine) SweepLeftovers(configured map[string]ledger.Store) error {
	items, err := e.Inventory(configured)
	for _, item := range items {
		if item.State != Dead || item.Record != nil || item.Kind == AttachmentItem || e.holdsBack(nil, fmt.Sprintf("%s: %s", item, item.Evidence)) {
			continue
		}
		_, removeErr := item.remove(false)
		err = errors.Join(err, removeErr)
	}
	return err
}

// Condemn reaps a container's attachments on evidence that the caller has.
func (e *Engine) Condemn(containerID, evidence string) error {
	entries, err := e.Ledger.All()
	for _, entry := range entries {
		if entry.Record == nil || entry.Record.ContainerID != containerID || !e.judges(entry.Record) {
			continue
		}
		_, reapErr := e.reap(entry.Tag, func(_ ledger.Tag, record *ledger.Record, _ error) sentence {
			if record == nil {
				return sentence{}
			}
			return sentence{evidence: evidence, doomed: everything}
		})
		err = errors.Join(err, unlessBusy(reapErr))
	}
	return err
}
