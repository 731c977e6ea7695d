package attach

import (
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/delegate"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Source is where today's configuration gets addresses: a store, a third party,
// or neither. It matters only for what no record speaks for.
type Source struct {
	Store    ledger.Store
	Delegate *ledger.Delegate
}

// Del removes the plugin's steps, and all others too if it made the link.
func (e *Engine) Del(key ledger.Key, role Role, source Source) error {
	record, err := e.del(key, role)
	if err != nil {
		return err
	}
	leased := record != nil && slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
		return step.Leases != nil || step.Delegate != nil
	})
	if !leased {
		if err := releaseUnrecorded(key, source); err != nil {
			return err
		}
	}
	detail := ""
	if record == nil {
		record, detail = &ledger.Record{Key: key}, "it had no record"
		if role == Link {
			e.sweepRenamed(key)
		}
	}
	e.Report(ledger.Deleted, record, detail)
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
	}
	return nil
}

// del returns the record as it was.
func (e *Engine) del(key ledger.Key, role Role) (*ledger.Record, error) {
	tag := key.Tag()
	_, linked, _ := link.Recover(link.NewVeth(tag).Name)
	if !linked && !e.Ledger.Exists() {
		return nil, nil // Nor could a lock be made, if the disk is full.
	}
	lock, err := e.Ledger.Lock(tag, role.access())
	if err != nil {
		return nil, err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(tag)
	switch {
	case isDamaged(err), err == nil && record == nil && linked && role == Link:
		return nil, e.salvage(tag)
	case err != nil:
		return nil, err
	case record == nil:
		return nil, e.Ledger.Delete(tag) // A killed ADD may have left a draft.
	}
	before := *record
	before.Steps = slices.Clone(record.Steps)
	return &before, (&held{e, lock, record}).remove(func(step ledger.Step) bool { return role == Link || step.Plugin == e.plugin })
}

// releaseUnrecorded frees the addresses of a container that another plugin
// added, or whose record was torn.
func releaseUnrecorded(key ledger.Key, source Source) error {
	if source.Store.Dir != "" {
		return releaseByName(source.Store, ipam.OwnerOf(key))
	} else if source.Delegate == nil {
		return nil
	}
	// Most such DELs are repeats, or follow an ADD that it refused. They must not fail for ever.
	_, err := delegate.Call{Delegate: *source.Delegate, Verb: "DEL", Key: key, Timeout: delegateTimeout}.Run()
	if _, refused := errors.AsType[*delegate.RefusedError](err); errors.Is(err, delegate.ErrNotFound) || refused && cni.CodeOf(err) != cni.TryAgainLater {
		return nil
	}
	return err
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
