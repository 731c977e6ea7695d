package subnetenv

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

func drawFile(t *rapid.T) File {
	f := File{MTU: rapid.IntRange(68, 65535).Draw(t, "MTU"), Masquerade: rapid.Bool().Draw(t, "masquerade")}
	for _, size := range rapid.SampledFrom([][]int{{4}, {16}, {4, 16}}).Draw(t, "families") {
		prefix := rapid.Custom(func(t *rapid.T) netip.Prefix {
			addr, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
			return netip.PrefixFrom(addr, rapid.IntRange(1, 8*size-2).Draw(t, "bits")).Masked()
		})
		f.Networks = append(f.Networks, rapid.SliceOfN(prefix, 1, 3).Draw(t, "networks")...)
		f.Subnets = append(f.Subnets, prefix.Draw(t, "subnet"))
	}
	return f
}

func TestReadsBackHoweverItIsSaved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := drawFile(t)
		pick := func(forms ...string) string { return rapid.SampledFrom(forms).Draw(t, "form") }
		text := pick("", "\ufeff", "# FLANNEL_MTU=1\n")
		for _, line := range rapid.Permutation(strings.Fields(string(want.Bytes()))).Draw(t, "lines") {
			name, value, _ := strings.Cut(pick(line, strings.ToLower(line), strings.ToUpper(line)), "=")
			quote := pick("", `"`, "'")
			text += name + pick("=", " = ") + quote + strings.ReplaceAll(value, ",", pick(",", ", ")) + quote + pick("\n", "\r\n", " \n\n")
		}
		if got, err := Parse(pick(text, strings.TrimSpace(text))); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("%q: got %+v (%v), want %+v", text, got, err, want)
		}
	})
}

const stock = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n" +
	"FLANNEL_IPV6_NETWORK=fc00::/48\nFLANNEL_IPV6_SUBNET=fc00:0:0:1::1/64\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"

func TestWritesWhatStockDoes(t *testing.T) {
	if f, err := Parse(stock); err != nil || string(f.Bytes()) != stock {
		t.Errorf("got %s (%v)", f.Bytes(), err)
	}
}

func TestRefusalsNameTheKey(t *testing.T) {
	for _, row := range [][3]string{
		{stock, "", "neither FLANNEL_SUBNET"},
		{stock, strings.Repeat("\n", maxBytes) + stock, "larger than the limit"},
		{"FLANNEL_NETWORK=10.244.0.0/16", "", "FLANNEL_NETWORK is missing"},
		{"10.244.1.1/24", "10.244.1.1", "FLANNEL_SUBNET has"},
		{"10.244.1.1/24", "10.244.1.1/24,10.244.2.1/24", "FLANNEL_SUBNET lists several"},
		{"fc00::/48", "10.0.0.0/8", "FLANNEL_IPV6_NETWORK has"},
		{"1450", "67", "FLANNEL_MTU is"},
		{"FLANNEL_MTU=1450", "", "FLANNEL_MTU is"},
		{"true", "yes", "FLANNEL_IPMASQ is"},
	} {
		if _, err := Parse(strings.Replace(stock, row[0], row[1], 1)); err == nil || !strings.Contains(err.Error(), row[2]) {
			t.Errorf("%.40q for %.40q: got %v, want %q", row[1], row[0], err, row[2])
		}
	}
}
