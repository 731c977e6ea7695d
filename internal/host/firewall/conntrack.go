package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/conntrack"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// portChanges are the mappings that a call has published or removed. Their conntrack entries must be deleted, because an
// entry keeps the translation that it first got, and a client that keeps sending, or comes again from the same port, keeps
// its entry alive.
type portChanges []portChange

// portChange is a mapping that has just been published (its target has arrived) or removed (its target has left).
type portChange struct {
	ledger.Mapping
	Target  netip.Addr
	Arrived bool
	// AnyPort says that the container's port is not known.
	AnyPort bool
	// Left is when the target left.
	Left ledger.Uptime
}

func (h portChange) same(other portChange) bool {
	return h.Target == other.Target && h.Left == other.Left
}

// arriving notes new mappings, but only for UDP. A TCP connection that another server has accepted should stay with that
// server.
func (h *portChanges) arriving(rules model.Rules) {
	for _, mapping := range rules.Mappings() {
		if mapping.Protocol == ledger.UDP {
			*h = append(*h, portChange{Mapping: mapping, Target: rules.Ports.TargetOf(mapping), Arrived: true})
		}
	}
}

func (h *portChanges) leaving(parts ...ledger.Firewall) {
	for _, part := range parts {
		for _, mapping := range part.Mappings() {
			*h = append(*h, portChange{Mapping: mapping, Target: part.Ports.TargetOf(mapping), Left: ledger.Now()})
		}
	}
}

// leavingClaims is leaving for an attachment that has no record, and so only claims.
func (h *portChanges) leavingClaims(claims []ledger.Claim) {
	for _, published := range claims {
		target, ok := published.Address()
		if !ok || published != ledger.Published.Claim(target) {
			continue
		}
		for _, claim := range claims {
			if span, ok := claim.Span(); ok {
				mapping := ledger.Mapping{Protocol: span.Protocol, HostIP: span.HostIP}.Over(span.First, span.Last)
				*h = append(*h, portChange{Mapping: mapping, Target: target, AnyPort: true, Left: ledger.Now()})
			}
		}
	}
}

// covers reports whether a connection was made to the mapping. local are the host's addresses.
func (h portChange) covers(entry conntrack.Entry, local []netip.Addr) bool {
	asked, port := entry.Dialled.Addr(), entry.Dialled.Port()
	return entry.Protocol == h.Protocol && h.HostPort <= port && port <= h.Span().Last && (asked == h.HostIP ||
		h.HostIP == kernel.FamilyOf(asked).Any() && (asked.IsLoopback() || slices.Contains(local, asked)))
}

// reaches reports whether it leads where the mapping does.
func (h portChange) reaches(entry conntrack.Entry) bool {
	return entry.Server.Addr() == h.Target && (h.AnyPort || entry.Server.Port() == h.PortFor(entry.Dialled.Port()))
}

// stale returns a test for the entries that lead to a target which has left, or that bypass a target which has arrived.
func (h portChanges) stale(local []netip.Addr) func(conntrack.Entry) bool {
	byPort, ranges := map[uint16]portChanges{}, portChanges{}
	for _, one := range h {
		if one.IsRange() {
			ranges = append(ranges, one)
		} else {
			byPort[one.HostPort] = append(byPort[one.HostPort], one)
		}
	}
	return func(entry conntrack.Entry) bool {
		stale := func(one portChange) bool {
			return one.covers(entry, local) && one.reaches(entry) != (one.Arrived && one.Admits(entry.Client.Addr()))
		}
		return slices.ContainsFunc(byPort[entry.Dialled.Port()], stale) || slices.ContainsFunc(ranges, stale)
	}
}

// filters returns, for each family that has changes, the narrowest filter that passes all their entries.
func (h portChanges) filters() map[kernel.Family]conntrack.Filter {
	filters := map[kernel.Family]conntrack.Filter{}
	for _, one := range h {
		family := kernel.FamilyOf(one.HostIP)
		filter, found := filters[family]
		if !found {
			filter = conntrack.Filter{Family: family, Protocol: one.Protocol, Port: one.HostPort, Translated: true}
		}
		if filter.Protocol != one.Protocol {
			filter.Protocol = ""
		}
		if filter.Port != one.HostPort || one.IsRange() {
			filter.Port = 0
		}
		filter.Translated = filter.Translated && !one.Arrived
		filters[family] = filter
	}
	return filters
}

// inForce returns a test for the entries that lead where a mapping does now. By the time that
// the table has been searched, a new container may have both the port and the address of one that left.
func inForce(book *ledger.Ledger, local []netip.Addr) func(conntrack.Entry) bool {
	byTarget := map[netip.Addr]portChanges{}
	return func(entry conntrack.Entry) bool {
		target := entry.Server.Addr()
		if _, known := byTarget[target]; !known {
			byTarget[target] = heldFor(book, target)
		}
		return slices.ContainsFunc(byTarget[target], func(h portChange) bool {
			return h.covers(entry, local) && h.reaches(entry) && h.Admits(entry.Client.Addr())
		})
	}
}

// heldFor returns the mappings of the attachment that has ports published on an address.
func heldFor(book *ledger.Ledger, target netip.Addr) (held portChanges) {
	c := claims{ledger: book}
	holders := c.holders(ledger.Published.Claim(target))
	if len(holders) == 0 {
		return nil
	}
	record, _ := book.Load(holders[0])
	if record == nil {
		return nil
	}
	for _, part := range record.Firewalls() {
		for _, mapping := range c.held(holders[0], part).Mappings() {
			held = append(held, portChange{Mapping: mapping, Target: part.Ports.TargetOf(mapping)})
		}
	}
	return held
}

// deleteStale deletes the stale entries, and no others. It then waits for late replies, up to about twice the timeout.
func (h portChanges) deleteStale(book *ledger.Ledger, timeout time.Duration) error {
	var local []netip.Addr
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	for _, address := range addresses {
		local = append(local, kernel.Addr(address.IP))
	}
	stale := h.stale(local)
	var deleted conntrack.Selection
	for _, filter := range h.filters() {
		entries, listErr := conntrack.Select(filter, stale)
		entries = entries.Without(inForce(book, local))
		deleted, err = append(deleted, entries...), errors.Join(err, listErr, entries.Delete())
	}
	for target, left := range h.leftByTarget() {
		var pending cleanerInput
		// The address may have come and gone again since.
		if book.LoadCache(pendingCache(target), &pending) && slices.ContainsFunc(pending.Changes, left[0].same) {
			_ = book.DropCache(pendingCache(target)) // If it stays, an ADD repeats the work.
		}
	}
	// A late datagram from the previous container would create an entry in the opposite direction, and conntrack would then
	// take the client's datagrams for replies to it.
	deleted = deleted.Without(func(entry conntrack.Entry) bool { return entry.Protocol != ledger.UDP })
	for pause := 5 * time.Millisecond; len(deleted) > 0 && pause <= timeout && err == nil; pause *= 2 {
		time.Sleep(pause)
		reversed, findErr := deleted.Reversed()
		err = errors.Join(findErr, reversed.Delete())
	}
	if err != nil {
		return fmt.Errorf("delete the conntrack entries of ports that changed hands: %w", err)
	}
	return nil
}
