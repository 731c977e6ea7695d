package firewall

import (
	"errors"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall/ipset"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Entry is one thing of Cleat's that is in the firewall, or should be.
type Entry struct {
	Backend string `json:"backend"`
	Text    string `json:"text"`
	Missing bool   `json:"missing,omitempty"`
	// Shared is true for an entry that several attachments may depend on.
	Shared bool `json:"shared,omitempty"`
}

// Audit is the firewall compared with some records.
type Audit struct {
	// Needed has the entries that each record's claims call for.
	Needed map[ledger.Tag][]Entry
	// Others has the entries that no record needs, by their owner.
	Others map[ledger.Tag][]Entry
}

// Audit compares the firewall with the records. It changes nothing.
func (f *Firewall) Audit(records []*ledger.Record) (Audit, error) {
	audit := Audit{Needed: map[ledger.Tag][]Entry{}, Others: map[ledger.Tag][]Entry{}}
	var parts []ledger.Firewall
	for _, record := range records {
		parts = append(parts, record.Firewalls()...)
	}
	s, err := f.begin(parts...)
	if err != nil {
		return audit, err
	}
	defer s.end()
	var all []model.Rules
	localnets := map[string][]Entry{}
	for _, record := range records {
		for _, part := range record.Firewalls() {
			rules := s.claims.held(record.Tag(), part)
			all = append(all, rules)
			audit.Needed[rules.Owner] = append(audit.Needed[rules.Owner], s.auditLocalnet(rules, localnets)...)
		}
	}
	for _, p := range s.locations {
		err = errors.Join(err, audit.add(p, all))
	}
	sets, setsErr := ipset.Own()
	for _, name := range sets {
		audit.Others[""] = append(audit.Others[""], Entry{Backend: "ipset", Text: "set " + name, Shared: true})
	}
	objects, zoneErr := s.firewalld.Objects(s.podNetworks())
	for _, text := range objects {
		audit.Others[""] = append(audit.Others[""], Entry{Backend: "firewalld", Text: text, Shared: true})
	}
	for _, entries := range audit.Others {
		slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(a.Text, b.Text) })
	}
	return audit, errors.Join(err, setsErr, zoneErr, s.claims.err)
}

func (a Audit) add(p *location, all []model.Rules) error {
	have, err := p.read()
	if err != nil {
		return err
	}
	present, needed := working(have), map[string]bool{}
	for _, rules := range all {
		for _, item := range model.Unique(p.Render(rules)) {
			label := item.Label()
			needed[label.Key] = true
			a.Needed[rules.Owner] = append(a.Needed[rules.Owner],
				Entry{p.name, model.Describe(item), !present[label], label.Owner == ""})
		}
	}
	for _, item := range have {
		if label := item.Label(); !needed[label.Key] {
			a.Others[label.Owner] = append(a.Others[label.Owner],
				Entry{Backend: p.name, Text: model.Describe(item), Shared: label.Owner == ""})
		}
	}
	return nil
}

// working returns the labels of the items. An Untidy item counts as correct, since it does its job.
func working(items []model.Item) map[model.Label]bool {
	labels := map[model.Label]bool{}
	for _, item := range items {
		label := item.Label()
		if label.Value == model.Untidy {
			label.Value = ""
		}
		labels[label] = true
	}
	return labels
}

// Rebuild is like Repair, but rebuilds the rules from the records even if the kernel matches the stored summary.
func (f *Firewall) Rebuild() error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error { return s.rebuild(nil, "") })
}

// Erase removes everything of Cleat's from the firewall, whoever owns it.
func (f *Firewall) Erase() error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error {
		_, err := s.converge(s.locations, nil, func(ledger.Tag) bool { return false })
		s.summary.Tallies = nil
		return errors.Join(err, removeIdleSets(), s.firewalld.Erase(s.podNetworks()))
	})
}
