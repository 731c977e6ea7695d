package attach

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Summary is an attachment as an operator sees it.
type Summary struct {
	ledger.Key
	Pod       ledger.Pod     `json:"pod,omitzero"`
	Addresses []netip.Prefix `json:"addresses"`
	// Ports are those that it holds now.
	Ports []ledger.Mapping `json:"ports"`
	// Unanswered are those of them that are of no use, as the container's routes and rp_filter stand.
	Unanswered []Unanswered  `json:"unanswered,omitempty"`
	Created    time.Time     `json:"created,omitzero"`
	State      reclaim.State `json:"state"`
	Evidence   string        `json:"evidence,omitempty"`

	Tag ledger.Tag `json:"-"`
	// Record is nil if it cannot be read.
	Record *ledger.Record `json:"-"`
}

// List returns the attachments, oldest first. A bare loopback is not one to an operator, nor is the head of a family.
func (e *Engine) List() ([]Summary, error) {
	e.Refresh()
	entries, err := e.Entries()
	if err != nil {
		return nil, err
	}
	list := []Summary{}
	for _, entry := range entries {
		if entry.Record != nil && !slices.ContainsFunc(entry.Record.Steps, func(step ledger.Step) bool { return !step.Loopback && (step.Group == nil || !step.Done) }) {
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

// ListAnswering is List with Unanswered, for which it enters each container that has ports.
func (e *Engine) ListAnswering() ([]Summary, error) {
	list, err := e.List()
	paths := e.replyPaths()
	for i, one := range list {
		list[i].Unanswered = paths.unanswered(one.Record, one.Ports)
	}
	return list, err
}

// summarize leaves out the verdict. The record may be nil.
func (e *Engine) summarize(tag ledger.Tag, record *ledger.Record) (Summary, error) {
	summary := Summary{Tag: tag, Record: record, Addresses: []netip.Prefix{}, Ports: []ledger.Mapping{}}
	if record == nil {
		return summary, nil
	}
	ports, err := e.Firewall.Held(record)
	summary.Key, summary.Pod, summary.Created = record.Key, record.Pod, record.Created
	summary.Addresses, summary.Ports = append(summary.Addresses, record.Addresses()...), append(summary.Ports, ports...)
	if len(summary.Addresses) == 0 {
		summary.Addresses = append(summary.Addresses, e.answered(record)...)
	}
	return summary, err
}
