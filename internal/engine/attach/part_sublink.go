package attach

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

func (h *locked) removeSublink(sub ledger.Sublink) error {
	if h.record.Sandbox == nil || !h.Sees(h.record) && !h.AtPath(h.record) {
		return nil
	}
	ns, _ := h.Enter(h.record)
	if ns != nil {
		defer ns.Close()
	}
	if sub.Device != nil {
		return h.returnDevice(sub, ns)
	}
	return link.DeleteSublink(sub, ns, h.record.Sandbox.ID)
}

// DeviceOwners lists the attachments that have one of the host's devices.
func (e *Engine) DeviceOwners() []*ledger.Record {
	records, _ := e.Ledger.Records()
	return slices.DeleteFunc(records, func(record *ledger.Record) bool { return record.Device() == nil })
}

// ReapDeviceOwners reaps the dead borrowers, whose devices the kernel has brought back under other names.
func (a *Attachment) ReapDeviceOwners() {
	var tags []ledger.Tag
	for _, record := range a.DeviceOwners() {
		if record.Tag() != a.Tag() {
			tags = append(tags, record.Tag())
		}
	}
	a.reapHolders(tags, endTime)
}

// returnDevice gives the host its device back. ns is nil if there is no way into the container.
func (h *locked) returnDevice(sub ledger.Sublink, ns *kernel.Namespace) error {
	device := *sub.Device
	if h.Epoch.RebootedSince(h.record.Epoch) {
		return nil
	} else if ns != nil {
		if err := link.MoveToHost(device, ns, sub.Mark.Name); err != nil {
			return err
		}
	}
	found, err := link.RestoreDevice(device)
	if !found && err == nil && ns == nil {
		if h.Death(h.record, "") == "" {
			return h.unlessForced("the container", fmt.Errorf("%s stays in the container until that ends, since there is no way in; %w", device.Name, errOffHost))
		} else if !device.Physical {
			return nil // The kernel has deleted it.
		} else if err := link.AwaitDevice(device); err != nil {
			h.Report(ledger.Warned, h.record, err.Error())
			return nil
		}
		found, err = link.RestoreDevice(device)
	}
	if found && err != nil {
		h.Report(ledger.Warned, h.record, fmt.Sprintf("%s is back on the host, but not as it was: %v", device.Name, err))
		return nil
	}
	return err
}

// returnForeignDevice is for a device that the reference plugin lent, or whose record is lost. Only its name is known.
func (e *Engine) returnForeignDevice(key ledger.Key, ns *kernel.Namespace, configured ledger.Device, mac string, leased []netip.Addr) error {
	device, err := link.MovedDevice(ns, key.IfName, configured, mac, leased)
	if device == nil || slices.ContainsFunc(e.DeviceOwners(), func(r *ledger.Record) bool { return r.Device().Name == device.Name && e.Death(r, "") == "" }) {
		return err
	} else if err := link.MoveToHost(*device, ns, link.NewSublink(key.Tag()).Name); err != nil {
		return err
	}
	if _, err := link.RestoreDevice(*device); err != nil {
		e.Report(ledger.Warned, &ledger.Record{Key: key}, fmt.Sprintf("%s is back on the host, but not as it was: %v", device.Name, err))
	}
	return nil
}

// IPVlanOn returns another living attachment that has an ipvlan on one of the host's links, and its mode.
// The first will do, since Linux keeps one mode for all of them.
func (a *Attachment) IPVlanOn(master string) (_ *ledger.Record, mode string) {
	tags, _ := a.Ledger.Tags()
	for _, tag := range tags {
		record, _ := a.Ledger.Load(tag)
		if record == nil || tag == a.Tag() {
			continue
		}
		if sub := record.Sublink(); sub != nil && sub.Kind == ledger.IPVlan && sub.Master == master && !sub.InContainer && a.Sees(record) && a.Death(record, "") == "" {
			return record, sub.Mode
		}
	}
	return nil, ""
}
