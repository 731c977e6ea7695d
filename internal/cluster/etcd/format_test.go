package etcd

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

func drawEnd(t *rapid.T, size int) cluster.End {
	address := func() netip.Addr {
		addr, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
		return addr
	}
	return cluster.End{
		Subnet: netip.PrefixFrom(address(), rapid.IntRange(0, 8*size-2).Draw(t, "bits")).Masked(), Address: address(),
		Data: rapid.SampledFrom([]string{"", `{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}`, `{"PublicKey":"a+/b=","Port":51820}`}).Draw(t, "data"),
	}
}

// A node that read its own key as another would write it again for ever.
func TestNodeReadsBackAsWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		node := cluster.Node{Backend: rapid.SampledFrom([]string{"", "vxlan", "host-gw"}).Draw(t, "backend")}
		if node.Ends.V4 = drawEnd(t, 4); rapid.Bool().Draw(t, "dual stack") {
			node.Ends.V6 = drawEnd(t, 16)
		}
		node.Name = node.Ends.V4.Address.String()
		if got := decode(keyName(node.Subnets()...), []byte(encode(node))); got != node {
			t.Fatalf("got %+v, want %+v", got, node)
		}
	})
}

func TestStockValues(t *testing.T) {
	for _, row := range [][3]string{
		{"10.5.1.0-24", `{"PublicIP":"192.0.2.1","PublicIPv6":null,"BackendType":"host-gw","BackendData":null}`, "192.0.2.1 host-gw [10.5.1.0/24] invalid IP"},
		{"10.5.1.0-24", "{\"publicip\": \"192.0.2.1\"}\r\n", "192.0.2.1  [10.5.1.0/24] invalid IP"},
		{
			"10.5.1.0-24&fc00:0:0:1::-64", `{"PublicIP":"192.0.2.1","PublicIPv6":"2001:db8::1","BackendType":"vxlan","BackendData":{"VNI":1},"BackendV6Data":{"VNI":2}}`,
			`192.0.2.1 vxlan [10.5.1.0/24 fc00:0:0:1::/64] 2001:db8::1{"VNI":1}{"VNI":2}`,
		},
	} {
		n := decode(row[0], []byte(row[1]))
		if got := fmt.Sprintf("%s %s %v %s%s%s%s", n.Name, n.Backend, n.Subnets(), n.Ends.V6.Address, n.Ends.V4.Data, n.Ends.V6.Data, n.Fault); got != row[2] {
			t.Errorf("%s: got %s, want %s", row[1], got, row[2])
		}
	}
}

func TestUnreadableValueStillHoldsItsSubnet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{"null", "{}", `{"PublicIP":"::1"}`, `{"PublicIP":1}`, `{"PublicIP":"192.0.2.1"`})).Draw(t, "value")
		if node := decode("10.5.1.0-24", []byte(value)); !strings.Contains(node.Fault, "PublicIP") || node.Ends.V4.Subnet.String() != "10.5.1.0/24" {
			t.Fatalf("got %+v", node)
		}
	})
}

func TestKeyThatNamesNoSubnet(t *testing.T) {
	for _, name := range []string{"", "10.5.1.0", "10.5.1.0-33", "10.5.1.0-24&", "::ffff:10.5.1.0-120", "deeper/10.5.1.0-24"} {
		if node := decode(name, []byte(`{"PublicIP":"192.0.2.1"}`)); !strings.Contains(node.Fault, "does not name a subnet") || node.Ends.V4.Address.IsValid() {
			t.Errorf("%q: got %+v", name, node)
		}
	}
}
