package dhcplease

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/cleatnet/cleat/internal/agent/dhcplease/client"
	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// keep renews one attachment's lease for as long as the record has it.
func (r *renewer) keep(ctx context.Context, tag ledger.Tag, wakeup <-chan struct{}) {
	renew := func(engine attach.Renewals) error { return r.renew(ctx, engine, tag) }
	for failures := 0; ctx.Err() == nil; {
		record, _ := r.ledger.Load(tag)
		step := record.DHCP()
		if step == nil {
			return
		}
		pause := min(untilDue(*step.DHCP), rescan)
		if !step.Done {
			pause = time.Second
		} else if pause > 0 {
			failures = 0
		} else if err := r.withEngine(renew); errors.Is(err, filelock.ErrBusy) {
			pause = time.Second
		} else if err != nil {
			failures++
			pause = beforeDeadline(r.Pause(failures), *step.DHCP)
		} else {
			pause = time.Second / 10 // This limits the rate, since a server may give a lease of any length.
		}
		select {
		case <-ctx.Done():
		case <-wakeup:
		case <-time.After(pause):
		}
	}
}

func untilDue(lease ledger.DHCP) time.Duration {
	if held := lease.Held(); held != nil {
		return held.Renew.Until()
	}
	return 0
}

// beforeDeadline cuts a pause short that would pass the time to rebind, or the lease's end.
func beforeDeadline(pause time.Duration, lease ledger.DHCP) time.Duration {
	if held := lease.Held(); held != nil {
		for _, deadline := range []ledger.Uptime{held.Rebind, held.Expire} {
			if left := deadline.Until(); left > 0 {
				return min(pause, left)
			}
		}
	}
	return pause
}

// renew makes one exchange for a lease that is due. It locks the attachment only while it sends,
// so that a DEL neither waits for a server nor has its release undone.
func (r *renewer) renew(ctx context.Context, engine attach.Renewals, tag ledger.Tag) error {
	lock, err := r.ledger.LockRenewal(tag)
	if err != nil {
		return err
	}
	defer lock.Release()
	record, err := r.ledger.Load(tag)
	if step := record.DHCP(); step == nil || !step.Done || untilDue(*step.DHCP) > 0 {
		return err
	}
	lease := *record.DHCP().DHCP
	next := lease
	ns, err := engine.Enter(record)
	if err != nil {
		engine.ReapIfDead(tag)
	} else {
		defer ns.Close()
		var wire *client.Wire
		if wire, err = client.Connect(ns, lease.Link, func(send func() error) error {
			return engine.WhileLeased(tag, lease, func(*ledger.Record) error { return send() })
		}); err == nil {
			next, err = r.Advance(ctx, wire, lease)
			wire.Close()
		}
	}
	if err != nil && ctx.Err() != nil {
		return err
	} else if held := next.Held(); err != nil && held != nil && held.Expire.Until() <= 0 {
		next.Lost, err = true, fmt.Errorf("it has expired: %w", err)
	}
	settleErr := engine.WhileLeased(tag, lease, func(*ledger.Record) error { return nil })
	if !reflect.DeepEqual(next, lease) {
		settleErr = engine.Settle(tag, next, ns)
	}
	if errors.Is(settleErr, attach.ErrLeaseRemoved) {
		return nil
	}
	switch err = errors.Join(err, settleErr); {
	case next.Lost && !lease.Lost:
		engine.Report(ledger.Warned, record, fmt.Sprintf("it has lost the address %s, and asks for a new lease: %v",
			lease.Grant.Address, err))
		return settleErr
	case err != nil:
		engine.Report(ledger.Warned, record, "DHCP: "+err.Error())
	case lease.Held() != nil && lease.Grant.Rebind.Until() > 0:
		logLease("renewed", record, next)
	case lease.Held() != nil:
		logLease("rebound", record, next)
	}
	return err
}
