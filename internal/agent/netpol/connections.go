package netpol

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// connections is what the enforcer knows of conntrack's entries. No rule looks at an established connection again,
// so an entry must be deleted when its pod ends or a policy forbids it.
//
// A scan of conntrack takes longer than all the rest of an ADD. So an address's entries are deleted when its pod ends.
// An ADD scans only if that has not happened yet, or if unassigned addresses have had traffic since.
type connections struct {
	// narrowed says that a change since the last scan may have forbidden open connections.
	narrowed bool
	// scanned says that conntrack has been scanned since the last full load or change of subnets, and loads counts those.
	// After a scan, used has every unassigned address that may have entries. That holds for as long as
	// the tables' count of connections with unassigned addresses still equals unassigned.
	scanned    bool
	loads      int
	unassigned uint64
	used       map[netip.Addr]addressUse
}

type addressUse struct {
	// ended is when the address's pod was seen to end. It is zero for an address that something unknown may be using.
	ended time.Time
}

// markReleased queues the deletion of the conntrack entries of addresses whose pod has ended. The caller holds the lock.
func (e *enforcer) markReleased(addresses []netip.Addr) {
	for _, addr := range addresses {
		e.used[addr] = addressUse{ended: time.Now()}
	}
	e.conntrack.Wake()
}

// takeAddresses reports whether a new pod's addresses may have conntrack entries, which the caller must then delete.
// The caller holds the lock.
func (e *enforcer) takeAddresses(addresses []netip.Addr) (stale bool) {
	unassigned, err := enforce.CountUnassigned(&e.tables)
	stale = err != nil || !e.scanned || unassigned != e.unassigned
	for _, addr := range addresses {
		_, used := e.used[addr]
		// A pod that another plugin attached has no record whose end could be seen.
		stale = stale || used || !kernel.Covers(e.cluster.Subnets(), kernel.SingleIP(addr)) || e.cluster.Claimed(addr)
		delete(e.used, addr)
	}
	return stale
}

func deleteConntrack(addresses []netip.Addr) error {
	return enforce.DeleteFlows(func(flow agentapi.Flow) bool {
		return slices.Contains(addresses, flow.From.Address) || slices.Contains(addresses, flow.To.Address)
	})
}

// cut is a round of the job connections. It deletes the conntrack entries of pods that have ended, and of forbidden connections.
func (e *enforcer) cut(context.Context) error {
	own, err := kernel.OwnAddresses()
	e.mu.Lock()
	if e.compiler != nil && e.cluster.Changed() {
		// The old rules would let the deleted connections start again. If this fails, the job policy reports it.
		_ = e.sync()
	}
	loaded := e.compiler != nil
	e.mu.Unlock()
	if err != nil || !loaded {
		return err
	}
	// A failure of the review must not keep connections from being cut.
	reviewErr := e.reviewRevoked(own)
	return errors.Join(reviewErr, e.cutForbidden(own))
}

func (e *enforcer) cutForbidden(own func(netip.Addr) bool) error {
	e.mu.Lock()
	ended := maps.Clone(e.used)
	maps.DeleteFunc(ended, func(_ netip.Addr, u addressUse) bool { return u.ended.IsZero() })
	checkPolicy := e.narrowed && e.settings.Cuts() && e.cluster.Policies() > 0
	if e.narrowed = false; e.scanned && !checkPolicy && len(ended) == 0 {
		e.mu.Unlock()
		return nil
	}
	loads := e.loads
	unassigned, countErr := enforce.CountUnassigned(&e.tables)
	e.mu.Unlock()

	forbidden, err := e.deleteEntries(checkPolicy, own)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err = errors.Join(countErr, err); err != nil {
		e.narrowed = true
		return err
	}
	e.scanned, e.unassigned = loads == e.loads, unassigned
	maps.DeleteFunc(e.used, func(addr netip.Addr, u addressUse) bool { return !u.ended.IsZero() && ended[addr] == u })
	if forbidden > 0 {
		e.cuts.Add(float64(forbidden))
		slog.Info("cut connections that NetworkPolicy forbids", "count", forbidden)
	}
	return nil
}

// deleteEntries scans conntrack once. It takes the lock for each entry, so that no ADD waits for the whole scan.
func (e *enforcer) deleteEntries(checkPolicy bool, own func(netip.Addr) bool) (forbidden int, _ error) {
	var revoked []nft.Revoked
	entries, err := enforce.Select(func(c enforce.Connection) bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ofEndedPod(c.From.Address, own) || e.ofEndedPod(c.To.Address, own) || e.revoked.flows[c.Reopens()] {
			return true
		} else if checkPolicy && e.cluster.Forbids(c.Flow, own) {
			forbidden, revoked = forbidden+1, append(revoked, c.Revoked(own)...)
			return true
		}
		return false
	})
	if err != nil {
		return 0, err
	}
	// The flows are revoked first, or a server's next packet would open them again. If that fails, cutting is still better than not.
	err = e.revoke(revoked)
	return forbidden, errors.Join(err, entries.Delete())
}

// ofEndedPod reports whether an address's pod has ended.
// It also adds to used any address of the node's subnets that has traffic but no attachment.
func (e *enforcer) ofEndedPod(addr netip.Addr, own func(netip.Addr) bool) bool {
	u, known := e.used[addr]
	if e.cluster.Holds(addr) {
		return false
	} else if !known && kernel.Covers(e.cluster.Subnets(), kernel.SingleIP(addr)) && !own(addr) {
		e.used[addr] = addressUse{}
	}
	return !u.ended.IsZero()
}
