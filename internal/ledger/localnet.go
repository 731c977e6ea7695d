package ledger

import (
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/cni"
)

// Localnet counts the attachments that need route_localnet on one host link, as
// empty files in a directory. Changing it needs the firewall's lock.
type Localnet struct {
	ledger *Ledger
	Link   string
}

const (
	localnetUsersDir    = "localnet/users"
	localnetRaisedDir   = "localnet/raised"
	localnetFilteredDir = "localnet/filtered"
	localnetDisownedDir = "localnet/disowned"
)

// LocalnetMarkBit is the bit of the packet mark that lets a packet pass the localnet filter.
// With br_netfilter, NAT gives replies their loopback address back before a bridge's filters see them.
const LocalnetMarkBit = 13

// Localnet returns the count for a link.
func (l *Ledger) Localnet(link string) Localnet { return Localnet{l, link} }

// Localnets returns the count of each link that has users or that Cleat has
// changed. A killed call can leave either without the other.
func (l *Ledger) Localnets() ([]Localnet, error) {
	used, usedErr := list(l.path(localnetUsersDir))
	raised, raisedErr := list(l.path(localnetRaisedDir))
	filtered, filteredErr := list(l.path(localnetFilteredDir))
	disowned, disownedErr := list(l.path(localnetDisownedDir))
	links := slices.Concat(used, raised, filtered, disowned)
	slices.Sort(links)
	var all []Localnet
	for _, link := range slices.Compact(links) {
		all = append(all, l.Localnet(link))
	}
	return all, errors.Join(usedErr, raisedErr, filteredErr, disownedErr)
}

func (n Localnet) users() string { return n.ledger.path(localnetUsersDir, n.Link) }

func (n Localnet) user(tag Tag) string { return n.ledger.path(localnetUsersDir, n.Link, string(tag)) }

func (n Localnet) raised() string { return n.ledger.path(localnetRaisedDir, n.Link) }

func (n Localnet) filtered() string { return n.ledger.path(localnetFilteredDir, n.Link) }

func (n Localnet) disowned() string { return n.ledger.path(localnetDisownedDir, n.Link) }

// Has reports whether the attachment is counted.
func (n Localnet) Has(tag Tag) bool { return exists(n.user(tag)) }

// Users lists the attachments that are counted.
func (n Localnet) Users() (tags []Tag) {
	tags, _ = tagsIn(n.users()) // Leave reports a directory that cannot be read.
	return tags
}

// Join counts an attachment.
func (n Localnet) Join(tag Tag) error {
	if n.Disowned() {
		if err := remove(n.disowned()); err != nil {
			return n.wrap(err)
		}
	}
	return n.wrap(touch(n.user(tag)))
}

// NoteRaised records that Cleat, and nobody else, turned route_localnet on.
func (n Localnet) NoteRaised() error { return n.wrap(touch(n.raised())) }

// Raised reports whether NoteRaised has been called.
func (n Localnet) Raised() bool { return exists(n.raised()) }

// NoteFiltered records that the link is about to get the localnet filter.
func (n Localnet) NoteFiltered() error {
	if n.Filtered() {
		return nil
	}
	return n.wrap(touch(n.filtered()))
}

// Filtered reports whether NoteFiltered has been called.
func (n Localnet) Filtered() bool { return exists(n.filtered()) }

// DisownLocalnets forgets what Cleat has changed on each link, so that the setting stays on for others.
func (l *Ledger) DisownLocalnets() error {
	links, err := l.Localnets()
	for _, n := range links {
		err = errors.Join(err, n.wrap(errors.Join(touch(n.disowned()), remove(n.raised()), remove(n.filtered()))))
	}
	return err
}

// Disowned reports whether the link has been left to others, and no attachment has joined since.
func (n Localnet) Disowned() bool { return exists(n.disowned()) }

// Leave stops counting an attachment. If it is the last, undo is called first, since the localnet filter stays only
// while some attachment is counted.
func (n Localnet) Leave(tag Tag, undo func() error) error {
	users, err := list(n.users())
	if err != nil {
		return err
	}
	if slices.ContainsFunc(users, func(user string) bool { return user != string(tag) }) {
		return n.Drop(tag)
	}
	return n.Close(func() error {
		if err := undo(); err != nil {
			return err
		}
		return n.Drop(tag)
	})
}

// Drop stops counting an attachment, and keeps the notes about the link even if it is the last.
func (n Localnet) Drop(tag Tag) error { return n.wrap(remove(n.user(tag))) }

// Close calls undo, and then deletes the notes about a link that has no users left.
func (n Localnet) Close(undo func() error) error {
	if err := undo(); err != nil {
		return err
	}
	for _, path := range []string{n.users(), n.raised(), n.filtered(), n.disowned()} {
		if err := remove(path); err != nil {
			return n.wrap(err)
		}
	}
	return nil
}

func (n Localnet) wrap(err error) error {
	if err == nil {
		return nil
	}
	return cni.IOFailure.Errorf("count the users of route_localnet on %s: %w", n.Link, err)
}
