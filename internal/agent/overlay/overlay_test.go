package overlay

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cni/subnetenv"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestTheOrderOfEndpointsDoesNotMakeAnotherOverlay(t *testing.T) {
	store := func(args ...string) string {
		o, _ := parse(t, args...)
		return o.identity(new(agent.Options)).Store
	}
	one := store("--etcd-endpoints=http://a,http://b")
	if other := store("--etcd-endpoints=http://b,http://a"); one != other {
		t.Errorf("%q and %q differ", one, other)
	}
	if other := store("--etcd-endpoints=http://a,http://b", "--etcd-prefix=/green"); one == other {
		t.Errorf("two prefixes give one store, %q", one)
	}
}

func TestPodsKeepFlanneldsMTUOnlyOnVXLANOverIPv6(t *testing.T) {
	own, other := []netip.Prefix{netip.MustParsePrefix("fd00:1::/64")}, []netip.Prefix{netip.MustParsePrefix("fd00:2::/64")}
	for name, test := range map[string]struct {
		backend string
		v4, v6  int
		former  subnetenv.File
		want    int
	}{
		"after flanneld":      {"vxlan", 1450, 1430, subnetenv.File{MTU: 1450, Subnets: own}, 1450},
		"a new node":          {"vxlan", 1450, 1430, subnetenv.File{}, 1430},
		"another subnet":      {"vxlan", 1450, 1430, subnetenv.File{MTU: 1450, Subnets: other}, 1430},
		"a smaller link":      {"vxlan", 1350, 1330, subnetenv.File{MTU: 1450, Subnets: own}, 1330},
		"IPv4 alone":          {"vxlan", 1430, 0, subnetenv.File{MTU: 1450, Subnets: own}, 1430},
		"some other back end": {"wireguard", 1430, 1430, subnetenv.File{MTU: 1450, Subnets: own}, 1430},
	} {
		n := network{formerEnv: test.former}
		n.tunnel.Type, n.tunnel.Families.V4.MTU, n.tunnel.Families.V6.MTU = test.backend, test.v4, test.v6
		if got := n.podMTU(own); got != test.want {
			t.Errorf("%s: got %d, want %d", name, got, test.want)
		}
	}
}

func TestSubnetEnvListsOnlyTheLocalRangeOfTooMany(t *testing.T) {
	scattered := func(i int) netip.Prefix { return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i), 0, 0}), 24) }
	node := &ledger.Node{Subnets: []netip.Prefix{scattered(7)}}
	for i := range maxListed {
		node.Networks = append(node.Networks, scattered(i))
	}
	if got := subnetEnv(node).Networks; !slices.Equal(got, node.Networks) {
		t.Errorf("at the limit, got %v", got)
	}
	node.Networks = append(node.Networks, scattered(maxListed))
	if got := subnetEnv(node).Networks; !slices.Equal(got, node.Subnets) {
		t.Errorf("past the limit, got %v, want %v", got, node.Subnets)
	}
}
