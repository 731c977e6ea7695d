package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// sublinkKind is a container's interface that has no end on the host, such as a macvlan or one of the host's devices.
func sublinkKind() kind {
	return kind{
		in: func(p ledger.Parts) bool { return p.Sublink != nil },
		make: func(m *making, p ledger.Parts) error {
			return link.MakeSublink(*p.Sublink, m.Namespace, m.record.IfName)
		},
		remove:   func(r *removal, p ledger.Parts) error { return r.removeSublink(*p.Sublink) },
		stage:    settings,
		describe: (*description).sublink,
	}
}

func (d *description) sublink(parts ledger.Parts) {
	sub := parts.Sublink
	what := "a " + string(sub.Kind)
	if sub.Device != nil {
		what = "the host's " + sub.Device.Name
	} else if sub.Master != "" {
		what += " on " + sub.Master
	}
	d.add("link", "container", "%s %v, %s, in %s", d.record.IfName, sub.Addresses, what, d.record.Sandbox.Path)
}

func (l *locked) removeSublink(sub ledger.Sublink) error {
	if l.record.Sandbox == nil || !l.Sees(l.record) && !l.AtPath(l.record) {
		return nil
	}
	ns, _ := l.Enter(l.record)
	if ns != nil {
		defer ns.Close()
	}
	if sub.Device != nil {
		return l.returnDevice(sub, ns)
	}
	found, err := link.DeleteSublink(sub, ns, l.record.Sandbox.ID)
	if found || err != nil || l.Epoch.RebootedSince(l.record.Epoch) {
		return err
	}
	return l.removeMovedSublink(sub)
}

// removeMovedSublink looks in the host's other namespaces, where the interface would keep an address that is about to
// be freed.
func (l *locked) removeMovedSublink(sub ledger.Sublink) error {
	if !slices.ContainsFunc(l.record.Steps, func(step ledger.Step) bool {
		return step.Sublink != nil && (step.Done || !step.Failed.IsZero())
	}) {
		return nil // Its ADD never finished, so nobody has had it to move.
	}
	if l.reason == "" {
		l.Refresh() // A reaper's one look serves all that it reaps.
	}
	scan, err := l.Addresses()
	if err != nil {
		return err
	}
	ns, _ := reclaim.Look(scan.SublinkWithTagAt(l.record.Tag()))
	if ns == nil {
		return nil
	}
	defer ns.Close()
	_, err = link.DeleteSublink(sub, ns, 0)
	return err
}

// DeviceOwners lists the attachments that have one of the host's devices.
func (e *Engine) DeviceOwners() []*ledger.Record {
	records, _ := e.Ledger.Records()
	return slices.DeleteFunc(records, func(record *ledger.Record) bool { return record.Device() == nil })
}

// ReapDeviceOwners reaps the dead containers that had one of the host's devices. The kernel has moved such a device
// back to the host under another name.
func (a *Attachment) ReapDeviceOwners() {
	var tags []ledger.Tag
	for _, record := range a.DeviceOwners() {
		if record.Tag() != a.Tag() {
			tags = append(tags, record.Tag())
		}
	}
	a.reapHolders(tags, endTime)
}

// returnDevice moves a device back to the host, with its name and settings. ns is nil if the container cannot be
// entered.
func (l *locked) returnDevice(sub ledger.Sublink, ns *kernel.Namespace) error {
	device := *sub.Device
	if l.Epoch.RebootedSince(l.record.Epoch) {
		return nil
	} else if ns != nil {
		if err := link.MoveToHost(device, ns, sub.Mark.Name); err != nil {
			return err
		}
	}
	found, err := link.RestoreDevice(device)
	if !found && err == nil && ns == nil {
		if l.Death(l.record, "") == "" {
			return l.unlessForced("the container", fmt.Errorf("%s stays in the container until that ends, since there is no way in; %w",
				device.Name, errOffHost))
		} else if !device.Physical {
			return nil // The kernel has deleted it.
		} else if err := link.AwaitDevice(device); err != nil {
			l.Report(ledger.Warned, l.record, err.Error())
			return nil
		}
		found, err = link.RestoreDevice(device)
	}
	if found && err != nil {
		l.Report(ledger.Warned, l.record, fmt.Sprintf("%s is back on the host, but not as it was: %v", device.Name, err))
		return nil
	}
	return err
}

// returnForeignDevice is returnDevice for a device that the reference plugin moved, or whose record is lost. Only the
// device's name is known then.
func (e *Engine) returnForeignDevice(key ledger.Key, ns *kernel.Namespace, configured ledger.Device, mac string, leased []netip.Addr) error {
	device, err := link.MovedDevice(ns, key.IfName, configured, mac, leased)
	if device == nil || slices.ContainsFunc(e.DeviceOwners(), func(r *ledger.Record) bool {
		return r.Device().Name == device.Name && e.Death(r, "") == ""
	}) {
		return err
	} else if err := link.MoveToHost(*device, ns, link.NewSublink(key.Tag()).Name); err != nil {
		return err
	}
	if _, err := link.RestoreDevice(*device); err != nil {
		e.Report(ledger.Warned, &ledger.Record{Key: key}, fmt.Sprintf("%s is back on the host, but not as it was: %v", device.Name, err))
	}
	return nil
}

// IPVlanOn returns another living attachment that has an ipvlan on one of the host's links, and that ipvlan's mode.
// Any such attachment will do, since Linux keeps one mode for all ipvlans of a link.
func (a *Attachment) IPVlanOn(master string) (_ *ledger.Record, mode string) {
	tags, _ := a.Ledger.Tags()
	for _, tag := range tags {
		record, _ := a.Ledger.Load(tag)
		if record == nil || tag == a.Tag() {
			continue
		}
		if sub := record.Sublink(); sub != nil && sub.Kind == ledger.IPVlan &&
			sub.Master == master && !sub.InContainer && a.Sees(record) && a.Death(record, "") == "" {
			return record, sub.Mode
		}
	}
	return nil, ""
}

// deleteLostSublink deletes a sublink that has no record from whichever namespace has it. It looks only if a lease
// says that there may be one, or if leases may have been lost.
func (e *Engine) deleteLostSublink(key ledger.Key, store ledger.Store) error {
	if store.Dir == "" || store.Visible() {
		return nil
	}
	leases, err := ipam.List(store.Dir)
	leased := slices.ContainsFunc(leases, func(lease ipam.Lease) bool { return lease.TruncatedFrom(ipam.OwnerOf(key)) })
	if !leased && e.stores().Complete(store.Dir) {
		return err
	}
	ids, err := kernel.NamespaceIDs()
	for _, id := range ids {
		_, deleteErr := link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(key.Tag())}, nil, id)
		err = errors.Join(err, deleteErr)
	}
	return err
}
