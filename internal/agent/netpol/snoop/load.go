package snoop

import (
	"cmp"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy/nft"
)

// Load adds to a compiled change the pairs that its new sets start with, and passes it to write unless it is empty.
// Meanwhile only the answers with a new address wait. It opens sockets in the caller's network namespace.
func (s *Snooper) Load(sets nft.Domains, change *ruleset.Change, write func(ruleset.Change) error) (err error) {
	covered := s.prepare(sets, change)
	if !change.Empty() {
		err = write(*change)
	}
	s.finish(covered, err == nil)
	return err
}

// Behind reports whether Load has something to do even with an empty change.
func (s *Snooper) Behind() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pods {
		if p.behind {
			return true
		}
	}
	return s.refill || s.openErr != nil
}

// prepare returns how many of each pod's held answers the change covers.
func (s *Snooper) prepare(sets nft.Domains, change *ruleset.Change) (covered map[*pod]int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	// What a whole load finds in the sets may be anything.
	s.refill = s.refill || change.Replace
	if s.pods == nil {
		s.restore(sets, now)
	}
	s.follow(sets)
	renamed := !maps.Equal(s.sets.Numbers, sets.Numbers)
	if s.refill {
		change.EmptySets = append(change.EmptySets, sets.PairSets()...)
	}
	if sets.Queued && (change.Replace || !s.sets.Queued) {
		change.EmptySets = append(change.EmptySets, nft.HeartbeatSet)
		// The first queues are opened after the change, which has stopped the last agent's heartbeat.
		if s.listening {
			change.Learned = append(change.Learned, nft.HeartbeatElement())
		}
	}
	s.sets, s.loading, covered = sets, true, map[*pod]int{}
	for _, p := range s.pods {
		if s.refill || renamed || p.behind {
			maps.DeleteFunc(p.written, func(one pair, _ time.Time) bool {
				_, stays := sets.Numbers[one.domain]
				return s.refill || !stays
			})
			for _, one := range p.missing(sets, now) {
				if _, old := p.written[one]; !old {
					change.Learned, p.written[one] = append(change.Learned, nft.Pair(one.domain, one.pod, one.addr)), now
				}
			}
			covered[p] = len(p.held)
		}
	}
	if s.refill = false; s.listening {
		s.listen()
	}
	return covered
}

func (s *Snooper) finish(covered map[*pod]int, written bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	// After a failure, a domain's number may lead to another's set.
	if s.loading, s.refill = false, s.refill || !written; written && s.sets.Queued && !s.listening && !s.closed {
		s.listening = true
		s.listen()
		s.control.beat(nft.Heartbeat)
	}
	for _, p := range s.pods {
		if p.releaseHeld(covered[p]); written {
			s.catchUp(p, now)
		} else {
			p.behind, p.unwanted = false, nil
		}
		if !p.behind {
			p.releaseHeld(len(p.held))
		}
	}
}

// catchUp sends the control packets that had to wait for the load.
func (s *Snooper) catchUp(p *pod, now time.Time) {
	unwanted := p.unwanted
	p.unwanted = nil
	for _, one := range unwanted {
		p.written[one] = now
	}
	s.close(p, unwanted)
	if p.behind {
		p.behind = false
		for _, one := range p.missing(s.sets, now) {
			s.open(p, one, now)
		}
	}
}

// listen opens the sockets that are missing. A queue stays open from then on, since its number soon comes round again.
func (s *Snooper) listen() {
	if s.openErr = s.control.open(); s.queues == nil {
		s.queues = map[uint16]*queue{}
	}
	for _, addr := range s.sets.Snooped {
		if number := nft.QueueOf(addr); s.queues[number] == nil {
			q, err := openQueue(number, s.handle)
			if s.openErr = cmp.Or(s.openErr, err); err == nil {
				s.queues[number] = q
			}
		}
	}
}

func (s *Snooper) addPod(owner string) *pod {
	s.pods[owner] = &pod{file: fileOf(s.Dir, owner), written: map[pair]time.Time{}}
	return s.pods[owner]
}

// restore reads what the last agent has learned for the pods that are still here, and removes the rest.
func (s *Snooper) restore(sets nft.Domains, now time.Time) {
	s.pods = map[string]*pod{}
	stale := map[string]bool{}
	files, _ := os.ReadDir(s.Dir) // There is no directory until some pod has had an answer.
	for _, found := range files {
		stale[filepath.Join(s.Dir, found.Name())] = true
	}
	for _, owner := range sets.Owners {
		if path := fileOf(s.Dir, owner).path; stale[path] {
			delete(stale, path)
			p := s.addPod(owner)
			var err error
			p.cache, err = p.file.read(now)
			s.fileErr = cmp.Or(s.fileErr, err)
		}
	}
	for path := range stale {
		_ = os.Remove(path) // Nothing reads it again.
	}
}

// follow gives each pod its addresses, and closes all that was open to an address which has changed hands. A pod whose rules have
// gone keeps its lookups, since they may come back.
func (s *Snooper) follow(sets nft.Domains) {
	for _, addr := range sets.Snooped {
		if owner := sets.Owners[addr]; s.pods[owner] == nil {
			s.addPod(owner)
		}
	}
	addresses := map[*pod][]netip.Addr{}
	s.at = make(map[netip.Addr]*pod, len(s.at))
	for addr, owner := range sets.Owners {
		if p := s.pods[owner]; p != nil {
			addresses[p], s.at[addr] = append(addresses[p], addr), p
		}
	}
	for owner, p := range s.pods {
		now := addresses[p]
		if slices.SortFunc(now, netip.Addr.Compare); !slices.Equal(p.addresses, now) {
			s.close(p, slices.DeleteFunc(slices.Collect(maps.Keys(p.written)), func(one pair) bool { return slices.Contains(now, one.pod) }))
			p.addresses, p.behind = now, p.cache.size > 0
		}
		if len(now) == 0 {
			for _, answer := range p.held {
				answer.release(false)
			}
			p.file.remove()
			*p = pod{}
			delete(s.pods, owner)
		}
	}
}
