package attach

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Check repairs what the plugin made on the host, logs what it cannot repair, and reports whether the plugin has a
// record. CRI-O has a pod recreated if its CHECK fails, so the only error is an address that has passed to another
// running container. The plugin checks afterwards whether the container's own network works.
func (e *Engine) Check(key ledger.Key) (recorded bool, _ error) {
	defer e.Finish()
	record, err := e.Current(key)
	if err != nil {
		e.warnOfDrift(&ledger.Record{Key: key}, err)
	}
	if record == nil || !slices.ContainsFunc(record.Steps, e.madeByPlugin) {
		return false, nil
	} else if err := e.checkAddresses(record); err != nil {
		return true, err
	}
	drift := e.drift(record)
	if drift != nil && e.Sees(record) && e.Death(record, "") == "" {
		drift = e.repairDrift(record, drift)
	}
	e.placePorts(record, true)
	e.warnOfDrift(record, errors.Join(drift, e.repairNode(record)))
	e.followRoutes(record, tryOnly)
	return true, nil
}

// Current returns the record of the attachment's present container, or nil if there is none. It first runs an import if
// the files that it reads have been lost or have come from a backup.
func (e *Engine) Current(key ledger.Key) (*ledger.Record, error) {
	record, copied, err := e.Ledger.Latest(key.Tag())
	if !copied && (record == nil || !e.Superseded(record) && e.checkAddresses(record) == nil) {
		return record, err
	}
	_ = e.importIfNeeded(importOptions{})
	if record, _, err = e.Ledger.Latest(key.Tag()); record != nil && e.Superseded(record) {
		return nil, nil
	}
	return record, err
}

func (e *Engine) madeByPlugin(step ledger.Step) bool { return step.Plugin == e.plugin }

func (e *Engine) warnOfDrift(record *ledger.Record, drift error) {
	if drift != nil {
		e.Report(ledger.Warned, record, "CHECK: "+strings.Join(flatten(drift), "; "))
	}
}

// checkAddresses fails if a lease has passed to another running container, so that two containers have one address.
func (e *Engine) checkAddresses(record *ledger.Record) error {
	leases := record.Leases()
	if leases == nil || ipam.Check(*leases, ipam.OwnerOf(record.Key)) == nil {
		return nil
	}
	records, _ := e.Ledger.Records()
	for _, other := range records {
		if other.Leases() == nil || other.Leases().Dir != leases.Dir {
			continue
		}
		i := slices.IndexFunc(leases.Addresses, func(address netip.Prefix) bool { return other.Has(address.Addr()) })
		if i >= 0 && ipam.Check(*other.Leases(), ipam.OwnerOf(other.Key)) == nil &&
			(reclaim.HasLink(other) || e.onInterface(other, leases.Addresses[i:i+1])) {
			return fmt.Errorf("its address %s has been leased to %s, which is running; replace this container",
				leases.Addresses[i].Addr(), other)
		}
	}
	return nil
}

// drift compares the plugin's steps with the host.
func (e *Engine) drift(record *ledger.Record) (err error) {
	host := newHostSnapshot()
	for _, step := range record.Steps {
		switch {
		case !e.madeByPlugin(step):
		case !step.Done:
			err = errors.Join(err, fmt.Errorf("a call of %s has not finished", step.Plugin))
		case step.Firewall != nil:
			err = errors.Join(err, host.check(record, step.Parts), e.Firewall.Check(record.Tag(), *step.Firewall))
		default:
			err = errors.Join(err, host.check(record, step.Parts))
		}
	}
	return err
}

// repairDrift repairs the plugin's steps, and returns the drift that remains.
func (e *Engine) repairDrift(record *ledger.Record, before error) error {
	err := e.repairOne(record.Tag(), e.madeByPlugin)
	if slices.ContainsFunc(record.Steps, func(step ledger.Step) bool {
		return e.madeByPlugin(step) && step.Firewall != nil && e.Firewall.Check(record.Tag(), *step.Firewall) != nil
	}) {
		err = errors.Join(err, e.importIfNeeded(importOptions{}), e.Firewall.Rebuild())
	}
	after := e.drift(record)
	remaining := flatten(after)
	if repaired := slices.DeleteFunc(flatten(before),
		func(fault string) bool { return slices.Contains(remaining, fault) }); len(repaired) > 0 {
		e.Report(ledger.Restored, record, "CHECK repaired: "+strings.Join(repaired, "; "))
	}
	return errors.Join(after, err)
}

// repairNode repairs the rules that a cluster's pods share, which no record lists.
func (e *Engine) repairNode(record *ledger.Record) (err error) {
	if !slices.ContainsFunc(record.Steps, func(step ledger.Step) bool { return e.madeByPlugin(step) && step.Veth != nil }) {
		return nil
	}
	if node, _ := e.Ledger.Node(); node != nil {
		err = e.Firewall.Repair()
	}
	return errors.Join(err, e.CheckPolicy(record.Veth()))
}

// check reports how the host differs from a step's parts. It leaves out the firewall's rules.
func (s *hostSnapshot) check(record *ledger.Record, parts ledger.Parts) (err error) {
	for _, k := range kindsIn(parts) {
		if k.check != nil {
			err = errors.Join(err, k.check(s, record, parts))
		}
	}
	return err
}

// hostSnapshot is one look at the host, against which any number of records can be checked. Each field is read from
// the kernel at its first use.
type hostSnapshot struct {
	links       link.Snapshot
	qdiscs      shape.Snapshot
	spoofChecks func() (nft.SpoofChecks, error)
}

func newHostSnapshot() *hostSnapshot {
	return &hostSnapshot{spoofChecks: sync.OnceValues(func() (nft.SpoofChecks, error) {
		var conn nft.Conn
		defer conn.Close()
		return conn.SpoofChecks()
	})}
}
