// Package firewall puts firewall parts in force: masquerade, published ports,
// forwarding and isolation, in whichever back ends the host needs them.
//
// The rules are built from the claims in the ledger. A claim is written before its rule is made, and deleted after its rule
// is removed, so a killed call never leaves a rule that no claim leads to.
package firewall

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Owners is what the firewall needs to know of attachments.
type Owners interface {
	Presence(*ledger.Record) Presence
	// NeedImport says that the claims are not verified, or that a record needs putting back.
	NeedImport()
	// ReferencePublishesOn reports whether the reference portmap plugin has IPv4 ports that lead to a link.
	ReferencePublishesOn(link string) bool
	// Report logs an event. The record may be nil.
	Report(kind ledger.EventKind, about *ledger.Record, detail string)
}

// Presence says whether an attachment's rules belong in this namespace.
type Presence int

// The answers.
const (
	Here Presence = iota
	Gone
	Elsewhere
	// InDoubt keeps the rules that the attachment has, and puts none back.
	InDoubt
)

// Firewall is the firewall of the caller's namespace.
type Firewall struct {
	Ledger *ledger.Ledger
	Owners Owners
	// Imported says that this call has just run an import, which verifies the claims as far as that is possible.
	Imported bool

	// unwritten are the claims that the last import found and could not write, as on a read-only or full disk.
	unwritten map[ledger.Claim][]ledger.Tag

	conn   nft.Conn
	legacy iptables.Legacy
	flows  portChanges
}

// Close releases the firewall's socket.
func (f *Firewall) Close() { f.conn.Close() }

// change runs fn under the firewall's lock. fn is told whether the kernel's rules are still as the last call left them.
func (f *Firewall) change(how comparison, parts []ledger.Firewall, fn func(s *session, intact bool) error) error {
	s, err := f.begin(parts...)
	if err != nil {
		return err
	}
	s.verified = true
	s.verify()
	intact := s.intact(how)
	// The summary is deleted first, so that if this call is killed, the next one rebuilds everything. On a read-only disk it
	// stays, but then no longer matches the kernel, which has the same effect.
	if err = ledger.UnlessReadOnly(f.Ledger.DropCache(summaryCache)); err == nil && !intact {
		err = ledger.UnlessReadOnly(f.Ledger.DropClaimDraft())
	}
	if err == nil {
		err = fn(s, intact)
	}
	if err == nil {
		// Only releases of claims are still pending here. On a read-only disk they are repeated once it can be written.
		err = ledger.UnlessReadOnly(s.claims.commit())
	}
	// Until the claims are verified, other attachments may lack rules.
	if err == nil && len(s.claims.pending) == 0 && (s.verified || f.Imported) {
		s.storeSummary()
	}
	s.end()
	if s.tookOver { // The port's last holder may still be running, and answer.
		f.deleteFlows(f.flows)
	}
	f.FlushFlows()
	return err
}

// Ensure makes the rules of a part that has just been added to record, and returns the ports that it took from other
// attachments. The error is a *TakenError if another attachment keeps a port, and ledger.ErrUnverified if the claims need an
// import first.
func (f *Firewall) Ensure(record *ledger.Record, part ledger.Firewall,
	outcomeFor func(holder ledger.Tag) Outcome) (won []Conflict, err error) {
	tag := record.Tag()
	var taken error
	err = f.change(quickCheck, []ledger.Firewall{part}, func(s *session, intact bool) error {
		if err := s.snapshot.requireMarkChain(part); err != nil {
			return err
		}
		if !s.verified && !f.Imported {
			taken = ledger.ErrUnverified
			return nil
		}
		if won, taken = s.claims.take(tag, part, outcomeFor); taken != nil {
			s.claims = claims{ledger: f.Ledger}
			return nil
		}
		s.tookOver = len(won) > 0
		if part.Ports != nil {
			f.Ledger.ForgetYielded(tag)
		}
		if err := s.claims.commit(); err != nil {
			return err
		}
		for holder, lost := range s.claims.yielded {
			f.Ledger.NoteYielded(holder, lost)
		}
		if link := part.Localnet(); link != "" {
			if err := s.joinLocalnet(tag, link); err != nil {
				return err
			}
		}
		rules := s.claims.held(tag, part)
		if err := s.reconcile(intact, tag, record, nil, []model.Rules{rules}); err != nil {
			return err
		}
		f.flows.arriving(rules)
		if part.Forward != nil {
			for _, chain := range s.snapshot.obstacles(s.firewalld.Blocks) {
				f.Owners.Report(ledger.Warned, record, chain.Name+" drops forwarded traffic that it does not accept, and "+
					"Cleat leaves it as it is; accept the container's subnet there if it is cut off")
			}
		}
		return s.enableLocalnet(rules)
	})
	return won, errors.Join(taken, err)
}

// Remove deletes the rules of some parts. remaining is their record without those parts.
func (f *Firewall) Remove(remaining *ledger.Record, parts []ledger.Firewall) error {
	tag, kept := remaining.Tag(), remaining.Firewalls()
	return f.change(quickCheck, parts, func(s *session, intact bool) error {
		var leaving []model.Rules
		for _, part := range parts {
			leaving = append(leaving, s.claims.held(tag, part))
			f.flows.leaving(part)
		}
		// Two plugins of one chain may have asked for the same thing.
		wanted := map[ledger.Claim]int{}
		for _, claim := range claimsOf(tag, kept...) {
			wanted[claim]++
		}
		for _, claim := range claimsOf(tag, parts...) {
			if wanted[claim]++; wanted[claim] > 1 {
				s.claims.affectsOthers = true
			} else {
				s.claims.release(tag, claim)
			}
		}
		for _, part := range parts {
			link := part.Localnet()
			if link == "" || slices.ContainsFunc(kept, func(other ledger.Firewall) bool { return other.Localnet() == link }) {
				continue
			}
			if err := ledger.UnlessReadOnly(s.leaveLocalnet(tag, f.Ledger.Localnet(link))); err != nil {
				return err
			}
		}
		return s.reconcile(intact && s.verified, tag, remaining, leaving, nil)
	})
}

// Amend saves a record whose parts have changed but need the same claims, and brings the rules in line. The caller holds the
// attachment's lock. The record is saved here, so that the next call rebuilds the rules if this one is killed.
func (f *Firewall) Amend(record *ledger.Record) error {
	return f.change(quickCheck, record.Firewalls(), func(s *session, _ bool) error {
		if err := f.Ledger.Save(record); err != nil {
			return err
		}
		return s.rebuild(record, record.Tag())
	})
}

// Repair puts back the rules that another program has flushed or deleted.
func (f *Firewall) Repair() error { return f.repair(fullCheck) }

// RepairQuickly is Repair at a flat cost. It can miss a change to single elements of a large table.
func (f *Firewall) RepairQuickly() error { return f.repair(quickCheck) }

func (f *Firewall) repair(how comparison) error {
	if !f.Ledger.UsedFirewall() {
		return nil
	}
	return f.change(how, nil, func(s *session, intact bool) error {
		if intact && !s.calicoRulesOutdated() {
			return nil
		}
		return s.rebuild(nil, "")
	})
}

// Held returns the mappings that an attachment has in force.
func (f *Firewall) Held(record *ledger.Record) (mappings []ledger.Mapping, err error) {
	c := claims{ledger: f.Ledger}
	for _, part := range record.Firewalls() {
		mappings = append(mappings, c.held(record.Tag(), part).Mappings()...)
	}
	return mappings, c.err
}

// Check reports whatever is missing of a part.
func (f *Firewall) Check(tag ledger.Tag, part ledger.Firewall) error {
	s, err := f.begin(part)
	if err != nil {
		return err
	}
	defer s.end()
	var gaps []error
	for _, mapping := range part.Mappings() {
		if !slices.Contains(s.claims.holders(mapping.Claim()), tag) {
			gaps = append(gaps, fmt.Errorf("host port %s has passed to another container", mapping))
		}
	}
	rules := s.claims.held(tag, part)
	for _, p := range s.locations {
		missing, err := p.missing(rules)
		if len(missing) > 0 {
			err = fmt.Errorf("%s lacks %d entries, such as %q", p.name, len(missing), model.Describe(missing[0]))
		}
		gaps = append(gaps, err)
	}
	return errors.Join(append(gaps, s.checkLocalnet(rules), s.claims.err)...)
}

// missing returns the items that rules need and the location lacks.
func (p *location) missing(rules model.Rules) ([]model.Item, error) {
	want := model.Unique(p.Render(rules))
	if len(want) == 0 {
		return nil, nil
	}
	p.occupied = true
	have, err := p.read()
	if err != nil {
		return nil, err
	}
	present := working(have)
	return slices.DeleteFunc(want, func(item model.Item) bool { return present[item.Label()] }), nil
}
