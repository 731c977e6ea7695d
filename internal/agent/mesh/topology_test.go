package mesh

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 1000) }

func nodeAt(address, subnet string) cluster.Node {
	node := cluster.Node{Name: address, Backend: "vxlan"}
	prefix := netip.MustParsePrefix(subnet).Masked()
	addr, _ := netip.ParseAddr(address)
	*node.Ends.Of(kernel.FamilyOf(prefix.Addr())) = cluster.End{Subnet: prefix, Address: addr}
	return node
}

var (
	self     = nodeAt("192.0.2.1", "10.244.1.0/24")
	selfHost = Host{Families: []kernel.Family{kernel.IPv4}, Underlays: kernel.PerFamily[Underlay]{V4: Underlay{Local: self.Ends.V4.Address}}}
	network  = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")}
)

func TestReasonsForRefusal(t *testing.T) {
	for _, row := range []struct {
		peer     cluster.Node
		networks []netip.Prefix
		why      string
	}{
		{cluster.Node{Fault: "unreadable"}, network, "unreadable"},
		{cluster.Node{}, network, `its back end is "udp"`},
		{nodeAt("192.0.2.2", "10.244.0.0/23"), network, "overlaps this node's"},
		{nodeAt("192.0.2.2", "10.245.0.0/24"), network, "outside the network"},
		{nodeAt("192.0.2.2", "224.0.0.0/24"), nil, "does not start at a unicast address"},
		{nodeAt("", "10.244.2.0/24"), network, "no usable IPv4 address"},
		{nodeAt("127.0.0.1", "10.244.2.0/24"), network, "no usable IPv4 address"},
		{nodeAt("2001:db8::2", "10.244.2.0/24"), network, "no usable IPv4 address"},
		{nodeAt("10.244.2.9", "10.244.2.0/24"), network, "holds its own"},
		{nodeAt("192.0.2.1", "10.244.2.0/24"), network, "publishes this node's address"},
		{nodeAt("2001:db8::2", "fd00::/64"), network, "no subnet of a family"},
	} {
		if _, refusals := (&Topology{Self: self, Networks: row.networks, Peers: []cluster.Node{row.peer}}).filterPeers(selfHost); !strings.Contains(fmt.Sprint(refusals[0]), row.why) {
			t.Errorf("%+v: got %v, want %q", row.peer, refusals[0], row.why)
		}
	}
}

func TestAdmission(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		topology := Topology{Self: self, Networks: rapid.SampledFrom([][]netip.Prefix{nil, network}).Draw(t, "networks")}
		for i := range rapid.IntRange(0, 12).Draw(t, "peers") {
			subnet := fmt.Sprintf("10.244.%d.0/%d", rapid.IntRange(0, 31).Draw(t, "subnet"), rapid.SampledFrom([]int{24, 24, 24, 25, 23, 21}).Draw(t, "bits"))
			topology.Peers = append(topology.Peers, nodeAt(fmt.Sprint("192.0.2.", i+2), subnet))
		}
		admitted := func() (map[string]netip.Prefix, []netip.Prefix) {
			networks, refusals := topology.filterPeers(selfHost)
			subnets := map[string]netip.Prefix{self.Name: self.Ends.V4.Subnet}
			for i, peer := range topology.Peers {
				if refusals[i] == nil {
					subnets[peer.Name] = peer.Ends.V4.Subnet
				}
			}
			return subnets, networks
		}
		subnets, networks := admitted()
		for name, subnet := range subnets {
			if !kernel.Covers(networks, subnet) {
				t.Fatalf("%v lacks %s", networks, subnet)
			}
			for other, theirs := range subnets {
				if other != name && subnet.Overlaps(theirs) {
					t.Fatalf("both %s and %s are admitted", subnet, theirs)
				}
			}
		}
		if exact := kernel.Aggregate(slices.Collect(maps.Values(subnets))); topology.Networks == nil && !slices.Equal(networks, exact) {
			t.Fatalf("the pod network is %v, and the nodes have %v", networks, exact)
		}
		// Only a subnet that is no wider can cost a peer its place, unless it is this node's.
		for _, peer := range topology.Peers {
			subnet := peer.Ends.V4.Subnet
			rivalled := subnet.Overlaps(self.Ends.V4.Subnet) || slices.ContainsFunc(topology.Peers, func(other cluster.Node) bool {
				return other != peer && other.Ends.V4.Subnet.Overlaps(subnet) && other.Ends.V4.Subnet.Bits() >= subnet.Bits()
			})
			if !rivalled && !subnets[peer.Name].IsValid() {
				t.Fatalf("%s is refused", subnet)
			}
		}
		// Registries list nodes in no order, and routes must not flap.
		topology.Peers = rapid.Permutation(topology.Peers).Draw(t, "order")
		if again, networksAgain := admitted(); !maps.Equal(again, subnets) || !slices.Equal(networksAgain, networks) {
			t.Fatalf("in another order, %v in %v became %v in %v", subnets, networks, again, networksAgain)
		}
	})
}
