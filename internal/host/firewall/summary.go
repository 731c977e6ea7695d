package firewall

import (
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// summary is a fingerprint of the rules that the last call left in the kernel. While the kernel matches it, a call changes
// only its own rules and reads no other record, so its cost does not grow with the number of containers.
type summary struct {
	Host kernel.Identity `json:"host"`
	// Rendering is the constant rendering of the release that wrote the summary.
	Rendering int `json:"rendering,omitempty"`
	// Generation is the nftables generation after the last write. While that is unchanged, the tables need not be read.
	Generation uint32 `json:"generation"`
	// QuickChecked says that nobody has read all elements since another program last wrote.
	QuickChecked bool `json:"skimmed,omitempty"`
	// Blocking lists the locations that need an accept for every forwarded address.
	Blocking []string                `json:"blocking,omitempty"`
	Tallies  map[string]*model.Tally `json:"tallies"`
	// Uplinks sums up the addresses that the host routes by source, and how.
	Uplinks string `json:"uplinks,omitempty"`
	// Cluster sums up the cluster's rules, which another release may render otherwise.
	Cluster uint64 `json:"cluster,omitempty"`
}

const summaryCache = "firewall"

// rendering goes up when parts make other rules than before, so that the first call after an upgrade rebuilds them all.
const rendering = 2

// comparison is how a large table is compared with the summary. The nftables generation counts changes to the whole ruleset,
// and kube-proxy raises it all the time, so the generation alone cannot keep a call's cost flat.
type comparison int

const (
	// quickCheck notices a flush, a reload and any change to a chain, rule or set. Where
	// the kernel counts elements, it also notices one that was added or deleted.
	quickCheck comparison = iota
	// fullCheck notices everything.
	fullCheck
)

// fewElements is how many are read in about the time that a quick check takes.
const fewElements = 128

// intact reports whether the kernel is as the last call left it, and if so copies that call's tallies into this session.
func (s *session) intact(how comparison) bool {
	var last summary
	if !s.Ledger.LoadCache(summaryCache, &last) || last.Host != s.summary.Host || last.Rendering != rendering ||
		!slices.Equal(last.Blocking, s.summary.Blocking) || last.Uplinks != s.summary.Uplinks {
		return false
	}
	unwritten := last.Generation != 0 && last.Generation == s.summary.Generation && (how == quickCheck || !last.QuickChecked)
	quickChecked := unwritten && last.QuickChecked
	for _, p := range s.locations {
		tally := last.Tallies[p.name]
		if tally == nil {
			return false
		}
		checker, checksQuickly := p.Backend.(model.QuickChecker)
		if checksQuickly && unwritten {
			continue
		}
		// The stamp is taken before the items are read, so that a change in between shows next time.
		var stamp uint64
		if checksQuickly && tally.Elements > fewElements {
			now, elements, err := checker.QuickCheck()
			if err != nil {
				return false
			}
			if stamp = now; how == quickCheck && stamp != 0 && stamp == tally.Stamp && (elements < 0 || elements == tally.Elements) {
				quickChecked = true
				continue
			}
		}
		p.occupied = p.occupied || tally.Sum != 0
		items, err := p.read()
		if err != nil || model.Sum(items) != tally.Sum {
			return false
		}
		tally.Stamp, tally.Elements = stamp, len(model.Only[model.Element](items))
	}
	s.summary.Tallies, s.summary.Cluster, s.summary.QuickChecked = last.Tallies, last.Cluster, quickChecked
	return true
}

// noteWrite updates the summary's generation after a write that was one transaction.
func (s *session) noteWrite(p *location) {
	if _, checksQuickly := p.Backend.(model.QuickChecker); !checksQuickly {
		return
	}
	// Any other number means that somebody else wrote too.
	if now, _ := s.conn.Generation(); now == s.summary.Generation+1 {
		s.summary.Generation = now
	} else {
		s.summary.Generation = 0
	}
}

func (s *session) storeSummary() {
	if s.summary.Tallies == nil {
		return
	}
	for _, p := range s.locations {
		tally := s.summary.Tallies[p.name]
		checker, checksQuickly := p.Backend.(model.QuickChecker)
		if !checksQuickly || tally == nil || tally.Elements <= fewElements || tally.Stamp != 0 || s.summary.Generation == 0 {
			continue
		}
		// The stamp describes the tallied items only if no other program has written in between.
		stamp, _, err := checker.QuickCheck()
		if now, _ := s.conn.Generation(); err == nil && now == s.summary.Generation {
			tally.Stamp = stamp
		}
	}
	s.Ledger.StoreCache(summaryCache, s.summary)
}
