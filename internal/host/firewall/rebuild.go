package firewall

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// rebuild makes the rules of every living attachment, and removes all others. If ownTag is set, own is used in place of that
// attachment's record on the disk.
func (s *session) rebuild(own *ledger.Record, ownTag ledger.Tag) error {
	// Another firewall's reload is several writes, and any of them can come between Cleat's read and the write that is based
	// on it.
	const tries = 5
	for try := 1; ; try++ {
		s.raced = false
		if err := s.tryRebuild(own, ownTag); err == nil || !s.raced || try == tries || s.look() != nil {
			return err
		}
	}
}

func (s *session) tryRebuild(own *ledger.Record, ownTag ledger.Tag) error {
	entries, err := s.Ledger.All()
	if err != nil {
		return err
	}
	records := map[ledger.Tag]*ledger.Record{}
	for _, entry := range entries {
		if entry.Record != nil {
			records[entry.Tag] = entry.Record
		} else if s.Ledger.HasCopy(entry.Tag) {
			s.Owners.NeedImport()
		}
	}
	if ownTag != "" {
		records[ownTag] = own
	}
	var parts []model.Rules
	gone, inDoubt := map[ledger.Tag]bool{}, map[ledger.Tag]bool{}
	for tag, record := range records {
		if record == nil || len(record.Firewalls()) == 0 {
			continue
		}
		if tag != ownTag {
			switch s.Owners.Presence(record) {
			case Elsewhere:
				continue
			case InDoubt:
				inDoubt[tag] = true
				continue
			case Gone:
				gone[tag] = true
				s.flows.leaving(record.Firewalls()...)
				for _, claim := range claimsOf(tag, record.Firewalls()...) {
					s.claims.release(tag, claim)
				}
			case Here:
				// A claim from a backup could take a port from its present holder. The import that follows restores these rules.
				if !s.verified && !s.Imported {
					continue
				}
			}
		}
		for _, part := range record.Firewalls() {
			parts = append(parts, model.Rules{Owner: tag, Firewall: part})
		}
	}
	// The holders of the claims are final only now that the dead attachments have released theirs.
	for i, part := range parts {
		parts[i] = s.claims.held(part.Owner, part.Firewall)
	}
	if s.claims.err != nil {
		return s.claims.err
	}

	nodes, err := s.Ledger.WholeNodes()
	if err != nil {
		return err
	}
	for _, node := range nodes {
		parts = append(parts, model.Rules{Node: node})
	}

	keeps := s.keeping(records, gone, ownTag)
	changed, err := s.converge(s.locations, parts, func(owner ledger.Tag) bool {
		return inDoubt[owner] && s.purged[owner] == nil || keeps(owner)
	})
	if err != nil {
		return err
	}
	for _, node := range nodes {
		err = errors.Join(err, s.fillSets(node, nil))
	}
	if s.summary.Cluster = s.clusterSum(nodes); len(nodes) > 0 || s.nodeChanged {
		err = errors.Join(err, removeIdleSets())
	}
	restored := map[ledger.Tag]int{}
	for _, item := range changed.Add {
		restored[item.Label().Owner]++
	}
	for _, rules := range parts {
		count := restored[rules.Owner]
		// A shared entry, such as the jump from a hook, is on the way to everybody's ports.
		if count > 0 || restored[""] > 0 {
			s.flows.arriving(rules)
		}
		if count > 0 && rules.Owner != ownTag && rules.Owner != "" {
			s.Owners.Report(ledger.Restored, records[rules.Owner], fmt.Sprintf("put back %d firewall entries", count))
		}
		err = errors.Join(err, s.enableLocalnet(rules))
	}
	// If attachments' own entries were missing too, the events above have already reported the repair.
	if ownTag == "" && !s.nodeChanged && !changed.Empty() && restored[""] == len(changed.Add) && len(s.claims.pending) == 0 {
		s.Owners.Report(ledger.Restored, nil,
			fmt.Sprintf("put back %d shared firewall entries, and removed %d that were changed or stale", len(changed.Add), len(changed.Remove)))
	}
	return err
}

// keeping returns a test for the owners whose rules stay although no record asks for them. An owner with no record keeps its
// rules if it has a claim. Without a claim, its rules can only come from a saved ruleset. While the claims are not verified
// they prove nothing, so all rules stay.
func (s *session) keeping(records map[ledger.Tag]*ledger.Record, gone map[ledger.Tag]bool, own ledger.Tag) func(ledger.Tag) bool {
	// An overlay's rules have no owner, and its pods still need them after its file was deleted.
	lacksNode, reportOnly := s.Ledger.LacksNode(), s.Ledger.ReportOnly()
	claimed := sync.OnceValues(func() (map[ledger.Tag]*Tagged, error) {
		defer s.verify()
		return claimedBy(s.Ledger)
	})
	s.verify()
	return func(owner ledger.Tag) bool {
		switch _, recorded := records[owner]; {
		case owner == "":
			return lacksNode
		case owner == own, gone[owner], s.purged[owner] != nil:
			return false
		case !s.verified:
			return true
		case recorded:
			return false
		}
		byTag, err := claimed()
		return reportOnly || err != nil || !s.verified || byTag[owner] != nil
	}
}

// reconcile updates the kernel after a change to one attachment's claims. record is what remains of that attachment, if
// anything. A failure with another attachment's rules does not fail the call.
func (s *session) reconcile(intact bool, tag ledger.Tag, record *ledger.Record, leaving, joining []model.Rules) error {
	if intact && !s.claims.affectsOthers && s.step(leaving, joining) == nil {
		return nil
	}
	rebuildErr := s.rebuild(record, tag)
	if rebuildErr == nil {
		return nil
	}
	// The failure may be in a location that only other attachments need, for example one whose iptables program is missing.
	// So try again with only the locations of this attachment.
	if err := s.look(); err != nil {
		return errors.Join(rebuildErr, err)
	}
	concerned := slices.DeleteFunc(slices.Clone(s.locations), func(p *location) bool {
		return !slices.ContainsFunc(slices.Concat(leaving, joining), func(rules model.Rules) bool { return len(p.Render(rules)) > 0 })
	})
	var own []model.Rules
	if record != nil {
		for _, part := range record.Firewalls() {
			own = append(own, s.claims.held(tag, part))
		}
	}
	_, err := s.converge(concerned, own, func(owner ledger.Tag) bool { return owner != tag })
	s.summary.Tallies = nil
	if err == nil {
		s.Owners.Report(ledger.Warned, record, "could not restore the rules of other attachments: "+rebuildErr.Error())
	}
	return err
}
