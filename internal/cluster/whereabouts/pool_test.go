package whereabouts

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

// The seed is fixed, and -rapid.seed chooses another.
func TestMain(m *testing.M) { proptest.Main(m, 2000) }

func poolOf(subnet string) *pool {
	p := new(pool)
	p.Spec.Range, p.Spec.Allocations = netip.MustParsePrefix(subnet), map[string]allocation{}
	return p
}

func TestNamesAreWhereaboutsOwn(t *testing.T) {
	for _, test := range []struct{ network, subnet, want string }{
		{"", "10.0.0.0/24", "10.0.0.0-24"}, {"blue-1", "10.0.0.0/24", "blue-1-10.0.0.0-24"}, {"", "fd00::/64", "fd00---64"},
	} {
		p := poolOf(test.subnet)
		if p.Metadata.Name = poolName(test.network, p.Spec.Range); p.Metadata.Name != test.want || p.network() != test.network {
			t.Errorf("%v: got the name %q, and from it the network %q", test, p.Metadata.Name, p.network())
		}
	}
	if got := objectName("", "fd00:1::"); got != "fd00-1--0" {
		t.Errorf("got %q, want a name that ends in a digit", got)
	}
}

func TestOffsets(t *testing.T) {
	wide, last := poolOf("fd00::/48"), netip.MustParseAddr("fd00:0:0:1::")
	if got := wide.offsetOf(last); got != "18446744073709551616" || wide.addressAt(got) != last {
		t.Errorf("got the offset %s, which leads to %s", got, wide.addressAt(got))
	}
	for _, offset := range []string{"", "x", "1.5", "4294967296", "-4294967296"} {
		if addr := poolOf("10.0.0.0/24").addressAt(offset); addr.IsValid() {
			t.Errorf("%q: got %s, want no address", offset, addr)
		}
	}
}

func TestAHolderCountsOnlyForItsAllocation(t *testing.T) {
	p, own := poolOf("10.0.0.0/24"), allocation{ID: "0123456789"}
	for _, want := range []holder{{node: "n1"}, {node: "n1", set: "db"}} {
		p.Metadata.Annotations, p.Spec.Allocations["1"] = map[string]string{holderKey("1"): want.text(own)}, own
		if got, known := p.holderOf("1"); !known || got != want {
			t.Errorf("got %v (%t), want %v", got, known, want)
		}
		p.Spec.Allocations["1"] = allocation{ID: "whereabouts"}
		if got, known := p.holderOf("1"); known {
			t.Errorf("another's allocation has the holder %v", got)
		}
	}
}

func TestFreeAgreesWithASearchOfEveryAddress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := poolOf(rapid.SampledFrom([]string{"10.0.0.0/27", "255.255.255.224/27", "fd00::/123"}).Draw(t, "subnet"))
		var all []netip.Addr
		for addr := p.Spec.Range.Addr(); p.Spec.Range.Contains(addr); addr = addr.Next() {
			all = append(all, addr)
		}
		one := rapid.SampledFrom(all)
		span := agentapi.Span{Subnet: p.Spec.Range, First: one.Draw(t, "first"), Last: one.Draw(t, "last")}
		for _, addr := range rapid.SliceOfN(one, 0, 3).Draw(t, "excluded") {
			span.Exclude = append(span.Exclude, netip.PrefixFrom(addr, addr.BitLen()-rapid.IntRange(0, 4).Draw(t, "size")).Masked())
		}
		taken, reserved := rapid.SliceOf(one).Draw(t, "taken"), rapid.SliceOf(one).Draw(t, "reserved")
		for _, addr := range taken {
			p.Spec.Allocations[p.offsetOf(addr)] = allocation{}
		}
		var wantFree, wantTaken netip.Addr
		for _, addr := range slices.Backward(all) {
			switch {
			case addr.Less(span.First) || span.Last.Less(addr) || slices.ContainsFunc(span.Exclude, func(e netip.Prefix) bool { return e.Contains(addr) }):
			case slices.Contains(taken, addr):
				wantTaken = addr
			case !slices.Contains(reserved, addr):
				wantFree = addr
			}
		}
		if got := p.free(span, func(addr netip.Addr) bool { return slices.Contains(reserved, addr) }); got != wantFree {
			t.Errorf("free: got %s, want %s", got, wantFree)
		}
		if got := p.find(span, func(allocation) bool { return true }); got != wantTaken {
			t.Errorf("find: got %s, want %s", got, wantTaken)
		}
	})
}
