package netpol

import (
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// revocations is the UDP and SCTP flows that the tables keep cut. Only the job connections uses it, except for the field any.
// There can be as many flows as conntrack has entries, so the enforcer's lock is never held while going through all of them.
type revocations struct {
	flows map[nft.Revoked]bool
	// loads is the enforcer's count of full loads at the time when the tables and their journal last had all the flows.
	loads int
	any   atomic.Bool
}

// revoke keeps more flows cut. If that fails, the next review tries again.
func (e *enforcer) revoke(flows []nft.Revoked) error {
	for _, flow := range flows {
		e.revoked.flows[flow] = true
	}
	e.revoked.any.Store(len(e.revoked.flows) > 0)
	return e.writeRevoked(flows, false)
}

func (e *enforcer) writeRevoked(flows []nft.Revoked, release bool) (err error) {
	for some := range slices.Chunk(flows, 2000) {
		// Removing an element that has timed out would fail, so each is added first, even if it is to be released.
		change := enforce.Revoking(some)
		e.mu.Lock()
		if err = e.tables.Save(e.ledger, change); err == nil && release {
			err = e.tables.Save(e.ledger, ruleset.Change{RemoveElements: change.AddElements})
		}
		if e.mu.Unlock(); err != nil {
			e.revoked.loads = -1
			return err
		}
	}
	return nil
}

// reviewRevoked releases the flows that have timed out or are allowed again. After a full load it writes the others again.
func (e *enforcer) reviewRevoked(own func(netip.Addr) bool) error {
	e.mu.Lock()
	loads, settings := e.loads, e.settings
	e.mu.Unlock()
	r, reloaded := &e.revoked, e.revoked.loads != loads
	if !settings.Cuts() || len(r.flows) == 0 && !reloaded {
		return nil
	}
	current, err := enforce.ListRevoked()
	if err != nil {
		return err
	}
	maps.Copy(r.flows, current)
	var kept, released []nft.Revoked
	for flow := range r.flows {
		e.mu.Lock()
		forbidden, flushed := e.cluster.Forbids(flow.Flow(), own), e.loads != loads
		e.mu.Unlock()
		switch {
		case flushed:
			return nil // A full load has happened meanwhile, and has woken the job again.
		case !slices.Contains(settings.Families, kernel.FamilyOf(flow.Client.Addr())):
			delete(r.flows, flow)
		case !forbidden || !current[flow] && !reloaded:
			released = append(released, flow)
		case reloaded:
			kept = append(kept, flow)
		}
	}
	r.loads = loads
	if err := e.writeRevoked(released, true); err != nil {
		return err
	}
	for _, flow := range released {
		delete(r.flows, flow)
	}
	return e.revoke(kept)
}
