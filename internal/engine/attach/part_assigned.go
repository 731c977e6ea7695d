package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// assignedKind is addresses from Calico's pools.
func assignedKind() kind {
	return kind{
		in: func(p ledger.Parts) bool { return p.Assigned != nil },
		remove: func(r *removal, p ledger.Parts) error {
			return r.unlessForced("Calico's pools", r.releaseAssigned(r.record.Key, *p.Assigned, r.reaper.timeout))
		},
		stage:  addresses,
		remote: true,
		describe: func(d *description, p ledger.Parts) {
			d.add("lease", "cluster", "%v in Calico's pools", p.Assigned.Addresses)
		},
	}
}

// AssignFromCalico takes addresses from Calico's pools. If they are full, or a fixed address is taken, the ADD is tried
// again once the network's dead are reaped.
func (a *Attachment) AssignFromCalico(request agentapi.AssignRequest) ([]netip.Prefix, error) {
	part := new(ledger.Assigned)
	if err := a.note(ledger.Parts{Assigned: part}); err != nil {
		return nil, err
	}
	request.Key, request.Pod = a.record.Key, a.record.Pod
	refused := a.sourceConflict()
	var assigned []netip.Addr
	var err error
	a.outside(func() {
		assigned, err = agentapi.Ask[[]netip.Addr](a.Ledger.RunDir, agentapi.Assign, request, allocateTimeout)
	})
	switch {
	case err == nil:
		for _, addr := range assigned {
			part.Addresses = append(part.Addresses, kernel.SingleIP(addr))
		}
		return part.Addresses, a.note(ledger.Parts{Assigned: part})
	case agentapi.Unconnected(err):
		a.step().Assigned = nil // Nobody was asked.
	case cni.CodeOf(err) == cni.NoAddress:
		err = refused(cni.TryAgainLater.Errorf("%w", err))
	}
	return nil, err
}

func (e *Engine) releaseAssigned(key ledger.Key, part ledger.Assigned, timeout time.Duration) (err error) {
	request := agentapi.ReleaseRequest{Key: key, Assigned: part}
	e.outside(func() {
		err = agentapi.Cluster{RunDir: e.Ledger.RunDir}.Tell(agentapi.Release, request, cmp.Or(timeout, returnTimeout))
	})
	if err != nil {
		return fmt.Errorf("return its addresses to Calico's pools: %s; %w", err.Error(), errOffHost)
	}
	return nil
}

// removeOmittedAssignments removes the containers that a GC's list omits, and that have addresses in Calico's pools and
// no record. Calico's own plugin has made most of those.
func (e *Engine) removeOmittedAssignments(network string, keep *KeepList) error {
	all, err := agentapi.Ask[[]agentapi.Assignment](e.Ledger.RunDir, agentapi.ListAssignments, network, agentapi.Timeout)
	if err != nil {
		e.Report(ledger.Warned, nil, "could not ask for the addresses in Calico's pools: "+err.Error())
		return nil
	}
	e.Refresh()
	for _, one := range all {
		id := one.Key.ContainerID
		if !one.Since.Before(keep.AsOf) || slices.Contains(keep.Containers, id) ||
			slices.ContainsFunc(keep.Owners, func(owner ipam.Owner) bool { return owner.ContainerID == id }) ||
			slices.ContainsFunc(e.Records(), func(record *ledger.Record) bool { return record.ContainerID == id }) {
			continue
		}
		failure := link.DeleteCalicoVeth(one.Address, one.Key, one.Pod)
		if failure == nil && link.ContainerAt(one.Address) == nil {
			if failure = e.releaseAssigned(one.Key, ledger.Assigned{}, 0); failure == nil {
				e.Report(ledger.Reaped, &ledger.Record{Key: one.Key, Pod: one.Pod}, fmt.Sprintf("freed %s: %s", one.Address, unlisted))
			}
		}
		err = errors.Join(err, failure)
	}
	return err
}
