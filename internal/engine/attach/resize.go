package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ResizePods changes the MTU of the running pods in the node's subnets. busy says that it has left some out,
// because they had a call in flight.
func (e *Engine) ResizePods(subnets []netip.Prefix, resize link.Resize) (busy bool, _ error) {
	records, err := e.repairable()
	for _, record := range records {
		if !followsPodNetwork(record, subnets, resize) {
			continue
		} else if failure := e.resizePod(record.Tag(), subnets, resize); errors.Is(failure, filelock.ErrBusy) {
			busy = true
		} else if failure != nil && !isGone(record.Veth().Host) {
			err = errors.Join(err, fmt.Errorf("change the MTU of %s: %w", record, failure))
		}
	}
	return busy, errors.Join(err, resize.ForeignVeths(subnets))
}

// followsPodNetwork is false for a pod whose network has chosen its MTU, and for one whose rate limit would pass no larger frame.
func followsPodNetwork(record *ledger.Record, subnets []netip.Prefix, resize link.Resize) bool {
	veth := record.Veth()
	if veth == nil || veth.Down || veth.Separate || !resize.Covers(veth.MTU) ||
		!slices.ContainsFunc(veth.Addresses, func(own netip.Prefix) bool { return kernel.Covers(subnets, kernel.SingleIP(own.Addr())) }) {
		return false
	}
	return !slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
		return step.Tuning != nil && step.Tuning.Wanted.MTU != 0 ||
			step.Limit != nil && resize.Link > veth.MTU && !shape.Passes(*step.Limit, resize.Link)
	})
}

// resizePod saves the record last. Otherwise a repair could find the link behind its record, and report a fault. A change that
// is cut short needs no record, since both MTUs are known, and so the next call finishes it.
func (e *Engine) resizePod(tag ledger.Tag, subnets []netip.Prefix, resize link.Resize) error {
	lock, err := e.Ledger.Lock(tag, ledger.Try)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := e.Ledger.Load(tag)
	if record == nil || !followsPodNetwork(record, subnets, resize) {
		return err
	}
	ns, _ := e.Enter(record)
	if ns == nil {
		return nil
	}
	defer ns.Close()
	if follows, err := resize.Follows(ns, record.IfName); !follows {
		return err
	}
	veth := record.Veth()
	if err := resize.Veth(*veth, ns, record.IfName); err != nil || veth.MTU == resize.Link {
		return err
	}
	veth.MTU = resize.Link
	return e.Ledger.Save(record)
}
