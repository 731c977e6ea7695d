package mesh

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/host/link"
)

// Mesh keeps the kernel's entries for all peers. Only NeedsSync may be called concurrently.
type Mesh struct {
	Backend Backend
	// Blackhole drops packets for those of the node's addresses that no pod has.
	Blackhole bool

	host   Host
	tunnel Tunnel
	// configured says that the pod network is given in the configuration, so that a PeerRouter needs no route for each peer.
	configured bool
	// paths caches the back end's answers.
	paths    map[cluster.Node]*Path
	lastPlan lastPlan
	// installed is what the kernel had after the last Sync. If stale is set, the kernel must be read again.
	installed table
	stale     bool
	wanted    atomic.Pointer[wantedState]
}

type table map[entryKey]Entry

// Path is the entries that lead to one peer, or to one of its ranges. A sync is quicker for each Path that the last one had too.
type Path struct {
	Entries []Entry
	// refusal is why the back end refuses the peer.
	refusal error
	// serial is that of the last plan that included this path.
	serial int
}

// lastPlan is what the wanted entries were last made from. It tells whether new peers can simply be added.
type lastPlan struct {
	serial int
	own    []Entry
	// paths counts the paths that have this serial.
	paths int
	// ends has the endpoint of each identity.
	ends map[identity]netip.AddrPort
	// partial says that some entries were left out, or refused by the kernel.
	partial bool
}

// Outcome is what a Sync did.
type Outcome struct {
	Networks []netip.Prefix
	// Refusals says why a peer's entries are missing, all or some of them, by the peer's index in the topology.
	Refusals map[int]error
	// Changes counts the entries written and removed. Repaired are the entries that somebody had deleted or changed.
	Changes  int
	Repaired []Entry
}

// Use closes the back end, if there is one, and takes another.
func (m *Mesh) Use(backend Backend) {
	if m.Backend != nil {
		m.Backend.Close()
	}
	m.Backend, m.paths, m.installed = backend, nil, nil
}

// EnsureDevices makes or repairs the devices, and makes the next Sync read the kernel again.
func (m *Mesh) EnsureDevices(host Host) (Tunnel, error) {
	m.stale = true
	tunnel, err := m.Backend.EnsureDevices(host)
	if err == nil {
		m.SetDevices(host, tunnel)
	}
	return tunnel, err
}

// SetDevices is EnsureDevices for a caller that has no back end, and makes the devices itself.
func (m *Mesh) SetDevices(host Host, tunnel Tunnel) {
	sameDevices := func(a, b Tunnel) bool { return a.Families == b.Families }
	if !slices.EqualFunc(tunnel.All(), m.tunnel.All(), sameDevices) || !reflect.DeepEqual(host.Underlays, m.host.Underlays) {
		m.paths = nil
	}
	m.host, m.tunnel, m.stale = host, tunnel, true
}

// Underlays returns the underlays of the last EnsureDevices.
func (m *Mesh) Underlays() kernel.PerFamily[Underlay] { return m.host.Underlays }

// Sync gives the kernel the entries for the topology's peers, and removes those of any others. It writes only what differs.
// A problem with one peer is returned as a refusal, not as an error.
func (m *Mesh) Sync(topology Topology) (Outcome, error) {
	networks, refusals := topology.filterPeers(m.host)
	if configured := len(topology.Networks) > 0; configured != m.configured {
		m.configured, m.paths = configured, nil
	}
	outcome, err := m.SyncPaths(networks, m.ownEntries(topology.Self, topology.Networks), m.pathsTo(topology.Peers, refusals))
	maps.Copy(outcome.Refusals, refusals)
	return outcome, err
}

// SyncPaths is Sync for a caller that works out the entries itself: the node's own, and the paths, of which any may be nil.
// networks is the pod network. Refusals are by the index of the path.
func (m *Mesh) SyncPaths(networks []netip.Prefix, own []Entry, paths []*Path) (outcome Outcome, err error) {
	outcome = Outcome{Networks: networks, Refusals: map[int]error{}}
	conn, err := dialRouting(m.host.Slot)
	if err != nil {
		return outcome, err
	}
	defer conn.Close()
	for _, family := range m.host.Families {
		own = append(own, m.rules(family, outcome.Networks)...)
	}
	add, enough := m.extend(own, paths)
	var remove, lost []Entry
	if !enough {
		want, clashing := m.plan(own, paths)
		c := &wantedState{host: m.host, tunnel: m.tunnel, want: want}
		m.wanted.Store(c)
		known, surplus := m.installed, []Entry(nil)
		if m.stale {
			if m.installed, surplus, err = m.read(conn, want); err != nil {
				m.installed = known
				return outcome, err
			}
		}
		m.resolveClashes(c, paths, clashing, outcome.Refusals)
		add, remove = m.installed.changeTo(want)
		remove = append(remove, surplus...)
		for _, entry := range add {
			if at := entry.key(); known[at] != nil && known[at] != m.installed[at] {
				lost = append(lost, entry)
			}
		}
	}
	var refused map[Entry]error
	if outcome.Changes, refused, err = m.apply(conn, add, remove); err == nil {
		err = m.assignErrors(refused, paths, outcome.Refusals)
	}
	outcome.Repaired = slices.DeleteFunc(lost, func(entry Entry) bool { return refused[entry] != nil })
	if err == nil && m.stale {
		// Remove the devices of an earlier configuration.
		err = link.RemoveTunnels(m.host.Slot, m.tunnel.DeviceNames()...)
	}
	m.stale = err != nil
	return outcome, err
}

// pathsTo returns each peer's path, or nil if it is refused, and adds the back end's refusals.
func (m *Mesh) pathsTo(peers []cluster.Node, refusals map[int]error) []*Path {
	if len(m.paths) > 2*len(peers) || m.paths == nil {
		m.paths = make(map[cluster.Node]*Path, len(peers))
	}
	paths := make([]*Path, len(peers))
	for i := range peers {
		if refusals[i] != nil {
			continue
		} else if p := m.pathTo(&peers[i]); p.refusal != nil {
			refusals[i] = p.refusal
		} else {
			paths[i] = p
		}
	}
	return paths
}

func (m *Mesh) pathTo(peer *cluster.Node) *Path {
	p := m.paths[*peer]
	if p != nil {
		return p
	}
	p = new(Path)
	for _, family := range m.host.Families {
		if peer.Ends.Of(family).Subnet.IsValid() {
			entries, err := m.Backend.Entries(*peer, family)
			if !m.configured {
				entries = append(entries, m.deviceRoutes(peer.Ends.Of(family).Subnet)...)
			}
			if p.Entries = append(p.Entries, entries...); err != nil {
				*p = Path{refusal: err}
				break
			}
		}
	}
	m.paths[*peer] = p
	return p
}

// extend adds new peers to what is wanted and returns their entries, so that a node's joining costs no comparison of
// all the others' entries. enough is false if anything else has changed, or if a new entry clashes with another.
func (m *Mesh) extend(own []Entry, paths []*Path) (add []Entry, enough bool) {
	c := m.wanted.Load()
	if c == nil || m.stale || m.lastPlan.partial || !slices.Equal(own, m.lastPlan.own) {
		return nil, false
	}
	var kept int
	var fresh []*Path
	for _, p := range paths {
		if p != nil && p.serial == m.lastPlan.serial {
			kept++
		} else if p != nil {
			fresh = append(fresh, p)
		}
	}
	if kept != m.lastPlan.paths {
		return nil, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range fresh {
		for _, entry := range p.Entries {
			if c.want[entry.key()] != nil || !m.lastPlan.addIdentity(entry) {
				return nil, false
			}
			c.want[entry.key()], add = entry, append(add, entry)
		}
		p.serial = m.lastPlan.serial
	}
	m.lastPlan.paths += len(fresh)
	slices.SortFunc(add, creationOrder)
	return add, true
}

// plan returns all wanted entries, and the identities that more than one node publishes.
func (m *Mesh) plan(own []Entry, paths []*Path) (want table, clashing map[identity]bool) {
	m.lastPlan = lastPlan{serial: m.lastPlan.serial + 1, own: own, ends: make(map[identity]netip.AddrPort, len(m.lastPlan.ends))}
	want, clashing = make(table, len(m.installed)), map[identity]bool{}
	for _, entry := range own {
		want[entry.key()] = entry
	}
	for _, p := range paths {
		if p == nil {
			continue
		}
		p.serial = m.lastPlan.serial
		m.lastPlan.paths++
		for _, entry := range p.Entries {
			if want[entry.key()] = entry; !m.lastPlan.addIdentity(entry) {
				id, _ := identify(entry)
				clashing[id], m.lastPlan.partial = true, true
			}
		}
	}
	return want, clashing
}

func (m *Mesh) ownEntries(self cluster.Node, networks []netip.Prefix) (entries []Entry) {
	for _, family := range m.host.Families {
		subnet := self.Ends.Of(family).Subnet
		if m.Blackhole {
			entries = append(entries, Route{Dst: subnet})
		}
		for _, tunnel := range m.tunnel.All() {
			if device := tunnel.Families.Of(family).Index; device != 0 {
				entries = append(entries, Address{device, kernel.SingleIP(subnet.Addr())})
			}
		}
		for _, network := range kernel.OfFamily(networks, family) {
			if network != subnet {
				entries = append(entries, m.deviceRoutes(network)...)
			}
		}
	}
	return entries
}

// deviceRoutes returns the routes that send a range into a PeerRouter's device. Other back ends have none.
func (m *Mesh) deviceRoutes(dst netip.Prefix) []Entry {
	if _, routesPeers := m.Backend.(PeerRouter); !routesPeers {
		return nil
	} else if len(m.tunnel.Former) > 0 {
		return []Entry{Route{Dst: dst}} // No one device takes all peers, so the back end gives each peer a route.
	}
	// The blackhole keeps packets from leaving by the default route with no tunnel while the device is gone, as at a restart.
	return []Entry{Route{Dst: dst, Link: m.tunnel.Families.Of(kernel.FamilyOf(dst.Addr())).Index}, Route{Dst: dst}}
}

// changeTo returns what to add and what to remove, each in the order in which to do it.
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
	slices.SortFunc(add, creationOrder)
	slices.SortFunc(remove, func(a, b Entry) int { return creationOrder(b, a) })
	return add, remove
}

func creationOrder(a, b Entry) int { return cmp.Compare(a.key().kind, b.key().kind) }
