package attach

import (
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Source is where today's configuration gets addresses: a store, a third party,
// the cluster's pools, or none. It matters only for what no record speaks for.
type Source struct {
	Store    ledger.Store
	Delegate *ledger.Delegate
	Pooled   *ledger.Pooled
	// Device is set if the interface is a host's device, with what the configuration says of it.
	Device *ledger.Device
}

// Del removes the plugin's steps, and all others too if it made the link.
func (e *Engine) Del(key ledger.Key, role Role, hints Hints) error {
	go ledger.Prepare()
	// The reference plugins may have added this ID too.
	theirs := role == Link && e.incumbentsKnow(key)
	record, err := e.del(key, role, nil, sentence{})
	var notes []string
	if deferred(err) {
		// All else is gone, and the record stays for when the plugin or the API server is back.
		e.Report(ledger.Warned, record, err.Error())
	} else if err != nil {
		return err
	}
	if record == nil {
		record, notes = &ledger.Record{Key: key}, []string{"it had no record"}
		if role == Link {
			if err := e.removeStrays(key); err != nil {
				return err
			}
			e.sweepRenamed(key)
		}
	}
	recorded := slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return step.Plugin == e.plugin || role == Link && step.Family != nil })
	// Reading every lease is slow. One of theirs that no rule gives away is left to the reaper, where that can judge it.
	reaperCan := role == Link && !theirs && record.Leases() != nil && record.Leases().Visible()
	if !recorded || role != Meta && !reaperCan {
		if recorded {
			hints = Hints{Source: Source{Store: hints.Store}}
		}
		var removed []adopt.Kind
		leased, err := unrecordedLeases(record, recorded, hints.Store)
		if err == nil {
			removed, err = e.delUnrecorded(key, role, hints, leased)
		}
		if err != nil && !recorded {
			return err
		} else if err != nil {
			e.Report(ledger.Warned, record, "could not remove what the reference plugins left under this ID: "+err.Error())
		}
		for _, kind := range removed {
			notes = append(notes, "removed the reference plugins' "+string(kind))
		}
	}
	e.Report(ledger.Deleted, record, strings.Join(notes, "; "))
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
	}
	return nil
}

// del returns the record as it was. With a head, it spares one that is not that head's member.
func (e *Engine) del(key ledger.Key, role Role, head *ledger.Key, verdict sentence) (*ledger.Record, error) {
	tag := key.Tag()
	linked := sync.OnceValue(func() bool { _, found, _ := link.RecoverVeth(tag); return found })
	if !e.Ledger.Exists() && !linked() {
		return nil, nil // Nor could a lock be made, if the disk is full.
	}
	lock, err := e.Ledger.Lock(tag, role.access(tag))
	if err != nil {
		return nil, err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(tag)
	switch {
	case isDamaged(err), err == nil && record == nil && role == Link && linked():
		return nil, e.salvage(tag)
	case err != nil:
		return nil, err
	case record == nil:
		return nil, e.Ledger.Delete(tag) // A killed ADD may have left a draft.
	case head != nil && (record.Head == nil || *record.Head != *head):
		return nil, nil
	}
	before := *record
	before.Steps = slices.Clone(record.Steps)
	return &before, (&held{Engine: e, lock: lock, record: record, sentence: verdict}).remove(func(step ledger.Step) bool { return role.ownsAll(tag) || step.Plugin == e.plugin })
}

// sweepRenamed looks at the container's attachments under other network names.
// They must be dead to go: this DEL may follow an ADD that failed on their interface.
func (e *Engine) sweepRenamed(key ledger.Key) {
	entries, _ := e.Ledger.All()
	for _, entry := range entries {
		if entry.Record != nil && entry.Record.ContainerID == key.ContainerID {
			e.sweep([]ledger.Tag{entry.Tag})
		}
	}
}
