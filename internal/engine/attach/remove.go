package attach

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

func everything(ledger.Step) bool { return true }

func unfinished(step ledger.Step) bool { return !step.Done }

// remove is the one teardown path. It takes the doomed steps out of the kernel,
// and then out of the record. What it cannot remove stays, unfinished, for the next try.
func (h *locked) remove(selected func(ledger.Step) bool) error {
	var steps []ledger.Step
	for _, step := range slices.Backward(h.record.Steps) {
		if selected(step) {
			steps = append(steps, step)
		}
	}
	if len(steps) == 0 && len(h.record.Steps) > 0 {
		return nil
	}
	err := errors.Join(h.removeDependents(steps), h.removeFromHost(steps, selected))
	// An address is not given out again while a link or a rule may still have it.
	if err == nil {
		h.placePorts(&ledger.Record{Key: h.record.Key, Steps: steps}, false)
		err = h.releaseAddresses(steps)
	}
	if err != nil {
		for i, step := range h.record.Steps {
			if selected(step) {
				h.record.Steps[i].Done, h.record.Steps[i].Failed = false, time.Now().UTC()
			}
		}
		_ = h.Ledger.Save(h.record)
		return err
	}
	if h.record.Steps = slices.DeleteFunc(h.record.Steps, selected); len(h.record.Steps) == 0 {
		return h.Ledger.Delete(h.record.Tag())
	}
	// On a full disk the record keeps steps that are gone, and removing them again is harmless.
	_ = h.Ledger.Save(h.record)
	return nil
}

// removeDependents comes first: other networks, and third parties and DHCP, which need the interface.
func (h *locked) removeDependents(steps []ledger.Step) (err error) {
	for _, step := range steps {
		if step.Group != nil {
			err = errors.Join(err, h.removeGroup(*step.Group))
		}
		if step.Delegate != nil && step.Delegate.Chained {
			err = errors.Join(err, h.unlessUninstalled(*step.Delegate, h.delDelegate(*step.Delegate)))
		}
		if step.DHCP != nil {
			h.releaseDHCP(*step.DHCP)
		}
	}
	return err
}

// removeFromHost tries every part, whatever becomes of the others.
func (h *locked) removeFromHost(steps []ledger.Step, selected func(ledger.Step) bool) error {
	// Deleting a link and deleting rules each wait for the kernel, and can do so together.
	unlinked := make(chan error)
	go func() {
		var err error
		for _, step := range steps {
			if step.Veth != nil {
				err = errors.Join(err, link.Unsteer(*step.Veth, h.record.Tag()), link.DeleteVeth(*step.Veth))
			}
		}
		unlinked <- err
	}()
	var errs []error
	remaining := *h.record
	remaining.Steps = slices.DeleteFunc(slices.Clone(remaining.Steps), selected)
	if parts := (&ledger.Record{Steps: steps}).Firewalls(); len(parts) > 0 {
		errs = append(errs, h.Firewall.Remove(&remaining, parts))
	}
	// A link takes its qdiscs and settings with it, so it goes before them.
	if err := <-unlinked; err != nil {
		errs = append(errs, err)
	} else {
		errs = append(errs, h.updateSpoofCheck(&remaining))
	}
	for _, step := range steps {
		if step.Sublink != nil {
			errs = append(errs, h.removeSublink(*step.Sublink))
		}
		if step.Retraction != nil {
			h.retract(*step.Retraction)
		}
		if step.File != nil {
			errs = append(errs, removeFile(*step.File))
		}
		if step.Limit != nil {
			errs = append(errs, shape.Remove(*step.Limit))
		}
		if step.IsolatedPort != nil {
			errs = append(errs, link.Isolate(*step.IsolatedPort, false))
		}
		if step.Tuning != nil || step.Loopback || step.SourceRouting != nil || step.VRF != nil {
			errs = append(errs, h.restoreContainer(step.Parts))
		}
	}
	return errors.Join(errs...)
}

func (h *locked) restoreContainer(parts ledger.Parts) (err error) {
	ns, certain := h.Enter(h.record)
	if ns == nil {
		return nil
	}
	defer ns.Close()
	if parts.Tuning != nil {
		err = link.Untune(ns, *parts.Tuning)
	}
	if parts.SourceRouting != nil && certain {
		err = errors.Join(err, link.StopRoutingBySource(ns, *parts.SourceRouting))
	}
	if parts.VRF != nil && certain {
		err = errors.Join(err, link.LeaveVRF(ns, *parts.VRF))
	}
	// Only a DEL lowers it. A container that is uninstalled from may live on, on another maker's network.
	if parts.Loopback && certain && h.reason == "" {
		err = errors.Join(err, link.SetLoopback(ns, false))
	}
	return err
}

func (h *locked) releaseAddresses(steps []ledger.Step) error {
	var errs []error
	for _, step := range steps {
		if step.Delegate != nil && !step.Delegate.Chained {
			errs = append(errs, h.delDelegate(*step.Delegate))
		}
		if step.Pooled != nil {
			errs = append(errs, h.unlessForced("the cluster's pools", h.returnPooled(h.record.Key, *step.Pooled, h.reapOptions.timeout)))
		}
		if step.Leases != nil {
			errs = append(errs, h.releaseLeases(step.Parts))
		}
	}
	return errors.Join(errs...)
}

// removeImported is remove for what no record names, in the same order: links and rules, and then addresses.
func (e *Engine) removeImported(all ...*reclaim.Attachment) (err error) {
	tagged := map[ledger.Tag]*firewall.Tagged{}
	var leftovers []migrate.Leftover
	for _, a := range all {
		leftovers = append(leftovers, a.Leftovers...)
		for _, tagged := range a.Links {
			err = errors.Join(err, link.Delete(tagged.HostLink))
		}
		if a.Tagged != nil && a.Tag != "" {
			tagged[a.Tag] = a.Tagged
		}
	}
	if len(tagged) > 0 {
		err = errors.Join(err, link.UnsteerTags(slices.Collect(maps.Keys(tagged))), e.removeStaleSpoofChecks())
		if e.Ledger.UsedFirewall() || slices.ContainsFunc(all, hasRules) {
			err = errors.Join(err, e.Firewall.Purge(tagged))
		}
	}
	err = errors.Join(err, migrate.Remove(e.Firewall, leftovers))
	if e.Firewall.FlushFlows(); err != nil {
		return err
	}
	for _, a := range all {
		for _, lease := range a.Leases {
			err = errors.Join(err, e.stores().Evict(lease))
		}
		if a.Tagged != nil && a.Tag != "" {
			err = errors.Join(err, e.Ledger.Delete(a.Tag))
		}
	}
	return err
}

func hasRules(a *reclaim.Attachment) bool { return a.Tagged != nil && len(a.Tagged.Ruled) > 0 }

// removeByTag removes an attachment whose record is corrupt or lost. Its leases do not bear its tag, and stay.
func (e *Engine) removeByTag(tag ledger.Tag) error {
	found, err := e.ImportTag(e.Firewall, tag)
	if err != nil || !found.Unrecorded() {
		return cmp.Or(err, e.Ledger.Delete(tag)) // A killed ADD may have left a draft.
	}
	return e.removeImported(found)
}

func (h *locked) unlessForced(holder string, err error) error {
	if err != nil && h.reapOptions.forced {
		h.Report(ledger.Warned, h.record, fmt.Sprintf("%s may still hold its addresses: %v", holder, err))
		return nil
	}
	return err
}

// errOffHost marks a removal that failed only for something off the host.
var errOffHost = errors.New("the record is kept, and the reaper will try again")

// deferred reports whether nothing failed but what a later try can do just as well. DEL then succeeds.
func deferred(err error) bool {
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // Each branch counts.
		for _, one := range joined.Unwrap() {
			if !deferred(one) {
				return false
			}
		}
		return true
	}
	if inner := errors.Unwrap(err); inner != nil {
		return deferred(inner)
	}
	return errors.Is(err, errOffHost) || errors.Is(err, delegate.ErrNotFound) || errors.Is(err, unix.EROFS)
}
