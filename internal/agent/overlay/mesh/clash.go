package mesh

import (
	"fmt"
	"net/netip"
	"slices"
)

// identity is what a device knows a peer by: a MAC address or a public key. It leads to one end only.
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
	case Remote:
		if e.Key != id.name {
			id, end = identity{e.Link, e.Key}, e.Endpoint
		}
	}
	return id, end
}

// claim notes an entry's identity, unless that leads elsewhere already.
func (b *basis) claim(entry Entry) bool {
	id, end := identify(entry)
	if known, found := b.ends[id]; found || !end.IsValid() {
		return known == end
	}
	b.ends[id] = end
	return true
}

// settle leaves each contested identity to the peer that the kernel leads to already, and
// refuses the others. Where there is none, any may be the impostor, so all are refused.
func (m *Mesh) settle(c *concern, paths []*path, contested map[identity]bool, refusals map[int]error) {
	if len(contested) == 0 {
		return
	}
	holders := map[identity]netip.AddrPort{}
	for _, way := range paths {
		for _, entry := range way.all() {
			id, end := identify(entry)
			have := m.installed[entry.place()]
			// A peer with a key is known by its subnet, since its end may have roamed.
			if held, _ := identify(have); have == entry || held == id && entry.place().kind == remoteKind && !holders[id].IsValid() {
				holders[id] = end
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var kept []Entry
	for i, way := range paths {
		at := slices.IndexFunc(way.all(), func(entry Entry) bool {
			id, end := identify(entry)
			return contested[id] && holders[id] != end
		})
		if at < 0 {
			kept = append(kept, way.all()...)
			continue
		}
		what, fix := way.entries[at].String(), "tunnel device"
		if way.entries[at].place().kind == remoteKind {
			what, fix = "public key", "key file"
		}
		refusals[i] = fmt.Errorf("its %s clashes with another node's; if one is a clone of the other, delete its %s and what it publishes", what, fix)
		for _, entry := range way.entries {
			delete(c.want, entry.place())
		}
	}
	for _, entry := range kept {
		c.want[entry.place()] = entry
	}
}

// all returns no entries for the nil path of a peer that is refused.
func (p *path) all() []Entry {
	if p == nil {
		return nil
	}
	return p.entries
}
