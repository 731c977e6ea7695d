package mesh

import (
	"cmp"
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/host/link"

	"golang.org/x/sys/unix"
)

func (t Tunnel) has(device int) bool {
	return device != 0 && (t.Families.V4.Index == device || t.Families.V6.Index == device || t.IPIP.Index == device) ||
		slices.ContainsFunc(t.Former, func(former Tunnel) bool { return former.has(device) })
}

// owns reports whether the overlay may remove an entry that is in the kernel. On its own devices, that includes the entries of
// the daemon that it replaces.
func (t Tunnel) owns(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return e.protocol == 0 || e.protocol == unix.RTPROT_BOOT && t.has(e.Link) && e.OnLink && (t.Calico || e.Via == e.Dst.Addr())
	case rule:
		return true
	case Neighbour:
		return t.has(e.Link) && e.MAC != MAC{}
	case Address:
		// With Flannel a node's address is the first of its subnet, and a subnet has at least four addresses.
		return t.has(e.Link) && e.Prefix.IsSingleIP() && (t.Calico || e.Prefix.Addr().As16()[15]&3 == 0)
	default:
		return t.has(int(entry.key().link))
	}
}

// replaceable reports whether a wanted entry may replace one that is in the kernel. A route may be replaced if it is Cleat's,
// or looks like the replaced daemon's: it leads into a tunnel, or to a gateway on the underlay.
func (m *Mesh) replaceable(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		inherited := e.protocol == unix.RTPROT_BOOT || m.tunnel.Calico && (e.protocol == unix.RTPROT_BIRD || e.protocol == link.FelixProtocol)
		return e.protocol == 0 ||
			inherited && (m.tunnel.has(e.Link) || e.OnLink && e.Via == e.Dst.Addr() || e.Via.IsValid() && m.host.mayHavePeers(e.Link))
	case foreignRoute:
		return false
	}
	return true
}

// read returns the kernel's entries that are the overlay's or that have the key of a wanted entry.
// surplus are the entries that must be removed although their key is wanted.
func (m *Mesh) read(conn routing, want table) (have table, surplus []Entry, err error) {
	entries, err := conn.list()
	if router, ok := m.Backend.(PeerRouter); ok && err == nil {
		var tunnelPeers []TunnelPeer
		tunnelPeers, err = router.TunnelPeers()
		for _, peer := range tunnelPeers {
			entries = append(entries, peer)
		}
	}
	// Of several routes with one key, the kernel lists first the one that it uses. That is also the one that a replacement hits.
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

// apply writes and removes entries, and goes on after a failure. It counts its changes, and says why the kernel refused any entry.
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
	// Try the failed entries again, since what was in their way may just have been removed.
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

// splitTunnelPeers separates the entries for the kernel from those for a PeerRouter.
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

// hostErrors are faults of the host, and say nothing about the entry that was being written.
var hostErrors = []error{unix.ENODEV, unix.ENETDOWN, unix.ENOMEM, unix.ENOBUFS, unix.EPERM}

// assignErrors turns each entry that the kernel refused into a refusal of its peer, or else into the node's own error.
// The entry stays wanted, so every Sync tries it again, and the removal of what was in its way causes a Sync.
func (m *Mesh) assignErrors(refused map[Entry]error, paths []*Path, refusals map[int]error) (err error) {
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
