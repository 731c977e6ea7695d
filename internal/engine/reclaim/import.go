package reclaim

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Attachment is one container's things on one network, as the import finds them.
type Attachment struct {
	// Key and Tag are filled in as far as its things tell.
	ledger.Key
	Tag ledger.Tag
	// Record is nil if the attachment has none that can be read. If it has one that cannot, Err says why.
	Record *ledger.Record
	Err    error

	// These four are what no record names. Tagged is set if any of it bears Cleat's tag.
	Tagged    *firewall.Tagged
	Links     []link.Tagged
	Leases    []ipam.Lease
	Leftovers []migrate.Leftover

	State  State
	Reason string

	// byCopy and copyReason are the verdict on the copy of a record that is corrupt or missing.
	byCopy     State
	copyReason string
}

// Unrecorded reports whether the attachment has anything that no record names.
func (a *Attachment) Unrecorded() bool { return a.Tagged != nil || len(a.Leases)+len(a.Leftovers) > 0 }

// Addresses returns every address that the attachment's things name, in order.
func (a *Attachment) Addresses() (all []netip.Addr) {
	if a.Record != nil {
		for _, address := range a.Record.Addresses() {
			all = append(all, address.Addr())
		}
	}
	if a.Tagged != nil {
		all = append(all, a.Tagged.Addresses()...)
	}
	for _, tagged := range a.Links {
		all = append(all, tagged.Addresses...)
	}
	for _, lease := range a.Leases {
		all = append(all, lease.Addr)
	}
	for _, leftover := range a.Leftovers {
		all = append(all, leftover.Addresses...)
	}
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}

// Scope is what the caller knows beyond the host.
type Scope struct {
	// Stores has lease directories by their network's name.
	Stores map[string]ledger.Store
	// Request, if not nil, is an ADD's. The host sees every holder of an address in its ranges.
	Request *ipam.Request
	// Omitted, if not nil, returns the reason to remove a lease that the runtime has given up, and otherwise "".
	Omitted func(ipam.Lease) string
}

// Snapshot is one look at the whole host.
type Snapshot struct {
	Attachments []*Attachment
	// Verified says that only Cleat has changed the claims since the last import, and Verifiable that all its rules could be read.
	Verified, Verifiable bool
	// Partial is why some rules or leases could not be read.
	Partial error

	host   *Observer
	scan   *link.AddressScan
	tagged map[ledger.Tag]*firewall.Tagged
	// lastSeen has its notes by the path of the lease.
	lastSeen map[string]lastSeen
}

// importer groups what is on the host by attachment.
type importer struct {
	*Observer
	Scope
	Snapshot
	byTag map[string]*Attachment
	// byName has the attachments that each of migrate.Names may stand for.
	byName map[string][]*Attachment
	// later has, for a dead record, the attachment with the other leases in its name.
	later map[*Attachment]*Attachment
	others
}

// Import looks at the host once, and judges all that it finds. For the verdicts to hold, the caller has locked the host.
func (o *Observer) Import(wall *firewall.Firewall, scope Scope) (*Snapshot, error) {
	o.Refresh()
	entries, err := o.Entries()
	if err != nil {
		return nil, err
	}
	m := &importer{
		Observer: o, Scope: scope, Snapshot: Snapshot{host: o}, byTag: map[string]*Attachment{},
		byName: map[string][]*Attachment{}, later: map[*Attachment]*Attachment{},
	}
	m.findStores()
	// Processes are looked for after these and before the address scan. So another program's ADD that has made one of
	// these is either found running, or has left its link for the scan.
	leftovers, findErr := migrate.Find(wall, migrate.Query{Kinds: migrate.Kinds})
	leases, listErr := m.listLeases()
	tagged, verified, holdingsErr := wall.ByTag()
	m.Verified, m.Verifiable, m.Partial = verified, holdingsErr == nil, errors.Join(findErr, listErr, holdingsErr)
	if leases = unrecordedLeases(leases, o.Records()); len(leftovers)+len(leases) > 0 {
		m.adding, m.seesAll = migrate.Adding()
	}
	if m.scan, err = o.Addresses(); err != nil {
		return nil, err
	}
	for _, entry := range entries {
		m.addEntry(entry)
	}
	for _, lease := range leases {
		m.addLease(lease)
	}
	m.addTagged(tagged)
	m.judgeCopies()
	if m.onHost = o.isHost(); m.onHost {
		m.locate(leases)
	}
	m.index()
	for _, leftover := range leftovers {
		m.addLeftover(leftover)
	}
	m.judgeAll()
	return &m.Snapshot, nil
}

// findStores adds the stores that the records name. For any other store in the usual place, it is not known how the
// host sees its containers.
func (m *importer) findStores() {
	stores := map[string]ledger.Store{}
	for _, record := range m.Records() {
		if leases := record.Leases(); leases != nil {
			stores[record.Network] = leases.Store
		}
	}
	maps.Copy(stores, m.Stores)
	m.Stores = stores
}

func (m *importer) listLeases() (all []ipam.Lease, err error) {
	dirs := ipam.StoresIn(ipam.DefaultDataDir)
	for _, store := range m.Stores {
		dirs = append(dirs, store.Dir)
	}
	if m.Request != nil {
		dirs = append(dirs, m.Request.Siblings...)
	}
	slices.Sort(dirs)
	for _, dir := range slices.Compact(dirs) {
		leases, listErr := ipam.List(dir)
		all, err = append(all, leases...), errors.Join(err, listErr)
	}
	return all, err
}

// unrecordedLeases drops the leases that a record names.
func unrecordedLeases(all []ipam.Lease, records []*ledger.Record) []ipam.Lease {
	type file struct {
		dir  string
		addr netip.Addr
	}
	owners := map[file][]ipam.Owner{}
	for _, record := range records {
		leases := cmp.Or(record.Leases(), new(ledger.Leases))
		for _, address := range leases.Addresses {
			named := file{leases.Dir, address.Addr()}
			owners[named] = append(owners[named], ipam.OwnerOf(record.Key))
		}
	}
	return slices.DeleteFunc(all, func(lease ipam.Lease) bool {
		return slices.ContainsFunc(owners[file{lease.Dir, lease.Addr}], lease.TruncatedFrom)
	})
}

func (m *importer) add(a *Attachment) *Attachment {
	m.Attachments = append(m.Attachments, a)
	if a.Tag != "" {
		m.byTag[link.TagPrefix(a.Tag)] = a
	}
	// What a dead record does not name may be that of a later container with its ID, so it is judged apart.
	if a.ContainerID != "" && a.State != Dead {
		m.name(a, a.Key)
	}
	return a
}

func (m *importer) name(a *Attachment, key ledger.Key) {
	a.Key = key
	for _, name := range migrate.Names(key) {
		m.byName[name] = append(m.byName[name], a)
	}
}

func (m *importer) addEntry(entry ledger.Entry) {
	a := &Attachment{Tag: entry.Tag, Record: entry.Record, Err: entry.Err}
	switch {
	case entry.Record != nil:
		a.Key = entry.Record.Key
		a.State, a.Reason = m.Verdict(entry.Record, "")
	case errors.Is(entry.Err, ledger.ErrCorrupt):
		a.Tagged = new(firewall.Tagged)
	default:
		a.State, a.Reason = Unknown, entry.Err.Error()
	}
	m.add(a)
}

func (m *importer) addLease(lease ipam.Lease) {
	key := lease.Key(filepath.Base(lease.Dir))
	a := m.byTag[link.TagPrefix(key.Tag())]
	switch {
	case key.ContainerID == "":
		a = m.add(&Attachment{Key: key})
	case a == nil:
		a = m.add(&Attachment{Key: key, Tag: key.Tag()})
	case a.Record != nil && slices.ContainsFunc(a.Record.Steps, func(step ledger.Step) bool {
		return step.Delegate != nil && !step.Delegate.Chained
	}):
		return // A third party's lease goes by that plugin's DEL.
	case a.State == Dead:
		if m.later[a] == nil {
			m.later[a] = m.add(&Attachment{Key: key})
		}
		a = m.later[a]
	case a.ContainerID == "":
		m.name(a, key)
	}
	a.Leases = append(a.Leases, lease)
}

// addTagged adds the claims, rules and links that bear the tag of no record.
func (m *importer) addTagged(tagged map[ledger.Tag]*firewall.Tagged) {
	m.tagged = tagged
	for _, tag := range slices.Sorted(maps.Keys(tagged)) {
		a := m.byTag[link.TagPrefix(tag)]
		if a == nil {
			a = m.add(&Attachment{Tag: tag})
		}
		if a.State == "" {
			a.Tagged = tagged[tag]
		}
	}
	for _, tagged := range m.scan.Tagged {
		a := m.byTag[tagged.Prefix]
		if a == nil {
			a = m.add(new(Attachment))
			m.byTag[tagged.Prefix] = a
		}
		if a.State == "" {
			a.Tagged, a.Links = cmp.Or(a.Tagged, new(firewall.Tagged)), append(a.Links, tagged)
		}
	}
}

// judgeCopies judges the records that have not been put back, because the disk is full or they were lost a moment ago.
// Nothing on the host may show that such a container lives, and reaping it would delete the copy too.
func (m *importer) judgeCopies() {
	for _, a := range m.Attachments {
		if a.Tagged == nil || a.Tag == "" {
			continue
		}
		if record, _, _ := m.Ledger.Latest(a.Tag); record != nil {
			a.byCopy, a.copyReason = m.Verdict(record, "")
		}
	}
}

func (m *importer) addLeftover(leftover migrate.Leftover) {
	var a *Attachment
	owners := m.byName[leftover.Owner]
	if len(owners) == 0 && leftover.Network == "" && leftover.ContainerID != "" {
		owners = m.byName[migrate.ContainerName(leftover.ContainerID)]
	}
	switch {
	case leftover.Kind == migrate.IFB && m.byTag[leftover.Owner[:10]] != nil:
		return // It is Cleat's, and has yet to get its alias.
	case len(owners) == 1:
		a = owners[0]
	case len(owners) > 1: // The leftover serves all of these, and so stays while any of them may live.
		a = slices.MinFunc(owners, func(a, b *Attachment) int { return cmp.Compare(m.rank(a), m.rank(b)) })
	default:
		a = m.add(&Attachment{Key: ledger.Key{Network: leftover.Network, ContainerID: leftover.ContainerID}})
		if leftover.Owner != "" && len(m.byName[leftover.Owner]) == 0 {
			m.byName[leftover.Owner] = []*Attachment{a}
		}
	}
	a.Leftovers = append(a.Leftovers, leftover)
}

// Survivors returns the attachments that bear Cleat's tag and are neither dead nor broken, with what the firewall has of each.
func (s *Snapshot) Survivors(book *ledger.Ledger) (survivors []firewall.LiveAttachment) {
	reportOnly := book.ReportOnly() // The dead then keep their ports too.
	for _, a := range s.Attachments {
		if a.Tag != "" && (a.State != Dead && a.State != Broken || a.Record == nil && reportOnly) {
			one := firewall.LiveAttachment{Tag: a.Tag, Tagged: *cmp.Or(s.tagged[a.Tag], new(firewall.Tagged))}
			if one.Superseded = a.Record != nil && s.host.Superseded(a.Record); !one.Superseded {
				one.Record, one.Running = a.Record, a.Record != nil && a.State == Alive
				one.Locked = one.Running && book.InFlight(a.Tag)
			}
			survivors = append(survivors, one)
		}
	}
	return survivors
}

// InUse returns the addresses that may need a lease in a request's store, each with its owner if a record of that store names it.
// On the node's subnet that includes the other networks' addresses, whose leases may be deleted at any time.
//
// A lease from a backup may name an earlier holder of its address, whose DEL would free it. So an address that is in use
// counts as leased only by a record that still has its link.
func (s *Snapshot) InUse(request ipam.Request) map[netip.Addr]ipam.Owner {
	inUse, leased := map[netip.Addr]ipam.Owner{}, map[netip.Addr]bool{}
	seen := s.scan.InUse(request.Store)
	var anywhere []netip.Addr
	for _, a := range s.Attachments {
		if a.State == Dead {
			continue
		} else if anywhere = append(anywhere, a.Addresses()...); a.Record == nil {
			seen = append(seen, a.Addresses()...)
		} else if leases := a.Record.Leases(); leases != nil {
			here := leases.Dir == request.Store.Dir
			linkless := here && s.lacksLink(a)
			for _, address := range leases.Addresses {
				if linkless && len(s.scan.Places(address.Addr())) > 0 {
					seen = append(seen, address.Addr())
				} else if leased[address.Addr()] = true; here {
					inUse[address.Addr()] = ipam.OwnerOf(a.Key)
				}
			}
		}
		for _, lease := range a.Leases {
			leased[lease.Addr] = leased[lease.Addr] || len(s.scan.Places(lease.Addr)) == 0
		}
	}
	seen = slices.DeleteFunc(seen, func(addr netip.Addr) bool { return leased[addr] || !addr.IsGlobalUnicast() })
	if request.NodeWide {
		anywhere = append(anywhere, s.scan.InUse(ledger.Store{})...)
		seen = append(seen, slices.DeleteFunc(anywhere, func(addr netip.Addr) bool { return !request.Contains(addr) })...)
	}
	for _, addr := range seen {
		if _, owned := inUse[addr]; !owned {
			inUse[addr] = ipam.Owner{}
		}
	}
	return inUse
}

// lacksLink reports whether the interface of a recorded attachment is missing while its namespace lives.
func (s *Snapshot) lacksLink(a *Attachment) bool {
	if sub := a.Record.Sublink(); sub != nil && sub.Device == nil {
		return s.scan.SublinkAt(sub.Mark) == "" && s.host.AtPath(a.Record)
	}
	return a.State == Broken
}

// ImportTag finds all that bears one tag. It gives no verdict, since its caller has been told to remove the
// attachment.
func (o *Observer) ImportTag(wall *firewall.Firewall, tag ledger.Tag) (*Attachment, error) {
	a := &Attachment{Tag: tag}
	veth, found, err := link.RecoverVeth(tag)
	if found {
		a.Links = append(a.Links, link.Tagged{HostLink: veth})
	}
	ifb, found, ifbErr := link.Recover(link.NewIFB(tag).Name)
	if found {
		a.Links = append(a.Links, link.Tagged{HostLink: ifb, IFB: true})
	}
	var holdingsErr error
	if len(a.Links) > 0 || o.Ledger.UsedFirewall() {
		var tagged map[ledger.Tag]*firewall.Tagged
		tagged, _, holdingsErr = wall.ByTag()
		a.Tagged = tagged[tag]
	}
	if len(a.Links) > 0 {
		a.Tagged = cmp.Or(a.Tagged, new(firewall.Tagged))
	}
	return a, errors.Join(err, ifbErr, holdingsErr)
}
