package attach

import (
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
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
	defer e.Finish()
	// This comes first, while the other core prepares.
	if role == Link {
		found, err := migrate.Find(e.Firewall, migrate.Query{Kinds: migrate.Kinds, Key: &key})
		hints.noLeftovers = len(found) == 0 && err == nil
	}
	record, notes, err := e.del(key, role, hints, nil)
	if deferred(err) {
		// All else is gone, and the record stays for when the plugin, the API server or the disk is back.
		e.Report(ledger.Warned, record, err.Error())
	} else if err != nil {
		return err
	}
	if !e.hadStep(record, role) {
		if err := e.forwardDel(key, hints.Source); err != nil {
			return err
		}
	}
	if record == nil {
		record, notes = &ledger.Record{Key: key}, append([]string{"it had no record"}, notes...)
		if role == Link {
			if err := e.removeStrays(key); err != nil {
				return err
			}
			e.sweepRenamed(key)
		}
	}
	e.Report(ledger.Deleted, record, strings.Join(notes, "; "))
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
		e.needImport = e.needImport || e.Ledger.Exists()
	}
	return nil
}

// del returns the record as it was. With a head, it spares one that is not that head's member.
func (e *Engine) del(key ledger.Key, role Role, hints Hints, head *held) (before *ledger.Record, notes []string, err error) {
	tag := key.Tag()
	linked := sync.OnceValue(func() bool { _, found, _ := link.RecoverVeth(tag); return found })
	if !e.Ledger.Exists() && !e.Ledger.HasCopy(tag) && !linked() {
		notes, err = e.delUnrecorded(key, role, hints, nil) // No lock could be made, if the disk is full.
		return nil, notes, err
	}
	h, err := e.lock(tag, role.access(tag))
	if err != nil {
		return nil, nil, err
	}
	defer h.unlock()
	if head != nil {
		h.reaper, h.reason = head.reaper, head.reason
	}
	switch h.record, err = e.loadLatest(tag); {
	case isDamaged(err), err == nil && h.record == nil && role == Link:
		err = e.removeByTag(tag)
	case err != nil:
	case h.record == nil:
		err = e.Ledger.Delete(tag) // A killed ADD may have left a draft.
	case head != nil && (h.record.Parent == nil || *h.record.Parent != head.record.Key):
		return nil, nil, nil
	default:
		before = new(*h.record)
		before.Steps = slices.Clone(before.Steps)
		if head != nil && head.reason == "" && before.Leases() != nil {
			hints = Hints{Source: Source{Store: before.Leases().Store}, noLeftovers: true}
		}
		err = h.remove(func(step ledger.Step) bool { return role.ownsAll(tag) || step.Plugin == e.plugin })
	}
	if err != nil || head != nil && hints.Store.Dir == "" {
		return before, nil, err
	}
	notes, err = e.delUnrecorded(key, role, hints, before)
	return before, notes, err
}

// sweepRenamed looks at the container's attachments under other network names.
// They must be dead to go: this DEL may follow an ADD that failed on their interface.
func (e *Engine) sweepRenamed(key ledger.Key) {
	records, _ := e.Ledger.Records()
	for _, record := range records {
		if record.ContainerID == key.ContainerID {
			e.sweep([]ledger.Tag{record.Tag()})
		}
	}
}
