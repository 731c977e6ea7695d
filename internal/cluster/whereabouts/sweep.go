package whereabouts

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// pausePerNode spaces a node's readings of all pools, so that the whole cluster lists them about ten times a second at the most.
const pausePerNode = 100 * time.Millisecond

// scanPools reads all pools if that is due, and adopts what they say is this node's. That finds the addresses
// with no record: those from Whereabouts, those of a ledger that was lost, and those that a rollback has brought back.
func (p *Pools) scanPools(ctx context.Context, nodes int) ([]*pool, error) {
	now := p.claims.absences.now()
	if now.Before(p.own.nextSweep) {
		return nil, nil
	}
	all, _, err := p.loadAll(ctx) // Reclaim reports the malformed.
	if err != nil {
		return nil, err
	}
	p.own.nextSweep = now.Add(max(p.claims.absences.period, pausePerNode*time.Duration(nodes)))
	if len(all) > 0 {
		p.own.announce()
	}
	for _, found := range all {
		for offset, a := range found.Spec.Allocations {
			node, one := found.nodeOf(offset), p.ownAddressAt(found, offset)
			ours := node == p.own.Name || node == "" && p.own.HasPod(a.pod())
			if ours && a.ID != parked && one.Address.IsValid() && !p.own.contradicts(one) {
				p.own.adopt(one)
			}
		}
	}
	return all, nil
}

func (p *Pools) ownAddressAt(in *pool, offset string) ownAddress {
	one := ownAddress{Namespace: p.namespace, Network: in.network(), Address: in.prefixAt(offset),
		Allocation: in.Spec.Allocations[offset], Foreign: in.nodeOf(offset) == ""}
	if h, known := in.holderOf(offset); known {
		one.Set = h.set
	}
	return one
}

// contradicts reports whether another sandbox here is known to have that address.
func (h *ownAddresses) contradicts(one ownAddress) bool {
	return !one.Allocation.isPlaceholder() && !h.has(one) &&
		slices.ContainsFunc(h.list(),
			func(other ownAddress) bool { return other.sameAddress(one) && !other.Allocation.isPlaceholder() })
}

// hostView is what the ledger and the kernel say of the node's sandboxes.
type hostView struct {
	records records
	// scan looks at the kernel when it is first called.
	scan func() (inUse func(netip.Addr) bool)
}

// shows reports whether an address has a record, or is in use in some network namespace.
func (v hostView) shows(one ownAddress) bool {
	return v.records.confirm(one) || v.scan()(one.Address.Addr())
}

// dropEnded stops claiming the addresses that have no record and whose sandbox is gone.
func (p *Pools) dropEnded(ctx context.Context, all []ownAddress, host hostView) (dropped bool, err error) {
	recorded := slices.DeleteFunc(slices.Clone(all), func(one ownAddress) bool { return !host.records.confirm(one) })
	for _, one := range all {
		if !host.records.confirm(one) {
			ended, podErr := p.ended(ctx, one, recorded, host)
			if err = cmp.Or(err, podErr); ended {
				dropped = p.own.drop(one.same) || dropped
			}
		}
	}
	return dropped, err
}

// ended reports whether an address's sandbox is gone. Both the API and the kernel must say so. A sandbox can outlive its
// pod's object, and a virtual machine or a driver in user space hides an address.
func (p *Pools) ended(ctx context.Context, one ownAddress, recorded []ownAddress, host hostView) (bool, error) {
	if slices.ContainsFunc(recorded, one.sameAddress) {
		return true, nil // The address stays claimed.
	}
	replaced := slices.ContainsFunc(recorded, func(other ownAddress) bool {
		return other.Allocation.PodRef == one.Allocation.PodRef && other.Allocation.IfName == one.Allocation.IfName
	})
	if pod := one.Allocation.pod(); pod.Name != "" && !replaced {
		if p.own.HasPod(pod) {
			return false, nil
		} else if found, err := p.pods.Fetch(ctx, pod); !apierrors.IsNotFound(err) &&
			(err != nil || found.Spec.NodeName == p.own.Name) {
			return false, err
		}
	}
	return !host.shows(one), nil
}

// sweep frees what the pools list for this node and it does not claim. No other node can tell that from a claim that was rolled back.
func (p *Pools) sweep(ctx context.Context, all []*pool) error {
	for _, found := range all {
		for offset, a := range found.Spec.Allocations {
			if found.nodeOf(offset) == p.own.Name && a.ID != parked {
				if err := p.sweepOne(ctx, found, offset); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (p *Pools) sweepOne(ctx context.Context, found *pool, offset string) error {
	one := p.ownAddressAt(found, offset)
	// A call to Allocate that is under way has written the pool before it has noted the address here.
	leave, err := p.enter(ctx, one.Allocation.ID)
	if err != nil {
		return err
	}
	defer leave()
	if slices.ContainsFunc(p.own.list(), one.sameAddress) {
		return nil
	}
	return p.takeBack(ctx, found, offset, "it is listed for this node, where no sandbox has it")
}
