package kernel

import (
	"net/netip"
	"slices"
)

// Aggregate returns the fewest prefixes that hold exactly the same addresses, in order.
func Aggregate(prefixes []netip.Prefix) (ranges []netip.Prefix) {
	for _, next := range slices.SortedFunc(slices.Values(prefixes), netip.Prefix.Compare) {
		if len(ranges) > 0 && ranges[len(ranges)-1].Overlaps(next) {
			continue // The wider of two comes first.
		}
		for next = next.Masked(); len(ranges) > 0 && next.Bits() > 0; ranges = ranges[:len(ranges)-1] {
			last, parent := ranges[len(ranges)-1], netip.PrefixFrom(next.Addr(), next.Bits()-1).Masked()
			if last.Bits() != next.Bits() || last.Addr() != parent.Addr() {
				break
			}
			next = parent
		}
		ranges = append(ranges, next)
	}
	return ranges
}

// Coarsen widens ranges until there are no more than limit.
func Coarsen(ranges []netip.Prefix, limit int) []netip.Prefix {
	for len(ranges) > limit {
		longest := slices.MaxFunc(ranges, func(a, b netip.Prefix) int { return a.Bits() - b.Bits() }).Bits()
		wider := make([]netip.Prefix, len(ranges))
		for i, one := range ranges {
			wider[i] = netip.PrefixFrom(one.Addr(), min(one.Bits(), longest-1)).Masked()
		}
		ranges = Aggregate(wider)
	}
	return ranges
}

// Difference returns the values to add to have, and to remove from it, to get want.
func Difference[T comparable](have, want []T) (add, remove []T) {
	wanted := make(map[T]bool, len(have))
	for _, value := range have {
		wanted[value] = false
	}
	for _, value := range want {
		if _, known := wanted[value]; !known {
			add = append(add, value)
		}
		wanted[value] = true
	}
	for _, value := range have {
		if !wanted[value] {
			remove = append(remove, value)
		}
	}
	return add, remove
}

// SingleIP returns the /32 or /128 prefix of addr.
func SingleIP(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// LastOf returns the highest address in a prefix.
func LastOf(prefix netip.Prefix) netip.Addr {
	raw := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < 8*len(raw); bit++ {
		raw[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(raw)
	return last
}

// Covers reports whether one of the networks holds all of prefix.
func Covers(networks []netip.Prefix, prefix netip.Prefix) bool {
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Bits() <= prefix.Bits() && n.Contains(prefix.Addr()) })
}

// OfFamily returns those of the prefixes that belong to a family.
func OfFamily(prefixes []netip.Prefix, family Family) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return FamilyOf(p.Addr()) != family })
}

// Between returns the fewest prefixes that hold just the addresses from first to last, in order.
func Between(first, last netip.Addr) (prefixes []netip.Prefix) {
	for first.IsValid() && first.Compare(last) <= 0 {
		prefix := netip.PrefixFrom(first, 0)
		for prefix != prefix.Masked() || last.Less(LastOf(prefix)) {
			prefix = netip.PrefixFrom(first, prefix.Bits()+1)
		}
		prefixes, first = append(prefixes, prefix), LastOf(prefix).Next()
	}
	return prefixes
}

// Without returns the addresses of some prefixes that are not in hole.
func Without(prefixes []netip.Prefix, hole netip.Prefix) (rest []netip.Prefix) {
	for _, prefix := range prefixes {
		if !prefix.Overlaps(hole) {
			rest = append(rest, prefix)
		} else if prefix.Bits() < hole.Bits() {
			rest = slices.Concat(rest,
				Between(prefix.Masked().Addr(), hole.Masked().Addr().Prev()), Between(LastOf(hole).Next(), LastOf(prefix)))
		}
	}
	return rest
}
