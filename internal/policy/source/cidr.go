package source

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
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

// rangesOf returns the addresses of a network without those of some of its subnets, in order.
func rangesOf(network string, except ...string) (ranges []policy.Range, _ error) {
	whole, err := parseCIDR(network)
	if err != nil {
		return nil, fmt.Errorf("%.60q is not a CIDR", network)
	}
	var holes []netip.Prefix
	for _, text := range except {
		if hole, err := parseCIDR(text); err != nil {
			return nil, fmt.Errorf("%.60q is not a CIDR", text)
		} else if hole.Overlaps(whole) {
			holes = append(holes, hole)
		}
	}
	slices.SortFunc(holes, netip.Prefix.Compare)
	next, end := whole.Addr(), kernel.LastOf(whole)
	for _, hole := range holes {
		if next.Less(hole.Addr()) {
			ranges = append(ranges, policy.Range{First: next, Last: hole.Addr().Prev()})
		}
		if last := kernel.LastOf(hole); !last.Less(end) {
			return ranges, nil
		} else if !last.Less(next) {
			next = last.Next()
		}
	}
	return append(ranges, policy.Range{First: next, Last: end}), nil
}
