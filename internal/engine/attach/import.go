package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// importOptions say how far an import goes.
type importOptions struct {
	reclaim.Scope
	// reaps selects which of the reference plugins' dead containers to remove. The dead that bear Cleat's tag always go.
	reaps func(*reclaim.Attachment) bool
	// done, if not nil, reports whether another call has done this import while this one waited for the lock.
	done func() bool
}

// dead returns the dead attachments that have things which no record names, and that this import is to remove.
func (o importOptions) dead(snapshot *reclaim.Snapshot) []*reclaim.Attachment {
	return slices.DeleteFunc(slices.Clone(snapshot.Attachments), func(a *reclaim.Attachment) bool {
		selected := a.Tagged != nil || o.reaps != nil && o.reaps(a)
		return a.State != reclaim.Dead || !a.Unrecorded() || !selected
	})
}

// importHost brings the files in line with the kernel, and removes what the dead have left with no record. It reports
// whether it has changed anything. The caller holds no lock.
func (e *Engine) importHost(options importOptions) (changed bool, _ error) {
	unlock, err := e.lockHost(filelock.Timeout)
	if err != nil {
		return false, err
	}
	defer unlock()
	if options.done != nil && options.done() {
		return true, nil
	}
	return e.importLocked(options)
}

// importIfNeeded is importHost for a caller that can do without. It keeps other calls waiting only if a look without
// the lock has found work, and gives up if they keep it waiting for a second.
func (e *Engine) importIfNeeded(options importOptions) error {
	if !e.hasWork(options) {
		return nil
	}
	unlock, err := e.lockHost(time.Second)
	if errors.Is(err, filelock.ErrTimeout) {
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	_, err = e.importLocked(options)
	return err
}

func (e *Engine) importLocked(options importOptions) (changed bool, _ error) {
	snapshot, changed, err := e.restoreFiles(options.Scope)
	if snapshot == nil {
		return changed, err
	}
	dead := slices.DeleteFunc(options.dead(snapshot), func(a *reclaim.Attachment) bool {
		return a.Reason != unlisted && e.reportsOnly(&ledger.Record{Key: a.Key}, a.Reason)
	})
	failures := e.reapImported(dead)
	for _, failure := range failures {
		err = errors.Join(err, failure)
	}
	if request := options.Request; request != nil {
		request.Imported = snapshot.InUse(*request)
		err = errors.Join(err, e.stores().Verify(request.Store.Dir, request.Imported, request.Siblings...))
	}
	return changed || len(dead) > len(failures), err
}

// restoreFiles looks at the locked host, and gives the living their records, copies and claims again. The snapshot is
// nil if it could not look. With a snapshot, the error tells what it could not read or write.
func (e *Engine) restoreFiles(scope reclaim.Scope) (snapshot *reclaim.Snapshot, changed bool, err error) {
	changed, err = e.restoreRecords()
	snapshot, importErr := e.Import(e.Firewall, scope)
	if importErr != nil {
		return nil, changed, importErr
	}
	for _, a := range snapshot.Attachments {
		// A copy would vouch for a record that may have come from a backup.
		if a.Record != nil && a.State == reclaim.Alive && e.LinkState(a.Record) == reclaim.LinkPresent {
			e.Ledger.EnsureCopy(a.Tag)
		}
	}
	snapshot.NoteHolders(e.Ledger)
	if snapshot.Verifiable && (!snapshot.Verified || changed) {
		err = errors.Join(err, ledger.UnlessReadOnly(e.Firewall.VerifyClaims(snapshot.Survivors(e.Ledger))))
	}
	e.Firewall.Imported = true
	return snapshot, changed, errors.Join(err, snapshot.Partial)
}

// restoreRecords undoes what deleting the files, or restoring them from a backup, has done to records and their leases.
func (e *Engine) restoreRecords() (changed bool, _ error) {
	copies, err := e.Ledger.Copies()
	for _, tag := range copies {
		if e.Ledger.Outdated(tag) {
			_, _ = e.loadLatest(tag)
			changed = true
		}
	}
	e.Refresh()
	for _, record := range e.Records() {
		// The firewall follows the records, and would send the later container's ports to the earlier one's address.
		if e.Superseded(record) && !e.Ledger.InFlight(record.Tag()) && e.Ledger.DeleteStale(record.Tag()) == nil {
			e.Report(ledger.Restored, record, "dropped its record, which was that of an earlier container with this ID")
			changed = true
			continue
		}
		wrong := e.LeasesOfOthers(record)
		if len(wrong.Addresses) > 0 && e.stores().Reassign(wrong, ipam.OwnerOf(record.Key)) == nil {
			e.Report(ledger.Restored, record, fmt.Sprintf("put back its leases on %v, which named a container that does not have them",
				wrong.Addresses))
			changed = true
		}
	}
	return changed, err
}

// hasWork reports whether an import would change anything. It looks without the lock, and so may take a call in flight
// for work.
func (e *Engine) hasWork(options importOptions) bool {
	if e.lacksRecords() {
		return true
	}
	book := *e.Ledger
	book.ReadOnly = true // The host may not use Cleat yet, and a look must not make a ledger.
	wall := &firewall.Firewall{Ledger: &book, Owners: owners{e}}
	defer wall.Close()
	snapshot, err := e.Import(wall, options.Scope)
	if err != nil || len(options.dead(snapshot)) > 0 {
		return true
	}
	if slices.ContainsFunc(e.Records(), func(record *ledger.Record) bool {
		return len(e.LeasesOfOthers(record).Addresses) > 0 || e.Superseded(record)
	}) {
		return true
	}
	hasTag := func(a *reclaim.Attachment) bool { return a.Tagged != nil }
	return !snapshot.Verified && (book.Exists() || book.UsedFirewall() || slices.ContainsFunc(snapshot.Attachments, hasTag))
}

// lacksRecords reports whether some record must be put back from its copy.
func (e *Engine) lacksRecords() bool {
	copies, _ := e.Ledger.Copies()
	return slices.ContainsFunc(copies, e.Ledger.Outdated)
}

// hasBadRecords reads the ledger afresh, and reports whether some record is lost, out of date or corrupt.
func (e *Engine) hasBadRecords() bool {
	e.Refresh()
	entries, _ := e.Entries()
	return e.lacksRecords() || slices.ContainsFunc(entries, func(entry ledger.Entry) bool { return isCorrupt(entry.Err) })
}

// reapImported removes what dead attachments have left with no record. It removes them all in one go, and one by one
// if that fails.
func (e *Engine) reapImported(dead []*reclaim.Attachment) (failures map[*reclaim.Attachment]error) {
	failures = map[*reclaim.Attachment]error{}
	together := len(dead) == 0 || e.removeUnrecorded(dead...) == nil
	for _, a := range dead {
		about := &ledger.Record{Key: a.Key}
		if !together {
			if err := e.removeUnrecorded(a); err != nil {
				failures[a] = err
				e.Report(ledger.Failed, about, fmt.Sprintf("could not reap it (%s): %v", a.Reason, err))
				continue
			}
		}
		if a.Tagged != nil {
			e.Report(ledger.Reaped, about, fmt.Sprintf("%v; %s", cmp.Or(a.Err, errNoRecord), a.Reason))
		}
		for _, leftover := range a.Leftovers {
			e.Report(ledger.Reaped, about, fmt.Sprintf("removed the reference plugins' %s (%s in %s): %s",
				leftover.Kind, leftover.Name, leftover.Where, a.Reason))
		}
		for _, lease := range a.Leases {
			migrate.ForgetFlannelPod(a.Key)
			e.Report(ledger.Reaped, about, fmt.Sprintf("freed the unrecorded lease on %s: %s", lease.Addr, a.Reason))
		}
	}
	return failures
}

// Finish ends a call, once it holds no lock. It does the work for other attachments that the call has come across.
func (e *Engine) Finish() {
	if e.needImport && !e.Ledger.ReadOnly {
		err := e.importIfNeeded(importOptions{})
		// The firewall's cache knows nothing of a record that has come back.
		if err == nil && e.Ledger.UsedFirewall() {
			err = e.Firewall.Rebuild()
		}
		if err != nil {
			e.Report(ledger.Warned, nil, "could not compare the ledger with the host: "+err.Error())
		}
	}
	foundDead := e.foundDead
	e.foundDead = nil
	e.sweep(foundDead)
	e.needImport, e.Firewall.Imported = false, false
}
