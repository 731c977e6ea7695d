package ipam

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

// The seed is fixed, and -rapid.seed chooses another.
func TestMain(m *testing.M) { proptest.Main(m, 100) }

func between(first, last netip.Addr) []netip.Addr {
	all := []netip.Addr{first}
	for addr := first; addr != last; {
		addr = addr.Next()
		all = append(all, addr)
	}
	return all
}

// drawSet draws small ranges of one family, some at the ends of the address space.
func drawSet(t *rapid.T) (set RangeSet) {
	bases := rapid.SampledFrom([][]string{
		{"0.0.0.0", "10.0.0.240", "10.0.1.0", "255.255.255.240"},
		{"::", "fd00::fff0", "fd00::1:0", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff0"},
	}).Draw(t, "family")
	for _, text := range rapid.SliceOfNDistinct(rapid.SampledFrom(bases), 1, 3, rapid.ID).Draw(t, "subnets") {
		base := netip.MustParseAddr(text)
		r, err := NewRange(netip.PrefixFrom(base, base.BitLen()-rapid.IntRange(2, 4).Draw(t, "host bits")))
		if err != nil {
			t.Fatal(err)
		}
		usable := between(r.Start, r.End)
		start := rapid.IntRange(0, len(usable)-1).Draw(t, "start")
		r.Start, r.End = usable[start], rapid.SampledFrom(usable[start:]).Draw(t, "end")
		r.Gateway = rapid.SampledFrom(usable).Draw(t, "gateway")
		set = append(set, r)
	}
	return set
}

// inTurn is the slow model of RangeSet.After.
func inTurn(set RangeSet, last netip.Addr) []netip.Addr {
	var all []netip.Addr
	for _, r := range set {
		all = append(all, between(r.Start, r.End)...)
	}
	next := slices.Index(all, last) + 1
	return slices.DeleteFunc(slices.Concat(all[next:], all[:next]), func(addr netip.Addr) bool {
		return slices.ContainsFunc(set, func(r Range) bool { return r.Gateway == addr })
	})
}

func TestNewRangeSpansItsSubnet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		addr, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
		subnet := netip.PrefixFrom(addr, rapid.IntRange(0, addr.BitLen()-2).Draw(t, "bits")).Masked()
		r, err := NewRange(subnet)
		last := r.End
		if addr.Is4() {
			last = last.Next()
		}
		if err != nil || r.Start.Prev() != subnet.Addr() || r.Gateway != r.Start || !subnet.Contains(last) || subnet.Contains(last.Next()) {
			t.Fatalf("%s gave %s, gateway %s (%v)", subnet, r, r.Gateway, err)
		}
	})
}

func TestBothHalvesOfTheSmallestSubnetAreUsable(t *testing.T) {
	for _, text := range []string{"0.0.0.0/31", "255.255.255.254/31", "fd00::/127"} {
		subnet := netip.MustParsePrefix(text)
		r, err := NewRange(subnet)
		if got := slices.Collect(RangeSet{r}.After(netip.Addr{})); err != nil || r.Gateway != subnet.Addr() || !slices.Equal(got, []netip.Addr{subnet.Addr().Next()}) {
			t.Errorf("%s gives %v, with the gateway %s (%v)", subnet, got, r.Gateway, err)
		}
	}
}

func TestOverlapsMeansASharedAddress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ranges := slices.Concat(drawSet(t), drawSet(t))
		for _, a := range ranges {
			for _, b := range ranges {
				others := between(b.Start, b.End)
				want := slices.ContainsFunc(between(a.Start, a.End), func(addr netip.Addr) bool { return slices.Contains(others, addr) })
				if a.Overlaps(b) != want {
					t.Fatalf("%s overlaps %s: want %t", a, b, want)
				}
			}
		}
	})
}

func TestAfterGoesRoundOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set := drawSet(t)
		r := rapid.SampledFrom(set).Draw(t, "range")
		last := rapid.SampledFrom(append(between(r.Start, r.End), netip.Addr{}, netip.MustParseAddr("192.0.2.1"))).Draw(t, "last")
		if got, want := slices.Collect(set.After(last)), inTurn(set, last); !slices.Equal(got, want) {
			t.Fatalf("%s after %s: got %v, want %v", set, last, got, want)
		}
	})
}

func TestStoreFollowsAModel(t *testing.T) {
	tempDir := t.TempDir
	rapid.Check(t, func(t *rapid.T) {
		dir := tempDir()
		request := Request{Store: ledger.Store{Dir: dir}, Sets: []RangeSet{drawSet(t)}}
		stores := Stores{&ledger.Ledger{RunDir: tempDir()}}
		if err := stores.Verify(dir, nil); err != nil {
			t.Fatal(err)
		}
		// Some names begin with others, as a corrupt file's would.
		owners := rapid.Custom(func(t *rapid.T) Owner {
			return Owner{rapid.SampledFrom([]string{"c1", "c10", "c2"}).Draw(t, "ID"), rapid.SampledFrom([]string{"eth0", "net1"}).Draw(t, "name")}
		})
		held, cursor := map[netip.Addr]Owner{}, netip.Addr{}
		t.Repeat(map[string]func(*rapid.T){
			"reserve": func(t *rapid.T) {
				owner := owners.Draw(t, "owner")
				free := slices.DeleteFunc(inTurn(request.Sets[0], cursor), func(addr netip.Addr) bool { return held[addr] != Owner{} })
				ips, err := stores.Reserve(request, owner, func([]cni.IP) error { return nil })
				if _, full := errors.AsType[*UnavailableError](err); full != (len(free) == 0) {
					t.Fatalf("with %v free: Reserve gave %v", free, err)
				} else if full {
					return
				} else if err != nil || ips[0].Address.Addr() != free[0] {
					t.Fatalf("got %v (%v), want %s", ips, err, free[0])
				}
				cursor, held[free[0]] = free[0], owner
			},
			"fail to record": func(t *rapid.T) {
				if _, err := stores.Reserve(request, owners.Draw(t, "owner"), func([]cni.IP) error { return os.ErrPermission }); err == nil {
					t.Fatal("leased without a record")
				}
			},
			"release, perhaps late": func(t *rapid.T) {
				owner, r := owners.Draw(t, "owner"), rapid.SampledFrom(request.Sets[0]).Draw(t, "range")
				addr := rapid.SampledFrom(between(r.Start, r.End)).Draw(t, "address")
				if err := stores.Release(ledger.Leases{Store: request.Store, Addresses: []netip.Prefix{netip.PrefixFrom(addr, r.Subnet.Bits())}}, owner, nil); err != nil {
					t.Fatal(err)
				}
				if held[addr] == owner {
					delete(held, addr)
				}
			},
			"": func(t *rapid.T) {
				leases, err := List(dir)
				if err != nil || len(leases) != len(held) || slices.ContainsFunc(leases, func(l Lease) bool { return held[l.Addr] != l.Owner() }) {
					t.Fatalf("the store has %v (%v), want %v", leases, err, held)
				}
			},
		})
	})
}
