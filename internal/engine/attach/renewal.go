package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ErrLeaseRemoved means that a DEL or a reaper came first.
var ErrLeaseRemoved = errors.New("the lease has been removed")

// Renewals is the engine as the renewer of DHCP leases uses it.
type Renewals struct {
	*Engine
	// HostPrefix is where the caller sees the host's paths.
	HostPrefix string
}

// Enter opens the namespace of a record that has a lease.
func (r Renewals) Enter(record *ledger.Record) (*kernel.Namespace, error) {
	seen, sandbox := *record, *record.Sandbox
	seen.Sandbox, sandbox.Path = &sandbox, r.HostPrefix+sandbox.Path
	var ns *kernel.Namespace
	if record.Epoch.Host.Matches(r.Host) {
		ns, _ = r.Observer.Enter(&seen)
	} else if r.AtPath(&seen) {
		ns, _ = reclaim.Look(sandbox.Path)
	}
	if ns == nil {
		return nil, fmt.Errorf("%s does not lead the renewer to the container's namespace; in a container, it needs the host's namespaces mounted there",
			sandbox.Path)
	}
	return ns, nil
}

// ReapIfDead removes a dead container's attachment, and so ends its lease. A caller that sees other paths than the
// host's leaves that to other reapers.
func (r Renewals) ReapIfDead(tag ledger.Tag) {
	if r.HostPrefix == "" {
		r.sweep([]ledger.Tag{tag})
	}
}

// WhileLeased runs fn with the attachment locked, unless it no longer has the lease.
func (r Renewals) WhileLeased(tag ledger.Tag, lease ledger.DHCP, fn func(*ledger.Record) error) error {
	lock, err := r.Ledger.Lock(tag, ledger.Wait)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := r.Ledger.Load(tag)
	if step := record.DHCP(); step == nil || !step.Done || step.DHCP.Began != lease.Began {
		return errors.Join(err, ErrLeaseRemoved)
	}
	return fn(record)
}

// Settle records what has become of a lease, and changes the container's address and routes to match. ns is nil if the
// container cannot be entered.
func (r Renewals) Settle(tag ledger.Tag, next ledger.DHCP, ns *kernel.Namespace) error {
	return r.WhileLeased(tag, next, func(record *ledger.Record) (err error) {
		lease := record.DHCP().DHCP
		old, grant := *lease.Grant, next.Held()
		changed := grant != nil && !sameNetwork(old, *grant)
		if ns != nil && (grant == nil || changed) {
			err = r.withdraw(record, lease, ns)
		}
		if ns != nil && grant != nil && lease.Withdrawn {
			err = errors.Join(err, ns.Do(func() error {
				return link.RestoreLeased(lease.Link, grant.Address, routesFor(*lease, *grant))
			}))
			lease.Withdrawn, lease.Shelved = false, nil
		}
		regained := lease.Lost && grant != nil
		lease.Offer, lease.Grant, lease.Lost = next.Offer, next.Grant, next.Lost
		moved := changed && old.Address != grant.Address
		if moved && ns != nil {
			err = errors.Join(err, ns.Do(func() error { return moveSourceRules(record, old.Address.Addr(), grant.Address.Addr()) }))
		}
		if moved {
			err = errors.Join(err, r.readdress(record, old.Address, grant.Address))
		}
		switch err = errors.Join(err, r.Ledger.Save(record)); {
		case moved:
			r.Report(ledger.Warned, record, fmt.Sprintf("its address has changed from %s to %s; its runtime knows only the old one, so replace the container",
				old.Address, lease))
		case changed:
			r.Report(ledger.Restored, record, fmt.Sprintf("its routes have changed with the lease of %s", lease))
		case regained:
			r.Report(ledger.Restored, record, fmt.Sprintf("it has its address again: %s", lease))
		}
		return err
	})
}

// routesFor returns the routes that go with a new grant. It prefers those that the container had, since later plugins
// may have changed the server's.
func routesFor(lease ledger.DHCP, next ledger.Grant) (routes []ledger.Route) {
	old := *lease.Grant
	replaced := old.Address.Masked() != next.Address.Masked() || !sameRoutes(old, next)
	for _, route := range lease.Shelved {
		if route.Source == old.Address.Addr() {
			route.Source = next.Address.Addr()
		}
		if route.Dst == old.Address.Masked() && !route.Gateway.IsValid() {
			route.Dst = next.Address.Masked()
		} else if replaced {
			continue
		}
		routes = append(routes, route)
	}
	if replaced {
		table := tableOf(lease.Shelved)
		for _, route := range next.Routes {
			route.Table = table
			routes = append(routes, ledger.Route{Route: route})
		}
	}
	return routes
}

// tableOf returns the table to which sbr or vrf has moved an interface's routes, or nil if they are in the main one.
func tableOf(routes []ledger.Route) (table *int) {
	for _, route := range routes {
		if !route.InMainTable() {
			table = cmp.Or(table, route.Table)
		} else if route.Gateway.IsValid() {
			return nil
		}
	}
	return table
}

// moveSourceRules moves the container's source-routing rules to a new address.
func moveSourceRules(record *ledger.Record, from, to netip.Addr) (err error) {
	for _, step := range record.Steps {
		for i, rule := range cmp.Or(step.SourceRouting, new(ledger.SourceRouting)).Rules {
			if rule.From == from {
				step.SourceRouting.Rules[i].From, err = to, errors.Join(err, link.MoveSourceRule(rule, to))
			}
		}
	}
	return err
}

func sameNetwork(old, next ledger.Grant) bool {
	return old.Address == next.Address && sameRoutes(old, next)
}

// sameRoutes is true too if the old lease is the reference daemon's, whose routes are not known.
func sameRoutes(old, next ledger.Grant) bool {
	return !old.Server.IsValid() || reflect.DeepEqual(old.Routes, next.Routes)
}

// withdraw takes a lease's address off the interface, and records the routes that go with it. It leaves alone an
// interface that lacks the address, as when a virtual machine has taken that.
func (r Renewals) withdraw(record *ledger.Record, lease *ledger.DHCP, ns *kernel.Namespace) error {
	return ns.Do(func() error {
		routes, has, err := link.LeasedRoutes(lease.Link, lease.Grant.Address)
		if err != nil || !has {
			return err
		}
		lease.Withdrawn, lease.Shelved = true, routes
		// A full disk is no reason to keep an address that may be another's.
		return errors.Join(r.Ledger.Save(record), link.WithdrawLeased(lease.Link, lease.Grant.Address))
	})
}

// readdress moves the attachment's other parts to a new address, since a rule for the old one would serve its next holder.
func (r Renewals) readdress(record *ledger.Record, from, to netip.Prefix) error {
	move := func(addresses []netip.Prefix) {
		for i, address := range addresses {
			if address == from {
				addresses[i] = to
			} else if address.Addr() == from.Addr() {
				addresses[i] = kernel.SingleIP(to.Addr())
			}
		}
	}
	var ports []ledger.Mapping
	var err error
	if parts := record.Firewalls(); len(parts) > 0 {
		bare := *record
		bare.Steps = slices.DeleteFunc(slices.Clone(bare.Steps), func(step ledger.Step) bool { return step.Firewall != nil })
		if ports, err = r.Firewall.Held(record); err == nil {
			err = r.Firewall.Remove(&bare, parts)
		}
	}
	for _, step := range record.Steps {
		if step.Veth != nil {
			move(step.Veth.Addresses)
		}
		if step.Sublink != nil {
			move(step.Sublink.Addresses)
		}
		if step.Firewall == nil || err != nil {
			continue
		}
		if move(step.Firewall.Masquerade); step.Firewall.Forward != nil {
			move(step.Firewall.Forward.Addresses)
		}
		if published := step.Firewall.Ports; published != nil {
			// A port that has passed to another stays there.
			published.Mappings = slices.DeleteFunc(published.Mappings, func(m ledger.Mapping) bool {
				return !slices.ContainsFunc(ports, func(locked ledger.Mapping) bool { return locked.Claim() == m.Claim() })
			})
			for i, target := range published.Targets {
				if target.Address.Addr() == from.Addr() {
					published.Targets[i].Address = to
				}
			}
		}
	}
	if err = errors.Join(err, r.Ledger.Save(record)); err != nil {
		return err
	}
	for _, part := range record.Firewalls() {
		_, ensureErr := r.Firewall.Ensure(record, part, func(ledger.Tag) firewall.Outcome { return firewall.Keeps })
		err = errors.Join(err, ensureErr)
	}
	return err
}

// Adopt records the lease of a living container that the reference daemon served, as due to be rebound at once and
// good for length. It does nothing unless orphaned reports that the daemon has ended.
func (r Renewals) Adopt(served dhcp.Served, length time.Duration, orphaned func() bool) error {
	ns, found := reclaim.Look(r.HostPrefix + served.Netns)
	if ns == nil {
		return nil
	}
	defer ns.Close()
	way, err := link.DescribeLeased(ns, served.IfName)
	inUse := false
	if err == nil && !found.Matches(r.Host) {
		_ = ns.Do(func() (err error) { _, inUse, err = link.LeasedRoutes(way, served.Address); return err })
	}
	// A cache outlives its containers, and their paths are reused.
	if !inUse || !orphaned() {
		return nil
	}
	lock, err := r.Ledger.Lock(served.Tag(), ledger.Try)
	if err != nil {
		return unlessBusy(err)
	}
	defer lock.Release()
	record, err := r.Ledger.Load(served.Tag())
	switch {
	case err != nil, record.DHCP() != nil:
		return err
	case record == nil:
		if found.ID, err = ns.EnsureID(r.Ledger.AllocateNamespaceID); err != nil {
			return err
		}
		epoch := r.Epoch
		found.Path, epoch.Host = served.Netns, r.Host
		record = &ledger.Record{
			Key: served.Key, Pod: served.Pod, Created: time.Now().UTC(), Began: ledger.Now(), Epoch: epoch, Sandbox: &found,
		}
	case record.Sandbox == nil, !record.Sandbox.Matches(found.Identity):
		return nil
	}
	lease, now := served.Lease, ledger.Now()
	lease.Began, lease.Link, lease.Grant = now, way, &ledger.Grant{
		Address: served.Address, Renew: now, Rebind: now, Expire: now.Add(length),
	}
	record.Steps = append(record.Steps, ledger.Step{Plugin: "dhcp", Done: true, Parts: ledger.Parts{DHCP: &lease}})
	if err := r.Ledger.Save(record); err != nil {
		return err
	}
	r.Report(ledger.TookOver, record, fmt.Sprintf("took the lease of %s over from the reference DHCP daemon, which has ended",
		served.Address))
	return nil
}
