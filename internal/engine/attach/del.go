package attach

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Source is where today's configuration gets addresses: a store, a third party,
// the cluster's pools, or none. It matters only for what no record speaks for.
type Source struct {
	Store    ledger.Store
	Delegate *ledger.Delegate
	Pooled   *ledger.Pooled
	// Device is set if the interface is a host's device, with what the configuration says of it.
	Device *ledger.Device
}

// Del removes the plugin's steps, and all others too if it made the link.
func (e *Engine) Del(key ledger.Key, role Role, hints Hints) error {
	go ledger.Prepare()
	defer e.Finish()
	// This comes first, while the other core prepares.
	if role == Link {
		found, err := migrate.Find(e.Firewall, migrate.Query{Kinds: migrate.Kinds, Key: &key})
		hints.noLeftovers = len(found) == 0 && err == nil
	}
	record, notes, err := e.del(key, role, hints, nil)
	if deferred(err) {
		// All else is gone, and the record stays for when the plugin, the API server or the disk is back.
		e.Report(ledger.Warned, record, err.Error())
	} else if err != nil {
		return err
	}
	if !e.hadStep(record, role) {
		if err := e.forwardDel(key, hints.Source); err != nil {
			return err
		}
	}
	if record == nil {
		record, notes = &ledger.Record{Key: key}, append([]string{"it had no record"}, notes...)
		if role == Link {
			if err := e.removeOrphanedMembers(key); err != nil {
				return err
			}
			e.sweepRenamed(key)
		}
	}
	e.Report(ledger.Deleted, record, strings.Join(notes, "; "))
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
		e.needImport = e.needImport || e.Ledger.Exists()
	}
	return nil
}

// del returns the record as it was. With a head, it spares one that is not that head's member.
func (e *Engine) del(key ledger.Key, role Role, hints Hints, parent *locked) (before *ledger.Record, notes []string, err error) {
	tag := key.Tag()
	linked := sync.OnceValue(func() bool { _, found, _ := link.RecoverVeth(tag); return found })
	if !e.Ledger.Exists() && !e.Ledger.HasCopy(tag) && !linked() {
		notes, err = e.delUnrecorded(key, role, hints, nil) // No lock could be made, if the disk is full.
		return nil, notes, err
	}
	l, err := e.lock(tag, role.access(tag))
	if err != nil {
		return nil, nil, err
	}
	defer l.unlock()
	if parent != nil {
		l.reaper, l.reason = parent.reaper, parent.reason
	}
	switch l.record, err = e.loadLatest(tag); {
	case isCorrupt(err), err == nil && l.record == nil && role == Link:
		err = e.removeByTag(tag)
	case err != nil:
	case l.record == nil:
		err = e.Ledger.Delete(tag) // A killed ADD may have left a draft.
	case parent != nil && (l.record.Parent == nil || *l.record.Parent != parent.record.Key):
		return nil, nil, nil
	default:
		before = new(*l.record)
		before.Steps = slices.Clone(before.Steps)
		if parent != nil && parent.reason == "" && before.Leases() != nil {
			hints = Hints{Source: Source{Store: before.Leases().Store}, noLeftovers: true}
		}
		err = l.remove(func(step ledger.Step) bool { return role.ownsAll(tag) || step.Plugin == e.plugin })
	}
	if err != nil || parent != nil && hints.Store.Dir == "" {
		return before, nil, err
	}
	notes, err = e.delUnrecorded(key, role, hints, before)
	return before, notes, err
}

// sweepRenamed looks at the container's attachments under other network names.
// They must be dead to go: this DEL may follow an ADD that failed on their interface.
func (e *Engine) sweepRenamed(key ledger.Key) {
	records, _ := e.Ledger.Records()
	for _, record := range records {
		if record.ContainerID == key.ContainerID {
			e.sweep([]ledger.Tag{record.Tag()})
		}
	}
}

// Hints is what a call says besides its key. It matters only for a container
// that the reference plugins added, or whose record is lost.
type Hints struct {
	Source
	Netns string
	// Prev is the result of its ADD, if the runtime sent that.
	Prev cni.Result

	// noLeftovers says that the reference plugins are known to have left no more than a lease under the call's names.
	noLeftovers bool
}

func (h Hints) addresses(ifName string) (all []netip.Addr) {
	for _, address := range h.Prev.Addresses(ifName) {
		all = append(all, address.Addr())
	}
	return all
}

// leftBy has what each reference plugin leaves, apart from the one that made the link.
var leftBy = map[string][]migrate.Kind{
	"portmap": {migrate.Ports}, "bandwidth": {migrate.IFB}, "firewall": {migrate.Forwarding}, "tuning": {migrate.Backup},
}

// Adopted reports whether the reference plugin of the caller's name serves the attachment.
func (e *Engine) Adopted(key ledger.Key, hints Hints) bool {
	found, _ := migrate.Find(e.Firewall, migrate.Query{Kinds: leftBy[e.plugin], Key: &key, Addresses: hints.addresses(key.IfName)})
	return len(found) > 0
}

// hadStep reports whether a record, which may be nil, spoke for the caller.
func (e *Engine) hadStep(record *ledger.Record, role Role) bool {
	return record != nil && slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
		return step.Plugin == e.plugin || role == Link && (step.Group != nil || record.Parent != nil)
	})
}

// delUnrecorded imports and removes what bears a DEL's names. record, if not nil, is what that DEL has just dealt with.
func (e *Engine) delUnrecorded(key ledger.Key, role Role, hints Hints, record *ledger.Record) (notes []string, err error) {
	query := migrate.Query{Kinds: leftBy[e.plugin], Key: &key}
	if role == Link {
		query.Kinds = migrate.Kinds
	}
	recorded := e.hadStep(record, role)
	if recorded {
		if role == Meta {
			return nil, nil
		}
		// Reading every lease is slow. One that no rule gives away is left to the reaper, where that can judge it.
		if hints.noLeftovers && record.Leases() != nil && record.Leases().Visible() {
			return nil, nil
		}
		hints = Hints{Source: Source{Store: hints.Store}}
	}
	found := &reclaim.Attachment{Key: key}
	found.Leases, err = ipam.Find(hints.Store.Dir, ipam.OwnerOf(key))
	// Unlike those of a late DEL's prevResult, the addresses that its leases name cannot have passed on.
	if query.Addresses = found.Addresses(); record != nil && record.Leases() != nil && !recorded {
		query.Addresses = (&reclaim.Attachment{Record: record, Leases: found.Leases}).Addresses() // Cleat did no more than lease them.
	}
	if role == Link && err == nil {
		err = e.deleteForeignLink(key, hints, query.Addresses)
	}
	if len(query.Addresses) == 0 && slices.Contains(query.Kinds, migrate.Forwarding) {
		query.Addresses = e.notPassedOn(key, hints)
	}
	var findErr error
	if found.Leftovers, findErr = migrate.Find(e.Firewall, query); err != nil || findErr != nil {
		found.Leases = nil
	}
	if err = errors.Join(err, findErr, e.removeUnrecorded(found)); err != nil && recorded {
		e.Report(ledger.Warned, record, "could not remove what the reference plugins left under this ID: "+err.Error())
		return nil, nil
	}
	for _, leftover := range found.Leftovers {
		notes = append(notes, "removed the reference plugins' "+string(leftover.Kind))
	}
	return slices.Compact(notes), err
}

// notPassedOn returns those addresses of prevResult that no other container has now.
func (e *Engine) notPassedOn(key ledger.Key, hints Hints) []netip.Addr {
	addresses := hints.addresses(key.IfName)
	if found, _ := migrate.Find(e.Firewall, migrate.Query{Kinds: []migrate.Kind{migrate.Forwarding}, Key: &key, Addresses: addresses}); len(found) == 0 {
		return nil
	}
	scan, err := e.scanAddresses()
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(addresses, func(addr netip.Addr) bool {
		// What no link leads to, such as a guest of the deleted container, has no traffic for the host to forward.
		return slices.ContainsFunc(scan.Places(addr), func(place string) bool {
			return link.Exists(place) && !slices.ContainsFunc(hints.Prev.Interfaces, func(own cni.Interface) bool { return own.Name == place })
		})
	})
}

func (e *Engine) deleteForeignLink(key ledger.Key, hints Hints, leased []netip.Addr) error {
	// The host's end leads to an interface that has been renamed or moved.
	for _, in := range hints.Prev.Interfaces {
		if in.Sandbox == "" {
			if err := link.DeleteReferenceVeth(in.Name, in.MAC); err != nil {
				return err
			}
		}
	}
	ns, err := kernel.OpenNamespace(hints.Netns)
	if err != nil {
		return deleteLostSublink(key, hints.Store) // Any other link has gone with its namespace, or will.
	}
	defer ns.Close()
	// One of Cleat's whose record is lost would keep an address that is about to be freed.
	if err := link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(key.Tag())}, ns, 0); err != nil {
		return err
	}
	mac := ""
	for _, in := range hints.Prev.Interfaces {
		if in.Name == key.IfName && in.Sandbox != "" {
			mac = in.MAC
		}
	}
	if hints.Device != nil {
		return e.returnForeignDevice(key, ns, *hints.Device, mac, leased)
	}
	return link.DeleteForeignLink(ns, key.IfName, mac, leased)
}

// deleteLostSublink looks in every namespace that the host knows, if a lease says that the link may be in one.
func deleteLostSublink(key ledger.Key, store ledger.Store) error {
	if store.Dir == "" || store.Visible() {
		return nil
	}
	leases, err := ipam.List(store.Dir)
	if !slices.ContainsFunc(leases, func(lease ipam.Lease) bool { return lease.TruncatedFrom(ipam.OwnerOf(key)) }) {
		return err
	}
	ids, err := kernel.NamespaceIDs()
	for _, id := range ids {
		err = errors.Join(err, link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(key.Tag())}, nil, id))
	}
	return err
}

// forwardDel tells the source that today's configuration names, if that is off the host.
func (e *Engine) forwardDel(key ledger.Key, source Source) (err error) {
	// Most such DELs are repeats. What Whereabouts itself gave a pod that is gone, the agent frees.
	if source.Pooled != nil && e.returnPooled(key, *source.Pooled, time.Second) != nil {
		e.Report(ledger.Warned, &ledger.Record{Key: key}, "could not ask the cluster whether it has addresses there")
	}
	// Others follow an ADD that the third party refused. They must not fail for ever.
	err = source.Forward("DEL", key, "")
	if _, refused := errors.AsType[*delegate.RefusedError](err); errors.Is(err, delegate.ErrNotFound) || refused && cni.CodeOf(err) != cni.TryAgainLater {
		return nil
	}
	return err
}
