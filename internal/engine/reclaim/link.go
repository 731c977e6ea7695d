package reclaim

import (
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// LinkState says what has become of the container's interface that a record describes.
//
// A backup can bring back the record of a container that has been deleted since. Its tag and its addresses may then be
// another container's, and only its link tells. So a record speaks for the host only while that link is there.
type LinkState int

// The states.
const (
	// LinkPresent is also the answer if the link cannot be looked for, or is still being made.
	LinkPresent LinkState = iota
	// LinkReplaced says that a later container with the same ID has a link in its place.
	LinkReplaced
	// LinkGone says that the link is gone for good, so that the record's addresses can lead only to other containers.
	LinkGone
	// LinkMissing says that the interface is not in its namespace. It has no end on the host, so it may have been moved.
	LinkMissing
)

// LinkState looks for a record's link, whichever kind it is. That takes one look-up if the link is in its place.
func (o *Observer) LinkState(record *ledger.Record) LinkState {
	switch sub := record.Sublink(); {
	case !o.Sees(record) || record.Sandbox == nil:
	case record.Veth() != nil:
		return o.vethState(record)
	case record.Group() != nil && slices.ContainsFunc(record.Group().Members, o.hasLaterLink):
		return LinkReplaced
	case sub != nil && sub.Device == nil:
		return o.sublinkState(record, sub.Mark)
	case len(record.Firewalls()) > 0 && !o.Ledger.HasCopy(record.Tag()) && o.lacksInterface(record):
		return LinkMissing // Another plugin's link has no mark, so it is doubted only once a DEL may have deleted the copy.
	}
	return LinkPresent
}

// Superseded reports whether the record is that of an earlier container with the same ID as a running one.
func (o *Observer) Superseded(record *ledger.Record) bool { return o.LinkState(record) == LinkReplaced }

// CutOff reports whether a record's addresses can lead only to other containers.
func (o *Observer) CutOff(record *ledger.Record) bool { return o.LinkState(record) == LinkGone }

func (o *Observer) vethState(record *ledger.Record) LinkState {
	// An ADD records its veth before it makes it, so a missing link counts only once that call is known to have ended.
	making := slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return step.Veth != nil && !step.Done }) &&
		o.Ledger.InFlight(record.Tag())
	if HasLink(record) {
		return LinkPresent
	}
	switch lives, err := vethWithTagLives(record.Tag()); {
	case lives && !HasLink(record): // Its own ADD may have made the link between the two looks.
		return LinkReplaced
	case lives, err != nil, making:
		return LinkPresent
	}
	return LinkGone
}

func (o *Observer) sublinkState(record *ledger.Record, mark ledger.HostLink) LinkState {
	if ns, _ := o.Enter(record); ns != nil {
		defer ns.Close()
		if link.HasSublink(ns, mark) {
			return LinkPresent
		}
	} else if known, err := record.Sandbox.ID.Known(); known || err != nil {
		return LinkPresent
	}
	scan, err := o.Addresses()
	switch {
	case err != nil, scan.SublinkAt(mark) != "":
		return LinkPresent
	case scan.SublinkWithTagAt(record.Tag()) != "":
		return LinkReplaced
	}
	return LinkMissing
}

func (o *Observer) lacksInterface(record *ledger.Record) bool {
	if ns, _ := o.Enter(record); ns != nil {
		defer ns.Close()
		return link.LacksInterface(ns, record.IfName, record.Addresses())
	}
	return false
}

// hasLaterLink reports whether the link with a member's tag has another mark than the one in the member's result. If its
// ADD never gave a result, the member's own record must name the link.
func (o *Observer) hasLaterLink(member ledger.Member) bool {
	if member.Result == nil {
		lives, _ := vethWithTagLives(member.Tag())
		own, _, err := o.Ledger.Latest(member.Tag())
		return lives && err == nil && (own == nil || !HasLink(own))
	}
	name := link.NewVeth(member.Tag()).Name
	return slices.ContainsFunc(member.Result.Interfaces, func(made cni.Interface) bool {
		if made.Name != name || !link.IsMark(made.MAC) {
			return false
		}
		now, found, _ := link.Recover(name)
		return found && now.MAC != made.MAC
	})
}

// vethWithTagLives looks for a veth with the tag, whatever its mark.
func vethWithTagLives(tag ledger.Tag) (bool, error) {
	later, found, _ := link.Recover(link.NewVeth(tag).Name)
	if !found {
		return false, nil
	}
	return link.VethAlive(later)
}

// HasLink reports whether the record's veth is, or may be, on the host.
func HasLink(record *ledger.Record) bool {
	veth := record.Veth()
	if veth == nil {
		return false
	}
	found, err := link.Find(veth.Host)
	return found != nil || err != nil
}
