package ipam

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
)

// Repair puts back the addresses of this node's running containers that the cluster has lost, as after a restore from a
// backup, and makes the node's affinities agree with its blocks. It sends nothing unless the view shows a change.
func (a *Allocator) Repair(ctx context.Context) error {
	return a.locked(ctx, func() error { return a.repair(ctx, false) })
}

// repair reads all the node's blocks if thorough is set.
func (a *Allocator) repair(ctx context.Context, thorough bool) error {
	for _, b := range a.view.Blocks {
		if b.Spec.Node != a.Node && b.Spec.CIDR.IsValid() {
			a.foreign[b.Spec.CIDR] = true
		}
	}
	if thorough {
		a.Host.StoreCache(foreignCache, a.foreign)
	}
	err := a.readOwnBlocks(ctx, thorough)
	if err != nil && !errors.Is(err, errMalformed) {
		return err
	}
	err = errors.Join(err, a.repairAddresses(ctx), a.repairAffinities(ctx))
	a.Host.StoreCache(heldCache, a.held)
	return err
}

func (a *Allocator) repairAddresses(ctx context.Context) (err error) {
	scan, recorded := sync.OnceValue(a.Host.Scan), sync.OnceValues(a.recorded)
	for _, addr := range slices.SortedFunc(maps.Keys(a.held), netip.Addr.Compare) {
		own := a.held[addr]
		listed, found := a.listedOwner(addr)
		if found && listed.is(own) {
			continue
		}
		records, failure := recorded()
		if failure != nil {
			return failure
		}
		hasRecord := records[addr].is(own)
		switch {
		case found && listed.node() == a.Node && !own.follows(listed):
			a.held[addr] = listed
		case own.isTunnel():
			delete(a.held, addr) // KeepTunnelAddresses goes by the Node's annotations.
		case hasRecord && !found, scan()(addr):
			err = errors.Join(err, a.putBack(ctx, addr, own))
		case !hasRecord:
			delete(a.held, addr)
		}
	}
	return err
}

// putBack never replaces another node's allocation, since only that node knows whether it is in use.
func (a *Allocator) putBack(ctx context.Context, addr netip.Addr, own owner) error {
	if !a.blockFor(addr).IsValid() {
		return nil // Its pool has been deleted, so nobody else can get it.
	}
	var replaced owner
	err := a.takeFixed(ctx, addr, own, a.handle(own.handle()), func(_ *block, found *attribute) bool {
		if replaced = (owner{}); found != nil {
			replaced = found.owner
		}
		return found == nil || found.ReleasedAt != nil || own.follows(found.owner)
	})
	if errors.Is(err, errTaken) {
		return fmt.Errorf("%s is running with an address that the cluster has lost, and %w; restart one of the two", own, err)
	} else if err != nil {
		return fmt.Errorf("put %s back in its block: %w", addr, err)
	}
	slog.Info("put an address back in its block", "address", addr, "owner", own.String())
	cidr := a.blockFor(addr)
	return a.handle(replaced.handle()).setCount(ctx, cidr, a.blocks[cidr].spec.count(replaced.handle()))
}

// repairAffinities finishes the claims that were interrupted. Without a confirmed affinity a block is not advertised.
func (a *Allocator) repairAffinities(ctx context.Context) (err error) {
	affinities, wrong := a.view.affinitiesOf(a.Node), map[netip.Prefix]bool{}
	for cidr := range affinities {
		wrong[cidr] = true
	}
	for cidr, b := range a.blocks {
		if found, exists := affinities[cidr]; b.spec.belongsTo(a.Node) {
			wrong[cidr] = !exists || !found.Confirmed()
		}
	}
	for _, cidr := range slices.SortedFunc(maps.Keys(wrong), netip.Prefix.Compare) {
		if wrong[cidr] {
			err = errors.Join(err, a.settle(ctx, cidr, false))
		}
	}
	return err
}
