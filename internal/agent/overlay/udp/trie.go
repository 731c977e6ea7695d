package udp

import (
	"encoding/binary"
	"net/netip"
	"sync/atomic"
)

// trie maps IPv4 prefixes to values. It takes one writer and any number of
// readers, with no lock. No operation visits more than 33 nodes.
type trie[T any] struct {
	value    atomic.Pointer[T]
	children [2]atomic.Pointer[trie[T]]
}

func bitsOf(addr netip.Addr) uint32 {
	bytes := addr.As4()
	return binary.BigEndian.Uint32(bytes[:])
}

// match returns the value of the longest prefix that holds addr, or nil.
func (t *trie[T]) match(addr netip.Addr) (best *T) {
	for path := bitsOf(addr); t != nil; t, path = t.children[path>>31].Load(), path<<1 {
		if value := t.value.Load(); value != nil {
			best = value
		}
	}
	return best
}

// get returns the value of that very prefix, or nil.
func (t *trie[T]) get(prefix netip.Prefix) *T {
	path := bitsOf(prefix.Addr())
	for range prefix.Bits() {
		if t, path = t.children[path>>31].Load(), path<<1; t == nil {
			return nil
		}
	}
	return t.value.Load()
}

// set gives a prefix its value. Nil removes it.
func (t *trie[T]) set(prefix netip.Prefix, value *T) {
	t.store(bitsOf(prefix.Addr()), prefix.Bits(), value)
}

func (t *trie[T]) store(path uint32, depth int, value *T) {
	if depth == 0 {
		t.value.Store(value)
		return
	}
	branch := &t.children[path>>31]
	child := branch.Load()
	if child == nil {
		child = new(trie[T])
	}
	if child.store(path<<1, depth-1, value); child.empty() {
		child = nil
	}
	branch.Store(child)
}

func (t *trie[T]) empty() bool {
	return t.value.Load() == nil && t.children[0].Load() == nil && t.children[1].Load() == nil
}

func (t *trie[T]) appendTo(values []T) []T {
	if t == nil {
		return values
	}
	if value := t.value.Load(); value != nil {
		values = append(values, *value)
	}
	return t.children[1].Load().appendTo(t.children[0].Load().appendTo(values))
}
