package attach

import (
	"encoding/json"
	"errors"
	"slices"
	"time"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/host/ipam"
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

// omitsRecord returns the reason to remove a record that the list omits, or "" if the record stays. The list may be
// nil.
func (k *KeepList) omitsRecord(record *ledger.Record) string {
	if k == nil || k.lists(ipam.OwnerOf(listedAs(record))) {
		return ""
	} else if asOf := ledger.Now().Add(-time.Since(k.AsOf)); record.Created.After(k.AsOf) && record.Began == 0 ||
		record.Began > asOf && record.Began <= ledger.Now() {
		return ""
	}
	return unlisted
}

// omitsLease is omitsRecord for a lease that no record names.
func (k *KeepList) omitsLease(lease ipam.Lease) string {
	if k == nil || lease.Owner().ContainerID == "" || k.keeps(lease) || !lease.Written.Before(k.AsOf) {
		return ""
	}
	return unlisted
}

func (k *KeepList) keeps(lease ipam.Lease) bool {
	return k != nil && lease.Owner().ContainerID != "" && (k.lists(lease.Owner()) || slices.ContainsFunc(k.Owners, lease.TruncatedFrom))
}

func (k *KeepList) lists(owner ipam.Owner) bool {
	return slices.Contains(k.Owners, owner) || slices.Contains(k.Containers, owner.ContainerID)
}

// GC removes a network's attachments that keep omits. With no list, it removes those that are provably dead. It goes
// on past errors.
func (e *Engine) GC(network string, keep *KeepList, source Source) (err error) {
	defer e.Finish()
	if first, _ := e.beginEpoch(); first {
		e.sweepAll()
	}
	if source.Store.Dir != "" || e.hasBadRecords() {
		_, err = e.importHost(keep.importOptions(network, source.Store))
	}
	e.Refresh()
	for _, record := range e.Records() {
		if listedAs(record).Network == network && !e.hasParent(record) && (keep == nil || keep.omitsRecord(record) != "") {
			_, reapErr := e.reap(record, reapOptions{omitted: keep.omitsRecord, asked: keep != nil})
			err = errors.Join(err, unlessBusy(reapErr))
		}
	}
	err = errors.Join(err, e.dropDrafts())
	if source.Calico && keep != nil {
		err = errors.Join(err, e.removeOmittedAssignments(network, keep))
	}
	if source.Store.Dir == "" && source.Delegate != nil {
		err = errors.Join(err, e.forwardGC(network, keep, *source.Delegate))
	}
	return err
}

// importOptions has an import remove the dead containers that have a lease in a network's store and no record.
func (k *KeepList) importOptions(network string, store ledger.Store) (options importOptions) {
	if store.Dir == "" {
		return options
	}
	options.Stores = map[string]ledger.Store{network: store}
	options.Omitted = func(lease ipam.Lease) string {
		if lease.Dir != store.Dir {
			return ""
		}
		return k.omitsLease(lease)
	}
	options.reaps = func(a *reclaim.Attachment) bool {
		return a.Network == network && len(a.Leases) > 0 && a.Leases[0].Dir == store.Dir && !slices.ContainsFunc(a.Leases, k.keeps)
	}
	return options
}

// dropDrafts calls dropDraft for each attachment that has a file in the ledger and no readable record.
func (e *Engine) dropDrafts() error {
	recorded := map[ledger.Tag]bool{}
	entries, _ := e.Entries()
	for _, entry := range entries {
		recorded[entry.Tag] = entry.Record != nil
	}
	tags, err := e.Ledger.Tags()
	for _, tag := range tags {
		if !recorded[tag] {
			e.dropDraft(tag)
		}
	}
	return err
}

// forwardGC passes a GC on to a third party. It adds every attachment that still has a record to the list, since the
// runtime knows nothing of a network group's members.
func (e *Engine) forwardGC(network string, keep *KeepList, plugin ledger.Delegate) error {
	if config := cni.Object(nil); keep != nil && json.Unmarshal(plugin.Config, &config) == nil {
		records, err := e.Ledger.Records()
		if err != nil {
			return err
		}
		valid := []spec.GCAttachment{}
		for _, owner := range keep.Owners {
			valid = append(valid, spec.GCAttachment(owner))
		}
		for _, record := range records {
			if record.Network == network && !slices.Contains(keep.Owners, ipam.OwnerOf(record.Key)) {
				valid = append(valid, spec.GCAttachment(ipam.OwnerOf(record.Key)))
			}
		}
		config.Set("cni.dev/valid-attachments", valid)
		config.Set("cni.dev/attachments", valid)
		plugin.Config = cni.JSON(config)
	}
	return Source{Delegate: &plugin}.Forward("GC", ledger.Key{}, "")
}

// Forward passes a verb on to the third-party IPAM, if there is one.
func (s Source) Forward(verb string, key ledger.Key, netns string) error {
	if s.Delegate == nil {
		return nil
	}
	_, err := delegate.Call{Delegate: *s.Delegate, Verb: verb, Key: key, Netns: netns, Timeout: delegateTimeout, Unlocked: true}.Run()
	return err
}
