package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/delegate"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Hints is what a call says besides its key. It matters only for a container
// that the reference plugins added, or whose record was torn.
type Hints struct {
	Source
	Netns string
	// Prev is the result of its ADD, if the runtime sent that.
	Prev cni.Result
}

func (h Hints) addresses(ifName string) (all []netip.Addr) {
	for _, address := range h.Prev.Addresses(ifName) {
		all = append(all, address.Addr())
	}
	return all
}

// leftBy has what each reference plugin leaves, apart from the one that made the link.
var leftBy = map[string][]adopt.Kind{
	"portmap": {adopt.Ports}, "bandwidth": {adopt.IFB}, "firewall": {adopt.Forwarding}, "tuning": {adopt.Backup},
}

// incumbentsKnow reports whether the reference plugins may have left more than a lease under this name.
func (e *Engine) incumbentsKnow(key ledger.Key) bool {
	found, err := adopt.Find(e.Firewall, adopt.Query{Kinds: adopt.Kinds, Key: &key})
	return len(found) > 0 || err != nil
}

// unrecordedLeases returns the addresses that the reference plugins may have used for an attachment
// whose DEL has just dealt with record. Those in the record count only if Cleat did no more than lease them.
func unrecordedLeases(record *ledger.Record, recorded bool, store ledger.Store) (leased []netip.Addr, err error) {
	if store.Dir == "" {
		return nil, nil
	}
	leased, err = ipam.Find(store.Dir, ipam.OwnerOf(record.Key))
	leased = slices.DeleteFunc(leased, record.Has)
	if own := record.Leases(); own != nil && !recorded {
		for _, address := range own.Addresses {
			leased = append(leased, address.Addr())
		}
	}
	return leased, err
}

// delUnrecorded is DEL for what no record speaks for. leased are the addresses
// whose files name the attachment: unlike those of a late DEL's prevResult, they cannot have passed on.
func (e *Engine) delUnrecorded(key ledger.Key, role Role, hints Hints, leased []netip.Addr) (removed []adopt.Kind, err error) {
	kinds := leftBy[e.plugin]
	if role == Link {
		kinds, err = adopt.Kinds, e.deleteForeignLink(key, hints, leased)
	}
	addresses := leased
	if len(leased) == 0 && slices.Contains(kinds, adopt.Forwarding) {
		addresses = e.notPassedOn(key, hints)
	}
	leftovers, findErr := adopt.Find(e.Firewall, adopt.Query{Kinds: kinds, Key: &key, Addresses: addresses})
	for _, leftover := range leftovers {
		removed, err = append(removed, leftover.Kind), errors.Join(err, adopt.Remove(e.Firewall, leftover))
	}
	if err = errors.Join(err, findErr); err != nil {
		return nil, err
	}
	return slices.Compact(removed), e.releaseUnrecorded(key, hints.Source, leased)
}

// notPassedOn returns those addresses of prevResult that no other container has now.
func (e *Engine) notPassedOn(key ledger.Key, hints Hints) []netip.Addr {
	addresses := hints.addresses(key.IfName)
	if len(addresses) == 0 {
		return nil
	}
	if found, _ := adopt.Find(e.Firewall, adopt.Query{Kinds: []adopt.Kind{adopt.Forwarding}, Key: &key, Addresses: addresses}); len(found) == 0 {
		return nil
	}
	census, err := e.census()
	if err != nil {
		return nil
	}
	return slices.DeleteFunc(addresses, func(addr netip.Addr) bool {
		holder, held := census.Holder(addr)
		return held && !slices.ContainsFunc(hints.Prev.Interfaces, func(own cni.Interface) bool { return own.Name == holder })
	})
}

func (e *Engine) deleteForeignLink(key ledger.Key, hints Hints, leased []netip.Addr) error {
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
	if !slices.ContainsFunc(leases, func(lease ipam.Lease) bool { return lease.TornFrom(ipam.OwnerOf(key)) }) {
		return err
	}
	ids, err := kernel.NamespaceIDs()
	for _, id := range ids {
		err = errors.Join(err, link.DeleteSublink(ledger.Sublink{Mark: link.NewSublink(key.Tag())}, nil, id))
	}
	return err
}

func (e *Engine) releaseUnrecorded(key ledger.Key, source Source, leased []netip.Addr) error {
	if source.Pooled != nil {
		// Most such DELs are repeats. What Whereabouts itself gave a pod that is gone, the agent frees.
		if err := e.returnPooled(key, *source.Pooled, time.Second); err != nil {
			e.Report(ledger.Warned, &ledger.Record{Key: key}, "could not ask the cluster whether it has addresses there")
		}
		return nil
	} else if source.Delegate == nil {
		return release(source.Store, ipam.OwnerOf(key), leased)
	}
	// Most such DELs are repeats, or follow an ADD that it refused. They must not fail for ever.
	err := source.Forward("DEL", key, "")
	if _, refused := errors.AsType[*delegate.RefusedError](err); errors.Is(err, delegate.ErrNotFound) || refused && cni.CodeOf(err) != cni.TryAgainLater {
		return nil
	}
	return err
}

// Adopted reports whether the reference plugin of the caller's name serves the attachment.
func (e *Engine) Adopted(key ledger.Key, hints Hints) bool {
	found, _ := adopt.Find(e.Firewall, adopt.Query{Kinds: leftBy[e.plugin], Key: &key, Addresses: hints.addresses(key.IfName)})
	return len(found) > 0
}

// unmapIncumbent removes the reference portmap's rules that lead to an address whose
// unrecorded lease is about to be freed. They would expose its next holder.
func (e *Engine) unmapIncumbent(key ledger.Key, addr netip.Addr) error {
	leftovers, err := adopt.Find(e.Firewall, adopt.Query{Kinds: []adopt.Kind{adopt.Ports}, Key: &key})
	if err != nil {
		e.Report(ledger.Warned, &ledger.Record{Key: key}, "could not look for the reference plugins' host ports: "+err.Error())
	}
	look := sync.OnceValues(func() (*witness, error) { return e.witness(nil) })
	for _, leftover := range leftovers {
		if !slices.Contains(leftover.Addresses, addr) {
			continue
		}
		w, err := look()
		if err != nil {
			return err
		}
		if state, _ := w.judge(leftover); state == Alive {
			continue // They serve a later life of that ID too.
		}
		if err := adopt.Remove(e.Firewall, leftover); err != nil {
			return fmt.Errorf("remove the reference portmap plugin's rules for %s: %w", addr, err)
		}
		e.Report(ledger.Reaped, &ledger.Record{Key: key}, fmt.Sprintf("removed the reference plugins' host ports that led to %s", addr))
	}
	return nil
}

// clearIncumbents deals with the reference portmap's rules for the wanted ports,
// which would take the traffic. They are settled as a recorded holder's would be.
func (a *Attachment) clearIncumbents(ports *ledger.Ports, linked func() error) error {
	leftovers, err := adopt.Find(a.Firewall, adopt.Query{Kinds: []adopt.Kind{adopt.Ports}})
	if err != nil {
		a.Warn("could not look for the reference plugins' host ports: %v", err)
	}
	look := sync.OnceValues(func() (*witness, error) { return a.witness(nil) })
	for _, leftover := range leftovers {
		contested, found := ports.Clash(leftover.Ports)
		var reason string
		switch {
		case !found:
			continue
		case linked() != nil:
			return linked()
		case leftover.BelongsTo(a.record.Key, nil):
			reason = "it is this container"
		case leftover.ContainerID == a.record.ContainerID:
			continue // It is this container on another network, and was first.
		case adopt.Pod(leftover.ContainerID).Same(a.record.Pod):
			reason = "it is an earlier sandbox of the same pod"
		default:
			w, err := look()
			if err != nil {
				return err
			}
			state, evidence := w.judge(leftover)
			if reason = "it is dead: " + evidence; state != Dead || a.holdsBack(nil, reason) {
				return cni.PortTaken.Errorf("host port %s is held by container %s of the reference portmap plugin (%s); stop it, "+
					"or if it is gone run: cleat gc --force %[2]s", contested, leftover.ContainerID, evidence)
			}
		}
		if err := adopt.Remove(a.Firewall, leftover); err != nil {
			return fmt.Errorf("take host port %s from the reference portmap plugin: %w", contested, err)
		}
		a.Report(ledger.TookOver, a.record, fmt.Sprintf("took %s from container %s of the reference portmap plugin, since %s", contested, leftover.ContainerID, reason))
	}
	return nil
}
