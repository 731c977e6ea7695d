package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/link"
)

// Mesh keeps the kernel's entries for all peers. Only Disturbs may be called concurrently.
type Mesh struct {
	Backend Backend
	// Blackhole drops packets for those of the node's addresses that no pod has.
	Blackhole bool

	host   Host
	tunnel Tunnel
	// paths caches the back end's answers.
	paths map[cluster.Node]*path
	basis basis
	// installed is what the kernel had after the last Sync. Unless stale, it still has.
	installed table
	stale     bool
	concern   atomic.Pointer[concern]
}

type table map[place]Entry

type path struct {
	entries []Entry
	refusal error
	// serial is that of the last basis that had it.
	serial int
}

// basis is what the wanted entries were made from.
type basis struct {
	serial int
	own    []Entry
	// paths counts those that have this serial.
	paths int
	// clashed says that some were left out.
	clashed bool
}

// Outcome is what a Sync did.
type Outcome struct {
	Networks []netip.Prefix
	// Refusals has the reason for each peer that gets no packets, by its index in the roster.
	Refusals map[int]error
	// Changes counts the entries written and removed. Mended are those that somebody had deleted or changed.
	Changes int
	Mended  []Entry
}

// Raise makes or mends the devices, and has the next Sync take nothing for granted.
func (m *Mesh) Raise(host Host) (Tunnel, error) {
	m.stale = true
	tunnel, err := m.Backend.Raise(host)
	if err != nil {
		return tunnel, err
	}
	if tunnel.Lanes != m.tunnel.Lanes || !reflect.DeepEqual(host.Underlays, m.host.Underlays) {
		m.paths = nil
	}
	m.host, m.tunnel = host, tunnel
	return tunnel, nil
}

// Sync makes the kernel lead to the roster's peers and to no others. It writes only what differs.
func (m *Mesh) Sync(roster Roster) (outcome Outcome, err error) {
	conn, err := dialRouting()
	if err != nil {
		return outcome, err
	}
	defer conn.Close()
	outcome.Networks, outcome.Refusals = roster.admit(m.host)
	own, paths := m.ownEntries(roster.Self, outcome.Networks), m.pathsTo(roster.Peers, outcome.Refusals)
	if add, enough := m.extend(own, paths); enough {
		outcome.Changes, err = len(add), m.apply(conn, add, nil)
		m.stale = err != nil
		return outcome, err
	}
	want := m.plan(own, paths, outcome.Refusals)
	m.concern.Store(&concern{host: m.host, tunnel: m.tunnel, want: want})
	var surplus []Entry
	if m.stale {
		known := m.installed
		if m.installed, surplus, err = m.read(conn, want); err != nil {
			m.installed = known
			return outcome, err
		}
		for at, entry := range known {
			if want[at] != nil && m.installed[at] != entry {
				outcome.Mended = append(outcome.Mended, want[at])
			}
		}
	}
	add, remove := m.installed.changeTo(want)
	remove = append(remove, surplus...)
	outcome.Changes = len(add) + len(remove)
	if err = m.apply(conn, add, remove); err == nil && m.stale {
		err = m.removeOtherTunnels()
	}
	m.stale = err != nil
	return outcome, err
}

// pathsTo returns each peer's path, or nil if it is refused, and adds the back end's refusals.
func (m *Mesh) pathsTo(peers []cluster.Node, refusals map[int]error) []*path {
	if len(m.paths) > 2*len(peers) || m.paths == nil {
		m.paths = make(map[cluster.Node]*path, len(peers))
	}
	paths := make([]*path, len(peers))
	for i := range peers {
		if refusals[i] != nil {
			continue
		} else if way := m.pathTo(&peers[i]); way.refusal != nil {
			refusals[i] = way.refusal
		} else {
			paths[i] = way
		}
	}
	return paths
}

func (m *Mesh) pathTo(peer *cluster.Node) *path {
	way := m.paths[*peer]
	if way != nil {
		return way
	}
	way = new(path)
	for _, family := range m.host.Families {
		if peer.Ends.Of(family).Subnet.IsValid() {
			entries, err := m.Backend.Entries(*peer, family)
			if way.entries = append(way.entries, entries...); err != nil {
				*way = path{refusal: err}
				break
			}
		}
	}
	m.paths[*peer] = way
	return way
}

// extend adds new peers to what is wanted, and returns their entries, so that a join costs no
// comparison of all the others'. It is not enough if anything else has changed, or a place is taken.
func (m *Mesh) extend(own []Entry, paths []*path) (add []Entry, enough bool) {
	c := m.concern.Load()
	if c == nil || m.stale || m.basis.clashed || !slices.Equal(own, m.basis.own) {
		return nil, false
	}
	var kept int
	var fresh []*path
	for _, way := range paths {
		if way != nil && way.serial == m.basis.serial {
			kept++
		} else if way != nil {
			fresh = append(fresh, way)
		}
	}
	if kept != m.basis.paths {
		return nil, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, way := range fresh {
		for _, entry := range way.entries {
			if c.want[entry.place()] != nil {
				return nil, false
			}
			c.want[entry.place()], add = entry, append(add, entry)
		}
		way.serial = m.basis.serial
	}
	m.basis.paths += len(fresh)
	slices.SortFunc(add, orderOfMaking)
	return add, true
}

// plan returns all that is wanted, and refuses the peers whose entries clash.
func (m *Mesh) plan(own []Entry, paths []*path, refusals map[int]error) table {
	m.basis = basis{serial: m.basis.serial + 1, own: own}
	want := make(table, len(m.installed))
	for _, entry := range own {
		want[entry.place()] = entry
	}
	contested := map[place]bool{}
	for _, way := range paths {
		if way == nil {
			continue
		}
		way.serial = m.basis.serial
		m.basis.paths++
		for _, entry := range way.entries {
			at := entry.place()
			if rival := want[at]; rival != nil && rival != entry {
				contested[at], m.basis.clashed = true, true
			}
			want[at] = entry
		}
	}
	// Either may be the impostor, so both are refused.
	for i, way := range paths {
		if !m.basis.clashed || way == nil {
			continue
		}
		if at := slices.IndexFunc(way.entries, func(e Entry) bool { return contested[e.place()] }); at >= 0 {
			refusals[i] = fmt.Errorf("its %s clashes with another node's; if one is a clone of the other, delete its tunnel device and what it publishes", way.entries[at])
			for _, entry := range way.entries {
				delete(want, entry.place())
			}
		}
	}
	return want
}

func (m *Mesh) ownEntries(self cluster.Node, networks []netip.Prefix) (entries []Entry) {
	_, carries := m.Backend.(Carrier)
	for _, family := range m.host.Families {
		subnet, device := self.Ends.Of(family).Subnet, m.tunnel.Lanes.Of(family).Index
		if m.Blackhole {
			entries = append(entries, Route{Dst: subnet})
		}
		if device != 0 {
			entries = append(entries, address{device, kernel.Alone(subnet.Addr())})
		}
		for _, network := range kernel.OfFamily(networks, family) {
			if carries && network != subnet {
				// While the device is gone, as at a restart, packets must not leave bare by the default route.
				entries = append(entries, Route{Dst: network, Link: device}, Route{Dst: network})
			}
		}
	}
	return entries
}

func (t Tunnel) has(device int) bool {
	return device != 0 && (t.Lanes.V4.Index == device || t.Lanes.V6.Index == device)
}

// owns reports whether an entry in the kernel is the overlay's to remove. On its own devices, that covers Flannel's.
func (t Tunnel) owns(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return !e.foreign || t.has(e.Link) && e.OnLink && e.Via == e.Dst.Addr()
	case Neighbour:
		return t.has(e.Link) && e.MAC != MAC{}
	case address:
		// A node's is the first of a subnet, which has four addresses at least.
		return t.has(e.link) && e.prefix.IsSingleIP() && e.prefix.Addr().As16()[15]&3 == 0
	default:
		return t.has(int(entry.place().link))
	}
}

// read returns what the kernel has of the overlay's or in its way, and those that double another.
func (m *Mesh) read(conn routing, want table) (have table, doubles []Entry, err error) {
	entries, err := conn.list()
	if carrier, ok := m.Backend.(Carrier); ok && err == nil {
		var remotes []Remote
		remotes, err = carrier.Remotes()
		for _, remote := range remotes {
			entries = append(entries, remote)
		}
	}
	have = make(table, len(want))
	for _, entry := range entries {
		switch at := entry.place(); {
		case !m.tunnel.owns(entry) && want[at] == nil:
		case have[at] == nil:
			have[at] = entry
		case at.kind == routeKind && entry == want[at]:
			have[at], doubles = entry, append(doubles, have[at])
		case at.kind == routeKind:
			doubles = append(doubles, entry)
		}
	}
	return have, doubles, err
}

// changeTo returns what to add and what to remove, each in the order of doing.
func (t table) changeTo(want table) (add, remove []Entry) {
	for at, entry := range want {
		if t[at] != entry {
			add = append(add, entry)
		}
	}
	for at, entry := range t {
		if want[at] == nil {
			remove = append(remove, entry)
		}
	}
	slices.SortFunc(add, orderOfMaking)
	slices.SortFunc(remove, func(a, b Entry) int { return orderOfMaking(b, a) })
	return add, remove
}

func orderOfMaking(a, b Entry) int { return cmp.Compare(a.place().kind, b.place().kind) }

// apply goes on past failures, and returns the first.
func (m *Mesh) apply(conn routing, add, remove []Entry) (first error) {
	var failures int
	var added, removed []Remote
	note := func(err error) bool {
		if err != nil {
			first, failures = cmp.Or(first, err), failures+1
		}
		return err == nil
	}
	for batch := range slices.Chunk(add, batchSize) {
		// A batch that fails is done again singly, which tells the entry at fault and can get round it.
		written := conn.addAll(batch, m.installed)
		for _, entry := range batch {
			if remote, ok := entry.(Remote); ok {
				added = append(added, remote)
			} else if !written && !note(conn.add(entry, m.installed[entry.place()])) {
				continue
			}
			m.installed[entry.place()] = entry
		}
	}
	for _, entry := range remove {
		if remote, ok := entry.(Remote); ok {
			removed = append(removed, remote)
		} else {
			note(conn.remove(entry))
		}
		if m.installed[entry.place()] == entry {
			delete(m.installed, entry.place())
		}
	}
	if len(added)+len(removed) > 0 {
		note(m.Backend.(Carrier).Change(added, removed))
	}
	if failures > 1 {
		return fmt.Errorf("%w, and %d more failures", first, failures-1)
	}
	return first
}

// removeOtherTunnels deletes the devices of an earlier configuration.
func (m *Mesh) removeOtherTunnels() error {
	owned, err := link.ListOwned()
	for _, device := range owned {
		if device.Tunnel && device.Name != m.tunnel.Lanes.V4.Name && device.Name != m.tunnel.Lanes.V6.Name {
			err = errors.Join(err, link.Delete(device.HostLink))
		}
	}
	return err
}
