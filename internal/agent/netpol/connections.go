package netpol

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
)

// connections is what the enforcer knows of those that the kernel tracks, which no rule looks at again.
//
// Going through them takes longer than all the rest of an ADD. So an address's are
// forgotten when its pod ends, and an ADD looks only if that has not happened yet,
// or if vacant addresses have been in use since.
type connections struct {
	// narrowed says that some may have been forbidden since the last look.
	narrowed bool
	// scanned says that there has been one since the last of the whole loads. Then used has
	// every vacant address that may have connections, for as long as the tables count as many strays.
	scanned    bool
	loads      int
	unassigned uint64
	used       map[netip.Addr]addressUse
}

type addressUse struct {
	// ended is when the address's pod was seen to end. It is zero for an address that may be a stranger's.
	ended time.Time
}

// markReleased notes addresses whose pod has ended. The caller holds the lock.
func (e *enforcer) markReleased(addresses []netip.Addr) {
	for _, addr := range addresses {
		e.used[addr] = addressUse{ended: time.Now()}
	}
	e.conntrack.Wake()
}

// takeAddresses reports whether the addresses may have connections. The caller holds the lock, and forgets them if so.
func (e *enforcer) takeAddresses(addresses []netip.Addr) (stale bool) {
	node := e.node()
	unassigned, err := enforce.CountUnassigned(&e.tables)
	stale = err != nil || !e.scanned || unassigned != e.unassigned
	for _, addr := range addresses {
		_, used := e.used[addr]
		// A pod that another plugin attached has no record whose end could be seen.
		stale = stale || used || !kernel.Covers(node.Subnets, kernel.SingleIP(addr)) || e.cluster.Claimed(addr)
		delete(e.used, addr)
	}
	return stale
}

func deleteConntrack(addresses []netip.Addr) error {
	return enforce.DeleteFlows(func(flow agentapi.Flow) bool {
		return slices.Contains(addresses, flow.From.Address) || slices.Contains(addresses, flow.To.Address)
	})
}

// ownAddresses returns a test for the host's.
func ownAddresses() (func(netip.Addr) bool, error) {
	all, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	own := map[netip.Addr]bool{}
	for _, address := range all {
		if network, ok := address.(*net.IPNet); ok {
			own[kernel.Addr(network.IP)] = true
		}
	}
	return func(addr netip.Addr) bool { return own[addr] }, nil
}

// cut is a round of the job connections. It forgets those of pods that have ended, and those that are forbidden now.
func (e *enforcer) cut(context.Context) error {
	own, err := ownAddresses()
	e.mu.Lock()
	if e.compiler != nil && e.cluster.Changed() {
		// Older rules would let in again what is forgotten here. The job policy reports a failure.
		_ = e.sync()
	}
	loaded := e.compiler != nil
	e.mu.Unlock()
	if err != nil || !loaded {
		return err
	}
	// Trouble with that must not keep connections from being cut.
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

// deleteEntries goes through conntrack's once. It takes the lock for each.
func (e *enforcer) deleteEntries(checkPolicy bool, own func(netip.Addr) bool) (forbidden int, _ error) {
	var revoked []policy.Revoked
	subnets := e.node().Subnets
	entries, err := enforce.Select(func(c enforce.Connection) bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ofEndedPod(c.From.Address, subnets, own) || e.ofEndedPod(c.To.Address, subnets, own) || e.revoked.flows[c.Reopens()] {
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
	// Their servers must be held back before the entries go. If that fails, cutting is still better than not.
	err = e.revoke(revoked)
	return forbidden, errors.Join(err, entries.Delete())
}

// ofEndedPod also notes an address of the node's that is in use with no attachment.
func (e *enforcer) ofEndedPod(addr netip.Addr, subnets []netip.Prefix, own func(netip.Addr) bool) bool {
	u, known := e.used[addr]
	if e.cluster.Holds(addr) {
		return false
	} else if !known && kernel.Covers(subnets, kernel.SingleIP(addr)) && !own(addr) {
		e.used[addr] = addressUse{}
	}
	return !u.ended.IsZero()
}
