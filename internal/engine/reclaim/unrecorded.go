package reclaim

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// foreignAddTime is how long another program's ADD may take from its lease to its route. That program takes none of
// Cleat's locks, so where its process cannot be looked for, only the lease's age tells whether it is done.
const foreignAddTime = time.Minute

// others is what judging one attachment needs to know of all the rest.
type others struct {
	// holders has the attachments that have each address by a record, a link or a lease.
	holders map[netip.Addr][]*Attachment
	// adding are the containers that some plugin is running ADD for, and seesAll says that there are no more.
	adding          []string
	seesAll, onHost bool
	feeders         map[string]string
}

func (m *importer) index() {
	m.holders = map[netip.Addr][]*Attachment{}
	for _, a := range m.Attachments {
		veth := a.veth()
		if veth != "" {
			m.scan.Assign(veth, a.Addresses())
		}
		for _, addr := range a.Addresses() {
			// A lease file with no interface may be corrupt, and hold only the start of some other container's ID.
			if a.State == Alive || veth != "" || a.Record == nil && a.IfName != "" && a.leases(addr) {
				m.holders[addr] = append(m.holders[addr], a)
			}
		}
	}
}

// veth returns the name of the attachment's veth, if it has one that no record names.
func (a *Attachment) veth() string {
	for _, tagged := range a.Links {
		if !tagged.IFB {
			return tagged.Name
		}
	}
	return ""
}

func (a *Attachment) leases(addr netip.Addr) bool {
	return slices.ContainsFunc(a.Leases, func(lease ipam.Lease) bool { return lease.Addr == addr })
}

// anonymous reports whether nothing but an address says whose these things are.
func (a *Attachment) anonymous() bool {
	return a.Record == nil && a.Tagged == nil && a.IfName == "" &&
		(len(a.Leases) > 0 || len(a.Leftovers) > 0 && a.Leftovers[0].Owner == "")
}

func (m *importer) verdict(a *Attachment) (State, string) {
	if a.State != "" {
		return a.State, a.Reason
	}
	return Judge(m.evidence(a))
}

// rank orders attachments, with the living first and the dead last.
func (m *importer) rank(a *Attachment) int {
	state, _ := m.verdict(a)
	return slices.Index([]State{Alive, Broken, Unknown, Dead}, state)
}

// judgeAll judges each container whole: a sign of life on one of its networks keeps all that it has on the others.
func (m *importer) judgeAll() {
	living := map[string]string{}
	for _, a := range m.Attachments {
		if state, reason := m.verdict(a); state == Alive && a.Record == nil && a.ContainerID != "" {
			living[a.ContainerID] = reason
		} else if state != Alive && a.State == "" {
			m.setInvisibleLeasesApart(a)
		}
	}
	byAddress := map[netip.Addr]*Attachment{}
	for _, a := range m.Attachments {
		if a.State == "" {
			evidence := m.evidence(a)
			if evidence.Omitted == "" {
				evidence.Link = cmp.Or(evidence.Link, living[a.ContainerID])
			}
			a.State, a.Reason = Judge(evidence)
		}
		for _, addr := range a.Addresses() {
			if best := byAddress[addr]; !a.anonymous() && (best == nil || m.rank(a) < m.rank(best)) {
				byAddress[addr] = a
			}
		}
	}
	// A thing that has only an address belongs to whoever has that address. It is never called dead on another's evidence.
	m.Attachments = slices.DeleteFunc(m.Attachments, func(a *Attachment) bool {
		if !a.anonymous() {
			return false
		}
		owner := byAddress[a.Addresses()[0]]
		if owner == nil || owner.State == Dead && (a.State != Dead || len(a.Leases) > 0) || a.State == Alive && owner.State != Alive {
			return false
		}
		owner.Leases, owner.Leftovers = append(owner.Leases, a.Leases...), append(owner.Leftovers, a.Leftovers...)
		return true
	})
}

// setInvisibleLeasesApart makes a separate attachment of leases whose holder can never be proved dead, so that the
// container's other things can go.
func (m *importer) setInvisibleLeasesApart(a *Attachment) {
	if len(a.Leases) > 0 && (a.Tagged != nil || len(a.Leftovers) > 0) && !m.networkOf(a, a.Leases[0].Addr).Visible() {
		m.Attachments, a.Leases = append(m.Attachments, &Attachment{Key: a.Key, Leases: a.Leases}), nil
	}
}

// networkOf says how the host would see the attachment's use of an address.
func (m *importer) networkOf(a *Attachment, addr netip.Addr) ledger.Store {
	if store, known := m.Stores[a.Network]; known {
		return store
	}
	seen := m.scan.NetworkOf(addr)
	// With no route to the address, only a masquerade rule tells a routed network from one that the host cannot see.
	if a.leases(addr) && (m.Request == nil || !m.Request.Contains(addr)) {
		seen.Routed = seen.Routed &&
			(slices.ContainsFunc(a.Leftovers, func(l migrate.Leftover) bool { return l.Kind == migrate.Masquerade }) ||
				a.Tagged != nil && slices.Contains(a.Tagged.Claims, ledger.Masqueraded.Claim(addr)))
	}
	return seen
}

func (m *importer) evidence(a *Attachment) (e Evidence) {
	if !m.onHost {
		return Evidence{Elsewhere: "this is not the host's network namespace"}
	}
	if a.Tagged != nil {
		e.LostLink = "it has no readable record and no link"
	}
	switch a.byCopy {
	case Alive:
		e.Link = "the container in its record's copy lives"
	case Unknown:
		e.Doubt = a.copyReason
	case Broken, Dead:
	}
	for _, tagged := range a.Links {
		if tagged.IFB {
			m.lookAtIFB(&e, tagged.Name)
		} else {
			e.Link = "its link " + tagged.Name + " lives"
		}
	}
	if len(a.Leases) > 0 && a.IfName != "" {
		if path := m.scan.SublinkWithTagAt(a.Key.Tag()); path != "" {
			e.Link = "its interface is in " + path
		}
	}
	for _, leftover := range a.Leftovers {
		switch {
		case leftover.Link != "" && link.Exists(leftover.Link):
			e.Link = "it serves the link " + leftover.Link
		case leftover.Kind == migrate.IFB:
			m.lookAtIFB(&e, leftover.Name)
		case leftover.Link != "":
			e.LostLink = cmp.Or(e.LostLink, servedLinkIsGone)
		}
	}
	if a.ContainerID != "" && a.ContainerID != m.ArrivingID && slices.Contains(m.adding, a.ContainerID) {
		e.Adding = "its ADD is running"
	}
	if a.ContainerID == "" && a.Tagged == nil && len(a.Addresses()) == 0 &&
		slices.ContainsFunc(m.adding, func(id string) bool { return id != m.ArrivingID }) {
		e.Adding = "an ADD that may be about to use it is running"
	}
	for _, lease := range a.Leases {
		if m.Omitted != nil {
			e.Omitted = m.Omitted(lease)
		}
		if !m.seesAll && a.Tagged == nil && a.IfName != "" && e.Omitted == "" &&
			m.networkOf(a, lease.Addr).Routed && time.Since(lease.Written).Abs() < foreignAddTime {
			e.Doubt = "its ADD may still be running"
		}
	}
	for _, addr := range a.Addresses() {
		e.Addresses = append(e.Addresses, m.address(a, addr))
	}
	return e
}

const servedLinkIsGone = "the link that it served is gone"

// lookAtIFB finds the link that feeds an ifb. It lists the filters afresh, since an ifb is made before the filter that
// feeds it.
func (m *importer) lookAtIFB(e *Evidence, name string) {
	if m.feeders == nil {
		ifbs, err := shape.IFBs()
		if err != nil {
			e.Doubt = err.Error()
			return
		}
		m.feeders = map[string]string{}
		for _, ifb := range ifbs {
			m.feeders[ifb.Name] = ifb.FedBy
		}
	}
	if e.LostLink = cmp.Or(e.LostLink, servedLinkIsGone); m.feeders[name] != "" {
		e.Link = "it serves the link " + m.feeders[name]
	}
}

func (m *importer) address(a *Attachment, addr netip.Addr) Address {
	network := m.networkOf(a, addr)
	// Rules of Cleat's that have no claim and no lease come from a saved ruleset, unless a container is there to show otherwise.
	stale := a.Tagged != nil && a.Err == nil && len(a.Tagged.Claims)+len(a.Leases) == 0
	found := Address{
		Addr: addr, Places: m.scan.Places(addr), Leased: a.leases(addr),
		Bridge: network.Bridge, Routed: network.Routed || stale, Hiding: m.scan.UnknownPort(network, stale),
	}
	for _, lease := range a.Leases {
		if lease.Addr == addr && !network.Visible() {
			found.Ended = m.holderEnded(lease)
		}
	}
	for _, other := range m.holders[addr] {
		ownLink := other.veth() != "" || other.Record != nil && other.Record.Veth() != nil
		switch {
		case other == a, a.anonymous(), a.ContainerID != "" && strings.HasPrefix(other.ContainerID, a.ContainerID):
		case found.Leased && !ownLink: // A lease outranks a holder that no link confirms.
		case other.Record != nil:
			found.Others = append(found.Others, other.Record.String())
		case ownLink || a.Network == "" || a.Network == other.Network:
			found.Others = append(found.Others, "container "+cmp.Or(other.ContainerID, other.veth()))
		}
	}
	return found
}

// Gone reports whether a container that is known only by its addresses is provably dead.
func (o *Observer) Gone(addresses []netip.Addr) bool {
	scan, err := o.Addresses()
	if err != nil || !o.isHost() {
		return false
	}
	var e Evidence
	for _, addr := range addresses {
		e.Addresses = append(e.Addresses, Address{
			Addr: addr, Places: scan.Places(addr), Routed: true, Hiding: scan.UnknownPort(scan.NetworkOf(addr), true),
		})
	}
	state, _ := Judge(e)
	return state == Dead
}
