package snoop

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/policy"
)

// Lookups is a policy.Lookups.
func (s *Snooper) Lookups(own, addr netip.Addr) (all []policy.Lookup) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.at[own]; p != nil {
		latestFirst := func(a, b *entry) int { return b.answered.Compare(a.answered) }
		for _, e := range slices.SortedStableFunc(slices.Values(p.cache.byAddress[addr]), latestFirst) {
			all = append(all, policy.Lookup{Name: e.name, Expired: e.expired})
		}
	}
	return all
}

// Addresses returns those that the pod at an address has under a name, in order, without the ones that have expired.
func (s *Snooper) Addresses(own netip.Addr, name string) (all []netip.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.at[own]; p != nil {
		for e := range p.cache.all() {
			if e.name == name && !e.expired {
				all = append(all, e.addr)
			}
		}
	}
	slices.SortFunc(all, netip.Addr.Compare)
	return all
}

// Forget removes the entries that expired long ago. An open connection needs its entry, or the next change to any policy would cut
// it. So Forget has scan visit each connection's ends, if a rule has one of those names or if some pod's cache is filling up.
// It also writes the files that are missing.
func (s *Snooper) Forget(now time.Time, scan func(visit func(client, server netip.Addr)) error) error {
	type use struct {
		*pod
		server netip.Addr
	}
	inUse := map[use]bool{}
	scanned := s.needsScan(now)
	if scanned {
		if err := scan(func(client, server netip.Addr) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if p := s.at[client]; p != nil && p.cache.byAddress[server] != nil {
				inUse[use{p, server}] = true
			}
		}); err != nil {
			return err
		}
	}
	var fileErr error
	s.eachPod(func(p *pod) {
		var forgotten []*entry
		for e := range p.cache.all() {
			if scanned {
				e.inUse = inUse[use{p, e.addr}]
			}
			if due := e.expired && !now.Before(e.until); due && e.inUse && s.named(e.name) {
				e.until = now.Add(keepExpired)
			} else if due {
				forgotten = append(forgotten, e)
			}
		}
		for _, e := range forgotten {
			p.cache.remove(e)
		}
		s.save(p, forgotten)
		fileErr = cmp.Or(fileErr, p.file.keep(&p.cache))
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fileErr = fileErr
	return nil
}

func (s *Snooper) needsScan(now time.Time) (needed bool) {
	s.eachPod(func(p *pod) {
		named := 0
		for e := range p.cache.all() {
			if !needed && s.named(e.name) {
				named++
				needed = named > MaxEntries/2 || e.expired && !now.Before(e.until)
			}
		}
	})
	return needed
}

// eachPod takes the lock for one pod at a time, so that no answer waits for them all. A pod that has gone meanwhile is empty.
func (s *Snooper) eachPod(visit func(*pod)) {
	s.mu.Lock()
	pods := slices.Collect(maps.Values(s.pods))
	s.mu.Unlock()
	for _, p := range pods {
		s.mu.Lock()
		visit(p)
		s.mu.Unlock()
	}
}
