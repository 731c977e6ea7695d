package mesh

import (
	"cmp"
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

func (t Tunnel) has(device int) bool {
	return device != 0 && (t.Families.V4.Index == device || t.Families.V6.Index == device)
}

// owns reports whether an entry in the kernel is the overlay's to remove. On its own devices, that covers Flannel's.
func (t Tunnel) owns(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return !e.protoBoot || t.has(e.Link) && e.OnLink && e.Via == e.Dst.Addr()
	case rule:
		return true
	case Neighbour:
		return t.has(e.Link) && e.MAC != MAC{}
	case address:
		// A node's is the first of a subnet, which has four addresses at least.
		return t.has(e.link) && e.prefix.IsSingleIP() && e.prefix.Addr().As16()[15]&3 == 0
	default:
		return t.has(int(entry.key().link))
	}
}

// replaceable reports whether an entry in the kernel makes way for a wanted one. A route does if it is Cleat's, or
// has the shape of Flannel's: into a tunnel, or to a gateway on the underlay.
func (m *Mesh) replaceable(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return !e.protoBoot || m.tunnel.has(e.Link) || e.OnLink && e.Via == e.Dst.Addr() || e.Via.IsValid() && m.host.mayHavePeers(e.Link)
	case foreignRoute:
		return false
	}
	return true
}

// read returns what the kernel has of the overlay's or in its way, and those that are to go although their place is wanted.
func (m *Mesh) read(conn routing, want table) (have table, surplus []Entry, err error) {
	entries, err := conn.list()
	if router, ok := m.Backend.(PeerRouter); ok && err == nil {
		var tunnelPeers []TunnelPeer
		tunnelPeers, err = router.TunnelPeers()
		for _, peer := range tunnelPeers {
			entries = append(entries, peer)
		}
	}
	// Of a place's routes, the kernel lists first the one that it uses, and that a replacement hits.
	have, blocked := make(table, len(want)), map[entryKey]bool{}
	for _, entry := range entries {
		switch at := entry.key(); {
		case !m.tunnel.owns(entry) && want[at] == nil:
		case !m.replaceable(entry):
			if have[at] == nil && !blocked[at] {
				// IPv6 may have merged Cleat's route into this one, where only a removal finds it.
				blocked[at], surplus = true, append(surplus, want[at])
			}
		case blocked[at]:
			if m.tunnel.owns(entry) {
				surplus = append(surplus, entry)
			}
		case have[at] == nil:
			have[at] = entry
		case at.kind == routeKind && entry == want[at]:
			have[at], surplus = entry, append(surplus, have[at])
		case at.kind == routeKind:
			surplus = append(surplus, entry)
		}
	}
	return have, surplus, err
}

// apply goes on past failures. It counts what it has changed, and returns why the kernel refuses each entry that it does.
func (m *Mesh) apply(conn routing, add, remove []Entry) (changes int, refused map[Entry]error, err error) {
	add, added := splitTunnelPeers(add)
	remove, removed := splitTunnelPeers(remove)
	var again []Entry
	for batch := range slices.Chunk(add, batchSize) {
		failed, err := conn.addAll(batch, m.installed)
		if err != nil {
			return changes, nil, err
		}
		for _, entry := range batch {
			if !slices.Contains(failed, entry) {
				m.installed[entry.key()], changes = entry, changes+1
			}
		}
		again = append(again, failed...)
	}
	for _, entry := range remove {
		if err = cmp.Or(err, conn.remove(entry)); m.installed[entry.key()] == entry {
			delete(m.installed, entry.key())
			changes++
		}
	}
	// What was in the way may be gone now.
	refused = map[Entry]error{}
	for _, entry := range again {
		if why := conn.add(entry, m.installed[entry.key()]); why != nil {
			refused[entry] = why
			delete(m.installed, entry.key())
		} else {
			m.installed[entry.key()], changes = entry, changes+1
		}
	}
	if len(added)+len(removed) == 0 {
		return changes, refused, err
	}
	for _, peer := range removed {
		delete(m.installed, peer.key())
	}
	for _, peer := range added {
		m.installed[peer.key()] = peer
	}
	return changes + len(added) + len(removed), refused, cmp.Or(err, m.Backend.(PeerRouter).Change(added, removed))
}

// splitTunnelPeers parts what is the kernel's from what is a Carrier's.
func splitTunnelPeers(entries []Entry) (rest []Entry, tunnelPeers []TunnelPeer) {
	rest = slices.DeleteFunc(entries, func(entry Entry) bool {
		peer, is := entry.(TunnelPeer)
		if is {
			tunnelPeers = append(tunnelPeers, peer)
		}
		return is
	})
	return rest, tunnelPeers
}

// hostErrors say nothing of the entry that met them.
var hostErrors = []error{unix.ENODEV, unix.ENETDOWN, unix.ENOMEM, unix.ENOBUFS, unix.EPERM}

// assignErrors lays each refused entry to its peer, or else returns it as the node's own failure. The entry stays
// wanted, so each Sync tries it again, and the notice of what was in its way calls for one.
func (m *Mesh) assignErrors(refused map[Entry]error, paths []*path, refusals map[int]error) (err error) {
	if len(refused) == 0 {
		return nil
	}
	m.lastPlan.partial = true
	for _, entry := range m.lastPlan.own {
		err = cmp.Or(err, refused[entry])
	}
	for i, p := range paths {
		for _, entry := range p.all() {
			if why := refused[entry]; slices.ContainsFunc(hostErrors, func(fault error) bool { return errors.Is(why, fault) }) {
				err = cmp.Or(err, why)
			} else if why != nil && refusals[i] == nil {
				refusals[i] = why
			}
		}
	}
	return err
}
