package attach

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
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

// Source is where today's configuration gets addresses: a host-local store, a third party, the cluster's pools, or
// nowhere. It matters only for what no record names.
type Source struct {
	Store    ledger.Store
	Delegate *ledger.Delegate
	Pooled   *ledger.Pooled
	// Calico says that the addresses come from Calico's pools.
	Calico bool
	// Device is set if the interface is a host's device, with what the configuration says of it.
	Device *ledger.Device
}

// Hints is what a call says besides its key. It matters only for a container that the reference plugins added, or whose
// record is lost.
type Hints struct {
	Source
	Netns string
	Pod   ledger.Pod
	// Prev is the result of the container's ADD, if the runtime sent it.
	Prev cni.Result
	// Retraction stands for the part that a record would have had.
	Retraction *ledger.Retraction
}

func (h Hints) addresses(ifName string) (all []netip.Addr) {
	for _, address := range h.Prev.Addresses(ifName) {
		all = append(all, address.Addr())
	}
	return all
}

// deletion is a DEL in progress.
type deletion struct {
	*Engine
	key   ledger.Key
	role  Role
	hints Hints
	// noLeftovers says that the reference plugins have left no rule or device under the call's names.
	noLeftovers bool

	// record is the attachment's record as the DEL found it. It is nil if there was none that could be read.
	record *ledger.Record
	// notes are added to the DEL's line in the event log.
	notes []string
}

// Del removes the calling plugin's steps, and all other steps too if that plugin made the link.
func (e *Engine) Del(key ledger.Key, role Role, hints Hints) error {
	go ledger.Prepare()
	defer e.Finish()
	d := &deletion{Engine: e, key: key, role: role, hints: hints}
	if role == Link { // This look needs no record, so it runs while another core prepares to read one.
		found, err := migrate.Find(e.Firewall, migrate.Query{Kinds: migrate.Kinds, Key: &key})
		d.noLeftovers = len(found) == 0 && err == nil
	}

	if err := d.removeFromHost(); deferred(err) {
		// All else is gone, and the record stays for when the plugin, the API server or the disk is back.
		e.Report(ledger.Warned, d.record, err.Error())
	} else if err != nil {
		return err
	}
	if !d.hadStep() {
		if err := d.forwardToSource(); err != nil {
			return err
		}
	}
	if d.record == nil {
		if err := d.removeRelated(); err != nil {
			return err
		}
		d.record, d.notes = &ledger.Record{Key: key}, append([]string{"it had no record"}, d.notes...)
	}
	e.Report(ledger.Deleted, d.record, strings.Join(d.notes, "; "))
	e.afterDel(d.record)

	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
		e.needImport = e.needImport || e.Ledger.Exists()
	}
	return nil
}

// removeFromHost removes what the record names, and then what bears the DEL's names without a record.
func (d *deletion) removeFromHost() error {
	tag := d.key.Tag()
	if !d.Ledger.Exists() && !d.Ledger.HasCopy(tag) {
		if _, linked, _ := link.RecoverVeth(tag); !linked {
			return d.removeLeftovers() // Cleat has made nothing, and a full disk would have no room for the lock's file.
		}
	}
	l, err := d.lock(tag, d.role.access(tag))
	if err != nil {
		return err
	}
	defer l.unlock()
	if err = d.removeRecorded(l); !onlyFilesLeft(err) {
		return err
	}
	return errors.Join(err, d.removeLeftovers())
}

func (d *deletion) removeRecorded(l *locked) (err error) {
	tag := d.key.Tag()
	switch l.record, err = d.loadLatest(tag); {
	case isCorrupt(err), err == nil && l.record == nil && d.role == Link:
		return d.removeByTag(tag)
	case err != nil:
		return err
	case l.record == nil:
		return d.Ledger.Delete(tag) // A killed ADD may have left a draft.
	}
	if d.role == Link && l.record.Veth() != nil && d.Superseded(l.record) {
		if err := d.removeByTag(tag); err != nil && !deferred(err) {
			return err
		}
	}
	d.record = new(*l.record)
	d.record.Steps = slices.Clone(d.record.Steps)
	return l.remove(func(step ledger.Step) bool { return d.role.ownsAll(tag) || step.Plugin == d.plugin })
}

// hadStep reports whether the record had a step for the calling plugin.
func (d *deletion) hadStep() bool {
	return d.record != nil && slices.ContainsFunc(d.record.Steps, func(step ledger.Step) bool {
		return step.Plugin == d.plugin || d.role == Link && (step.Group != nil || d.record.Parent != nil)
	})
}

// removeLeftovers removes what the reference plugins made under the DEL's names, and the leases of a lost record.
func (d *deletion) removeLeftovers() error {
	if !d.hadStep() {
		return d.removeNamed(d.hints)
	}
	// Reading every lease is slow. If no rule points to one, it is left to the reaper, where that can judge it.
	if leases := d.record.Leases(); d.role == Meta || d.noLeftovers && leases != nil && leases.Visible() {
		return nil
	}
	// These would be an earlier container's with the same ID, of which the call's other hints say nothing.
	if err := d.removeNamed(Hints{Source: Source{Store: d.hints.Store}}); err != nil {
		d.Report(ledger.Warned, d.record, "could not remove what the reference plugins left under this ID: "+err.Error())
	}
	return nil
}

func (d *deletion) removeNamed(hints Hints) (err error) {
	found := &reclaim.Attachment{Key: d.key}
	found.Leases, err = ipam.Find(hints.Store.Dir, ipam.OwnerOf(d.key))

	leased := found.Addresses()
	if d.record != nil && d.record.Leases() != nil && !d.hadStep() { // Cleat did no more than lease the addresses.
		leased = (&reclaim.Attachment{Record: d.record, Leases: found.Leases}).Addresses()
	}
	query := migrate.Query{Kinds: leftBy[d.plugin], Key: &d.key}
	if d.role == Link {
		if query.Kinds = migrate.Kinds; err == nil {
			err = d.deleteUnrecordedLink(hints, leased)
		}
	}
	if slices.Contains(query.Kinds, migrate.Forwarding) {
		query.Addresses = d.unusedAddresses(hints, slices.Concat(leased, hints.addresses(d.key.IfName)))
	}
	var findErr error
	if found.Leftovers, findErr = migrate.Find(d.Firewall, query); err != nil || findErr != nil {
		found.Leases = nil // A link or a rule may still have the addresses.
	}
	if err := errors.Join(err, findErr, d.removeUnrecorded(found)); err != nil {
		return err
	}
	for _, leftover := range found.Leftovers {
		d.notes = slices.Compact(append(d.notes, "removed the reference plugins' "+string(leftover.Kind)))
	}
	return nil
}

// deleteUnrecordedLink deletes the container's interface. Only the call's hints lead to it.
func (d *deletion) deleteUnrecordedLink(hints Hints, leased []netip.Addr) error {
	mac := ""
	for _, in := range hints.Prev.Interfaces {
		if in.Sandbox == "" { // The host's end also leads to an interface that has been renamed or moved.
			if err := link.DeleteReferenceVeth(in.Name, in.MAC); err != nil {
				return err
			}
		} else if in.Name == d.key.IfName {
			mac = in.MAC
		}
	}
	ns, err := kernel.OpenNamespace(hints.Netns)
	if err != nil {
		return d.deleteLostSublink(d.key, hints.Store) // Any other link has gone with its namespace, or will.
	}
	defer ns.Close()
	// A sublink of Cleat's whose record is lost would keep an address that is about to be freed.
	if _, err := link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(d.key.Tag())}, ns, 0); err != nil {
		return err
	}
	if hints.Device != nil {
		return d.returnForeignDevice(d.key, ns, *hints.Device, mac, leased)
	}
	if hints.Calico {
		if err := link.DeleteCalicoPeer(ns, d.key, hints.Pod); err != nil {
			return err
		}
	}
	return link.DeleteForeignLink(ns, d.key.IfName, mac, leased)
}

// unusedAddresses returns those of the listed addresses that no other container has now, if any has a forwarding rule. Such
// a rule names only an address, which may have passed on since a late DEL's prevResult, or a restored lease, was written.
func (d *deletion) unusedAddresses(hints Hints, listed []netip.Addr) []netip.Addr {
	query := migrate.Query{Kinds: []migrate.Kind{migrate.Forwarding}, Key: &d.key, Addresses: listed}
	if found, err := migrate.Find(d.Firewall, query); len(found) == 0 && err == nil {
		return nil
	}
	scan, err := d.scanAddresses()
	if err != nil {
		return nil
	}
	// What no link leads to, such as a virtual machine in the deleted container, has no traffic for the host to forward.
	isOthersLink := func(place string) bool {
		return link.Exists(place) &&
			!slices.ContainsFunc(hints.Prev.Interfaces, func(own cni.Interface) bool { return own.Name == place })
	}
	return slices.DeleteFunc(listed, func(addr netip.Addr) bool { return slices.ContainsFunc(scan.Places(addr), isOthersLink) })
}

// forwardToSource passes the DEL on to the source of addresses that today's configuration names, if that is off the host.
func (d *deletion) forwardToSource() error {
	// Most such DELs are repeats, so a failure is only a warning. The agent frees what Whereabouts gave a pod that is gone.
	if pooled := d.hints.Pooled; pooled != nil && d.returnPooled(d.key, *pooled, time.Second) != nil {
		d.Report(ledger.Warned, &ledger.Record{Key: d.key}, "could not ask the cluster whether it has addresses there")
	}
	if d.hints.Retraction != nil {
		d.retract(d.hints.Pod, *d.hints.Retraction)
	}
	if d.hints.Calico && d.releaseAssigned(d.key, ledger.Assigned{}, time.Second) != nil {
		d.Report(ledger.Warned, &ledger.Record{Key: d.key}, "could not ask for its addresses in Calico's pools, which cleatd will free")
	}
	// Other such DELs follow an ADD that the third party refused, and must not fail for ever.
	err := d.hints.Forward("DEL", d.key, "")
	_, refused := errors.AsType[*delegate.RefusedError](err)
	if errors.Is(err, delegate.ErrNotFound) || refused && cni.CodeOf(err) != cni.TryAgainLater {
		return nil
	}
	return err
}

// removeRelated follows the DEL of a link that had no record. The container may have things under other names.
func (d *deletion) removeRelated() error {
	if d.role != Link {
		return nil
	}
	if err := d.removeOrphanedMembers(d.key); err != nil {
		return err
	}
	// Its network may have been renamed. Such a record goes only if it is dead, since this DEL may follow an ADD that
	// failed because that record's interface has the name.
	records, _ := d.Ledger.Records()
	for _, record := range records {
		if record.ContainerID == d.key.ContainerID {
			d.sweep([]ledger.Tag{record.Tag()})
		}
	}
	return nil
}
