package firewall

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A client on 127.0.0.1 reaches a published port only if route_localnet is set on the link to the container. That also opens
// the host's loopback to the link, so it is set only after the localnet filter is in place, and cleared before the filter
// goes. The filter is both a firewall rule and a tc program on the link, because anybody may flush the rule.

func routeLocalnet(link string) kernel.Sysctl {
	return kernel.LinkSysctl("ipv4", link, "route_localnet")
}

func routesLocalnet(link string) bool {
	value, _ := routeLocalnet(link).Get()
	return value == "1"
}

func (s *session) joinLocalnet(tag ledger.Tag, link string) error {
	users := s.Ledger.Localnet(link)
	s.claims.affectsOthers = s.claims.affectsOthers || users.Has(tag)
	return users.Join(tag)
}

// needsFilter reports whether a link needs the tc filter. It does not after a hand-over. Nor does it if another program
// turned route_localnet on and the driver is iptables: that program may translate packets to 127.0.0.1, and iptables has no
// hook after NAT that could mark them to pass the filter.
func needsFilter(users ledger.Localnet, driver ledger.Driver) bool {
	return driver == ledger.NFT && !users.Disowned() || users.Raised() && !routesLocalnet("all")
}

// enableLocalnet turns route_localnet on, after adding the tc filter. It leaves the setting as it is if the link cannot have
// the filter. The port then works for all but 127.0.0.1.
func (s *session) enableLocalnet(rules model.Rules) error {
	link := rules.Localnet()
	if link == "" || s.raised[link] {
		return nil
	}
	s.raised[link] = true
	users := s.Ledger.Localnet(link)
	if value, err := routeLocalnet(link).Get(); err != nil {
		return unlessGone(err)
	} else if value == "0" {
		if err := users.NoteRaised(); err != nil {
			return err
		}
	}
	if needsFilter(users, rules.Driver) {
		if err := users.NoteFiltered(); err != nil {
			return err
		}
		if err := (shape.LocalnetFilter{Link: link, Raised: users.Raised()}).Ensure(s.Ledger); err != nil {
			outcome := "published ports do not answer on 127.0.0.1"
			if routesLocalnet(link) {
				outcome = "a flush of the firewall would open the host's 127.0.0.1 to " + link
			}
			s.Owners.Report(ledger.Warned, nil, fmt.Sprintf("%s: %v", outcome, err))
			return nil
		}
	}
	return unlessGone(routeLocalnet(link).Ensure("1"))
}

// leaveLocalnet stops counting an attachment. A count that no import has verified may come from a backup, and lack
// running containers. So the link then stays as it is, until VerifyClaims has counted them.
func (s *session) leaveLocalnet(tag ledger.Tag, users ledger.Localnet) error {
	if s.verify(); !s.verified {
		return users.Drop(tag)
	}
	return users.Leave(tag, func() error { return s.undoLocalnet(users) })
}

// undoIdleLocalnets puts back the links whose last user left while the count was not verified.
func (f *Firewall) undoIdleLocalnets() error {
	links, err := f.Ledger.Localnets()
	for _, users := range links {
		if len(users.Users()) == 0 && !users.Disowned() {
			err = errors.Join(err, users.Close(func() error { return f.undoLocalnet(users) }))
		}
	}
	return err
}

func (f *Firewall) undoLocalnet(users ledger.Localnet) error {
	// The reference portmap would have turned it on itself, and its rules do not mark replies for the filter.
	if users.Raised() && f.Owners.ReferencePublishesOn(users.Link) {
		return shape.LocalnetFilter{Link: users.Link}.Remove()
	}
	if users.Raised() {
		if err := disableLocalnet(users.Link); err != nil {
			return err
		}
	}
	if !users.Filtered() {
		return nil
	}
	// If Cleat turned the setting on and it is still on, a lost ledger listed other users, which may still be running.
	if filter, err := shape.FindLocalnetFilter(users.Link); err != nil || filter != nil && filter.Raised && routesLocalnet(users.Link) {
		return err
	}
	return shape.LocalnetFilter{Link: users.Link}.Remove()
}

// localnetLinks lists the links that have route_localnet on, or an attachment that needs it.
func (f *Firewall) localnetLinks() (names []string, _ error) {
	links, err := kernel.Dump(netlink.LinkList)
	for _, one := range links {
		if name := one.Attrs().Name; routesLocalnet(name) || len(f.Ledger.Localnet(name).Users()) > 0 {
			names = append(names, name)
		}
	}
	return names, err
}

func disableLocalnet(link string) error { return unlessGone(routeLocalnet(link).Set("0")) }

// lacksFilter reports whether a link has route_localnet on and no tc filter, so that only the firewall rule protects the
// host's loopback.
func lacksFilter(users ledger.Localnet) bool {
	filter, err := shape.FindLocalnetFilter(users.Link)
	return filter == nil && err == nil && routesLocalnet(users.Link)
}

// auditLocalnet returns what a part needs on its link. seen caches the answer, so that the kernel is asked once for a bridge
// and not for each container.
func (s *session) auditLocalnet(rules model.Rules, seen map[string][]Entry) []Entry {
	link := rules.Localnet()
	if entries, known := seen[link]; known || link == "" {
		return entries
	}
	if value, err := routeLocalnet(link).Get(); err == nil {
		seen[link] = []Entry{{"sysctl", string(routeLocalnet(link)) + " = 1", value != "1", true}}
		if users := s.Ledger.Localnet(link); needsFilter(users, rules.Driver) {
			seen[link] = append(seen[link], Entry{"tc", "the localnet filter of " + link, lacksFilter(users), true})
		}
	}
	return seen[link]
}

func (s *session) checkLocalnet(rules model.Rules) error {
	link := rules.Localnet()
	switch users := s.Ledger.Localnet(link); {
	case link == "":
	case !routesLocalnet(link):
		return fmt.Errorf("route_localnet is off on %s", link)
	case needsFilter(users, rules.Driver) && lacksFilter(users):
		return fmt.Errorf("%s lacks the localnet filter", link)
	}
	return nil
}

// RepairLocalnet puts back the filters that somebody has deleted. While they are there, it takes no lock and reads no rule.
func (f *Firewall) RepairLocalnet() error {
	links, err := f.Ledger.Localnets()
	links = slices.DeleteFunc(links, func(users ledger.Localnet) bool { return !users.Filtered() || !lacksFilter(users) })
	if len(links) == 0 {
		return err
	}
	err = f.Rebuild()
	for _, users := range links {
		if filter, _ := shape.FindLocalnetFilter(users.Link); filter != nil {
			f.Owners.Report(ledger.Restored, nil, "put back the localnet filter of "+users.Link)
		}
	}
	return err
}

// StrayLocalnets returns the filters that no record accounts for, as a lost ledger leaves them.
func (f *Firewall) StrayLocalnets() ([]shape.LocalnetFilter, error) {
	filters, err := shape.LocalnetFilters()
	return slices.DeleteFunc(filters, func(filter shape.LocalnetFilter) bool {
		users := f.Ledger.Localnet(filter.Link)
		return users.Filtered() && (users.Raised() || !filter.Raised) &&
			!slices.ContainsFunc(users.Users(), func(tag ledger.Tag) bool {
				record, _ := f.Ledger.Load(tag)
				return record == nil
			})
	}), err
}

// EraseLocalnet removes a stray filter, and turns route_localnet off if Cleat turned it on.
func EraseLocalnet(filter shape.LocalnetFilter) error {
	if filter.Raised {
		if err := disableLocalnet(filter.Link); err != nil {
			return err
		}
	}
	return filter.Erase()
}

// DisownLocalnets leaves route_localnet on for the reference plugin. The filters go, since its rules do not mark its replies.
func (f *Firewall) DisownLocalnets() error {
	filters, err := shape.LocalnetFilters()
	err = errors.Join(err, f.Ledger.DisownLocalnets())
	for _, filter := range filters {
		err = errors.Join(err, filter.RemoveWithoutLoss())
	}
	return err
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
