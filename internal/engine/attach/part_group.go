package attach

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// A family's members are attachments like any other, and each is added by calls
// of its own. The head's record lists them first, so that its removal reaches them all.

// RecordGroup records the members, and makes nothing.
func (a *Attachment) RecordGroup(family ledger.Group) error {
	return a.note(func(parts *ledger.Parts) { parts.Group = &family })
}

// Amend changes a family's record. It fails if that has gone meanwhile.
func (e *Engine) Amend(head ledger.Key, change func(*ledger.Group)) error {
	lock, err := e.Ledger.Lock(head.Tag(), ledger.Wait)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(head.Tag())
	if err != nil {
		return err
	} else if record == nil || record.Group() == nil {
		return fmt.Errorf("%s has been deleted meanwhile", head)
	}
	change(record.Group())
	return e.Ledger.Save(record)
}

// Dismiss removes one member, and then takes it off its head's list.
func (e *Engine) Dismiss(head ledger.Key, member ledger.Member) error {
	if err := e.unrecordedHead(head).removeMember(member); err != nil {
		return err
	}
	return e.Amend(head, func(family *ledger.Group) {
		family.Members = slices.DeleteFunc(family.Members, func(other ledger.Member) bool { return other.Key == member.Key })
	})
}

// removeFamily goes from the last member to the first, and on past errors.
func (h *held) removeFamily(family ledger.Group) (err error) {
	for _, member := range slices.Backward(family.Members) {
		err = errors.Join(err, h.removeMember(member))
	}
	return err
}

// removeStrays removes the members of a head whose record is lost, or was deleted while they were being added.
func (e *Engine) removeStrays(head ledger.Key) (err error) {
	records, _ := e.Ledger.Records()
	strays := slices.DeleteFunc(records, func(record *ledger.Record) bool { return record.Parent == nil || *record.Parent != head })
	slices.SortFunc(strays, func(a, b *ledger.Record) int {
		return cmp.Or(cmp.Compare(b.Began, a.Began), b.Created.Compare(a.Created))
	})
	for _, record := range strays {
		err = errors.Join(err, e.unrecordedHead(head).removeMember(ledger.Member{Key: record.Key}))
	}
	return err
}

// unrecordedHead stands for a head that is not locked.
func (e *Engine) unrecordedHead(key ledger.Key) *held {
	return &held{Engine: e, record: &ledger.Record{Key: key}}
}

func (h *held) removeMember(member ledger.Member) error {
	// One that has the head's own name shares its record.
	if e := h.Engine; member.Key != h.record.Key {
		record, _, err := e.del(member.Key, Link, Hints{}, h)
		switch {
		case deferred(err):
			e.Report(ledger.Warned, record, err.Error())
		case err != nil:
			return fmt.Errorf("%s: %w", member.Key, err)
		case record != nil && h.reason != "":
			e.Report(ledger.Reaped, record, h.reason)
		case record != nil:
			e.Report(ledger.Deleted, record, "")
		}
	}
	if err := os.Remove(member.DeviceInfo); member.DeviceInfo != "" && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// AtItsPath reports whether the record's path certainly still leads to its container.
func (e *Engine) AtItsPath(record *ledger.Record) bool {
	ns, certain := e.Enter(record)
	if ns != nil {
		ns.Close()
	}
	return certain
}

// listedAs returns the name under which a runtime knows an attachment.
func listedAs(record *ledger.Record) ledger.Key { return *cmp.Or(record.Parent, &record.Key) }

// followsHead reports whether a record is that of a member whose head still answers for it.
func (e *Engine) followsHead(record *ledger.Record) bool {
	if record.Parent == nil || *record.Parent == record.Key {
		return false
	}
	head, err := e.Ledger.Load(record.Parent.Tag())
	return head != nil || err != nil && !isDamaged(err)
}

// answered returns the addresses in a member's result, which is all that is known of a third party's.
func (e *Engine) answered(record *ledger.Record) []netip.Prefix {
	if record.Parent == nil {
		return nil
	}
	if head, _ := e.Ledger.Load(record.Parent.Tag()); head != nil && head.Group() != nil {
		for _, member := range head.Group().Members {
			if member.Key == record.Key && member.Result != nil {
				return member.Result.Addresses(member.IfName)
			}
		}
	}
	return nil
}
