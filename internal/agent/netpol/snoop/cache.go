package snoop

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"time"
)

// cache is the addresses that one pod has been given, each with its names.
type cache struct {
	byAddress map[netip.Addr][]*entry
	size      int
}

// entry is one address under one name.
type entry struct {
	name string
	addr netip.Addr
	// answered is the time of its last answer, and ttl the longest that any has had since it last expired.
	answered time.Time
	ttl      time.Duration
	// until is when it expires. After that, it is when it is forgotten unless it is found in use.
	until   time.Time
	expired bool
	// inUse says that the pod had a connection to the address when conntrack was last read.
	inUse bool
}

const (
	// MaxEntries limits the pairs of a name and an address that are kept for one pod.
	MaxEntries = 2048
	// keepExpired is how long an expired entry still gives a denied address its name.
	keepExpired = 10 * time.Minute
)

func oldestFirst(a, b *entry) int {
	return cmp.Or(a.answered.Compare(b.answered), a.addr.Compare(b.addr))
}

func (c *cache) find(name string, addr netip.Addr) *entry {
	for _, e := range c.byAddress[addr] {
		if e.name == name {
			return e
		}
	}
	return nil
}

func (c *cache) all() iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		for _, entries := range c.byAddress {
			for _, e := range entries {
				if !yield(e) {
					return
				}
			}
		}
	}
}

// add records an answer that is at most half as large as the cache. named reports whether some rule has a name.
func (c *cache) add(names []string, addresses []netip.Addr, ttl time.Duration, now time.Time,
	named func(string) bool) (changed, evicted []*entry) {
	own := make(map[*entry]bool)
	for _, name := range names {
		for _, addr := range addresses {
			e, news := c.put(name, addr, ttl, now)
			if own[e] = true; news {
				changed = append(changed, e)
			}
		}
	}
	return changed, c.evict(own, named)
}

// put records one address of an answer, and reports whether the entry's file is now out of date. A later answer never takes away time that an
// earlier one gave, since another process of the pod may be counting on that.
func (c *cache) put(name string, addr netip.Addr, ttl time.Duration, now time.Time) (e *entry, changed bool) {
	e = c.find(name, addr)
	if e == nil {
		if c.byAddress == nil {
			c.byAddress = map[netip.Addr][]*entry{}
		}
		e = &entry{name: name, addr: addr, expired: true}
		c.byAddress[addr], c.size = append(c.byAddress[addr], e), c.size+1
	}
	if changed = e.expired || ttl > e.ttl; changed {
		e.ttl = ttl
	} else {
		ttl = max(ttl, e.until.Sub(now))
	}
	e.answered, e.until, e.expired = now, now.Add(ttl), false
	return e, changed
}

func (c *cache) remove(e *entry) {
	c.byAddress[e.addr] = slices.DeleteFunc(c.byAddress[e.addr], func(other *entry) bool { return other == e })
	if len(c.byAddress[e.addr]) == 0 {
		delete(c.byAddress, e.addr)
	}
	c.size--
}

// expire marks the entries whose time is up, and returns them.
func (c *cache) expire(now time.Time) (expired []*entry) {
	for e := range c.all() {
		if !e.expired && !now.Before(e.until) {
			e.expired, e.until, expired = true, now.Add(keepExpired), append(expired, e)
		}
	}
	return expired
}

// evict removes entries if there are too many, and returns them. Names that no rule has go first, then entries that have
// expired, then the others, and last those with an open connection. Among equals, the oldest answer goes first.
func (c *cache) evict(spared map[*entry]bool, named func(string) bool) (evicted []*entry) {
	if c.size <= MaxEntries {
		return nil
	}
	var byWorth [4][]*entry
	for e := range c.all() {
		worth := 2
		switch {
		case spared[e]:
			continue
		case !named(e.name):
			worth = 0
		case e.inUse:
			worth = 3
		case e.expired:
			worth = 1
		}
		byWorth[worth] = append(byWorth[worth], e)
	}
	// Taking more than is needed shares the cost of sorting among many answers.
	wanted := c.size - MaxEntries + MaxEntries/8
	for _, entries := range byWorth {
		if len(evicted) < wanted {
			slices.SortFunc(entries, oldestFirst)
			evicted = append(evicted, entries[:min(len(entries), wanted-len(evicted))]...)
		}
	}
	for _, e := range evicted {
		c.remove(e)
	}
	return evicted
}
