package attach

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Repaired is what Repair found wrong with one attachment. With no Key, it is about what all attachments share.
type Repaired struct {
	ledger.Key
	Pod       ledger.Pod `json:"pod,omitzero"`
	Repaired  []string   `json:"mended"`
	Remaining []string   `json:"remaining"`
}

// Repair restores the last NetworkPolicy, and the host's side of every living attachment from its record.
func (e *Engine) Repair() ([]Repaired, error) {
	shared := Repaired{Remaining: []string{}}
	if e.Ledger.Exists() || e.lacksRecords() {
		if _, err := e.importHost(importOptions{}); err != nil {
			shared.Remaining = append(shared.Remaining, err.Error())
		} else if err := e.removeStaleSpoofChecks(); err != nil {
			shared.Remaining = append(shared.Remaining, err.Error())
		}
	}
	if err := e.restorePolicy(); err != nil {
		shared.Remaining = append(shared.Remaining, err.Error())
	}
	records, err := e.repairable()
	if err != nil {
		return nil, err
	}
	e.repairPorts(records)
	if records, err = e.repairable(); err != nil { // That may have changed some.
		return nil, err
	}
	results, _, err := e.repair(records, repairPass{
		inspect: func(records []*ledger.Record) (map[ledger.Tag]Report, error) {
			reports, _, err := e.Inspect(records)
			return reports, err
		},
		parts: allParts, restore: true, wait: true,
	})
	if shared.Repaired = append([]string{}, e.restored...); len(shared.Repaired)+len(shared.Remaining) > 0 {
		results = append(results, shared)
	}
	return results, err
}

// Backlog is what RepairLinks leaves to RepairRest.
type Backlog struct {
	records, drifted []*ledger.Record
	// Repaired says that links which rules may rest on were repaired.
	Repaired bool
	// Busy says that calls in flight kept some attachments from being repaired.
	Busy bool
}

// RepairLinks is the part of Repair that waits for no other call, and for no lock that is held while another program runs.
func (e *Engine) RepairLinks() (Backlog, error) {
	records, err := e.repairable()
	if err != nil {
		return Backlog{}, err
	}
	results, busy, err := e.repair(records, repairPass{inspect: inspectHostOnly, parts: linkParts})
	backlog, remains := Backlog{records: records, Busy: busy}, map[ledger.Key]bool{}
	for _, result := range results {
		backlog.Repaired, remains[result.Key] = backlog.Repaired || len(result.Repaired) > 0, len(result.Remaining) > 0
	}
	backlog.drifted = slices.DeleteFunc(slices.Clone(records), func(record *ledger.Record) bool { return !remains[record.Key] })
	return backlog, err
}

// RepairRest repairs the leases, MAC spoof checks and ports, which need the locks of their stores and of the
// firewall. It looks at the firewall's rules only if restore is set, or if it has had to repair anything.
func (e *Engine) RepairRest(backlog Backlog, restore bool) (busy bool, err error) {
	e.repairPorts(backlog.records)
	results, busy, err := e.repair(backlog.drifted, repairPass{inspect: inspectHostOnly, parts: lockedParts})
	if e.Ledger.UsedFirewall() && (restore || slices.ContainsFunc(results, func(r Repaired) bool { return len(r.Repaired) > 0 })) {
		err = errors.Join(err, e.Firewall.Rebuild())
	}
	return busy, errors.Join(err, e.Firewall.RepairLocalnet(), e.removeStaleSpoofChecks())
}

func inspectHostOnly(records []*ledger.Record) (map[ledger.Tag]Report, error) {
	return inspectHost(records), nil
}

// repairable returns the records that are this host's, oldest first.
func (e *Engine) repairable() ([]*ledger.Record, error) {
	records, err := e.Ledger.Records()
	records = slices.DeleteFunc(records, func(record *ledger.Record) bool { return !e.Sees(record) })
	slices.SortFunc(records, func(a, b *ledger.Record) int { return a.Created.Compare(b.Created) })
	return records, err
}

// repairPass says how far a repair goes.
type repairPass struct {
	inspect func([]*ledger.Record) (map[ledger.Tag]Report, error)
	parts   partKinds
	// restore has the firewall's rules put back after the links.
	restore bool
	// wait has the pass wait for the attachments that have a call in flight, once all others are repaired.
	wait bool
}

// repair repairs the drift that the pass finds. busy says that it has left out some attachments, because they had a
// call in flight.
func (e *Engine) repair(records []*ledger.Record, pass repairPass) (_ []Repaired, busy bool, _ error) {
	before, err := pass.inspect(records)
	records = slices.DeleteFunc(slices.Clone(records), func(record *ledger.Record) bool {
		return len(before[record.Tag()].Drift) == 0 || e.Death(record, "") != "" || e.Superseded(record)
	})
	errs := []error{err}
	if pass.parts&linkParts != 0 {
		errs = append(errs, link.SyncSteering(e.Ledger))
	}
	skipped, err := e.repairAll(records, pass)
	errs = append(errs, err)
	// A call that takes longer is waiting for a third party, which may hang.
	for deadline := time.Now().Add(5 * time.Second); pass.wait && len(skipped) > 0 && time.Now().Before(deadline); {
		if time.Sleep(20 * time.Millisecond); slices.ContainsFunc(skipped, func(record *ledger.Record) bool {
			return !e.Ledger.InFlight(record.Tag())
		}) {
			skipped, err = e.repairAll(skipped, pass)
			errs = append(errs, err)
		}
	}
	records = slices.DeleteFunc(records, func(record *ledger.Record) bool { return slices.Contains(skipped, record) })
	after, err := pass.inspect(records)
	results := []Repaired{}
	for _, record := range records {
		remaining := append([]string{}, after[record.Tag()].Drift...)
		repaired := slices.DeleteFunc(append([]string{}, before[record.Tag()].Drift...), func(fault string) bool {
			return slices.Contains(remaining, fault)
		})
		// What a DEL was taking apart meanwhile is no fault, even if a new ADD has followed.
		if current, _ := e.Ledger.Load(record.Tag()); current == nil ||
			!current.Created.Equal(record.Created) || len(repaired)+len(remaining) == 0 {
			continue
		}
		results = append(results, Repaired{record.Key, record.Pod, repaired, remaining})
		if len(repaired) > 0 {
			e.Report(ledger.Restored, record, "repaired: "+strings.Join(repaired, "; "))
		}
	}
	return results, len(skipped) > 0, errors.Join(append(errs, err)...)
}

// repairAll repairs the records, and returns those that it has skipped because a call held their lock.
func (e *Engine) repairAll(records []*ledger.Record, pass repairPass) (skipped []*ledger.Record, _ error) {
	var errs []error
	r := e.newRepairer(pass.parts, everything)
	for _, record := range records {
		if err := r.repairRecord(record.Tag(), ledger.Try); errors.Is(err, filelock.ErrBusy) {
			skipped = append(skipped, record)
		} else if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", record, err))
		}
	}
	if errs = append(errs, r.finish()); pass.restore && e.Ledger.UsedFirewall() {
		errs = append(errs, e.Firewall.Rebuild())
	}
	return skipped, errors.Join(errs...)
}

// partKinds divides the repairs by what they may have to wait for.
type partKinds int

const (
	linkParts partKinds = 1 << iota
	// lockedParts are those whose repair needs a lock that a hung program may hold: a lease store's, or the firewall's.
	lockedParts
	allParts = linkParts | lockedParts
)

// repairer repairs the host's side of any number of attachments, from one snapshot of the host.
type repairer struct {
	*Engine
	parts    partKinds
	selected func(ledger.Step) bool
	host     *hostSnapshot
	links    *link.Repair
	rules    nft.Conn
}

func (e *Engine) newRepairer(parts partKinds, selected func(ledger.Step) bool) *repairer {
	host := newHostSnapshot()
	return &repairer{Engine: e, parts: parts, selected: selected, host: host, links: link.NewRepair(&host.links, e.Ledger)}
}

func (r *repairer) finish() error {
	r.rules.Close()
	return r.links.Finish()
}

func (e *Engine) repairOne(tag ledger.Tag, selected func(ledger.Step) bool) error {
	r := e.newRepairer(allParts, selected)
	return errors.Join(r.repairRecord(tag, ledger.Wait), r.finish())
}

// repairRecord works under the attachment's lock, so that it brings back nothing that a DEL has removed.
func (r *repairer) repairRecord(tag ledger.Tag, access ledger.Access) error {
	lock, err := r.Ledger.Lock(tag, access)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := r.Ledger.Load(tag)
	if isCorrupt(err) {
		return nil // There is nothing to repair from, as for a record that was corrupt before the listing.
	} else if record == nil {
		return err
	}
	for _, step := range record.Steps {
		if step.Done && r.selected(step) {
			for _, k := range kindsIn(step.Parts) {
				err = errors.Join(err, r.repairPart(k, record, step.Parts))
			}
		}
	}
	return err
}

func (r *repairer) repairPart(k kind, record *ledger.Record, parts ledger.Parts) (err error) {
	if r.parts&lockedParts != 0 && k.repairLocked != nil {
		err = k.repairLocked(r, record, parts)
	}
	if r.parts&linkParts != 0 && k.repair != nil {
		err = errors.Join(err, k.repair(r, record, parts))
	}
	// A link that is gone, or went meanwhile, cannot be repaired. The inspection that follows reports it.
	if err != nil && k.hostLink != nil && isGone(k.hostLink(parts)) {
		return nil
	}
	return err
}

// isGone reports whether a link is certainly not on the host.
func isGone(host ledger.HostLink) bool {
	found, err := link.Find(host)
	return found == nil && err == nil
}
