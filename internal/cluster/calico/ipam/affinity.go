package ipam

import (
	"context"
	"crypto/sha256"
	"crypto/sha3"
	"encoding/base32"
	"errors"
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// affinity is the spec of a BlockAffinity, by which a node finds its blocks and advertises them. The block itself decides
// whose it is.
type affinity struct {
	CIDR    netip.Prefix `json:"cidr"`
	Node    string       `json:"node"`
	Type    string       `json:"type"`
	State   string       `json:"state"`
	Deleted string       `json:"deleted"`
}

func (affinity) kind() (name, resource string) { return "BlockAffinity", "blockaffinities" }
func (a affinity) isDeleted() bool             { return a.Deleted == "true" }

// The states of an affinity.
const (
	pending         = "pending"
	confirmed       = "confirmed"
	pendingDeletion = "pendingDeletion"
)

func affinityName(node string, cidr netip.Prefix) string {
	const maxName, hashDigits = 252, 11
	block := nameOf(cidr)
	if name := node + "-" + block; len(name) <= maxName {
		return name
	}
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte(node+"+"+block)))[:hashDigits]
	return node[:maxName-len(block)-hashDigits-2] + "-" + block + "-" + hash
}

// affinityLabels returns the labels without which Calico's plugin does not find an affinity.
func affinityLabels(node string, cidr netip.Prefix) map[string]string {
	hash := sha3.Sum256([]byte(node))
	return map[string]string{
		"projectcalico.org/affinity-type": "host",
		"projectcalico.org/hostname-hash": base32.StdEncoding.WithPadding(base32.NoPadding).EncodeToString(hash[:]),
		"projectcalico.org/ip-version":    kernel.Pick(kernel.FamilyOf(cidr.Addr()), "4", "6"),
	}
}

// loadAffinity returns a node's affinity for a block. If there is none, it returns one that has no state and is not stored.
func (a *Allocator) loadAffinity(ctx context.Context, node string, cidr netip.Prefix) (*object[affinity], error) {
	name := affinityName(node, cidr)
	found, err := load[affinity](ctx, a.API, name)
	if found == nil {
		found = &object[affinity]{meta: kube.Meta{Name: name}, spec: affinity{CIDR: cidr, Node: node}}
	}
	return found, err
}

func (a *Allocator) saveAffinity(ctx context.Context, o *object[affinity], state string) error {
	o.spec.State, o.spec.Type, o.spec.Deleted, o.labels = state, "host", "false", affinityLabels(o.spec.Node, o.spec.CIDR)
	return o.save(ctx, a.API)
}

func (a *Allocator) deleteAffinity(ctx context.Context, o *object[affinity]) error {
	if o.meta.ResourceVersion == "" {
		return nil
	}
	return o.delete(ctx, a.API)
}

// claim makes a block for this node, and reports whether the block is this node's. Of several nodes, the one that creates
// the block's object wins.
func (a *Allocator) claim(ctx context.Context, cidr netip.Prefix) (own bool, _ error) {
	err := a.settle(ctx, cidr, true)
	b := a.blocks[cidr]
	return err == nil && b != nil && b.spec.belongsTo(a.Node), err
}

// settle makes this node's affinity agree with a block. It makes a missing block with create, or for a confirmed
// affinity, by which an administrator can give a node a block.
func (a *Allocator) settle(ctx context.Context, cidr netip.Prefix, create bool) error {
	return retry(ctx, func() error {
		own, err := a.loadAffinity(ctx, a.Node, cidr)
		if err != nil {
			return err
		}
		b, err := a.read(ctx, cidr)
		switch {
		case err != nil:
			return err
		case b == nil && (create || own.spec.State == confirmed && a.view.blockFor(cidr.Addr()) == cidr):
			if other := a.overlappedBy(cidr); other.IsValid() {
				return fmt.Errorf("a new block %s %w %s, which has another size; move that block's pods to free it", cidr, errOverlap, other)
			}
			b = newBlock(cidr, a.Node, a.Now())
		case b == nil || !b.spec.belongsTo(a.Node):
			return a.deleteAffinity(ctx, own)
		case own.spec.State == confirmed:
			return nil
		}
		// The block is written between the two states even if it exists. That defeats anybody who is about to delete it.
		if err := a.saveAffinity(ctx, own, pending); err != nil {
			return err
		} else if err := a.write(ctx, b); err != nil {
			return err
		}
		return a.saveAffinity(ctx, own, confirmed)
	})
}

var errOverlap = errors.New("would overlap the block")

// overlappedBy returns a block of another size that shares addresses with a range, as one of an earlier pool can. The
// server would accept both, since their names differ.
func (a *Allocator) overlappedBy(cidr netip.Prefix) netip.Prefix {
	for other := range a.blocks {
		if other != cidr && other.Overlaps(cidr) {
			return other
		}
	}
	for _, b := range a.view.Blocks {
		if other := b.Spec.CIDR; other != cidr && other.Overlaps(cidr) {
			return other
		}
	}
	return netip.Prefix{}
}

// giveUp takes a block from a node, if it passes the test. An empty block is deleted. Any other stays without an
// affinity, for the nodes that have borrowed from it.
func (a *Allocator) giveUp(ctx context.Context, node string, cidr netip.Prefix, test func(*block) bool) error {
	return retry(ctx, func() error {
		theirs, err := a.loadAffinity(ctx, node, cidr)
		if err != nil {
			return err
		}
		b, err := a.read(ctx, cidr)
		switch {
		case err != nil:
			return err
		case b == nil || !b.spec.belongsTo(node):
			return a.deleteAffinity(ctx, theirs)
		case !test(&b.spec):
			return nil
		case theirs.meta.ResourceVersion != "":
			if err := a.saveAffinity(ctx, theirs, pendingDeletion); err != nil {
				return err
			}
		}
		b.spec.Affinity, b.spec.ClaimTime = nil, nil
		if err := a.write(ctx, b); err != nil {
			return err
		}
		return a.deleteAffinity(ctx, theirs)
	})
}
