package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Thing is one link, route, lease, rule or setting.
type Thing struct {
	Kind  string `json:"kind"`
	Where string `json:"where,omitempty"`
	Text  string `json:"text"`
}

// Report is all that belongs to an attachment, and how the host differs from it.
type Report struct {
	Things []Thing  `json:"things"`
	Drift  []string `json:"drift,omitempty"`
}

// Inspect reports on each of the records. If it is given every record, orphans has the rules of Cleat's that no record
// needs.
func (e *Engine) Inspect(records []*ledger.Record) (reports map[ledger.Tag]Report, orphans map[ledger.Tag][]firewall.Entry, err error) {
	audit, err := e.Firewall.Audit(records)
	reports = inspectHost(records)
	for _, record := range records {
		report := reports[record.Tag()]
		report.Things = append([]Thing{{Kind: "record", Text: e.Ledger.RecordPath(record.Tag())}}, describe(record)...)
		var missing []firewall.Entry
		for _, entry := range audit.Needed[record.Tag()] {
			if !entry.Shared {
				report.Things = append(report.Things, Thing{"rule", entry.Backend, entry.Text})
			}
			if entry.Missing {
				missing = append(missing, entry)
			}
		}
		if len(missing) > 0 && !e.CutOff(record) {
			report.Drift = append(report.Drift, fmt.Sprintf("the firewall lacks %d of its entries, such as %s in %s",
				len(missing), missing[0].Text, missing[0].Backend))
		}
		reports[record.Tag()] = report
	}
	return reports, audit.Others, err
}

// inspectHost finds each record's drift in all but the firewall.
func inspectHost(records []*ledger.Record) map[ledger.Tag]Report {
	reports, host := map[ledger.Tag]Report{}, newHostSnapshot()
	for _, record := range records {
		var report Report
		for _, step := range record.Steps {
			if step.Done {
				report.Drift = append(report.Drift, flatten(host.check(record, step.Parts))...)
			}
		}
		if veth := record.Veth(); veth != nil && len(report.Drift) > 1 && !reclaim.HasLink(record) {
			report.Drift = flatten(host.links.Check(*veth)) // The missing link explains all other drift.
		}
		reports[record.Tag()] = report
	}
	return reports
}

func flatten(err error) (texts []string) {
	if joined, ok := errors.AsType[interface {
		error
		Unwrap() []error
	}](err); ok {
		for _, one := range joined.Unwrap() {
			texts = append(texts, flatten(one)...)
		}
	} else if err != nil {
		texts = append(texts, err.Error())
	}
	return texts
}

// description collects what one record's parts have made.
type description struct {
	record *ledger.Record
	things []Thing
}

func (d *description) add(kind, where, format string, args ...any) {
	d.things = append(d.things, Thing{kind, where, fmt.Sprintf(format, args...)})
}

// describe lists a record's parts as they were recorded. It leaves out the firewall's rules.
func describe(record *ledger.Record) []Thing {
	d := &description{record: record}
	for _, step := range record.Steps {
		for _, k := range kindsIn(step.Parts) {
			if k.describe != nil {
				k.describe(d, step.Parts)
			}
		}
	}
	return d.things
}

// Summary is an attachment as an operator sees it.
type Summary struct {
	ledger.Key
	Pod       ledger.Pod     `json:"pod,omitzero"`
	Addresses []netip.Prefix `json:"addresses"`
	// Ports are the host ports that the attachment holds now.
	Ports []ledger.Mapping `json:"ports"`
	// Unanswered are the ports on which the container cannot answer, with its present routes and rp_filter.
	Unanswered []Unanswered  `json:"unanswered,omitempty"`
	Created    time.Time     `json:"created,omitzero"`
	State      reclaim.State `json:"state"`
	Evidence   string        `json:"evidence,omitempty"`

	Tag ledger.Tag `json:"-"`
	// Record is nil if it cannot be read.
	Record *ledger.Record `json:"-"`
}

// List returns the attachments, oldest first. It leaves out a bare loopback and the parent of a network group, which
// an operator would not call attachments.
func (e *Engine) List() ([]Summary, error) {
	e.Refresh()
	entries, err := e.Entries()
	if err != nil {
		return nil, err
	}
	list := []Summary{}
	for _, entry := range entries {
		if entry.Record != nil && !slices.ContainsFunc(entry.Record.Steps, func(step ledger.Step) bool {
			return !step.Loopback && (step.Group == nil || !step.Done)
		}) {
			continue
		}
		summary, err := e.summarize(entry.Tag, entry.Record)
		if err != nil {
			return nil, err
		}
		if entry.Record != nil {
			summary.State, summary.Evidence = e.Verdict(entry.Record, "")
		} else {
			summary.State, summary.Evidence = reclaim.Unknown, entry.Err.Error()
		}
		list = append(list, summary)
	}
	slices.SortFunc(list, func(a, b Summary) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Tag, b.Tag)) })
	return list, nil
}

// ListAnswering is List, and also fills in Unanswered. For that it enters each container that has ports.
func (e *Engine) ListAnswering() ([]Summary, error) {
	list, err := e.List()
	paths := e.replyPaths()
	for i, one := range list {
		list[i].Unanswered = paths.unanswered(one.Record, one.Ports)
	}
	return list, err
}

// summarize fills in all but the verdict. The record may be nil.
func (e *Engine) summarize(tag ledger.Tag, record *ledger.Record) (Summary, error) {
	summary := Summary{Tag: tag, Record: record, Addresses: []netip.Prefix{}, Ports: []ledger.Mapping{}}
	if record == nil {
		return summary, nil
	}
	ports, err := e.Firewall.Held(record)
	summary.Key, summary.Pod, summary.Created = record.Key, record.Pod, record.Created
	summary.Addresses, summary.Ports = append(summary.Addresses, record.Addresses()...), append(summary.Ports, ports...)
	if len(summary.Addresses) == 0 {
		summary.Addresses = append(summary.Addresses, e.resultAddresses(record)...)
	}
	return summary, err
}
