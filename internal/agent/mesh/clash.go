package mesh

import (
	"fmt"
	"net/netip"
	"slices"
)

// identity is what a device knows a peer by: a MAC address or a public key. Each can have only one endpoint.
type identity struct {
	link int
	name [32]byte
}

// identify returns zeros for an entry that has no identity.
func identify(entry Entry) (id identity, end netip.AddrPort) {
	switch e := entry.(type) {
	case Forwarding:
		id.link, end = e.Link, netip.AddrPortFrom(e.To, 0)
		copy(id.name[:], e.MAC[:])
	case TunnelPeer:
		if e.Key != id.name {
			id, end = identity{e.Link, e.Key}, e.Endpoint
		}
	}
	return id, end
}

// addIdentity records an entry's identity. It returns false if the identity has another endpoint already.
func (b *lastPlan) addIdentity(entry Entry) bool {
	id, end := identify(entry)
	if known, found := b.ends[id]; found || !end.IsValid() {
		return known == end
	}
	b.ends[id] = end
	return true
}

// resolveClashes gives each clashing identity to the peer that has it in the kernel already, and refuses the others.
// If the kernel has none of them, any could be the clone, so all are refused.
func (m *Mesh) resolveClashes(c *wantedState, paths []*Path, clashing map[identity]bool, refusals map[int]error) {
	if len(clashing) == 0 {
		return
	}
	holders := map[identity]netip.AddrPort{}
	for _, p := range paths {
		for _, entry := range p.all() {
			id, end := identify(entry)
			have := m.installed[entry.key()]
			// A peer with a public key is matched by its subnet, since its endpoint may have roamed.
			if held, _ := identify(have); have == entry || held == id && entry.key().kind == tunnelPeerKind && !holders[id].IsValid() {
				holders[id] = end
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var kept []Entry
	for i, p := range paths {
		at := slices.IndexFunc(p.all(), func(entry Entry) bool {
			id, end := identify(entry)
			return clashing[id] && holders[id] != end
		})
		if at < 0 {
			kept = append(kept, p.all()...)
			continue
		}
		what, fix := p.Entries[at].String(), "tunnel device"
		if p.Entries[at].key().kind == tunnelPeerKind {
			what, fix = "public key", "key file"
		}
		refusals[i] = fmt.Errorf("its %s clashes with another node's; "+
			"if one is a clone of the other, delete its %s and what it publishes", what, fix)
		for _, entry := range p.Entries {
			delete(c.want, entry.key())
		}
	}
	for _, entry := range kept {
		c.want[entry.key()] = entry
	}
}

// all returns no entries for the nil path of a peer that is refused.
func (p *Path) all() []Entry {
	if p == nil {
		return nil
	}
	return p.Entries
}
