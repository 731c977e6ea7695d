package cluster

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// nth returns a network's subnet that is so many bits longer. It sets bits one by one, to share nothing with shift.
func nth(network netip.Prefix, extra, number int) netip.Prefix {
	raw := network.Addr().AsSlice()
	for i := range extra {
		at := network.Bits() + i
		raw[at/8] |= byte(number>>(extra-1-i)&1) << (7 - at%8)
	}
	addr, _ := netip.AddrFromSlice(raw)
	return netip.PrefixFrom(addr, network.Bits()+extra)
}

func within(t *rapid.T, network netip.Prefix, mostExtra int) netip.Prefix {
	extra := rapid.IntRange(0, mostExtra).Draw(t, "extra bits")
	return nth(network, extra, rapid.IntRange(0, 1<<extra-1).Draw(t, "number"))
}

func TestFreeIsEverySubnetThatOverlapsNoneTaken(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Some end where the addresses do.
		network := netip.MustParsePrefix(rapid.SampledFrom([]string{"10.244.0.0/16", "10.0.3.0/24", "255.255.240.0/20", "fd00:1::/61", "ffff:ffff::/32"}).Draw(t, "network"))
		extra := rapid.IntRange(2, 6).Draw(t, "extra bits")
		first := rapid.IntRange(0, 1<<extra-1).Draw(t, "first")
		last := rapid.IntRange(first, 1<<extra-1).Draw(t, "last")
		pool, err := poolKeys{network.Bits() + extra, nth(network, extra, first).Addr().String(), nth(network, extra, last).Addr().String()}.pool(network)
		if err != nil {
			t.Fatal(err)
		}
		// Nodes of an earlier configuration have subnets of other sizes, and beside the network.
		around := netip.PrefixFrom(network.Addr(), network.Bits()-1).Masked()
		taken := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) netip.Prefix { return within(t, around, extra+3) }), 0, 12).Draw(t, "taken")
		slices.SortFunc(taken, netip.Prefix.Compare)

		var want []netip.Prefix
		for number := range 1 << extra {
			subnet, inPool := nth(network, extra, number), first <= number && number <= last
			if pool.Has(subnet) != inPool || pool.Has(nth(subnet, 1, 0)) {
				t.Fatalf("the pool %s is wrong about %s or its half", pool, subnet)
			} else if inPool && !slices.ContainsFunc(taken, subnet.Overlaps) {
				want = append(want, subnet)
			}
		}
		if got := slices.Collect(pool.Free(taken)); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestFreeStepsOverAHugeSubnet(t *testing.T) {
	pool, err := poolKeys{bits: 112}.pool(netip.MustParsePrefix("fd00::/16"))
	if err != nil {
		t.Fatal(err)
	}
	var first netip.Prefix
	for first = range pool.Free([]netip.Prefix{netip.MustParsePrefix("fd00::/17")}) {
		break
	}
	if want := netip.MustParsePrefix("fd00:8000::/112"); first != want {
		t.Errorf("got %s, want %s", first, want)
	}
}
