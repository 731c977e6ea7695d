package link

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A setting is something about a link that Cleat may have to change. On a link that
// Cleat did not make, every change goes through change, and is put back by PutBack.
type setting struct {
	name string
	// get fails with fs.ErrNotExist if the link has no such setting.
	get func(netlink.Link) (string, error)
	set func(link netlink.Link, value string) error
}

func ipv6Setting(name string) setting {
	sysctl := func(link netlink.Link) kernel.Sysctl { return kernel.LinkSysctl("ipv6", link.Attrs().Name, name) }
	return setting{
		name: name,
		get:  func(link netlink.Link) (string, error) { return sysctl(link).Get() },
		set:  func(link netlink.Link, value string) error { return sysctl(link).Set(value) },
	}
}

var acceptRA = ipv6Setting("accept_ra")

// newLinks stands for the settings that a new link starts with.
var newLinks = &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "default"}}

// change gives a setting the value, unless the link has no such setting.
// For a link that is not Cleat's, the caller holds LockSettings.
func (s setting) change(link netlink.Link, value string, book *ledger.Ledger) error {
	was, err := s.get(link)
	if err == nil && was != value {
		if !IsOwn(link) {
			err = book.SaveSetting(s.record(link, s.original(link, was, book), value))
		}
		if err == nil {
			err = s.set(link, value)
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("set %s of %s: %w", s.name, link.Attrs().Name, err)
	}
	return nil
}

func (s setting) record(link netlink.Link, was, set string) ledger.Setting {
	return ledger.Setting{Link: link.Attrs().Name, Index: link.Attrs().Index, Name: s.name, Was: was, Set: set}
}

func (s setting) recorded(link netlink.Link, book *ledger.Ledger) (ledger.Setting, bool) {
	return book.Setting(link.Attrs().Name, link.Attrs().Index, s.name)
}

// original returns the last value that somebody else gave the setting, which has the value now.
func (s setting) original(link netlink.Link, now string, book *ledger.Ledger) string {
	if earlier, found := s.recorded(link, book); found && earlier.Set == now {
		return earlier.Was
	}
	return now
}
