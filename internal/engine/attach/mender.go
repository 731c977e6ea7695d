package attach

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// driftSurvey is one look at the host, against which any number of records can be checked. Each part is taken at its first use.
type driftSurvey struct {
	links  link.Snapshot
	qdiscs shape.Snapshot
	guards func() (nft.SpoofChecks, error)
}

func newDriftSurvey() *driftSurvey {
	return &driftSurvey{guards: sync.OnceValues(func() (nft.SpoofChecks, error) {
		var conn nft.Conn
		defer conn.Close()
		return conn.SpoofChecks()
	})}
}

func (s *driftSurvey) checkGuard(record *ledger.Record) error {
	port, text := guardOf(record)
	if port == "" {
		return nil
	}
	mac, _ := net.ParseMAC(text)
	if guards, err := s.guards(); err != nil || guards.Has(port, mac) {
		return err
	}
	return fmt.Errorf("%s passes frames from other addresses than %s", port, mac)
}

// partKinds sorts parts by what their repair may wait for.
type partKinds int

const (
	linkParts partKinds = 1 << iota
	// lockedParts need a lock that a hung program may hold: a lease store's, or the firewall's.
	lockedParts
	allParts = linkParts | lockedParts
)

// mender repairs the host's side of any number of attachments, from one survey.
type mender struct {
	*Engine
	parts    partKinds
	selected func(ledger.Step) bool
	survey   *driftSurvey
	links    *link.Repair
	rules    nft.Conn
}

func (e *Engine) newMender(parts partKinds, selected func(ledger.Step) bool) *mender {
	survey := newDriftSurvey()
	return &mender{Engine: e, parts: parts, selected: selected, survey: survey, links: link.NewRepair(&survey.links, e.Ledger)}
}

func (m *mender) finish() error {
	m.rules.Close()
	return m.links.Finish()
}

func (e *Engine) mendOne(tag ledger.Tag, selected func(ledger.Step) bool) error {
	m := e.newMender(allParts, selected)
	return errors.Join(m.mend(tag, ledger.Wait), m.finish())
}

// mend works under the attachment's lock, so that it revives nothing that a DEL has removed.
func (m *mender) mend(tag ledger.Tag, access ledger.Access) error {
	lock, err := m.Ledger.Lock(tag, access)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := m.Ledger.Load(tag)
	if isDamaged(err) {
		return nil // As for one that was torn before the listing: there is nothing to mend from.
	} else if record == nil {
		return err
	}
	for _, step := range record.Steps {
		if !step.Done || !m.selected(step) {
			continue
		}
		var linkErr error
		if m.parts&lockedParts != 0 {
			err, linkErr = errors.Join(err, m.mendLeases(record, step.Leases)), m.mendGuard(record, step.Parts)
		}
		if m.parts&linkParts != 0 {
			linkErr = errors.Join(linkErr, m.mendLink(record, step.Parts))
		}
		// A link that is gone, or went meanwhile, is past mending. The inspection tells of it.
		if linkErr != nil && !lostLink(step.Parts) {
			err = errors.Join(err, linkErr)
		}
	}
	return err
}

func (m *mender) mendLeases(record *ledger.Record, leases *ledger.Leases) error {
	switch owner := ipam.OwnerOf(record.Key); {
	case leases == nil || ipam.Check(*leases, owner) == nil:
		return nil
	case reclaim.HasLink(record) || m.onInterface(record, leases.Addresses):
		return m.stores().Rewrite(*leases, owner)
	default:
		// With no sign that the container uses them, another plugin's DEL may have freed them.
		return m.stores().RewriteCorrupt(*leases, owner)
	}
}

// onInterface reports whether the container's interface has all the addresses.
func (e *Engine) onInterface(record *ledger.Record, addresses []netip.Prefix) bool {
	ns, _ := e.Enter(record)
	if ns == nil {
		return false
	}
	defer ns.Close()
	return link.CheckInterface(ns, cni.Interface{Name: record.IfName}, "", false, addresses, nil) == nil
}

func (m *mender) mendGuard(record *ledger.Record, parts ledger.Parts) error {
	if parts.Veth == nil || m.survey.checkGuard(record) == nil {
		return nil
	}
	seen, err := m.survey.guards()
	if err != nil {
		return err
	}
	lock, err := m.Ledger.LockFirewall()
	if err != nil {
		return err
	}
	defer lock.Release()
	port, text := guardOf(record)
	mac, _ := net.ParseMAC(text)
	return m.rules.RestoreSpoofCheck(seen, port, mac)
}

func (m *mender) mendLink(record *ledger.Record, parts ledger.Parts) (err error) {
	if parts.Veth != nil {
		err = m.links.Veth(*parts.Veth)
		_, steerErr := link.Steer(*parts.Veth, record.Tag(), m.Ledger)
		err = errors.Join(err, steerErr)
	}
	if parts.Limit != nil {
		err = errors.Join(err, m.survey.qdiscs.Repair(*parts.Limit))
	}
	if parts.IsolatedPort != nil {
		err = errors.Join(err, link.Isolate(*parts.IsolatedPort, true))
	}
	return err
}

// lostLink reports whether the host's link that the parts rest on is gone.
func lostLink(parts ledger.Parts) bool {
	gone := func(host ledger.HostLink) bool {
		found, err := link.Find(host)
		return found == nil && err == nil
	}
	return parts.Veth != nil && gone(parts.Veth.Host) ||
		parts.Limit != nil && gone(parts.Limit.Link) ||
		parts.IsolatedPort != nil && gone(*parts.IsolatedPort)
}
