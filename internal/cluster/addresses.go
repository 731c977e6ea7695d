package cluster

import (
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// maxCountedBits limits a count of addresses. An IPv6 pool has more than a metric can count one by one.
const maxCountedBits = 32

// CountAddresses returns how many addresses some disjoint ranges have outside the holes, up to 2^32.
func CountAddresses(ranges, holes []netip.Prefix) (count uint64) {
	for _, hole := range holes {
		ranges = kernel.Without(ranges, hole)
	}
	for _, one := range ranges {
		count += 1 << min(one.Addr().BitLen()-one.Bits(), maxCountedBits)
	}
	return min(count, 1<<maxCountedBits)
}
