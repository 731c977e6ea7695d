package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Item is something that the host holds for a container: an attachment, a lease
// with no record, or a reference plugin's leftover.
type Item struct {
	Kind string `json:"kind"`
	// ID is the container's, or the item's own name where that is not known.
	ID        string           `json:"id"`
	Network   string           `json:"network,omitempty"`
	Pod       ledger.Pod       `json:"pod,omitzero"`
	Addresses []netip.Addr     `json:"addresses,omitempty"`
	Ports     []ledger.Mapping `json:"ports,omitempty"`
	State     reclaim.State    `json:"state"`
	Evidence  string           `json:"evidence,omitempty"`

	// Record is set for an attachment whose record can be read, and Things for every other item.
	Record *ledger.Record `json:"-"`
	Things []Thing        `json:"-"`

	of *reclaim.Attachment
}

func (i Item) String() string {
	if i.Record != nil && i.Kind == AttachmentItem {
		return i.Record.String()
	}
	text := fmt.Sprintf("%s of container %s", i.Kind, i.ID)
	if i.Kind == AttachmentItem {
		text = "attachment " + i.ID // With no record, the ID is a tag or a link's name, and not a container's.
	}
	if i.Network != "" {
		text += " on network " + i.Network
	}
	if len(i.Addresses) > 0 {
		text += fmt.Sprintf(" %v", i.Addresses)
	}
	return text
}

// The kinds of item that are not leftovers.
const (
	AttachmentItem = "attachment"
	LeaseItem      = "lease"
)

// Inventory lists and judges every item, and changes nothing. configured has the lease stores of the configured
// networks, by the network's name.
func (e *Engine) Inventory(configured map[string]ledger.Store) ([]Item, error) {
	// An operator who is looking for a stuck call must get an answer even if the lock cannot be had.
	lock, lockErr := e.Ledger.LockHost(5 * time.Second)
	if lockErr == nil {
		defer lock.Release()
	}
	snapshot, err := e.Import(e.Firewall, reclaim.Scope{Stores: configured})
	if err != nil {
		return nil, errors.Join(lockErr, err)
	}
	items, err := e.itemsIn(snapshot)
	return items, errors.Join(lockErr, snapshot.Partial, err)
}

// Collect removes the items that choose picks from the inventory, which must be dead unless force is set. The function
// that it returns says why an item stays, or nil if it has gone.
func (e *Engine) Collect(configured map[string]ledger.Store, force bool, choose func([]Item) ([]Item, error)) (func(Item) error, error) {
	defer e.Finish()
	chosen, unrecorded, err := e.collectUnrecorded(configured, force, choose)
	// Removing a record may wait for a third party, so that is done without the host's lock.
	recorded := map[*reclaim.Attachment]error{}
	for _, item := range chosen {
		if item.Record == nil {
			continue
		}
		gone, err := e.reap(item.Record, reapOptions{asked: true, forced: force})
		if recorded[item.of] = err; !gone && unlessBusy(err) == nil {
			recorded[item.of] = errors.New("it is in use by a running call, or has just changed; look again")
		}
	}
	return func(item Item) error {
		switch {
		case item.Record != nil:
			return recorded[item.of]
		case item.of.Unrecorded():
			return unrecorded[item.of]
		}
		return item.of.Err
	}, err
}

// collectUnrecorded makes the choice with the host locked, and removes the chosen items that have no record.
func (e *Engine) collectUnrecorded(configured map[string]ledger.Store, force bool, choose func([]Item) ([]Item, error)) (
	chosen []Item, failures map[*reclaim.Attachment]error, _ error,
) {
	unlock, err := e.lockHost(filelock.Timeout)
	if err != nil {
		return nil, nil, err
	}
	defer unlock()
	snapshot, _, importErr := e.restoreFiles(reclaim.Scope{Stores: configured})
	if snapshot == nil {
		return nil, nil, importErr
	}
	items, err := e.itemsIn(snapshot)
	if err == nil {
		chosen, err = choose(items)
	}
	var dead []*reclaim.Attachment
	for _, item := range chosen {
		if item.Record == nil && item.of.Unrecorded() {
			if dead = append(dead, item.of); force {
				item.of.Reason = forced
			}
		}
	}
	failures = e.reapImported(slices.Compact(dead)) // One attachment's items are listed together.
	return chosen, failures, errors.Join(importErr, err, e.removeStaleSpoofChecks())
}

// itemsIn lists the records, oldest first, and then the unrecorded items. Those of one attachment stay together.
func (e *Engine) itemsIn(snapshot *reclaim.Snapshot) (items []Item, err error) {
	var others []Item
	pods := sync.OnceValue(migrate.Pods)
	for _, a := range snapshot.Attachments {
		if a.Record != nil {
			item, itemErr := e.recordItem(a)
			items, err = append(items, item), errors.Join(err, itemErr)
		}
		if a.Unrecorded() || a.Err != nil {
			others = append(others, e.unrecordedItems(a, pods()[a.ContainerID])...)
		}
	}
	slices.SortStableFunc(items, func(a, b Item) int { return a.Record.Created.Compare(b.Record.Created) })
	return append(items, others...), err
}

func (e *Engine) recordItem(a *reclaim.Attachment) (Item, error) {
	summary, err := e.summarize(a.Tag, a.Record)
	item := Item{
		Kind: AttachmentItem, ID: a.ContainerID, Network: a.Network, Pod: a.Record.Pod, Ports: summary.Ports,
		State: a.State, Evidence: a.Reason, Record: a.Record, of: a,
	}
	for _, address := range summary.Addresses {
		item.Addresses = append(item.Addresses, address.Addr())
	}
	if a.State != reclaim.Dead && slices.ContainsFunc(a.Record.Steps, unfinished) && !e.Ledger.InFlight(a.Tag) {
		if reason, _ := e.decide(a.Record, reapOptions{}); reason != "" {
			item.Kind, item.State, item.Evidence = "unfinished step", reclaim.Dead, reason
		}
	}
	return item, err
}

func (e *Engine) unrecordedItems(a *reclaim.Attachment, pod ledger.Pod) (items []Item) {
	add := func(kind, name string, addresses []netip.Addr, things ...Thing) *Item {
		items = append(items, Item{
			Kind: kind, ID: cmp.Or(a.ContainerID, name), Network: a.Network, Pod: pod, Addresses: addresses,
			State: a.State, Evidence: a.Reason, Things: things, of: a,
		})
		return &items[len(items)-1]
	}
	if a.Tagged != nil || a.Err != nil {
		name := string(a.Tag)
		if name == "" {
			name = a.Links[0].Name
		}
		item := add(AttachmentItem, name, a.Addresses())
		if item.ID = name; a.Tagged != nil && a.State != reclaim.Dead {
			item.Evidence = fmt.Sprintf("%v; %s", cmp.Or(a.Err, errNoRecord), a.Reason)
		}
		if a.State != reclaim.Dead && a.Tag != "" && e.Ledger.Outdated(a.Tag) {
			item.Evidence += "; `cleat repair` puts it back"
		}
	}
	for _, leftover := range a.Leftovers {
		item := add(string(leftover.Kind), leftover.Name[strings.LastIndexByte(leftover.Name, ' ')+1:], leftover.Addresses)
		item.Ports = ledger.Firewall{Ports: leftover.Ports}.Mappings()
		for _, text := range leftover.Things {
			item.Things = append(item.Things, Thing{Kind: string(leftover.Kind), Where: leftover.Where, Text: text})
		}
	}
	for _, lease := range a.Leases {
		add(LeaseItem, lease.Addr.String(), []netip.Addr{lease.Addr}, Thing{
			Kind: "lease", Text: filepath.Join(lease.Dir, lease.Addr.String()),
		})
	}
	return items
}
