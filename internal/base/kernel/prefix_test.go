package kernel

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 1000) }

func TestAggregateHoldsTheSameAddresses(t *testing.T) {
	bases := []netip.Addr{netip.MustParseAddr("10.0.0.0"), netip.MustParseAddr("fd00::")}
	at := func(base netip.Addr, offset int) netip.Addr {
		raw := base.AsSlice()
		raw[len(raw)-1] = byte(offset)
		return Addr(raw)
	}
	rapid.Check(t, func(t *rapid.T) {
		given := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) netip.Prefix {
			addr := at(rapid.SampledFrom(bases).Draw(t, "base"), rapid.IntRange(0, 31).Draw(t, "offset"))
			return netip.PrefixFrom(addr, addr.BitLen()-rapid.IntRange(0, 3).Draw(t, "size")).Masked()
		}), 0, 24).Draw(t, "prefixes")
		ranges := Aggregate(given)
		for _, base := range bases {
			for offset := range 64 {
				if addr := SingleIP(at(base, offset)); Covers(given, addr) != Covers(ranges, addr) {
					t.Fatalf("%v and %v differ at %s", given, ranges, addr)
				}
			}
		}
		for i := 1; i < len(ranges); i++ {
			a, b := ranges[i-1], ranges[i]
			if a.Overlaps(b) || a.Bits() == b.Bits() && netip.PrefixFrom(a.Addr(), a.Bits()-1).Contains(b.Addr()) {
				t.Fatalf("%s and %s could be one", a, b)
			}
		}
		if !slices.IsSortedFunc(ranges, netip.Prefix.Compare) {
			t.Fatalf("%v is out of order", ranges)
		}
	})
}

func TestWithoutLeavesJustTheOtherAddresses(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := func(label string) netip.Prefix {
			addr := netip.AddrFrom4([4]byte{255, 255, 255, rapid.Byte().Draw(t, label)})
			return netip.PrefixFrom(addr, rapid.SampledFrom([]int{0, 24, 25, 27, 30, 32}).Draw(t, "bits")).Masked()
		}
		whole, hole := draw("whole"), draw("hole")
		rest := Without([]netip.Prefix{whole}, hole)
		for addr := netip.MustParseAddr("255.255.254.255"); addr.IsValid(); addr = addr.Next() {
			if got, want := Covers(rest, SingleIP(addr)), whole.Contains(addr) && !hole.Contains(addr); got != want {
				t.Fatalf("%v has %s: %t, want %t", rest, addr, got, want)
			}
		}
	})
}
