package shape

import (
	"math"
	"slices"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Runtimes have no way to leave the burst out, so they send one of these values to mean "no limit".
var placeholderBursts = []uint64{0, math.MaxInt32, math.MaxInt32 + 1, math.MaxUint32, math.MaxUint32 + 1}

// Any burst of at least this many bits, which is close to 4 GiB, is a placeholder too.
const largestBurstBits = 32e9

// NewBucket returns the bucket for a rate in bit/s and a burst in bits, on a link with this MTU.
func NewBucket(rate, burst uint64, mtu int) ledger.Bucket {
	if rate == 0 {
		return ledger.Bucket{}
	}
	// A frame larger than the bucket would never pass.
	frame := frameBytes(mtu)
	bytesPerSecond, bytes := rate/8, max(burst/8, frame)
	if Placeholder(burst) {
		bytes = max(bytesPerSecond/20, 4*frame)
	}
	return ledger.Bucket{BytesPerSecond: bytesPerSecond, BurstBytes: uint32(min(bytes, largestBurstBits/8))}
}

func frameBytes(mtu int) uint64 { return uint64(mtu) + 14 }

// Passes reports whether a limit's buckets have room for a frame of this MTU.
func Passes(limit ledger.Limit, mtu int) bool {
	return !slices.ContainsFunc([]ledger.Bucket{limit.Ingress, limit.Egress}, func(bucket ledger.Bucket) bool {
		return bucket != ledger.Bucket{} && uint64(bucket.BurstBytes) < frameBytes(mtu)
	})
}

// Placeholder reports whether a burst means that none was given.
func Placeholder(burst uint64) bool {
	return burst >= largestBurstBits || slices.Contains(placeholderBursts, burst)
}

// queueBytes returns the size of the queue: the burst, plus 25 ms of traffic.
func queueBytes(bucket ledger.Bucket) uint32 {
	return uint32(min(uint64(bucket.BurstBytes)+bucket.BytesPerSecond/40, math.MaxUint32))
}
