package reclaim

import (
	"errors"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Observer looks at the host from the caller's network namespace. It caches what takes long to find, until Refresh.
type Observer struct {
	Ledger *ledger.Ledger
	Host   kernel.Identity
	Epoch  ledger.Epoch
	// Arriving and ArrivingID are the sandbox and the container of the ADD in hand, if any.
	Arriving   *ledger.Sandbox
	ArrivingID string

	// Entries reads the ledger, and Addresses finds the addresses behind the host's links. Both cache their answer.
	Entries   func() ([]ledger.Entry, error)
	Addresses func() (*link.AddressScan, error)

	otherHosts map[kernel.Identity]bool
	pinned     map[string][]ledger.Sandbox
}

// NewObserver returns an observer that has looked at nothing yet.
func NewObserver(book *ledger.Ledger) (*Observer, error) {
	host, err := kernel.OwnIdentity()
	if err != nil {
		return nil, err
	}
	epoch, begun := book.Epoch()
	if !begun {
		epoch = ledger.NewEpoch(host)
	}
	o := &Observer{Ledger: book, Host: host, Epoch: epoch, otherHosts: map[kernel.Identity]bool{}}
	o.Refresh()
	return o, nil
}

// Refresh drops what the observer has cached, so that it looks at the host again.
func (o *Observer) Refresh() {
	o.Entries, o.pinned = sync.OnceValues(o.Ledger.All), map[string][]ledger.Sandbox{}
	o.Addresses = sync.OnceValues(func() (*link.AddressScan, error) {
		var veths []ledger.Veth
		for _, record := range o.Records() {
			if veth := record.Veth(); veth != nil {
				veths = append(veths, *veth)
			}
		}
		return link.ScanAddresses(veths)
	})
}

// Records returns those of the Entries that can be read.
func (o *Observer) Records() []*ledger.Record {
	entries, _ := o.Entries()
	return ledger.Readable(entries)
}

// Sees reports whether the record's namespace ID can be looked up from here. The host of the current epoch also
// answers for the records of earlier epochs, unless their host lives on.
func (o *Observer) Sees(record *ledger.Record) bool {
	if record.Epoch.Host.Matches(o.Host) {
		return true
	}
	return record.Epoch.ID != o.Epoch.ID && o.Epoch.Host.Matches(o.Host) && !o.outlives(record.Epoch) && !o.AtPath(record)
}

// outlives reports whether the namespace that was the host in another epoch lives on beside the caller's. The two then
// share a disk, and each has its own RunDir.
func (o *Observer) outlives(other ledger.Epoch) bool {
	if _, known := o.otherHosts[other.Host]; !known {
		o.otherHosts[other.Host] = other.Initial && !o.Epoch.Initial || other.Host.HasProcess()
	}
	return o.otherHosts[other.Host]
}

// isHost reports whether things with no record can be judged from the caller's namespace.
func (o *Observer) isHost() bool {
	return o.Epoch.Host.Matches(o.Host) && !slices.ContainsFunc(o.Records(), func(record *ledger.Record) bool {
		return record.Epoch.ID != o.Epoch.ID && !o.Sees(record)
	})
}

// Look opens whatever namespace is at path now, and returns nil if there is none.
func Look(path string) (*kernel.Namespace, ledger.Sandbox) {
	ns, err := kernel.OpenNamespace(path)
	if err != nil {
		return nil, ledger.Sandbox{}
	}
	id, idErr := ns.ID()
	identity, err := ns.Identity()
	if errors.Join(idErr, err) != nil {
		ns.Close()
		return nil, ledger.Sandbox{}
	}
	return ns, ledger.Sandbox{Path: path, ID: id, Identity: identity}
}

// AtPath reports whether the record's path may still lead to its namespace.
func (o *Observer) AtPath(record *ledger.Record) bool {
	if record.Sandbox == nil {
		return false
	}
	ns, found := Look(record.Sandbox.Path)
	if ns == nil {
		return false
	}
	ns.Close()
	// A caller in another namespace knows the container by another ID.
	return found.Matches(record.Sandbox.Identity) && (found.ID == record.Sandbox.ID || !record.Epoch.Host.Matches(o.Host))
}

// Enter opens a record's namespace, or returns nil if its path leads elsewhere. certain is false if only numbers that
// the kernel reuses say that it is the same namespace.
func (o *Observer) Enter(record *ledger.Record) (ns *kernel.Namespace, certain bool) {
	if record.Sandbox == nil || o.Epoch.RebootedSince(record.Epoch) {
		return nil, false
	}
	ns, found := Look(record.Sandbox.Path)
	if ns != nil && !found.Same(*record.Sandbox) {
		ns.Close()
		return nil, false
	}
	return ns, found.ID.Random() || found.Cookie != 0 && record.Sandbox.Cookie != 0
}

// Confirmed reports whether the record's link or path leads to its container.
func (o *Observer) Confirmed(record *ledger.Record) bool { return HasLink(record) || o.AtPath(record) }
