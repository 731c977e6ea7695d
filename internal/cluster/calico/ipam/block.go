package ipam

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// block is the spec of an IPAMBlock. An ordinal is an address's place in it.
type block struct {
	CIDR netip.Prefix `json:"cidr"`
	// Affinity is "host:" and the name of the node that other nodes route the block to.
	Affinity  *string    `json:"affinity"`
	ClaimTime *time.Time `json:"affinityClaimTime"`
	// Allocations has, for each ordinal, an index into Attributes or nil.
	Allocations []*int `json:"allocations"`
	// Unallocated is a queue, so that an address rests for as long as possible.
	Unallocated []int       `json:"unallocated"`
	Attributes  []attribute `json:"attributes"`
	// Sequence counts the writes. SequenceOf has its value at each allocation, by which Calico's
	// controller notices that an address has changed hands since it judged it.
	Sequence       uint64            `json:"sequenceNumber"`
	SequenceOf     map[string]uint64 `json:"sequenceNumberForAllocation"`
	StrictAffinity bool              `json:"strictAffinity"`
	Deleted        bool              `json:"deleted"`
}

func (block) kind() (name, resource string) { return "IPAMBlock", "ipamblocks" }
func (b block) isDeleted() bool             { return b.Deleted }

// attribute says who has an address, or since when it cools down.
type attribute struct {
	owner
	ReleasedAt *time.Time `json:"releasedAt,omitempty"`
	// stored is the attribute as it was read, with the fields that Cleat does not know.
	stored json.RawMessage
}

func (a *attribute) UnmarshalJSON(data []byte) error {
	type plain attribute
	a.stored = slices.Clone(data)
	return json.Unmarshal(data, (*plain)(a))
}

func (a attribute) MarshalJSON() ([]byte, error) {
	if a.stored != nil {
		return a.stored, nil
	}
	type plain attribute
	return json.Marshal(plain(a))
}

// maxHostBits is that of the largest block that Calico allows.
const maxHostBits = 12

func hostBits(cidr netip.Prefix) int { return cidr.Addr().BitLen() - cidr.Bits() }

func hostAffinity(node string) string { return "host:" + node }

func newBlock(cidr netip.Prefix, node string, now time.Time) *object[block] {
	b := block{
		CIDR: cidr, Affinity: new(hostAffinity(node)), ClaimTime: new(now.UTC().Truncate(time.Second)),
		Allocations: make([]*int, 1<<hostBits(cidr)), Attributes: []attribute{}, SequenceOf: map[string]uint64{},
		// A block that is deleted and made again must not repeat its numbers.
		Sequence: uint64(now.UnixNano()),
	}
	for ordinal := range b.Allocations {
		b.Unallocated = append(b.Unallocated, ordinal)
	}
	return &object[block]{meta: kube.Meta{Name: nameOf(cidr)}, spec: b}
}

var errMalformed = errors.New("it is malformed")

// validate must succeed before any other method is called on a block that was read.
func (b *block) validate() error {
	switch {
	case !b.CIDR.IsValid() || b.CIDR != b.CIDR.Masked() || hostBits(b.CIDR) > maxHostBits || len(b.Allocations) != 1<<hostBits(b.CIDR):
		return fmt.Errorf("%w: it has %d allocations for the cidr %s", errMalformed, len(b.Allocations), b.CIDR)
	case slices.ContainsFunc(b.Allocations, func(i *int) bool { return i != nil && (*i < 0 || *i >= len(b.Attributes)) }):
		return fmt.Errorf("%w: an allocation has no attribute", errMalformed)
	case slices.ContainsFunc(b.Unallocated, func(ordinal int) bool { return ordinal < 0 || ordinal >= len(b.Allocations) }):
		return fmt.Errorf("%w: an unallocated address is outside it", errMalformed)
	}
	return nil
}

func (b *block) clone() block {
	c := *b
	c.Allocations, c.Unallocated = slices.Clone(b.Allocations), append([]int{}, b.Unallocated...)
	c.Attributes, c.SequenceOf = append([]attribute{}, b.Attributes...), map[string]uint64{}
	maps.Copy(c.SequenceOf, b.SequenceOf)
	return c
}

func (b *block) belongsTo(node string) bool {
	return b.Affinity != nil && *b.Affinity == hostAffinity(node)
}

func (b *block) address(ordinal int) netip.Addr { return calico.AddrAt(b.CIDR, ordinal) }

func (b *block) ordinal(addr netip.Addr) int {
	raw := addr.As16()
	return int(binary.BigEndian.Uint16(raw[14:])) & (len(b.Allocations) - 1)
}

// attributeOf returns nil for an address that is free.
func (b *block) attributeOf(addr netip.Addr) *attribute {
	if i := b.Allocations[b.ordinal(addr)]; i != nil {
		return &b.Attributes[*i]
	}
	return nil
}

// owners yields the addresses that are allocated, and do not just cool down.
func (b *block) owners() iter.Seq2[netip.Addr, owner] {
	return func(yield func(netip.Addr, owner) bool) {
		for ordinal, i := range b.Allocations {
			if i != nil && b.Attributes[*i].ReleasedAt == nil && !yield(b.address(ordinal), b.Attributes[*i].owner) {
				return
			}
		}
	}
}

// count returns how many of the addresses a handle has.
func (b *block) count(handle string) (n int) {
	for _, o := range b.owners() {
		if o.handle() == handle {
			n++
		}
	}
	return n
}

// windowsHandle has the addresses that a Windows node sets aside in each of its blocks.
const windowsHandle = "windows-reserved-ipam-handle"

func (b *block) empty() bool {
	return !slices.ContainsFunc(b.Allocations, func(i *int) bool { return i != nil && b.Attributes[*i].Handle != windowsHandle })
}

// next returns the first address in the queue that need not be skipped, or the zero Addr.
func (b *block) next(skip func(netip.Addr) bool) netip.Addr {
	for _, ordinal := range b.Unallocated {
		if b.Allocations[ordinal] == nil && !skip(b.address(ordinal)) {
			return b.address(ordinal)
		}
	}
	return netip.Addr{}
}

// assign gives an address to an owner, whoever has it now.
func (b *block) assign(addr netip.Addr, to owner) { b.set(b.ordinal(addr), &attribute{owner: to}) }

// release frees an address, or lets it cool down first.
func (b *block) release(addr netip.Addr, now time.Time, cooldown time.Duration) {
	if cooldown > 0 {
		b.set(b.ordinal(addr), &attribute{ReleasedAt: new(now.UTC().Truncate(time.Second))})
	} else {
		b.set(b.ordinal(addr), nil)
	}
}

// endCooldowns frees the addresses that have cooled down.
func (b *block) endCooldowns(now time.Time, cooldown time.Duration) {
	for ordinal := range b.Allocations {
		i := b.Allocations[ordinal]
		if i != nil && b.Attributes[*i].ReleasedAt != nil && now.Sub(*b.Attributes[*i].ReleasedAt) >= cooldown {
			b.set(ordinal, nil)
		}
	}
}

// set gives an ordinal an attribute, or puts it at the end of the queue. It drops the attributes that no address has.
func (b *block) set(ordinal int, to *attribute) {
	b.Unallocated = slices.DeleteFunc(b.Unallocated, func(other int) bool { return other == ordinal })
	if to == nil {
		b.Allocations[ordinal], b.Unallocated = nil, append(b.Unallocated, ordinal)
		delete(b.SequenceOf, strconv.Itoa(ordinal))
	} else {
		b.Allocations[ordinal], b.Attributes = new(len(b.Attributes)), append(b.Attributes, *to)
		b.SequenceOf[strconv.Itoa(ordinal)] = b.Sequence
	}
	kept, moved := []attribute{}, make([]*int, len(b.Attributes))
	for at, i := range b.Allocations {
		if i == nil {
			continue
		} else if moved[*i] == nil {
			moved[*i], kept = new(len(kept)), append(kept, b.Attributes[*i])
		}
		b.Allocations[at] = moved[*i]
	}
	b.Attributes = kept
}
