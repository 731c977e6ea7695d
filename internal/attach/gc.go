package attach

import (
	"errors"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/delegate"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// KeepList is the runtime's list of a network's valid attachments.
type KeepList struct {
	Owners []ipam.Owner
	// Containers keep all their attachments.
	Containers []string
	// AsOf is when the list arrived. It says nothing of what was added later.
	AsOf time.Time
}

const unlisted = "the runtime's GC list omits it"

func (k *KeepList) spares(lease ipam.Lease) bool {
	return k != nil && lease.Owner().ContainerID != "" && (k.lists(lease.Owner()) || slices.ContainsFunc(k.Owners, lease.TornFrom))
}

func (k *KeepList) lists(owner ipam.Owner) bool {
	return slices.Contains(k.Owners, owner) || slices.Contains(k.Containers, owner.ContainerID)
}

// GC removes a network's attachments that keep omits. With no list, it removes
// those that are provably dead. It goes on past errors.
func (e *Engine) GC(network string, keep *KeepList, source Source) error {
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
	}
	tags, err := e.Ledger.Tags()
	errs := []error{err}
	for _, tag := range tags {
		_, err := e.reap(tag, func(tag ledger.Tag, record *ledger.Record, loadErr error) sentence {
			switch {
			case record != nil && (record.Network != network || e.followsHead(record)):
				return sentence{}
			case record == nil || keep == nil:
				return e.byEvidence(tag, record, loadErr)
			case keep.lists(ipam.OwnerOf(record.Key)), record.Created.After(keep.AsOf), !e.judges(record):
				return sentence{}
			}
			return sentence{evidence: unlisted, doomed: everything, ordered: true}
		})
		errs = append(errs, unlessBusy(err))
	}
	if source.Store.Dir != "" {
		_, err = e.evictOrphans(network, source.Store, keep)
	} else {
		err = source.Forward("GC", ledger.Key{}, "")
	}
	return errors.Join(append(errs, err)...)
}

// Forward passes a verb on to the third-party IPAM, if there is one.
func (s Source) Forward(verb string, key ledger.Key, netns string) error {
	if s.Delegate == nil {
		return nil
	}
	_, err := delegate.Call{Delegate: *s.Delegate, Verb: verb, Key: key, Netns: netns, Timeout: delegateTimeout, Unlocked: true}.Run()
	return err
}
