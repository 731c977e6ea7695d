package firewall

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/firewalld"
	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/firewall/uplink"
	"github.com/cleatnet/cleat/internal/ledger"
)

// session is one call's view of the host's firewall, while that call holds the firewall's lock.
type session struct {
	*Firewall
	lock *filelock.Lock
	// parts are what the call is about.
	parts     []ledger.Firewall
	snapshot  snapshot
	locations []*location
	firewalld *firewalld.Backend
	claims    claims
	summary   summary
	// verified says that only Cleat has changed the claims since the last import.
	verified bool
	// tookOver says that the call has taken a port from another attachment.
	tookOver bool
	// purged are the attachments with no record whose rules are to go.
	purged map[ledger.Tag]*Tagged
	// raced says that a write failed because another program had changed the rules since they were read.
	raced bool
	// nodeChanged says that the agent is replacing the cluster's rules.
	nodeChanged bool
	// raised has the links on which this call has already enabled route_localnet.
	raised map[string]bool
}

// location is one place that holds rules: an nftables table, one family of an iptables back end, firewalld, or the routing
// rules.
type location struct {
	model.Backend
	name string
	// occupied says that something of Cleat's may be there.
	occupied bool
	// supportsOthers says that rules in other locations depend on its shared items.
	supportsOthers bool
	// items caches Read until the next write.
	items []model.Item
	fresh bool
}

func (p *location) read() (_ []model.Item, err error) {
	if p.occupied && !p.fresh {
		p.items, err = p.Read()
		p.fresh = err == nil
	}
	return p.items, err
}

// begin takes the lock, for a call about these parts.
func (f *Firewall) begin(parts ...ledger.Firewall) (_ *session, err error) {
	s := &session{Firewall: f, parts: parts, claims: claims{ledger: f.Ledger}, raised: map[string]bool{}}
	if s.lock, err = f.Ledger.LockFirewall(); err != nil {
		return nil, err
	} else if len(f.unwritten) > 0 && !f.Ledger.ClaimsStamp().Verified() {
		s.claims.unwritten = f.unwritten
	}
	s.firewalld = &firewalld.Backend{Owner: func(addr netip.Addr) ledger.Tag {
		holders, _ := f.Ledger.Holders(ledger.Forwarded.Claim(addr))
		return append(holders, "")[0]
	}}
	if err := s.look(); err != nil {
		s.end()
		return nil, err
	}
	return s, nil
}

func (s *session) end() {
	s.lock.Release()
	s.firewalld.Close()
}

// verify clears verified, and asks for an import, if another program has changed the claims. No lock keeps anybody from
// deleting the ledger during a session, so a session verifies again after it has read the ledger.
func (s *session) verify() {
	if s.verified && !s.Ledger.ClaimsStamp().Verified() {
		s.verified = false
		s.Owners.NeedImport()
	}
}

// look finds the locations that hold rules on this host, and discards what the session knew of them.
func (s *session) look() (err error) {
	s.locations, s.summary = nil, summary{Rendering: rendering}
	var forward ledger.Forward
	for _, part := range s.parts {
		forward = *cmp.Or(part.Forward, &forward)
	}
	if s.summary.Host, err = kernel.OwnIdentity(); err != nil {
		return err
	}
	if s.snapshot, err = s.Firewall.snapshot(); err != nil {
		return err
	}
	if len(s.snapshot.nft.Tables) > 0 {
		if s.summary.Generation, err = s.conn.Generation(); err != nil {
			return err
		}
	}
	add := func(name string, backend model.Backend, occupied, blocks bool) *location {
		added := &location{Backend: backend, name: name, occupied: occupied}
		s.locations = append(s.locations, added)
		if blocks {
			s.summary.Blocking = append(s.summary.Blocking, name)
		}
		return added
	}
	s.firewalld.Blocks = s.snapshot.firewalld() && s.firewalld.Running()
	routing, err := uplink.Read()
	if err != nil {
		return err
	} else if routing.Used {
		backend := uplink.NewBackend(routing, s.Ledger, s.snapshot.arrivalMarks)
		add("policy routing", backend, true, false).supportsOthers = true
		s.summary.Uplinks = backend.Fingerprint()
	}
	table := nft.NewTable(&s.conn)
	table.Uplinks, table.CanLabel = routing.Marked(), sync.OnceValue(s.canLabel)
	if table.MarksFor = s.markedInNFT(table.Uplinks); len(table.MarksFor) > 0 {
		s.summary.Uplinks += fmt.Sprint(table.MarksFor)
	}
	for _, family := range kernel.Families {
		copied := s.snapshot.outputSwitch(family).copied
		if *table.KillSwitches.Of(family) = copied; copied != nil {
			s.summary.Blocking = append(s.summary.Blocking, fmt.Sprint(family, " kill switch ", model.Hash(copied)))
		}
	}
	add(string(ledger.NFT), table, len(s.snapshot.nft.Tables) > 0, false).supportsOthers = len(table.MarksFor) > 0
	for _, one := range s.snapshot.openings() {
		shape := s.snapshot.nativeShape(one)
		add("nftables table "+one.table.String(), nft.NewOpening(&s.conn, one.table, shape), true, false)
		s.summary.Blocking = append(s.summary.Blocking, fmt.Sprint(one.table, shape))
	}
	for _, driver := range iptablesBackends {
		for _, family := range kernel.Families {
			backend := &iptables.Backend{
				Driver: driver, Family: family, NFT: &s.conn, Blocks: s.snapshot.blocks(driver, family, forward.AdminChain),
				Zoned:          s.firewalld.Blocks && s.snapshot.table(driver, family, "filter")[firewalldChain] != nil,
				Uplinks:        model.UplinksOf(table.Uplinks, family),
				KillSwitch:     *table.KillSwitches.Of(family),
				HostDenies:     func(chain string) bool { return s.snapshot.hostDenies(driver, family, chain) },
				CanMatchSets:   sync.OnceValue(func() bool { return s.canMatchSets(driver, family) }),
				KubeProxyInNFT: s.snapshot.kubeProxyInNFT(),
			}
			if backend.Path, backend.Confinement = s.snapshot.filterShape(driver, family); backend.Path.Nested || backend.Confined {
				s.summary.Blocking = append(s.summary.Blocking, fmt.Sprint(driver, family, backend.Path, backend.Confinement))
			}
			if backend.Native = s.snapshot.native(driver, family); backend.Native {
				s.summary.Blocking = append(s.summary.Blocking, "native "+family.String())
			}
			add(fmt.Sprintf("%s (%s)", driver, family), backend, s.snapshot.has(driver, family, model.Own), backend.Blocks)
		}
	}
	add("firewalld", s.firewalld, s.firewalld.Blocks, s.firewalld.Blocks)
	s.snapshot.tunnels.store()
	return s.snapshot.nft.Err
}

func (s *session) write(p *location, change model.Change) error {
	if change.Empty() {
		return nil
	}
	p.occupied, p.fresh = true, false
	defer s.noteWrite(p)
	return p.Write(change)
}

// step removes and adds one attachment's rules, without reading any others. The kernel must match the summary.
func (s *session) step(leaving, joining []model.Rules) error {
	for _, p := range s.locations {
		var change model.Change
		for _, rules := range leaving {
			change.Remove = append(change.Remove, s.summary.Tallies[p.name].Leave(p.Render(rules))...)
		}
		for _, rules := range joining {
			change.Add = append(change.Add, s.summary.Tallies[p.name].Join(p.Render(rules))...)
		}
		if err := s.write(p, change); err != nil {
			return err
		}
	}
	return nil
}

// converge makes the locations hold the rules in all, and removes every other rule unless keep accepts its owner. It returns
// what it changed. It sets the summary's tallies only if they describe everything that is in the kernel.
func (s *session) converge(locations []*location, all []model.Rules,
	keep func(owner ledger.Tag) bool) (changed model.Change, err error) {
	tallies, exact := map[string]*model.Tally{}, true
	// Rules that move to another location are made there first. Otherwise a connection that opened in between would never be
	// translated.
	var gains, losses []func() error
	usage := sync.OnceValue(s.usage)
	hasKept := func(p *location) bool {
		items, _ := p.read() // The loop below reports the error.
		return slices.ContainsFunc(items, func(item model.Item) bool { return item.Label().Owner != "" && keep(item.Label().Owner) })
	}
	for _, p := range locations {
		tally := new(model.Tally)
		var want []model.Item
		for _, rules := range all {
			want = append(want, tally.Join(p.Render(rules))...)
		}
		tally.Sum, tallies[p.name] = model.Sum(model.Unique(want)), tally
		p.occupied = p.occupied || len(want) > 0
		have, readErr := p.read()
		if readErr != nil {
			err = errors.Join(err, readErr)
			continue
		}
		// A rule that is kept may depend on any shared item, so those are kept with it.
		keeping := keep("") || hasKept(p) || p.supportsOthers && slices.ContainsFunc(locations, hasKept)
		exact = exact && !keeping
		kept := map[string]bool{}
		if keeping {
			kept = keptKeys(p.Backend, have, keep, usage)
		}
		change := model.Diff(have, want, func(label model.Label) bool {
			return kept[label.Key] && (label.Owner == "" || keep(label.Owner))
		})
		changed.Add, changed.Remove = append(changed.Add, change.Add...), append(changed.Remove, change.Remove...)
		write := func() error {
			err := s.write(p, change)
			if err != nil {
				now, readErr := p.read()
				s.raced = s.raced || readErr == nil && model.Sum(now) != model.Sum(have)
			}
			return err
		}
		if len(change.Add) > 0 {
			gains = append(gains, write)
		} else {
			losses = append(losses, write)
		}
	}
	for _, write := range append(gains, losses...) {
		err = errors.Join(err, write())
	}
	if s.summary.Tallies = nil; exact && err == nil {
		s.summary.Tallies = tallies
	}
	return changed, err
}

// usage returns nil if the call removes no attachment, or if the links cannot be listed. No shared item is pruned then.
func (s *session) usage() *model.Usage {
	if len(s.claims.pending) == 0 && len(s.purged) == 0 {
		return nil
	}
	links, err := s.localnetLinks()
	if err != nil {
		return nil
	}
	usage := &model.Usage{LocalnetLinks: links, Released: map[netip.Addr]bool{}}
	changed := slices.Collect(maps.Keys(s.claims.pending))
	for _, tagged := range s.purged {
		changed = append(changed, tagged.Ruled...) // The ledger may have lost these claims.
	}
	for _, claim := range changed {
		if addr, ok := claim.Address(); ok && len(s.claims.holders(ledger.Published.Claim(addr))) == 0 {
			usage.Released[addr] = true
		}
	}
	return usage
}

// keptKeys returns the keys of the items that stay for the owners that keep accepts: their own, and the shared ones they may
// need.
func keptKeys(backend model.Backend, have []model.Item, keep func(ledger.Tag) bool, usage func() *model.Usage) map[string]bool {
	var kept []model.Item
	keys := map[string]bool{}
	for _, item := range have {
		if label := item.Label(); label.Owner == "" || keep(label.Owner) {
			kept, keys[label.Key] = append(kept, item), true
		}
	}
	if pruner, prunes := backend.(model.Pruner); prunes && usage() != nil {
		for _, item := range pruner.Unused(kept, *usage()) {
			delete(keys, item.Label().Key)
		}
	}
	return keys
}
