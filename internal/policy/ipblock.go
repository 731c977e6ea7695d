package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// parseCIDR also takes what old API servers let through: leading zeros, which they read as decimal, and IPv4 in IPv6's mapped form.
func parseCIDR(text string) (netip.Prefix, error) {
	if address, bits, _ := strings.Cut(text, "/"); !strings.Contains(text, ":") {
		trim := func(number string) string {
			return strings.TrimLeft(number[:max(len(number)-1, 0)], "0") + number[max(len(number)-1, 0):]
		}
		numbers := strings.Split(address, ".")
		for i := range numbers {
			numbers[i] = trim(numbers[i])
		}
		text = strings.Join(numbers, ".") + "/" + trim(bits)
	}
	prefix, err := netip.ParsePrefix(text)
	if prefix = prefix.Masked(); prefix.Addr().Is4In6() {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return prefix, err
}

// spans returns the block's addresses, in order. A block with any invalid CIDR has none.
func (b *IPBlock) spans() (spans []span) {
	whole, err := parseCIDR(b.CIDR)
	if err != nil {
		return nil
	}
	var holes []netip.Prefix
	for _, text := range b.Except {
		if hole, err := parseCIDR(text); err != nil {
			return nil
		} else if hole.Overlaps(whole) {
			holes = append(holes, hole)
		}
	}
	slices.SortFunc(holes, netip.Prefix.Compare)
	next, end := whole.Addr(), kernel.LastOf(whole)
	for _, hole := range holes {
		if next.Less(hole.Addr()) {
			spans = append(spans, span{next, hole.Addr().Prev()})
		}
		if last := kernel.LastOf(hole); !last.Less(end) {
			return spans
		} else if !last.Less(next) {
			next = last.Next()
		}
	}
	return append(spans, span{next, end})
}
