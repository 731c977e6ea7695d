package firewall

import (
	"errors"
	"io/fs"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A client on 127.0.0.1 reaches a published port only if route_localnet is set
// on the link to the container. That also opens the host's loopback to the link,
// so it is set after the guard rule is in place, and cleared before that goes.

func routeLocalnet(link string) kernel.Sysctl {
	return kernel.LinkSysctl("ipv4", link, "route_localnet")
}

func (s *session) joinLocalnet(tag ledger.Tag, link string) error {
	users := s.Ledger.Localnet(link)
	s.claims.shifted = s.claims.shifted || users.Has(tag)
	if value, _ := routeLocalnet(link).Get(); value == "0" {
		if err := users.NoteRaised(); err != nil {
			return err
		}
	}
	return users.Join(tag)
}

func raiseLocalnet(rules model.Rules) error {
	if link := rules.Localnet(); link != "" {
		return unlessGone(routeLocalnet(link).Ensure("1"))
	}
	return nil
}

func leaveLocalnet(tag ledger.Tag, users ledger.Localnet) error {
	return users.Leave(tag, func() error { return unlessGone(routeLocalnet(users.Link).Set("0")) })
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
