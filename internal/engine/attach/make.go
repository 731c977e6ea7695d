package attach

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Delegate runs the ADD of a third-party plugin and returns its output.
func (a *Attachment) Delegate(plugin ledger.Delegate) ([]byte, error) {
	if err := a.note(func(parts *ledger.Parts) { parts.Delegate = &plugin }); err != nil {
		return nil, err
	}
	refused := a.sourceConflict()
	out, err := a.call(plugin, "ADD", delegateAddTimeout)
	if err == nil || errors.Is(err, context.DeadlineExceeded) {
		return out, err
	}
	// What it refuses to add it may refuse to delete for ever, so it is asked once. That is not
	// enough for a pod's network that fails in another way, and so may have got further.
	if _, delErr := a.call(plugin, "DEL", delegateTimeout); delErr != nil && a.record.Parent != nil && !delegate.SameRefusal(err, delErr) {
		return nil, err
	}
	a.step().Delegate = nil
	return nil, refused(err) // Its range may be full of the dead.
}

// Vacate reports whether no link has a name, after reaping the holder if that is dead.
func (a *Attachment) Vacate(name string) bool {
	if link.Exists(name) {
		records, _ := a.Ledger.Records()
		for _, record := range records {
			if record.Veth() != nil && record.Veth().Host.Name == name {
				a.outside(func() { a.reapHolders([]ledger.Tag{record.Tag()}, endTime) })
			}
		}
	}
	return !link.Exists(name)
}

// Make records the parts and makes them. Addresses, a delegate and a file have their own methods.
func (a *Attachment) Make(parts ledger.Parts) error {
	if reflect.ValueOf(parts).IsZero() {
		return nil
	}
	if parts.Veth != nil {
		parts.Veth.Primary = a.Primary
	}
	err := a.note(func(recorded *ledger.Parts) {
		parts.Leases, parts.Pooled, parts.Delegate, parts.File = recorded.Leases, recorded.Pooled, recorded.Delegate, recorded.File
		parts.DHCP = recorded.DHCP
		*recorded = parts
	})
	if err != nil {
		return err
	}
	// A new veth passes no packet, so it need not wait for its bridge or its guards.
	var port netlink.Link
	created := start(func() (err error) {
		if parts.Veth != nil {
			port, err = link.EnsureVeth(*parts.Veth, a.Namespace, a.record.IfName)
		}
		return err
	})
	admitted := a.admit(parts)
	if veth := parts.Veth; veth != nil && veth.Routed != nil {
		err = cmp.Or(link.Forward(veth.Addresses, a.Ledger), created()) // Rules may name its host's end.
	} else if veth != nil {
		a.Bridge, err = link.EnsureBridge(veth.Bridge, veth.MTU, a.Ledger)
	}
	if err == nil && (parts.Veth != nil || parts.Tuning != nil) {
		err = a.guard(a.record)
	}
	if err := cmp.Or(admitted(), err); err != nil {
		_ = created() // What follows must find it, to remove it.
		return err
	}
	// Links and rules wait on different locks of the kernel's, so they are made side by side.
	linked := start(func() error {
		if err := created(); err != nil {
			return err
		}
		if err := makeLinks(parts, port, a.Bridge, a.Namespace, a.record.IfName); err != nil || parts.Veth == nil {
			return err
		}
		first, err := link.Steer(*parts.Veth, a.Tag(), a.Ledger)
		if first {
			a.steerOthers()
		}
		return err
	})
	if parts.Firewall != nil {
		err = a.ensureFirewall(*parts.Firewall, linked)
	}
	a.chores()
	if err = cmp.Or(linked(), err); err == nil && port != nil {
		parts.Veth.Host.Index = port.Attrs().Index // It is saved with the finished step.
	}
	return err
}

// start runs job beside the caller.
func start(job func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- job() }()
	return sync.OnceValue(func() error { return <-done })
}

func makeLinks(parts ledger.Parts, port, bridge netlink.Link, ns *kernel.Namespace, ifName string) (err error) {
	if parts.Loopback {
		err = link.SetLoopback(ns, true)
	}
	if err == nil && parts.Veth != nil {
		err = link.ConnectVeth(*parts.Veth, port, bridge, ns, ifName)
	}
	if err == nil && parts.Sublink != nil {
		err = link.MakeSublink(*parts.Sublink, ns, ifName)
	}
	if err == nil && parts.Tuning != nil {
		err = link.Tune(ns, *parts.Tuning)
	}
	if err == nil && parts.SourceRouting != nil {
		err = link.RouteBySource(ns, *parts.SourceRouting)
	}
	if err == nil && parts.VRF != nil {
		err = link.JoinVRF(ns, *parts.VRF)
	}
	if err == nil && parts.Limit != nil {
		err = shape.Make(*parts.Limit)
	}
	if err == nil && parts.IsolatedPort != nil {
		err = link.Isolate(*parts.IsolatedPort, true)
	}
	return err
}

// RepairFirewall restores everybody's rules after a flush, as making a firewall part does too.
func (a *Attachment) RepairFirewall() {
	if err := a.Firewall.RepairQuickly(); err != nil {
		a.Warn("could not restore the rules of other attachments: %v", err)
	}
}
