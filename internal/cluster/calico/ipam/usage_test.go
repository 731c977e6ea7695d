package ipam

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func objectsOf[S any](t *testing.T, specs ...string) (all []calico.Object[S]) {
	t.Helper()
	for i, spec := range specs {
		var one calico.Object[S]
		if err := json.Unmarshal(fmt.Appendf(nil, `{"metadata": {"name": "o%d"}, "spec": %s}`, i, spec), &one); err != nil {
			t.Fatal(err)
		}
		all = append(all, one)
	}
	return all
}

func TestUsage(t *testing.T) {
	view := View{
		Pools: objectsOf[calico.Pool](t,
			`{"cidr": "10.0.0.0/24", "blockSize": 30}`,
			`{"cidr": "fd00::/48", "blockSize": 127}`,
			`{"cidr": "10.1.0.0/30", "blockSize": 30, "allowedUses": ["Tunnel"]}`,
			`{"cidr": "10.2.0.0/24", "disabled": true}`,
			`{"cidr": "10.3.0.0/24", "allowedUses": ["LoadBalancer"]}`,
			`{}`),
		Reserved: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/31"), netip.MustParsePrefix("10.0.0.128/25")},
	}
	blocks := objectsOf[BlockUse](t,
		`{"cidr": "10.0.0.0/30", "allocations": [0, null, 1, null]}`, // The first is reserved too, and counts only once.
		`{"cidr": "10.0.0.4/30", "allocations": [0, 0, null, null, 0, 0]}`,
		`{"cidr": "10.0.0.8/30", "allocations": [0, 0, 0, 0], "deleted": true}`,
		`{"cidr": "10.1.0.0/30", "allocations": [0, 1, 2, 3]}`,
		`{"cidr": "fd00::/127", "allocations": [null, 0]}`,
		`{"allocations": [0]}`)
	expect.Equal(t, "the pools", fmt.Sprint(view.Usage(blocks)),
		"[{o0 10.0.0.0/24 true 126 123} {o1 fd00::/48 true 4294967296 4294967295} {o2 10.1.0.0/30 true 4 0}]")
}
