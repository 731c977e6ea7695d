package ipam

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// heldCache keeps the node's addresses across a restart of the agent. The ledger lacks those that Calico's plugin gave out.
const heldCache = "calico-addresses"

// foreignCache does the same for the blocks that other nodes have had. Agents are often restarted after a restore, which
// is when those matter.
const foreignCache = "calico-foreign-blocks"

func (a *Allocator) loadHeld() error {
	recorded, err := a.recorded()
	if err != nil {
		return err
	}
	var foreign map[netip.Prefix]bool
	a.Host.LoadCache(foreignCache, &foreign)
	maps.Copy(a.foreign, foreign)
	var cached map[netip.Addr]owner
	a.Host.LoadCache(heldCache, &cached)
	a.held = recorded
	for addr, o := range cached {
		if _, known := a.held[addr]; !known {
			a.held[addr] = o
		}
	}
	return nil
}

// recorded returns the addresses in the ledger, except those that only wait to be released.
func (a *Allocator) recorded() (map[netip.Addr]owner, error) {
	records, err := a.Host.Records()
	if err != nil {
		return nil, fmt.Errorf("read the node's addresses from the ledger: %w", err)
	}
	all := map[netip.Addr]owner{}
	for _, record := range records {
		for _, step := range record.Steps {
			if step.Assigned == nil || !step.Failed.IsZero() {
				continue
			}
			for _, address := range step.Assigned.Addresses {
				// A restored ledger can have an earlier holder too.
				if !all[address.Addr()].since().After(record.Created) {
					all[address.Addr()] = containerOwner(record.Key, record.Pod, a.Node, record.Created)
				}
			}
		}
	}
	return all, nil
}

// readOwnBlocks reads the blocks in which the node has or should have addresses, forgets all others, and takes note of
// the node's addresses in them. Unless all is set, it reads only those that the view shows a change of.
func (a *Allocator) readOwnBlocks(ctx context.Context, all bool) (err error) {
	versions := map[netip.Prefix]string{}
	for cidr, b := range a.blocks {
		if b.spec.belongsTo(a.Node) {
			versions[cidr] = ""
		}
	}
	for addr := range a.held {
		versions[a.blockFor(addr)] = ""
	}
	for _, b := range a.view.blocksOf(a.Node) {
		versions[b.Spec.CIDR] = b.Meta.ResourceVersion
	}
	delete(versions, netip.Prefix{})
	maps.DeleteFunc(a.blocks, func(cidr netip.Prefix, _ *object[block]) bool { _, own := versions[cidr]; return !own })
	for _, cidr := range slices.SortedFunc(maps.Keys(versions), netip.Prefix.Compare) {
		if version := versions[cidr]; all || version == "" || version != a.versions[cidr] || a.blocks[cidr] == nil {
			if _, failure := a.read(ctx, cidr); errors.Is(failure, errMalformed) {
				err = errors.Join(err, failure)
			} else if failure != nil {
				return failure
			}
		}
	}
	a.versions = versions
	for _, b := range a.blocks {
		for addr, o := range b.spec.owners() {
			if _, held := a.held[addr]; !held && o.node() == a.Node {
				a.held[addr] = o
			}
		}
	}
	return err
}

// listedOwner returns who has an address according to the cached blocks.
func (a *Allocator) listedOwner(addr netip.Addr) (_ owner, found bool) {
	if b := a.blocks[a.blockFor(addr)]; b != nil {
		if listed := b.spec.attributeOf(addr); listed != nil && listed.ReleasedAt == nil {
			return listed.owner, true
		}
	}
	return owner{}, false
}
