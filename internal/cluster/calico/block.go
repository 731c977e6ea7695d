package calico

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/netip"
	"strings"
)

// Block is what routing needs of an IPAMBlock's spec. Most allocations leave it as it is.
type Block struct {
	// CIDR is not valid for a block that is being deleted.
	CIDR netip.Prefix
	// Node is the one that the block has an affinity to, or empty.
	Node string
	// Borrowed are the addresses that other nodes have, in order.
	Borrowed []Borrowed
}

// Borrowed is an address of a block that is in use on another node than the block's.
type Borrowed struct {
	Addr netip.Addr
	Node string
}

// UnmarshalJSON implements json.Unmarshaler.
func (b *Block) UnmarshalJSON(text []byte) error {
	var spec struct {
		CIDR        CIDR
		Affinity    string
		Deleted     bool
		Allocations []*int
		Attributes  []struct{ Secondary struct{ Node string } }
	}
	if err := json.Unmarshal(text, &spec); err != nil || spec.Deleted {
		return err
	} else if !spec.CIDR.IsValid() {
		return errors.New("it has no cidr")
	}
	*b = Block{CIDR: spec.CIDR.Prefix}
	if node, isHost := strings.CutPrefix(spec.Affinity, "host:"); isHost {
		b.Node = node
	}
	for ordinal, index := range spec.Allocations {
		if index == nil || *index < 0 || *index >= len(spec.Attributes) {
			continue
		}
		if node, addr := spec.Attributes[*index].Secondary.Node, AddrAt(b.CIDR, ordinal); node != "" && node != b.Node && b.CIDR.Contains(addr) {
			b.Borrowed = append(b.Borrowed, Borrowed{addr, node})
		}
	}
	return nil
}

// AddrAt returns the address that has an ordinal in a block.
func AddrAt(block netip.Prefix, ordinal int) netip.Addr {
	bytes := block.Addr().AsSlice()
	low := bytes[len(bytes)-4:]
	binary.BigEndian.PutUint32(low, binary.BigEndian.Uint32(low)+uint32(ordinal))
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

// Affinity is the spec of a BlockAffinity.
type Affinity struct {
	CIDR                       CIDR
	Node, Type, State, Deleted string
}

// Confirmed reports whether a node has the block, and may advertise it. The oldest releases wrote no state.
func (a Affinity) Confirmed() bool {
	return cmp.Or(a.State, "confirmed") == "confirmed" && cmp.Or(a.Type, "host") == "host" && a.Deleted != "true"
}
