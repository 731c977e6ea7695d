package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/dhcp"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// dhcpKind is an address from a DHCP server.
func dhcpKind() kind {
	return kind{
		in:       func(p ledger.Parts) bool { return p.DHCP != nil },
		remove:   func(r *removal, p ledger.Parts) error { r.releaseDHCP(*p.DHCP); return nil },
		stage:    dependents,
		check:    func(_ *hostSnapshot, _ *ledger.Record, p ledger.Parts) error { return p.DHCP.Check() },
		describe: func(d *description, p ledger.Parts) { d.add("lease", "", "%s", p.DHCP) },
	}
}

// LeaseByDHCP gets an address for the container's interface. The renewer makes each
// exchange from the record, so an offer is recorded before it is taken up.
func (a *Attachment) LeaseByDHCP(lease ledger.DHCP, daemonSocket string) (*ledger.Grant, error) {
	if a.Arriving == nil {
		return nil, cni.InvalidNetns.Errorf("CNI_NETNS: dhcp needs the container's network namespace")
	}
	renewer, err := agentapi.FindRenewer(daemonSocket, a.Ledger.RunDir)
	if err != nil {
		return nil, err
	} else if lease.Link, err = link.DescribeLeased(a.Namespace, a.record.IfName); err != nil {
		return nil, err
	} else if err := a.Namespace.Do(func() error { return link.BringUpLeased(lease.Link) }); err != nil {
		return nil, err
	}
	progress := agentapi.Progress{Lease: lease}
	progress.Lease.Began = ledger.Now()
	for attempt := (agentapi.Attempt{Key: a.record.Key}); ; {
		if err := a.note(ledger.Parts{DHCP: new(progress.Lease)}); err != nil {
			return nil, err
		}
		switch {
		case progress.Lease.Grant != nil:
			return progress.Lease.Grant, nil
		case progress.GiveUp:
			return nil, cni.TryAgainLater.Errorf("%s got no address in %v: %s; see that a DHCP server on that network runs and has addresses left",
				a.record.IfName, -progress.Lease.Began.Until().Round(time.Second), progress.Trouble)
		case progress.Trouble != "":
			// A server whose range is full of the dead says nothing.
			a.outside(func() {
				if attempt.Failures++; !a.reapHolders(a.sameNetwork(), endTime) {
					time.Sleep(progress.Pause)
				}
			})
		}
		if a.outside(func() { progress, err = renewer.Advance(attempt) }); err != nil {
			return nil, fmt.Errorf("get a DHCP lease through %s: %w", renewer, err)
		}
	}
}

// releaseDHCP tells the server that a lease has ended. It cannot fail a removal, since a lease that nobody renews ends
// by itself.
func (l *locked) releaseDHCP(lease ledger.DHCP) {
	grant := cmp.Or(lease.Held(), lease.Offer)
	if grant == nil {
		return
	}
	ns, _ := l.Enter(l.record)
	if ns != nil {
		defer ns.Close()
	}
	var err error
	// After a reap, no third party's DEL follows to delete the interface, so that would keep the address.
	if ns != nil && l.reason != "" {
		_ = ns.Do(func() error { return link.WithdrawLeased(lease.Link, grant.Address) })
	}
	if grant.Release == nil {
		err = errors.New("its server is not known")
	} else if !l.passedOn(*grant) {
		err = dhcp.Release(ns, lease.Link, *grant)
	}
	if err != nil {
		l.Report(ledger.Warned, l.record, fmt.Sprintf("could not release %s, which its DHCP server keeps until the lease expires: %v",
			grant.Address, err))
	}
}

// passedOn reports whether the server has since given the address to another attachment. If the two share a client
// identifier or a MAC address, a release would end the other attachment's lease.
func (l *locked) passedOn(grant ledger.Grant) bool {
	entries, _ := l.Ledger.All()
	return slices.ContainsFunc(entries, func(entry ledger.Entry) bool {
		step := entry.Record.DHCP()
		if step == nil || entry.Tag == l.record.Tag() {
			return false
		}
		other := cmp.Or(step.DHCP.Held(), step.DHCP.Offer)
		return other != nil && other.Address == grant.Address && other.Server == grant.Server && l.Death(entry.Record, "") == ""
	})
}
