package ipam

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cni"
)

// search looks for one address in some pools. Each of its steps returns the zero Addr if it finds none.
type search struct {
	*Allocator
	pools  []calico.Pool
	owner  owner
	handle *handleEditor
	// avoided has the pools' parts that are off limits.
	avoided []netip.Prefix
	// listed has the pools' blocks as the server has listed them, once the view has not sufficed. taken has all blocks' ranges.
	listed []*object[block]
	taken  []netip.Prefix
}

// minClaimAge is how long an empty block is safe from other nodes, so that its node has time to use it.
const minClaimAge = time.Minute

// find takes the steps in Calico's order: the node's blocks, a new block, another node's empty block, and a borrowed address.
func (s *search) find(ctx context.Context) (netip.Addr, error) {
	s.avoided = s.view.offLimits(s.pools...)
	for _, step := range []func(context.Context) (netip.Addr, error){
		s.inHeld, s.inOwnBlocks, s.inUnseenBlock, s.listBlocks, s.inOwnBlocks, s.inUnclaimedBlock, s.inEmptyBlock, s.borrow,
	} {
		if addr, err := step(ctx); addr.IsValid() || err != nil {
			return addr, err
		}
	}
	ranges := rangesOf(s.pools)
	switch config := s.view.Config; {
	case !config.claimsBlocks():
		return netip.Addr{}, cni.NoAddress.Errorf("this node's blocks in %v are full, and the IPAMConfig turns autoAllocateBlocks off",
			ranges)
	case !s.mayClaim():
		return netip.Addr{}, cni.NoAddress.Errorf("this node's blocks in %v are full, and it may have no more than %d; "+
			"raise maxBlocksPerHost in the IPAMConfig", ranges, config.maxBlocks())
	case config.StrictAffinity:
		return netip.Addr{}, cni.NoAddress.Errorf("no block is left in %v, and strictAffinity forbids borrowing; add an IPPool", ranges)
	}
	return netip.Addr{}, cni.NoAddress.Errorf("no address is left in %v; add an IPPool", ranges)
}

// inHeld finds the address that the owner has from an earlier request.
func (s *search) inHeld(ctx context.Context) (netip.Addr, error) {
	for addr, o := range s.held {
		if !o.is(s.owner) || !kernel.Covers(rangesOf(s.pools), kernel.SingleIP(addr)) {
			continue
		} else if err := s.takeFixed(ctx, addr, s.owner, s.handle, ifFree); !errors.Is(err, errTaken) {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}

// ownBlocks returns the node's blocks in the pools' order.
func (s *search) ownBlocks() (ordered []netip.Prefix) {
	own := map[netip.Prefix]bool{}
	for _, b := range s.view.Blocks {
		if b.Spec.Node == s.Node && s.taken == nil {
			own[b.Spec.CIDR] = true
		}
	}
	for cidr, b := range s.blocks {
		own[cidr] = b.spec.belongsTo(s.Node)
	}
	sorted := slices.SortedFunc(maps.Keys(own), netip.Prefix.Compare)
	for _, pool := range s.pools {
		for _, cidr := range sorted {
			if own[cidr] && kernel.Covers([]netip.Prefix{pool.CIDR}, cidr) && !slices.Contains(ordered, cidr) {
				ordered = append(ordered, cidr)
			}
		}
	}
	return ordered
}

func (s *search) mayClaim() bool {
	return s.view.Config.claimsBlocks() && len(s.ownBlocks()) < s.view.Config.maxBlocks()
}

func (s *search) unavailable(addr netip.Addr) bool {
	_, reserved := overlapping(s.view.Reserved, kernel.SingleIP(addr))
	_, avoided := overlapping(s.avoided, kernel.SingleIP(addr))
	_, held := s.held[addr]
	return reserved || avoided || held || s.isPublished(addr) || s.Host.Routes(addr)
}

func (s *search) hasRoom(b *object[block]) bool {
	return s.copyOf(b).spec.next(s.unavailable).IsValid()
}

// inBlock passes over a block that is malformed, which Repair reports.
func (s *search) inBlock(ctx context.Context, cidr netip.Prefix, borrow bool) (netip.Addr, error) {
	addr, err := s.take(ctx, cidr, s.owner, s.handle, func(b *block) netip.Addr {
		if !borrow && !b.belongsTo(s.Node) {
			return netip.Addr{}
		}
		return b.next(s.unavailable)
	})
	if errors.Is(err, errMalformed) {
		err = nil
	}
	return addr, err
}

// inOwnBlocks leaves the blocks that seem full until last, since each takes a request.
func (s *search) inOwnBlocks(ctx context.Context) (netip.Addr, error) {
	var full []netip.Prefix
	for _, cidr := range s.ownBlocks() {
		if cached := s.blocks[cidr]; cached != nil && !s.hasRoom(cached) {
			full = append(full, cidr)
		} else if addr, err := s.inBlock(ctx, cidr, false); addr.IsValid() || err != nil {
			return addr, err
		}
	}
	for _, cidr := range full {
		if addr, err := s.inBlock(ctx, cidr, false); addr.IsValid() || err != nil {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}

func (s *search) inClaimed(ctx context.Context, cidr netip.Prefix) (netip.Addr, error) {
	if own, err := s.claim(ctx, cidr); errors.Is(err, errMalformed) || errors.Is(err, errOverlap) {
		return netip.Addr{}, nil
	} else if !own {
		return netip.Addr{}, err
	}
	return s.inBlock(ctx, cidr, false)
}

// inNewBlock tries some blocks that are not taken.
func (s *search) inNewBlock(ctx context.Context, taken []netip.Prefix, tries int) (netip.Addr, error) {
	taken = kernel.Aggregate(slices.Concat(taken, s.avoided))
	for _, pool := range s.pools {
		for cidr := range unclaimed(pool, s.Node, taken, s.view.Reserved) {
			if tries--; tries < 0 || !s.mayClaim() {
				return netip.Addr{}, nil
			} else if addr, err := s.inClaimed(ctx, cidr); addr.IsValid() || err != nil {
				return addr, err
			}
		}
	}
	return netip.Addr{}, nil
}

// inUnseenBlock goes by the view. It also avoids the blocks that other nodes once had, since a server that was restored
// from a backup can lack blocks whose pods still run.
func (s *search) inUnseenBlock(ctx context.Context) (netip.Addr, error) {
	taken := slices.AppendSeq(slices.Collect(maps.Keys(s.foreign)), maps.Keys(s.blocks))
	for _, b := range s.view.Blocks {
		if b.Spec.CIDR.IsValid() {
			taken = append(taken, b.Spec.CIDR)
		}
	}
	return s.inNewBlock(ctx, taken, 8)
}

func (s *search) listBlocks(ctx context.Context) (netip.Addr, error) {
	var list struct{ Items []json.RawMessage }
	if err := s.API.Get(ctx, calico.Path("ipamblocks", ""), &list); err != nil {
		return netip.Addr{}, fmt.Errorf("list the IPAMBlocks: %w", err)
	}
	s.taken = []netip.Prefix{}
	clear(s.blocks)
	for _, item := range list.Items {
		b := new(object[block])
		if json.Unmarshal(item, b) != nil || b.spec.Deleted || !b.spec.CIDR.IsValid() {
			continue
		} else if s.taken = append(s.taken, b.spec.CIDR); b.spec.validate() != nil {
			continue
		} else if b.spec.belongsTo(s.Node) {
			s.blocks[b.spec.CIDR] = b
		} else if kernel.Covers(rangesOf(s.pools), b.spec.CIDR) {
			s.listed = append(s.listed, b)
		}
	}
	return netip.Addr{}, nil
}

func (s *search) inUnclaimedBlock(ctx context.Context) (netip.Addr, error) {
	return s.inNewBlock(ctx, s.taken, 1000)
}

// inEmptyBlock takes an empty block from another node. Without that, a small pool's blocks would be stranded.
func (s *search) inEmptyBlock(ctx context.Context) (netip.Addr, error) {
	idle := func(b *block) bool {
		return b.empty() && (b.ClaimTime == nil || s.Now().Sub(*b.ClaimTime) >= minClaimAge)
	}
	for _, b := range s.listed {
		if _, avoided := overlapping(s.avoided, b.spec.CIDR); avoided || !idle(&s.copyOf(b).spec) || !s.hasRoom(b) || !s.mayClaim() {
			continue
		}
		var err error
		if b.spec.Affinity == nil {
			err = s.edit(ctx, b.spec.CIDR, func(now *block) (bool, error) { return now.Affinity == nil && now.empty(), nil })
		} else if node, isHost := strings.CutPrefix(*b.spec.Affinity, hostAffinity("")); isHost {
			err = s.giveUp(ctx, node, b.spec.CIDR, idle)
		}
		if err != nil {
			return netip.Addr{}, err
		} else if addr, err := s.inClaimed(ctx, b.spec.CIDR); addr.IsValid() || err != nil {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}

// borrow takes an address from another node's block. As in Calico, a node that may claim no block does not borrow.
func (s *search) borrow(ctx context.Context) (netip.Addr, error) {
	if s.view.Config.StrictAffinity || !s.mayClaim() {
		return netip.Addr{}, nil
	}
	// The blocks that were claimed since the list are among those that the claims have read.
	candidates := slices.AppendSeq(s.listed, maps.Values(s.blocks))
	for _, b := range candidates {
		if !kernel.Covers(rangesOf(s.pools), b.spec.CIDR) || !s.hasRoom(b) {
			continue
		} else if addr, err := s.inBlock(ctx, b.spec.CIDR, true); addr.IsValid() || err != nil {
			return addr, err
		}
	}
	return netip.Addr{}, nil
}
