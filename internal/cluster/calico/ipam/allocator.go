// Package ipam allocates addresses from Calico's pools, in Calico's objects and by its protocol, so that nodes with
// Calico's plugin can draw from the same pools at the same time.
//
// A pool is divided into blocks. A block's object says who has each of its addresses, and is only ever written on the
// condition that it has not changed. Affinities and handles are indexes to the blocks, and follow them.
package ipam

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Host is the machine that an Allocator works for.
type Host interface {
	// Routes reports whether the host routes an address to one of its containers. It is quick.
	Routes(netip.Addr) bool
	// Scan looks into all the host's containers, and returns a test for whether one may have an address.
	Scan() (inUse func(netip.Addr) bool)
	Records() ([]*ledger.Record, error)
	// LoadCache and StoreCache keep a value until the next boot.
	LoadCache(name string, value any) bool
	StoreCache(name string, value any)
}

// Settings are what an Allocator needs.
type Settings struct {
	API  API
	Host Host
	Node string
	View func() View
	Now  func() time.Time
	// Grace is how long an address, a block or a node must stay unused before it is reclaimed.
	Grace time.Duration
}

// Allocator makes one node's changes to the pools, one at a time, since more would only conflict.
type Allocator struct {
	Settings
	// lock protects all below. Its waiters are served in order, so a release follows the assignment that it undoes.
	lock chan struct{}
	// view is taken with the lock.
	view View
	// blocks has blocks as they were last read or written, which saves an ADD the read. Their specs are never changed.
	blocks map[netip.Prefix]*object[block]
	// held has the addresses that this node is believed to use. It is nil until it is loaded.
	held map[netip.Addr]owner
	// versions has the version that the view showed of each block when Repair last read it.
	versions map[netip.Prefix]string
	// foreign has every block that the view has shown as another node's.
	foreign map[netip.Prefix]bool
	// unusedSince has the things that every Reclaim since some time has found unused.
	unusedSince map[string]time.Time
}

// New returns an allocator. It sends nothing.
func New(settings Settings) *Allocator {
	return &Allocator{
		Settings: settings, lock: make(chan struct{}, 1),
		blocks: map[netip.Prefix]*object[block]{}, foreign: map[netip.Prefix]bool{},
	}
}

// locked runs work with the lock, the current view and the node's addresses.
func (a *Allocator) locked(ctx context.Context, work func() error) error {
	select {
	case a.lock <- struct{}{}:
		defer func() { <-a.lock }()
	case <-ctx.Done():
		return cni.TryAgainLater.Errorf("earlier calls are still waiting for the API server: %w", ctx.Err())
	}
	if a.view = a.View(); a.held == nil {
		if err := a.loadHeld(); err != nil {
			return err
		}
	}
	return work()
}

// read returns a block from the server, which the caller may change. It is nil if there is none.
func (a *Allocator) read(ctx context.Context, cidr netip.Prefix) (*object[block], error) {
	delete(a.blocks, cidr)
	b, err := load[block](ctx, a.API, nameOf(cidr))
	if b == nil {
		return nil, err
	} else if err := b.spec.validate(); err != nil {
		return nil, b.failed("read", err)
	} else if b.spec.CIDR != cidr {
		return nil, b.failed("read", errMalformed)
	}
	a.blocks[cidr] = b
	return a.copyOf(b), nil
}

// copyOf returns a block that may be changed, and in which the addresses that have cooled down are free.
func (a *Allocator) copyOf(b *object[block]) *object[block] {
	c := *b
	c.spec = b.spec.clone()
	c.spec.endCooldowns(a.Now(), a.view.Config.cooldown())
	return &c
}

// write stores a block, or deletes it if it is empty and nobody's. The caller must not change it afterwards.
func (a *Allocator) write(ctx context.Context, b *object[block]) error {
	delete(a.blocks, b.spec.CIDR)
	if b.spec.Affinity == nil && b.spec.empty() {
		return b.delete(ctx, a.API)
	}
	b.spec.Sequence++
	err := b.save(ctx, a.API)
	if err == nil {
		a.blocks[b.spec.CIDR] = b
	}
	return err
}

var errStale = errors.New("the cached block may be out of date")

// edit applies a change to a block until it is stored. It does nothing if there is no such block. The first try may start
// from the cache, and counts only if its write proves that current.
func (a *Allocator) edit(ctx context.Context, cidr netip.Prefix, change func(*block) (changed bool, _ error)) error {
	apply := func(b *object[block], unchanged error) error {
		if changed, err := change(&b.spec); err != nil {
			return err
		} else if !changed {
			return unchanged
		}
		return a.write(ctx, b)
	}
	if cached := a.blocks[cidr]; cached != nil {
		if err := apply(a.copyOf(cached), errStale); !errors.Is(err, errStale) && !lostRace(err) {
			return err
		}
	}
	return retry(ctx, func() error {
		b, err := a.read(ctx, cidr)
		if b == nil {
			return err
		}
		return apply(b, nil)
	})
}

// take gives an owner the address that pick returns, and returns it. That is the zero Addr if pick finds none. The handle
// is written first, so that it leads to every address that it has.
func (a *Allocator) take(ctx context.Context, cidr netip.Prefix, to owner, h *handleEditor,
	pick func(*block) netip.Addr) (netip.Addr, error) {
	var addr netip.Addr
	raised := false
	err := a.edit(ctx, cidr, func(b *block) (bool, error) {
		if addr = pick(b); !addr.IsValid() {
			return false, nil
		}
		b.assign(addr, to)
		raised = true
		return true, h.setCount(ctx, cidr, b.count(h.id))
	})
	stored := a.blocks[cidr]
	switch {
	case err != nil:
		return netip.Addr{}, err
	case addr.IsValid() && stored != nil:
		a.held[addr] = to
		return addr, nil
	case !raised:
		return netip.Addr{}, nil
	case stored == nil:
		return netip.Addr{}, h.setCount(ctx, cidr, 0)
	}
	return netip.Addr{}, h.setCount(ctx, cidr, stored.spec.count(h.id))
}

// free releases those of a handle's addresses in a block that pass a test. The handle is lowered first: if the
// work is interrupted, Reclaim finds an address that is left, while nothing would lead it to a handle.
func (a *Allocator) free(ctx context.Context, cidr netip.Prefix, h *handleEditor, test func(netip.Addr, owner) bool) error {
	left := 0
	err := a.edit(ctx, cidr, func(b *block) (changed bool, _ error) {
		for addr, o := range b.owners() {
			if o.handle() == h.id && test(addr, o) {
				b.release(addr, a.Now(), a.view.Config.cooldown())
				changed = true
			}
		}
		if left = b.count(h.id); !changed {
			return false, nil
		}
		return true, h.setCount(ctx, cidr, left)
	})
	if err != nil {
		return err
	} else if a.blocks[cidr] == nil {
		left = 0
	}
	return h.setCount(ctx, cidr, left)
}

func (a *Allocator) handle(id string) *handleEditor { return &handleEditor{api: a.API, id: id} }
