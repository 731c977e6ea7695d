// Package snoop reads the DNS answers of the pods whose policies name domains, and opens the addresses in them. It holds each
// answer until the kernel has its addresses, so the pod's first packet is never dropped.
package snoop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/policy/nft"
)

// MaxTTL is the longest that one answer opens an address for.
const MaxTTL = 12 * time.Hour

// Snooper keeps the domains' sets in line with the pods' lookups. Its methods may be called concurrently, but Load not twice
// at once. None of them calls back while it holds its lock, except for Wake.
type Snooper struct {
	// Dir is where the lookups are kept for the next agent.
	Dir string
	// MinTTL is the shortest that an answer opens an address for.
	MinTTL time.Duration
	// Wake must not block. It asks for a call of Load, when only a transaction can make the sets right.
	Wake func()

	mu   sync.Mutex
	sets nft.Domains
	// pods has the pods by their owners' words, and at by their addresses. Both are nil until the first Load.
	pods    map[string]*pod
	at      map[netip.Addr]*pod
	control control
	queues  map[uint16]*queue
	// loading says that the kernel is between two compilations, so control packets cannot be sent.
	loading bool
	// refill says that the sets must be emptied and filled again, as it is not known what they have.
	refill bool
	// openErr is why a socket is missing, and fileErr why the last write failed.
	openErr, fileErr error
	// listening says that the first queues have been opened, and closed that Run has ended.
	listening, closed bool
	// lastBeat is when the kernel last had a heartbeat. unheard says that those since have failed, for too long.
	lastBeat time.Time
	unheard  bool
	stats    Stats
}

// Stats is what the metrics show.
type Stats struct {
	// Pods counts those whose DNS packets are read, and Entries all pods' pairs of a name and an address.
	Pods, Entries int
	// Answers counts the answers that had addresses, and Evictions the entries that were lost for lack of room before they expired.
	Answers, Evictions uint64
}

// handle takes a packet from a queue.
func (s *Snooper) handle(w waiting, raw []byte) {
	if p, ok := parsePacket(raw); !ok {
		w.release(true)
	} else if accept, held := s.read(w, p); !held {
		w.release(accept)
	}
}

// read takes a packet that may be a question and an answer at once, if a resolver's pod sends from its own port.
func (s *Snooper) read(w waiting, p packet) (accept, held bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if asker := s.at[p.from.Addr()]; asker != nil && p.to.Port() == nft.DNSPort && !asker.exchanges.sent(p) {
		return false, false
	}
	asker := s.at[p.to.Addr()]
	if asker == nil || p.from.Port() != nft.DNSPort {
		return true, false
	}
	// A pod that is behind gets no answer at all, since this one may be a repeat of one that is held.
	if accept = asker.exchanges.received(p, func(a answer) { s.learn(asker, a, time.Now()) }); !accept || !asker.behind {
		return accept, false
	} else if len(asker.held) == 0 {
		asker.heldSince = time.Now()
	}
	asker.held = append(asker.held, w)
	return true, true
}

// learn records an answer and opens its addresses. Each name of the chain gets them, as the pod could have asked for any.
func (s *Snooper) learn(p *pod, a answer, now time.Time) {
	s.stats.Answers++
	// The client's own clock starts a little later.
	ttl := min(max(a.ttl, s.MinTTL), MaxTTL) + time.Second
	// One answer may take half of the cache. The names that rules have come first.
	slices.SortStableFunc(a.names, func(x, y string) int { return cmp.Compare(len(domainsOf(y, s.sets)), len(domainsOf(x, s.sets))) })
	a.addresses = a.addresses[:min(len(a.addresses), MaxEntries/2)]
	a.names = a.names[:min(len(a.names), MaxEntries/2/len(a.addresses))]
	changed, evicted := p.cache.add(a.names, a.addresses, ttl, now, s.named)
	for _, e := range evicted {
		if (!e.expired || e.inUse) && s.named(e.name) {
			s.stats.Evictions++
		}
	}
	s.save(p, append(evicted, changed...))
	s.close(p, p.surplus(evicted, s.sets))
	for _, name := range a.names {
		domains := domainsOf(name, s.sets)
		for _, addr := range a.addresses {
			p.pairs(domains, addr, func(one pair) { s.open(p, one, now) })
		}
	}
	// The compilation that is being loaded may have sets for these.
	p.behind = p.behind || s.loading && len(changed) > 0
}

// named reports whether some rule on this node has a name.
func (s *Snooper) named(name string) bool { return len(domainsOf(name, s.sets)) > 0 }

func (s *Snooper) save(p *pod, changed []*entry) {
	if len(changed) > 0 {
		s.fileErr = p.file.save(&p.cache, changed)
	}
}

// open gives the kernel a pair, unless it has it. If that cannot be done at once, the pod is behind.
func (s *Snooper) open(p *pod, one pair, now time.Time) {
	switch {
	case p.has(one, now):
	case s.loading:
		p.behind = true
	case !s.refill && s.control.send(nft.AddPair, s.sets.Numbers[one.domain], one.pod, one.addr):
		p.written[one] = now
	default:
		// On older kernels, a transaction that adds an element again leaves its timeout as it is.
		_, old := p.written[one]
		p.behind, s.refill = true, s.refill || old
		s.Wake()
	}
}

// close takes pairs from the kernel.
func (s *Snooper) close(p *pod, pairs []pair) {
	for _, one := range pairs {
		if _, written := p.written[one]; !written {
			continue
		} else if s.loading {
			p.unwanted = append(p.unwanted, one)
		} else if !s.refill && !s.control.send(nft.DeletePair, s.sets.Numbers[one.domain], one.pod, one.addr) {
			s.refill = true
			s.Wake()
		}
		delete(p.written, one)
	}
}

// Run keeps up the heartbeat and expires addresses until ctx ends. Then it lets DNS packets go by, and closes the queues.
func (s *Snooper) Run(ctx context.Context) {
	const ticksPerAge = 15
	ticker := time.NewTicker(nft.HeartbeatTimeout / 4)
	defer ticker.Stop()
	for ticks := 1; ; ticks++ {
		select {
		case <-ctx.Done():
			s.stop()
			return
		case <-ticker.C:
		}
		s.beat()
		s.eachPod(func(p *pod) { s.sweep(p, time.Now(), ticks%ticksPerAge == 0) })
	}
}

// beat sends a heartbeat. It takes the lock, so that whatever keeps the readers from working also stops the heartbeat.
func (s *Snooper) beat() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.sets.Queued || !s.listening {
		s.lastBeat = time.Time{}
		return
	}
	now := time.Now()
	if s.lastBeat.IsZero() {
		s.lastBeat = now
	}
	late := now.Sub(s.lastBeat) > nft.HeartbeatTimeout
	sent := s.control.beat(nft.Heartbeat)
	if sent && late {
		slog.Warn("DNS answers have gone by unread, as the agent had no heartbeat", "for", now.Sub(s.lastBeat)-nft.HeartbeatTimeout)
	}
	if s.unheard = late && !sent; sent {
		s.lastBeat = now
	}
}

// sweep expires a pod's entries. With age, it also forgets old questions.
func (s *Snooper) sweep(p *pod, now time.Time, age bool) {
	if age {
		p.exchanges.age()
	}
	expired := p.cache.expire(now)
	s.save(p, expired)
	s.close(p, p.surplus(expired, s.sets))
	// A transaction can wait long behind another program's. DNS must not fail for that, and the pairs will follow.
	if len(p.held) > 0 && now.Sub(p.heldSince) > nft.HeartbeatTimeout {
		p.releaseHeld(len(p.held))
	}
}

func (s *Snooper) stop() {
	s.mu.Lock()
	s.closed, s.listening = true, false
	queues := s.queues
	stopped := len(queues) > 0 && s.control.beat(nft.StopHeartbeat)
	s.mu.Unlock()
	if stopped {
		// The kernel drops what is still in a queue when it is closed.
		time.Sleep(50 * time.Millisecond)
	}
	s.mu.Lock()
	for _, p := range s.pods {
		p.releaseHeld(len(p.held))
	}
	s.mu.Unlock()
	var closing sync.WaitGroup
	for _, q := range queues {
		closing.Go(q.close)
	}
	closing.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.control.close()
	for _, p := range s.pods {
		p.file.close()
	}
}

// Stats returns the present numbers.
func (s *Snooper) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats, snooped := s.stats, map[*pod]bool{}
	for _, addr := range s.sets.Snooped {
		snooped[s.at[addr]] = true
	}
	for _, p := range s.pods {
		stats.Entries += p.cache.size
	}
	stats.Pods = len(snooped)
	return stats
}

// Err says what keeps answers from being read, or from outlasting the agent.
func (s *Snooper) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(s.sets.Snooped) == 0:
	case !s.sets.Queued:
		return errors.New("the kernel cannot queue packets; load the module nft_queue")
	case s.openErr != nil:
		return s.openErr
	case s.unheard:
		return errors.New("the agent's control packets do not reach its rules; see that the link lo is up")
	case s.fileErr != nil:
		return fmt.Errorf("keep the pods' lookups for the next agent: %w", s.fileErr)
	}
	return nil
}
