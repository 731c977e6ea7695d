package shape

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

// The seed is fixed, and -rapid.seed chooses another.
func TestMain(m *testing.M) { proptest.Main(m, 2000) }

var (
	rates = rapid.Uint64Min(8)
	mtus  = rapid.IntRange(68, math.MaxUint16)
)

func TestEveryBucketPassesAFrame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rate, mtu := rates.Draw(t, "rate"), mtus.Draw(t, "mtu")
		bucket := NewBucket(rate, rapid.Uint64().Draw(t, "burst"), mtu)
		if bucket.BytesPerSecond != rate/8 || int64(bucket.BurstBytes) < int64(mtu)+14 || queueBytes(bucket) < bucket.BurstBytes {
			t.Fatalf("got %+v with a queue of %d", bucket, queueBytes(bucket))
		}
	})
}

func TestPlaceholdersGiveAShortBurst(t *testing.T) {
	placeholders := rapid.OneOf(rapid.SampledFrom([]uint64{0, 1<<31 - 1, 1<<32 - 1, 8*(1<<32-1) - 1}), rapid.Uint64Min(8<<32))
	rapid.Check(t, func(t *rapid.T) {
		rate, mtu := rates.Draw(t, "rate"), mtus.Draw(t, "mtu")
		bucket := NewBucket(rate, placeholders.Draw(t, "burst"), mtu)
		if uint64(bucket.BurstBytes) > max(rate/8/10, 4*uint64(mtu+14)) || bucket != NewBucket(rate, 0, mtu) {
			t.Fatalf("got %+v, want at most a tenth of a second or four frames", bucket)
		}
	})
}

func TestExplicitBurstsAreHonoured(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// The placeholders in this span are next to a power of two.
		bytes := rapid.Uint64Range(1514, 3_999_999_999).Filter(func(n uint64) bool { return n&(n-1) != 0 }).Draw(t, "bytes")
		if bucket := NewBucket(rates.Draw(t, "rate"), 8*bytes, 1500); uint64(bucket.BurstBytes) != bytes {
			t.Fatalf("got %+v", bucket)
		}
	})
}

func TestFasterIsNeverSmaller(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b, burst := rates.Draw(t, "a"), rates.Draw(t, "b"), rapid.Uint64().Draw(t, "burst")
		slow, fast := NewBucket(min(a, b), burst, 1500), NewBucket(max(a, b), burst, 1500)
		if fast.BurstBytes < slow.BurstBytes || queueBytes(fast) < queueBytes(slow) || NewBucket(0, burst, 1500) != (ledger.Bucket{}) {
			t.Fatalf("slow %+v, fast %+v", slow, fast)
		}
	})
}
