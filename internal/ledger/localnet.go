package ledger

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/cni"
)

// Localnet counts the attachments that need route_localnet on one host link, as
// empty files in a directory. Changing it needs the firewall's lock.
type Localnet struct {
	ledger *Ledger
	Link   string
}

const localnetUsersDir, localnetRaisedDir = "localnet/users", "localnet/raised"

// Localnet returns the count for a link.
func (l *Ledger) Localnet(link string) Localnet { return Localnet{l, link} }

// Localnets returns the count of each link that has users or that Cleat turned
// the setting on for. A killed call can leave either without the other.
func (l *Ledger) Localnets() ([]Localnet, error) {
	used, usedErr := list(l.path(localnetUsersDir))
	raised, raisedErr := list(l.path(localnetRaisedDir))
	links := slices.Concat(used, raised)
	slices.Sort(links)
	var all []Localnet
	for _, link := range slices.Compact(links) {
		all = append(all, l.Localnet(link))
	}
	return all, errors.Join(usedErr, raisedErr)
}

func (n Localnet) users() string       { return n.ledger.path(localnetUsersDir, n.Link) }
func (n Localnet) user(tag Tag) string { return n.ledger.path(localnetUsersDir, n.Link, string(tag)) }
func (n Localnet) raised() string      { return n.ledger.path(localnetRaisedDir, n.Link) }

// Has reports whether the attachment is counted.
func (n Localnet) Has(tag Tag) bool { return exists(n.user(tag)) }

// Join counts an attachment.
func (n Localnet) Join(tag Tag) error { return n.wrap(touch(n.user(tag))) }

// NoteRaised remembers that Cleat, and nobody else, turned the setting on.
func (n Localnet) NoteRaised() error { return n.wrap(touch(n.raised())) }

// DisownLocalnets forgets where Cleat turned the setting on, so that it stays on for others.
func (l *Ledger) DisownLocalnets() error { return os.RemoveAll(l.path(localnetRaisedDir)) }

// Leave stops counting an attachment. If it was the last, and Cleat had turned
// the setting on, lower is called to turn it off.
func (n Localnet) Leave(tag Tag, lower func() error) error {
	if err := remove(n.user(tag)); err != nil {
		return n.wrap(err)
	}
	switch err := unix.Rmdir(n.users()); {
	case errors.Is(err, unix.ENOTEMPTY):
		return nil
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return n.wrap(err)
	case !exists(n.raised()):
		return nil
	}
	if err := lower(); err != nil {
		return err
	}
	return n.wrap(os.Remove(n.raised()))
}

func (n Localnet) wrap(err error) error {
	if err == nil {
		return nil
	}
	return cni.IOFailure.Errorf("count the users of route_localnet on %s: %w", n.Link, err)
}
