package calico

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
)

var (
	prefix = netip.MustParsePrefix
	addr   = netip.MustParseAddr
)

// nodeAt returns a node with IPv4 alone. Its tunnel address and its MAC address end in its number.
func nodeAt(address string, number byte) (n node) {
	n.Address.V4, n.VXLANMAC.V4 = prefix(address), [6]byte{0x66, 5: number}
	n.VXLANAddress.V4 = netip.AddrFrom4([4]byte{10, 0, 255, number})
	n.IPIPAddress = n.VXLANAddress.V4
	return n
}

const uplink, vxlanDevice, ipipDevice = 2, 3, 4

func TestPlan(t *testing.T) {
	noTunnelAddress := nodeAt("192.0.2.4/24", 4)
	noTunnelAddress.VXLANAddress.V4 = netip.Addr{}
	nodes := map[string]node{
		"self": nodeAt("192.0.2.1/24", 1), "near": nodeAt("192.0.2.2/24", 2), "far": nodeAt("198.51.100.3/24", 3),
		"new": noTunnelAddress, "clone": nodeAt("192.0.2.1/24", 5), "bare": {},
	}
	lent := func(to string) []calico.Borrowed { return []calico.Borrowed{{Addr: addr("10.0.0.5"), Node: to}} }
	vxlan, ipip := pool{Encapsulation: calico.VXLAN}, pool{Encapsulation: calico.IPIP}
	crossSubnet := pool{Encapsulation: calico.IPIP, CrossSubnet: true}
	for name, test := range map[string]struct {
		pool     pool
		block    block
		settings settings
		want     []string
	}{
		"VXLAN": {pool: vxlan, block: block{Node: "near"}, want: []string{
			"neighbour 10.0.255.2 at 66:00:00:00:00:02", "forwarding entry 66:00:00:00:00:02 to 192.0.2.2", "route 10.0.0.0/26 via 10.0.255.2 on 3",
		}},
		"a borrowed tunnel address": {pool: vxlan, block: block{prefix("10.0.255.0/26"), "", []calico.Borrowed{{Addr: addr("10.0.255.2"), Node: "near"}}}, want: []string{
			"neighbour 10.0.255.2 at 66:00:00:00:00:02", "forwarding entry 66:00:00:00:00:02 to 192.0.2.2", "route 10.0.255.2/32 on 3",
		}},
		"IPIP":                 {pool: ipip, block: block{Node: "near"}, want: []string{"route 10.0.0.0/26 via 192.0.2.2 on 4"}},
		"the same subnet":      {pool: crossSubnet, block: block{Node: "near"}, want: []string{"route 10.0.0.0/26 via 192.0.2.2 on 2"}},
		"another subnet":       {pool: crossSubnet, block: block{Node: "far"}, want: []string{"route 10.0.0.0/26 via 198.51.100.3 on 4"}},
		"left to BGP":          {pool: pool{Encapsulation: calico.Unencapsulated}, block: block{Node: "near"}},
		"not left to BGP":      {pool{Encapsulation: calico.Unencapsulated}, block{Node: "near"}, settings{ProgramClusterRoutes: "Enabled"}, []string{"route 10.0.0.0/26 via 192.0.2.2 on 2"}},
		"lent":                 {pool: ipip, block: block{Node: "self", Borrowed: lent("far")}, want: []string{"route 10.0.0.0/26 on 0", "route 10.0.0.5/32 via 198.51.100.3 on 4"}},
		"borrowed":             {pool: ipip, block: block{Node: "near", Borrowed: lent("self")}, want: []string{"route 10.0.0.0/26 via 192.0.2.2 on 4"}},
		"no affinity":          {pool: ipip, block: block{Borrowed: lent("near")}, want: []string{"route 10.0.0.5/32 via 192.0.2.2 on 4"}},
		"a block of one":       {pool: ipip, block: block{CIDR: prefix("10.0.0.5/32"), Node: "self"}},
		"a block of one, lent": {pool: ipip, block: block{prefix("10.0.0.5/32"), "near", lent("far")}, want: []string{"route 10.0.0.5/32 via 198.51.100.3 on 4"}},
		"no pool":              {pool: ipip, block: block{CIDR: prefix("10.1.0.0/26"), Node: "near"}},
		"a deleted node":       {pool: ipip, block: block{Node: "gone"}},
		"no address":           {pool: ipip, block: block{Node: "bare"}, want: []string{"bare: its annotation projectcalico.org/IPv4Address has no usable address"}},
		"no tunnel address":    {pool: vxlan, block: block{Node: "new"}, want: []string{"new: it has no annotation projectcalico.org/IPv4VXLANTunnelAddr yet"}},
		"a clone": {pool: ipip, block: block{Node: "clone"}, want: []string{
			"clone: it publishes this node's address, 192.0.2.1; give each node an address of its own with --iface, or remove the stale one",
		}},
	} {
		var p planner
		p.host.Underlays.V4 = mesh.Underlay{Local: addr("192.0.2.1"), Segments: []mesh.Segment{{Prefix: prefix("192.0.2.0/24"), Link: uplink}}}
		p.tunnel.Families.V4.Index, p.tunnel.IPIP.Index = vxlanDevice, ipipDevice
		if test.pool.CIDR = prefix("10.0.0.0/16"); !test.block.CIDR.IsValid() {
			test.block.CIDR = prefix("10.0.0.0/26")
		}
		plan := p.plan(&topology{Self: "self", Settings: test.settings, Pools: []pool{test.pool}, Nodes: nodes, Blocks: []block{test.block}})
		if diff := cmp.Diff(test.want, describePlan(plan)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

// Before Linux 7.0, the kernel refuses an IPv6 next hop unless its best route is by the same link.
func TestIPv6NextHopIsRoutedThroughTheTunnel(t *testing.T) {
	var self, near node
	self.Address.V6, near.Address.V6, near.VXLANAddress.V6 = prefix("2001:db8::1/64"), prefix("2001:db8::2/64"), addr("fd01::1")
	pools := []pool{{CIDR: prefix("fd01::/64"), Encapsulation: calico.VXLAN, CrossSubnet: true}, {CIDR: prefix("fd02::/64"), Encapsulation: calico.VXLAN}}
	for name, holder := range map[string]block{
		"in its own block": {CIDR: prefix("fd01::/122"), Node: "near"},
		"borrowed":         {prefix("fd01::/122"), "self", []calico.Borrowed{{Addr: near.VXLANAddress.V6, Node: "near"}}},
		"a block of one":   {CIDR: prefix("fd01::1/128"), Node: "near"},
	} {
		var p planner
		p.host.Underlays.V6 = mesh.Underlay{Local: addr("2001:db8::1"), Segments: []mesh.Segment{{Prefix: prefix("2001:db8::/64"), Link: uplink}}}
		p.tunnel.Families.V6.Index = vxlanDevice
		got := describePlan(p.plan(&topology{
			Self: "self", Pools: pools, Nodes: map[string]node{"self": self, "near": near},
			Blocks: []block{holder, {CIDR: prefix("fd02::/122"), Node: "near"}},
		}))
		got = slices.DeleteFunc(got, func(line string) bool {
			return !strings.HasPrefix(line, "route") || strings.Contains(line, "fd01::/122")
		})
		if diff := cmp.Diff([]string{"route fd01::1/128 on 3", "route fd02::/122 via fd01::1 on 3"}, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

// describePlan leaves out the node's own addresses.
func describePlan(p plan) (lines []string) {
	entries := p.own
	for _, path := range p.paths {
		entries = append(entries, path.Entries...)
	}
	for _, entry := range entries {
		switch e := entry.(type) {
		case mesh.Route:
			lines = append(lines, fmt.Sprint(e, " on ", e.Link))
		case mesh.Neighbour, mesh.Forwarding:
			lines = append(lines, e.String())
		}
	}
	for name, refusal := range p.refusals {
		lines = append(lines, name+": "+refusal.Error())
	}
	return lines
}

func TestEachAddressIsInTheSubnetsOfItsNodeAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := block{CIDR: prefix(rapid.SampledFrom([]string{"10.0.0.224/27", "fd00::ffe0/123"}).Draw(t, "block")), Node: "a"}
		holders := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "a", "a", "b", "c"}), 32, 32).Draw(t, "holders")
		for ordinal, holder := range holders {
			if holder != b.Node {
				b.Borrowed = append(b.Borrowed, calico.Borrowed{Addr: calico.AddrAt(b.CIDR, ordinal), Node: holder})
			}
		}
		subnets := (&topology{Blocks: []block{b}}).subnets(func(string) bool { return true })
		for ordinal, holder := range holders {
			for _, name := range []string{"a", "b", "c"} {
				if one := calico.AddrAt(b.CIDR, ordinal); kernel.Covers(subnets[name], kernel.SingleIP(one)) != (name == holder) {
					t.Fatalf("%s is on %s, and %s has %v", one, holder, name, subnets[name])
				}
			}
		}
	})
}

func poolsOf(t *testing.T, specs ...string) (pools []calico.Object[calico.Pool]) {
	t.Helper()
	pools = make([]calico.Object[calico.Pool], len(specs))
	for i, spec := range specs {
		if err := json.Unmarshal([]byte(`{"metadata": {}, "spec": {`+spec+`}}`), &pools[i]); err != nil {
			t.Fatal(err)
		}
	}
	return pools
}

func TestPodsKeepTheKubeletsFirstFamily(t *testing.T) {
	const v4, v6, disabled, manual = `"cidr": "10.0.0.0/16"`, `"cidr": "fd00::/64"`, `, "disabled": true`, `, "assignmentMode": "Manual"`
	for _, test := range []struct{ kubelet, v4, v6, want string }{
		{"192.0.2.1", v4, v6, "{true true}"},
		{"192.0.2.1", v4 + disabled, v6, "{true true}"},
		{"192.0.2.1", v4 + manual, v6, "{true true}"},
		{"192.0.2.1", v4, v6 + disabled, "{true false}"},
		{"192.0.2.1", v4 + `, "nodeSelector": "has(old)"`, v6, "{false true}"},
		{"2001:db8::1", v4, v6 + disabled, "{true true}"},
		{"2001:db8::1", v4 + manual, v6, "{false true}"},
	} {
		self := &calico.Node{Description: &kube.Description{Addresses: []netip.Addr{addr(test.kubelet)}}}
		self.Address.V4, self.Address.V6 = prefix("192.0.2.1/24"), prefix("2001:db8::1/64")
		if got := fmt.Sprint(podFamilies(self, poolsOf(t, test.v4, test.v6))); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

func TestOverlappingPoolsMustAgree(t *testing.T) {
	for other, want := range map[string]bool{
		`"cidr": "10.0.1.0/24"`: true, `"cidr": "10.1.0.0/24"`: false,
		`"cidr": "10.0.1.0/24", "vxlanMode": "Always"`: false, `"cidr": "10.0.1.0/24", "disabled": true`: false,
	} {
		if err := overlaps(poolsOf(t, `"cidr": "10.0.0.0/16", "vxlanMode": "Always"`, other)); (err != nil) != want {
			t.Errorf("%s: got the error %v, want one: %t", other, err, want)
		}
	}
}

func TestPeersShowBlocksWhole(t *testing.T) {
	lending := &topology{Blocks: []block{{prefix("10.0.0.0/26"), "a", []calico.Borrowed{{Addr: addr("10.0.0.5"), Node: "b"}}}}}
	if got, want := fmt.Sprint(lending.destinations()), "map[a:[10.0.0.0/26] b:[10.0.0.5/32]]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestTopologyOutlastsTheCache(t *testing.T) {
	want := &topology{
		Self: "a", Nodes: map[string]node{"a": nodeAt("192.0.2.1/24", 1)}, Pools: []pool{{CIDR: prefix("10.0.0.0/16"), CrossSubnet: true}},
		Settings: settings{IPIPEnabled: new(false), ExternalNodesList: []calico.CIDR{{Prefix: prefix("192.0.2.0/28")}}},
		Blocks:   []block{{prefix("10.0.0.0/26"), "a", []calico.Borrowed{{Addr: addr("10.0.0.5"), Node: "b"}}}},
	}
	got := new(topology)
	if err := json.Unmarshal(cni.JSON(want), got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v and the error %v, want %+v", got, err, want)
	}
}

func TestPodsOverruleTheHostsFirewallOnlyWhereFelixLetThem(t *testing.T) {
	for spec, want := range map[string]bool{
		`{}`: true, `{"nftablesMode": "Disabled"}`: true, `{"nftablesMode": "Enabled"}`: false, `{"defaultEndpointToHostAction": "Return"}`: false,
	} {
		var s settings
		if err := json.Unmarshal([]byte(spec), &s); err != nil || s.acceptsPods() != want {
			t.Errorf("%s: got %t and the error %v, want %t", spec, s.acceptsPods(), err, want)
		}
	}
}
