package attach

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A third-party IPAM may wait for a DHCP server or an API server.
const delegateAddTimeout, delegateTimeout = 4 * time.Minute, 45 * time.Second

// held is a locked attachment.
type held struct {
	*Engine
	lock   *ledger.Lock
	record *ledger.Record
	// shares says that the host's lock was taken for this attachment.
	shares bool
	// reaper and reason are set unless the runtime has asked for the removal.
	reaper reaper
	reason string
}

func everything(ledger.Step) bool      { return true }
func unfinished(step ledger.Step) bool { return !step.Done }

// remove is the one teardown path. It takes the doomed steps out of the kernel,
// and then out of the record. What it cannot remove stays, unfinished, for the next try.
func (h *held) remove(doomed func(ledger.Step) bool) error {
	var steps []ledger.Step
	for _, step := range slices.Backward(h.record.Steps) {
		if doomed(step) {
			steps = append(steps, step)
		}
	}
	if len(steps) == 0 && len(h.record.Steps) > 0 {
		return nil
	}
	err := errors.Join(h.removeDependents(steps), h.removeFromHost(steps, doomed))
	// An address is not given out again while a link or a rule may still have it.
	if err == nil {
		h.placePorts(&ledger.Record{Key: h.record.Key, Steps: steps}, false)
		err = h.releaseAddresses(steps)
	}
	if err != nil {
		for i, step := range h.record.Steps {
			if doomed(step) {
				h.record.Steps[i].Done, h.record.Steps[i].Failed = false, time.Now().UTC()
			}
		}
		_ = h.Ledger.Save(h.record)
		return err
	}
	if h.record.Steps = slices.DeleteFunc(h.record.Steps, doomed); len(h.record.Steps) == 0 {
		return h.Ledger.Delete(h.record.Tag())
	}
	// On a full disk the record keeps steps that are gone, and removing them again is harmless.
	_ = h.Ledger.Save(h.record)
	return nil
}

// removeDependents comes first: other networks, and third parties and DHCP, which need the interface.
func (h *held) removeDependents(steps []ledger.Step) (err error) {
	for _, step := range steps {
		if step.Group != nil {
			err = errors.Join(err, h.removeFamily(*step.Group))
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

// unlessUninstalled gives up on a chained plugin whose program is gone. Waiting for it would hold the
// addresses for good, and a DEL after they were freed could remove the rules of their next holder.
func (h *held) unlessUninstalled(plugin ledger.Delegate, err error) error {
	if !errors.Is(err, delegate.ErrNotFound) {
		return err
	}
	h.Report(ledger.Warned, h.record, fmt.Sprintf("skipped the DEL of %s, which is not in %s; what it made outside the container may remain", plugin.Type, plugin.Path))
	return nil
}

// removeFromHost tries every part, whatever becomes of the others.
func (h *held) removeFromHost(steps []ledger.Step, doomed func(ledger.Step) bool) error {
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
	remaining.Steps = slices.DeleteFunc(slices.Clone(remaining.Steps), doomed)
	if parts := (&ledger.Record{Steps: steps}).Firewalls(); len(parts) > 0 {
		errs = append(errs, h.Firewall.Remove(&remaining, parts))
	}
	// A link takes its qdiscs and settings with it, so it goes before them.
	if err := <-unlinked; err != nil {
		errs = append(errs, err)
	} else {
		errs = append(errs, h.reguard(&remaining))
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

func (h *held) removeSublink(sub ledger.Sublink) error {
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

func (h *held) restoreContainer(parts ledger.Parts) (err error) {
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

func (h *held) releaseAddresses(steps []ledger.Step) error {
	var errs []error
	for _, step := range steps {
		if step.Delegate != nil && !step.Delegate.Chained {
			errs = append(errs, h.delDelegate(*step.Delegate))
		}
		if step.Pooled != nil {
			errs = append(errs, h.unlessForced("the cluster's pools", h.returnPooled(h.record.Key, *step.Pooled, h.reaper.timeout)))
		}
		if step.Leases != nil {
			errs = append(errs, h.releaseLeases(step.Parts))
		}
	}
	return errors.Join(errs...)
}

func (h *held) delDelegate(plugin ledger.Delegate) error {
	_, err := h.call(plugin, "DEL", cmp.Or(h.reaper.timeout, delegateTimeout))
	if err = h.unlessForced(plugin.Type, err); err != nil {
		return fmt.Errorf("%w; to give up on that plugin, run: cleat gc --force %s", err, h.record.ContainerID)
	}
	return nil
}

func (h *held) unlessForced(holder string, err error) error {
	if err != nil && h.reaper.forced {
		h.Report(ledger.Warned, h.record, fmt.Sprintf("%s may still hold its addresses: %v", holder, err))
		return nil
	}
	return err
}

// call runs a third-party plugin, which may change the record through Cleat's host-local.
func (h *held) call(plugin ledger.Delegate, verb string, timeout time.Duration) (out []byte, err error) {
	call := delegate.Call{Delegate: plugin, Verb: verb, Key: h.record.Key, Timeout: timeout}
	if current := os.Getenv("CNI_PATH"); current != "" && current != call.Path {
		call.Path += string(os.PathListSeparator) + current // The plugins may have moved.
	}
	if ns, certain := h.Enter(h.record); ns != nil {
		if ns.Close(); certain || verb != "DEL" {
			call.Netns = h.record.Sandbox.Path
		}
	}
	var lockErr error
	if h.outside(func() { lockErr = h.lock.Yield(func() { out, err = call.Run() }) }); lockErr != nil {
		return nil, lockErr
	}
	reloaded, loadErr := h.Ledger.Load(h.record.Tag())
	if reloaded != nil {
		*h.record = *reloaded
	}
	return out, errors.Join(err, loadErr)
}

// removeImported is remove for what no record names, in the same order: links and rules, and then addresses.
func (e *Engine) removeImported(all ...*reclaim.Attachment) (err error) {
	holdings := map[ledger.Tag]*firewall.Tagged{}
	var leftovers []migrate.Leftover
	for _, a := range all {
		leftovers = append(leftovers, a.Leftovers...)
		for _, tagged := range a.Links {
			err = errors.Join(err, link.Delete(tagged.HostLink))
		}
		if a.Tagged != nil && a.Tag != "" {
			holdings[a.Tag] = a.Tagged
		}
	}
	if len(holdings) > 0 {
		err = errors.Join(err, link.UnsteerTags(slices.Collect(maps.Keys(holdings))), e.removeStaleGuards())
		if e.Ledger.UsedFirewall() || slices.ContainsFunc(all, hasRules) {
			err = errors.Join(err, e.Firewall.Purge(holdings))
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
