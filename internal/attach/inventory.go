package attach

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/adopt"
	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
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
	State     State            `json:"state"`
	Evidence  string           `json:"evidence,omitempty"`

	// Record is set for an attachment that can be read, and Things for all else.
	Record *ledger.Record `json:"-"`
	Things []Thing        `json:"-"`

	// remove reports false if a call or a change came between.
	remove func(force bool) (bool, error)
}

func (i Item) String() string {
	if i.Record != nil && i.Kind == AttachmentItem {
		return i.Record.String()
	}
	text := fmt.Sprintf("%s of container %s", i.Kind, i.ID)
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

// Inventory lists and judges every item, in the order in which to remove them.
// configured has the lease stores of the configured networks, by name.
func (e *Engine) Inventory(configured map[string]ledger.Store) ([]Item, error) {
	items, err := e.attachmentItems()
	if err != nil {
		return nil, err
	}
	stores := map[string]ledger.Store{}
	for _, item := range items {
		if item.Record != nil && item.Record.Leases() != nil {
			stores[item.Network] = item.Record.Leases().Store
		}
	}
	maps.Copy(stores, configured)
	leftovers, findErr := adopt.Find(e.Firewall, adopt.Query{Kinds: adopt.Kinds})
	leases, leaseErr := e.leaseItems(stores, leftovers)
	if len(leftovers) > 0 {
		w, err := e.witness(stores)
		if err != nil {
			return nil, err
		}
		items = append(items, w.leftoverItems(leftovers, slices.Concat(items, leases))...)
	}
	return append(items, leases...), errors.Join(findErr, leaseErr)
}

func (e *Engine) attachmentItems() (items []Item, err error) {
	summaries, err := e.list(true)
	for _, summary := range summaries {
		tag := summary.Tag
		item := Item{
			Kind: AttachmentItem, ID: cmp.Or(summary.ContainerID, string(tag)), Network: summary.Network, Pod: summary.Pod,
			Ports: summary.Ports, State: summary.State, Evidence: summary.Evidence, Record: summary.Record,
		}
		for _, address := range summary.Addresses {
			item.Addresses = append(item.Addresses, address.Addr())
		}
		record, loadErr := e.Ledger.Load(tag)
		if verdict := e.byEvidence(tag, record, loadErr); verdict.evidence != "" && item.State != Dead && e.idle(tag) {
			if item.State, item.Evidence = Dead, verdict.evidence; record != nil {
				item.Kind = "unfinished step"
			}
		}
		item.remove = func(force bool) (bool, error) {
			// It may have gone with the head of its family.
			if now, err := e.Ledger.Load(tag); now == nil && err == nil && summary.Record != nil && summary.Record.Head != nil {
				return true, nil
			}
			return e.reap(tag, func(tag ledger.Tag, record *ledger.Record, loadErr error) sentence {
				verdict := e.byEvidence(tag, record, loadErr)
				if force && !isNewer(loadErr) {
					verdict = sentence{evidence: forced, doomed: everything}
				}
				verdict.ordered, verdict.forced = true, force
				return verdict
			})
		}
		items = append(items, item)
	}
	return items, err
}

const forced = "the operator forced it"

func (e *Engine) idle(tag ledger.Tag) bool {
	lock, err := e.Ledger.Lock(tag, ledger.Try)
	if err == nil {
		lock.Release()
	}
	return err == nil
}

func (e *Engine) leaseItems(known map[string]ledger.Store, leftovers []adopt.Leftover) (items []Item, err error) {
	stores := maps.Clone(known)
	for _, dir := range ipam.StoresIn(ipam.DefaultDataDir) {
		if _, found := stores[filepath.Base(dir)]; !found {
			stores[filepath.Base(dir)] = ledger.Store{Dir: dir}
		}
	}
	for _, network := range slices.Sorted(maps.Keys(stores)) {
		store := stores[network]
		orphans, listErr := e.orphans(network, store, nil, func(addr netip.Addr) ledger.Store {
			if _, found := known[network]; found {
				return store
			}
			// With no route to it, only masquerade tells a routed network from one that the host cannot see.
			seen := link.NetworkOf(addr)
			seen.Routed = seen.Routed && slices.ContainsFunc(leftovers, func(l adopt.Leftover) bool {
				return l.Kind == adopt.Masquerade && l.Network == network
			})
			return seen
		})
		err = errors.Join(err, listErr)
		for _, orphan := range orphans {
			id := orphan.Owner().ContainerID
			items = append(items, Item{
				Kind: LeaseItem, ID: cmp.Or(id, orphan.Addr.String()), Network: network, Pod: adopt.Pod(id),
				Addresses: []netip.Addr{orphan.Addr}, State: orphan.state, Evidence: orphan.evidence,
				Things: []Thing{{Kind: "lease", Text: filepath.Join(store.Dir, orphan.Addr.String())}},
				remove: func(force bool) (bool, error) {
					if force {
						orphan.evidence = forced
					}
					return e.evict(network, store, orphan)
				},
			})
		}
	}
	return items, err
}

// leftoverItems takes the owner's name from others, where a leftover has only a hash or an address.
func (w *witness) leftoverItems(leftovers []adopt.Leftover, others []Item) (items []Item) {
	for _, leftover := range leftovers {
		item := Item{
			Kind: string(leftover.Kind), ID: leftover.ContainerID, Network: leftover.Network,
			Addresses: leftover.Addresses, Ports: ledger.Firewall{Ports: leftover.Ports}.Mappings(),
		}
		item.State, item.Evidence = w.judge(leftover)
		for _, other := range slices.Concat(others, items) {
			key := ledger.Key{Network: other.Network, ContainerID: other.ID}
			if leftover.BelongsTo(key, other.Addresses) || leftover.ContainerID != "" && strings.HasPrefix(other.ID, leftover.ContainerID) &&
				(other.ID == leftover.ContainerID || slices.ContainsFunc(other.Addresses, func(a netip.Addr) bool { return slices.Contains(item.Addresses, a) })) {
				item.ID, item.Network = other.ID, cmp.Or(item.Network, other.Network)
				if item.Evidence == nothingToLookFor || leftover.Anonymous() && item.State == Dead {
					item.State, item.Evidence = other.State, other.Evidence
				}
				break
			}
		}
		if item.ID == "" {
			item.ID = leftover.Name[strings.LastIndexByte(leftover.Name, ' ')+1:]
		}
		item.Pod = adopt.Pod(item.ID)
		for _, text := range leftover.Things {
			item.Things = append(item.Things, Thing{Kind: string(leftover.Kind), Where: leftover.Where, Text: text})
		}
		item.remove = func(force bool) (bool, error) {
			if err := adopt.Remove(w.Firewall, leftover); err != nil {
				return false, err
			}
			if force {
				item.Evidence = forced
			}
			about := &ledger.Record{Key: ledger.Key{Network: item.Network, ContainerID: item.ID}, Pod: item.Pod}
			w.Report(ledger.Reaped, about, fmt.Sprintf("removed the reference plugins' %s (%s in %s): %s", leftover.Kind, leftover.Name, leftover.Where, item.Evidence))
			return true, nil
		}
		items = append(items, item)
	}
	return items
}

// Remove removes an item that is dead, or with force any item.
func (e *Engine) Remove(item Item, force bool) error {
	if item.State != Dead && !force {
		return fmt.Errorf("it is not provably dead: %s", item.Evidence)
	}
	removed, err := item.remove(force)
	if !removed && unlessBusy(err) == nil {
		return errors.New("it is in use by a running call, has just changed, or is from a newer release; look again")
	}
	return err
}
