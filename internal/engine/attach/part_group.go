package attach

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
)

// groupKind is the list of a pod's networks. Each member is an attachment like any other, added by calls of its own.
// The parent's record lists the members before they are added, so that its removal reaches them all.
func groupKind() kind {
	return kind{
		in:     func(p ledger.Parts) bool { return p.Group != nil },
		remove: func(r *removal, p ledger.Parts) error { return r.removeGroup(*p.Group) },
		stage:  dependents,
		remote: true,
		describe: func(d *description, p ledger.Parts) {
			for _, member := range p.Group.Members {
				d.add("network", "", "%s on %s", cmp.Or(member.Name, member.Network), member.IfName)
			}
		},
	}
}

// RecordGroup records a pod's networks, and makes nothing.
func (a *Attachment) RecordGroup(group ledger.Group) error {
	return a.note(ledger.Parts{Group: &group})
}

// UpdateGroup changes the group in a parent's record. It fails if that record has gone meanwhile.
func (e *Engine) UpdateGroup(parent ledger.Key, change func(*ledger.Group)) error {
	lock, err := e.Ledger.Lock(parent.Tag(), ledger.Wait)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(parent.Tag())
	if err != nil {
		return err
	} else if record == nil || record.Group() == nil {
		return fmt.Errorf("%s has been deleted meanwhile", parent)
	}
	change(record.Group())
	return e.Ledger.Save(record)
}

// RemoveMember removes one member, and then takes it off its parent's list.
func (e *Engine) RemoveMember(parent ledger.Key, member ledger.Member) error {
	if err := e.unlockedParent(parent).removeMember(member); err != nil {
		return err
	}
	return e.UpdateGroup(parent, func(group *ledger.Group) {
		group.Members = slices.DeleteFunc(group.Members, func(other ledger.Member) bool { return other.Key == member.Key })
	})
}

// removeGroup removes the members from the last to the first, and goes on past errors.
func (l *locked) removeGroup(group ledger.Group) (err error) {
	for _, member := range slices.Backward(group.Members) {
		err = errors.Join(err, l.removeMember(member))
	}
	if err != nil {
		return err
	}
	return ruleset.RemoveFromPod(l.Ledger, l.record.ContainerID)
}

// removeOrphanedMembers removes the members of a parent whose record is lost, or was deleted while they were being
// added.
func (e *Engine) removeOrphanedMembers(parent ledger.Key) (err error) {
	records, _ := e.Ledger.Records()
	orphans := slices.DeleteFunc(records, func(record *ledger.Record) bool { return record.Parent == nil || *record.Parent != parent })
	slices.SortFunc(orphans, func(a, b *ledger.Record) int {
		return cmp.Or(cmp.Compare(b.Began, a.Began), b.Created.Compare(a.Created))
	})
	for _, record := range orphans {
		err = errors.Join(err, e.unlockedParent(parent).removeMember(ledger.Member{Key: record.Key}))
	}
	return err
}

// unlockedParent stands for a parent whose members are removed without its lock.
func (e *Engine) unlockedParent(key ledger.Key) *locked {
	return &locked{Engine: e, record: &ledger.Record{Key: key}}
}

func (l *locked) removeMember(member ledger.Member) error {
	// A member that has its parent's own key shares the parent's record.
	if e := l.Engine; member.Key != l.record.Key {
		record, err := l.delMember(member.Key)
		switch {
		case deferred(err):
			e.Report(ledger.Warned, record, err.Error())
		case err != nil:
			return fmt.Errorf("%s: %w", member.Key, err)
		case record != nil && l.reason != "":
			e.Report(ledger.Reaped, record, l.reason)
		case record != nil:
			e.Report(ledger.Deleted, record, "")
		}
	}
	if err := os.Remove(member.DeviceInfo); member.DeviceInfo != "" && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// delMember returns the member's record as it was. It leaves alone an attachment of that name that is not a member.
func (l *locked) delMember(key ledger.Key) (*ledger.Record, error) {
	member, err := l.Engine.lock(key.Tag(), Link.access(key.Tag()))
	if err != nil {
		return nil, err
	}
	defer member.unlock()
	member.reaper, member.reason = l.reaper, l.reason
	if record, _ := l.loadLatest(key.Tag()); record != nil && (record.Parent == nil || *record.Parent != l.record.Key) {
		return nil, nil
	}
	d := &deletion{Engine: l.Engine, key: key, role: Link, noLeftovers: true}
	if err = d.removeRecorded(member); !onlyFilesLeft(err) || l.reason != "" || d.record == nil || d.record.Leases() == nil {
		return d.record, err
	}
	d.hints.Store = d.record.Leases().Store
	return d.record, errors.Join(err, d.removeLeftovers())
}

// AtItsPath reports whether the record's path certainly still leads to its container.
func (e *Engine) AtItsPath(record *ledger.Record) bool {
	ns, certain := e.Enter(record)
	if ns != nil {
		ns.Close()
	}
	return certain
}

// listedAs returns the key under which a runtime knows an attachment. For a member, that is its parent's.
func listedAs(record *ledger.Record) ledger.Key { return *cmp.Or(record.Parent, &record.Key) }

// hasParent reports whether a record is a member whose parent still has a record, and so is removed with that.
func (e *Engine) hasParent(record *ledger.Record) bool {
	if record.Parent == nil || *record.Parent == record.Key {
		return false
	}
	parent, err := e.Ledger.Load(record.Parent.Tag())
	return parent != nil || err != nil && !isCorrupt(err)
}

// resultAddresses returns the addresses in a member's result. For a third party's network, nothing else records them.
func (e *Engine) resultAddresses(record *ledger.Record) []netip.Prefix {
	if record.Parent == nil {
		return nil
	}
	if parent, _ := e.Ledger.Load(record.Parent.Tag()); parent != nil && parent.Group() != nil {
		for _, member := range parent.Group().Members {
			if member.Key == record.Key && member.Result != nil {
				return member.Result.Addresses(member.IfName)
			}
		}
	}
	return nil
}
