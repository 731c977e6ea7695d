// Package ipam is host-local: address ranges, and leases kept in the reference
// plugin's own files under its own lock, so that the two can share a store.
package ipam

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Range is a run of addresses in one subnet. Its gateway is never leased.
type Range struct {
	Subnet              netip.Prefix
	Start, End, Gateway netip.Addr
}

// NewRange returns the usable addresses of a subnet, with the first as gateway.
func NewRange(subnet netip.Prefix) (Range, error) {
	if subnet != subnet.Masked() {
		return Range{}, fmt.Errorf("%s has host bits set; write %s", subnet, subnet.Masked())
	}
	if subnet.IsSingleIP() {
		return Range{}, fmt.Errorf("%s is too small to allocate from; use /%d or larger", subnet, subnet.Bits()-1)
	}
	first, end := subnet.Addr(), kernel.LastOf(subnet)
	if !IsPointToPoint(subnet) {
		if first = first.Next(); end.Is4() {
			end = end.Prev() // the broadcast address
		}
	}
	return Range{Subnet: subnet, Start: first, End: end, Gateway: first}, nil
}

// IsPointToPoint reports whether a subnet is a /31 or a /127, both of whose addresses are usable (RFC 3021 and RFC 6164).
func IsPointToPoint(subnet netip.Prefix) bool { return subnet.Bits() == subnet.Addr().BitLen()-1 }

// Contains reports whether addr lies between Start and End.
func (r Range) Contains(addr netip.Addr) bool {
	return r.Start.Compare(addr) <= 0 && addr.Compare(r.End) <= 0
}

// Overlaps reports whether the two share an address.
func (r Range) Overlaps(other Range) bool { return r.Contains(other.Start) || other.Contains(r.Start) }

func (r Range) String() string { return r.Start.String() + "-" + r.End.String() }

// RangeSet is ranges of one family. An attachment gets one address from each set.
type RangeSet []Range

func (s RangeSet) String() string {
	texts := make([]string, len(s))
	for i, r := range s {
		texts[i] = r.String()
	}
	return strings.Join(texts, ",")
}

func (s RangeSet) index(addr netip.Addr) int {
	return slices.IndexFunc(s, func(r Range) bool { return r.Contains(addr) })
}

// Contains reports whether a range of the set has addr.
func (s RangeSet) Contains(addr netip.Addr) bool { return s.index(addr) >= 0 }

// Leasable reports whether addr is in the set and is nobody's gateway.
func (s RangeSet) Leasable(addr netip.Addr) bool {
	return s.Contains(addr) && !slices.ContainsFunc(s, func(r Range) bool { return r.Gateway == addr })
}

// After yields each leasable address once, beginning after last, or at the
// start if last is not in the set. Going round delays the reuse of an address.
func (s RangeSet) After(last netip.Addr) iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		if !s.Contains(last) {
			last = s[len(s)-1].End
		}
		for i, addr := s.index(last), last; ; {
			if addr == s[i].End {
				i = (i + 1) % len(s)
				addr = s[i].Start
			} else {
				addr = addr.Next()
			}
			if s.Leasable(addr) && !yield(addr) || addr == last {
				return
			}
		}
	}
}
