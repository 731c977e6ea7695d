package mesh

func (t Tunnel) has(device int) bool {
	return device != 0 && (t.Families.V4.Index == device || t.Families.V6.Index == device)
}

// owns reports whether an entry in the kernel is the overlay's to remove. On its own devices, that covers Flannel's.
func (t Tunnel) owns(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return !e.foreign || t.has(e.Link) && e.OnLink && e.Via == e.Dst.Addr()
	case rule:
		return true
	case Neighbour:
		return t.has(e.Link) && e.MAC != MAC{}
	case address:
		// A node's is the first of a subnet, which has four addresses at least.
		return t.has(e.link) && e.prefix.IsSingleIP() && e.prefix.Addr().As16()[15]&3 == 0
	default:
		return t.has(int(entry.place().link))
	}
}

// yields reports whether an entry in the kernel makes way for a wanted one. A route does if it is Cleat's, or
// has the shape of Flannel's: into a tunnel, or to a gateway on the underlay.
func (m *Mesh) yields(entry Entry) bool {
	switch e := entry.(type) {
	case Route:
		return !e.foreign || m.tunnel.has(e.Link) || e.OnLink && e.Via == e.Dst.Addr() || e.Via.IsValid() && m.host.borders(e.Link)
	case stranger:
		return false
	}
	return true
}

// read returns what the kernel has of the overlay's or in its way, and those that are to go although their place is wanted.
func (m *Mesh) read(conn routing, want table) (have table, surplus []Entry, err error) {
	entries, err := conn.list()
	if carrier, ok := m.Backend.(Carrier); ok && err == nil {
		var remotes []Remote
		remotes, err = carrier.Remotes()
		for _, remote := range remotes {
			entries = append(entries, remote)
		}
	}
	// Of a place's routes, the kernel lists first the one that it uses, and that a replacement hits.
	have, barred := make(table, len(want)), map[place]bool{}
	for _, entry := range entries {
		switch at := entry.place(); {
		case !m.tunnel.owns(entry) && want[at] == nil:
		case !m.yields(entry):
			if have[at] == nil && !barred[at] {
				// IPv6 may have merged Cleat's route into this one, where only a removal finds it.
				barred[at], surplus = true, append(surplus, want[at])
			}
		case barred[at]:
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
