package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/shape"
)

// Repaired is what Repair found wrong with one attachment or, with no Key, with what they share.
type Repaired struct {
	ledger.Key
	Pod       ledger.Pod `json:"pod,omitzero"`
	Mended    []string   `json:"mended"`
	Remaining []string   `json:"remaining"`
}

// Repair restores the last NetworkPolicy, and the host's side of every living attachment from its record.
func (e *Engine) Repair() ([]Repaired, error) {
	shared := Repaired{Remaining: []string{}}
	if err := e.restorePolicy(); err != nil {
		shared.Remaining = append(shared.Remaining, err.Error())
	}
	results, err := e.repair(func(records []*ledger.Record) (map[ledger.Tag]Report, error) {
		reports, _, err := e.Inspect(records)
		return reports, err
	}, e.Firewall.Restore)
	if shared.Mended = append([]string{}, e.restored...); len(shared.Mended)+len(shared.Remaining) > 0 {
		results = append(results, shared)
	}
	return results, err
}

// repair mends what inspect finds. restore, if not nil, follows the links.
func (e *Engine) repair(inspect func([]*ledger.Record) (map[ledger.Tag]Report, error), restore func() error) ([]Repaired, error) {
	entries, err := e.Ledger.All()
	if err != nil {
		return nil, err
	}
	var records []*ledger.Record
	for _, entry := range entries {
		if entry.Record != nil && e.judges(entry.Record) {
			records = append(records, entry.Record)
		}
	}
	slices.SortFunc(records, func(a, b *ledger.Record) int { return a.Created.Compare(b.Created) })
	e.repairPorts(records)
	before, err := inspect(records)
	records = slices.DeleteFunc(records, func(record *ledger.Record) bool { return len(before[record.Tag()].Drift) == 0 || e.dead(record) != "" })
	errs, survey := []error{err, link.TidySteering(e.Ledger)}, new(link.Survey)
	for _, record := range records {
		if err := e.mend(record.Tag(), survey, everything); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", record, err))
		}
	}
	if restore != nil && e.Ledger.UsedFirewall() {
		errs = append(errs, restore())
	}
	after, err := inspect(records)
	results := []Repaired{}
	for _, record := range records {
		remaining := append([]string{}, after[record.Tag()].Drift...)
		mended := slices.DeleteFunc(append([]string{}, before[record.Tag()].Drift...), func(fault string) bool { return slices.Contains(remaining, fault) })
		// What a DEL was taking apart is no fault, also if an ADD has followed.
		if current, _ := e.Ledger.Load(record.Tag()); current == nil || !current.Created.Equal(record.Created) || len(mended)+len(remaining) == 0 {
			continue
		}
		results = append(results, Repaired{record.Key, record.Pod, mended, remaining})
		if len(mended) > 0 {
			e.Report(ledger.Restored, record, "mended: "+strings.Join(mended, "; "))
		}
	}
	return results, errors.Join(append(errs, err)...)
}

// mend works under the attachment's lock, so that it revives nothing that a DEL has removed.
func (e *Engine) mend(tag ledger.Tag, survey *link.Survey, selected func(ledger.Step) bool) error {
	lock, err := e.Ledger.Lock(tag, ledger.Wait)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(tag)
	if isDamaged(err) {
		return nil // As for one that was torn before the listing: there is nothing to mend from.
	} else if record == nil {
		return err
	}
	for _, step := range record.Steps {
		if !step.Done || !selected(step) {
			continue
		}
		// With no sign that the container uses them, another plugin's DEL may have freed them.
		if step.Leases != nil && (hasLink(record) || e.onInterface(record, step.Leases.Addresses)) {
			err = errors.Join(err, ipam.Rewrite(*step.Leases, ipam.OwnerOf(record.Key)))
		} else if step.Leases != nil {
			err = errors.Join(err, ipam.RewriteTorn(*step.Leases, ipam.OwnerOf(record.Key)))
		}
		// A link that is gone, or went meanwhile, is past mending. The inspection tells of it.
		if linkErr := e.mendLink(record, step.Parts, survey); linkErr != nil && !lostLink(step.Parts) {
			err = errors.Join(err, linkErr)
		}
	}
	return err
}

// onInterface reports whether the container's interface has all the addresses.
func (e *Engine) onInterface(record *ledger.Record, addresses []netip.Prefix) bool {
	ns, _ := e.enter(record)
	if ns == nil {
		return false
	}
	defer ns.Close()
	return link.CheckInterface(ns, cni.Interface{Name: record.IfName}, "", false, addresses, nil) == nil
}

func (e *Engine) mendLink(record *ledger.Record, parts ledger.Parts, survey *link.Survey) (err error) {
	if parts.Veth != nil {
		err = errors.Join(e.guard(record), link.Mend(*parts.Veth, survey, e.Ledger))
		_, steerErr := link.Steer(*parts.Veth, record.Tag(), e.Ledger)
		err = errors.Join(err, steerErr)
	}
	if parts.Limit != nil && shape.Check(*parts.Limit) != nil {
		err = errors.Join(err, shape.Remove(*parts.Limit), shape.Make(*parts.Limit))
	}
	if parts.IsolatedPort != nil {
		err = errors.Join(err, link.Isolate(*parts.IsolatedPort, true))
	}
	return err
}

// lostLink reports whether the host's link that the parts rest on is gone.
func lostLink(parts ledger.Parts) bool {
	gone := func(host ledger.HostLink) bool {
		found, err := link.Find(host)
		return found == nil && err == nil
	}
	return parts.Veth != nil && gone(parts.Veth.Host) ||
		parts.Limit != nil && gone(parts.Limit.Link) ||
		parts.IsolatedPort != nil && gone(*parts.IsolatedPort)
}
