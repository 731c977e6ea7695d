package plugin

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// readWhereabouts describes what an ADD would ask of the pools, and then its fixed addresses. defaults is the node's file.
func readWhereabouts(t *testing.T, keys, args, defaults string) string {
	path := filepath.Join(t.TempDir(), "whereabouts.conf")
	if err := os.WriteFile(path, []byte("{"+defaults+"}"), 0o600); err != nil {
		t.Fatal(err)
	}
	w, c := new(whereabouts), &call{args: args, stdin: fmt.Appendf(nil, `{"ipam": {%s, "configuration_path": %q}}`, keys, path)}
	if err := c.prepare(w); err != nil {
		key, _, _ := strings.Cut(err.Error(), ":")
		return "refuses " + key
	}
	var facts []string
	for _, span := range w.request.Spans {
		facts = append(facts, fmt.Sprintf("%s-%s/%d", span.First, span.Last, span.Subnet.Bits()))
		for _, excluded := range span.Exclude {
			facts = append(facts, "not "+excluded.String())
		}
	}
	for _, ip := range w.result.IPs {
		if facts = append(facts, ip.Address.String()); ip.Gateway.IsValid() {
			facts = append(facts, "via "+ip.Gateway.String())
		}
	}
	for _, warning := range w.warnings {
		facts = append(facts, "ignores "+strings.Fields(warning)[0])
	}
	if !w.request.Exclusive {
		facts = append(facts, "unchecked")
	}
	if w.request.Sticky {
		facts = append(facts, "sticky")
	}
	return strings.Join(facts, " ")
}

func TestWhereaboutsForms(t *testing.T) {
	const small, whole, fixed = `"range": "10.5.0.0/29"`, "10.5.0.1-10.5.0.6/29", `"addresses": [{"address": "10.6.0.5/24"}]`
	for _, test := range []struct{ keys, args, defaults, want string }{
		{keys: small + `, "range_end": "10.5.0.10"`, want: whole + " ignores ipam.range_end"},
		{keys: small + `, "range_start": "10.4.0.1", "range_end": "10.5.0.4"`, want: "10.5.0.1-10.5.0.4/29 ignores ipam.range_start"},
		{keys: small + `, "range_start": "10.5.0.4", "range_end": "10.5.0.2"`, want: "10.5.0.4-10.5.0.6/29 ignores ipam.range_end"},
		{keys: small + `, "range_start": "10.5.0.7"`, want: whole + " ignores ipam.range_start"},
		{keys: small + `, "range_start": "10.5.0.0", "range_end": "10.5.0.7"`, want: whole},
		{keys: small + `, "range_start": "10.5.0.3/29", "range_end": "fd00::1"`, want: whole + " ignores ipam.range_start ignores ipam.range_end"},
		{keys: `"ipRanges": [{` + small + `, "range_end": "10.5.1.0"}]`, want: whole + " ignores ipam.ipRanges[0].range_end"},
		{keys: `"range": "10.5.0.2-10.5.0.4/29", "range_start": "10.5.0.3"`, want: "10.5.0.2-10.5.0.4/29"},
		{keys: `"range": "10.4.0.2-10.5.0.4/29"`, want: "refuses ipam.range"},
		{keys: `"range": "fd00::/125"`, want: "fd00::1-fd00::6/125"},
		{keys: `"range": "10.5.0.0/31"`, want: "refuses ipam.range"},

		{keys: `"range": "010.005.000.000/024", "range_start": "10.5.0.010", "range_end": "00010.5.0.020"`, want: "10.5.0.10-10.5.0.20/24"},
		{keys: `"range": "10.5.0.010-10.5.0.020/24", "gateway": "10.5.0.011"`, want: "10.5.0.10-10.5.0.20/24 not 10.5.0.11/32"},
		{keys: `"range": "fd00:00005::/125"`, want: "fd00:5::1-fd00:5::6/125"},
		{keys: `"addresses": [{"address": "10.6.0.010/24"}]`, args: "IP=10.7.0.010/24;GATEWAY=10.7.0.01", want: "10.6.0.10/24 10.7.0.10/24 via 10.7.0.1"},

		{keys: small, args: "IP=10.5.0.1/29", want: whole + " not 10.5.0.1/32 10.5.0.1/29"},
		{keys: fixed, args: "IP=10.7.0.5/24, fd00::5/64;GATEWAY=10.6.0.1,fd00::1", want: "10.6.0.5/24 via 10.6.0.1 10.7.0.5/24 fd00::5/64 via fd00::1"},
		{keys: fixed, args: "IP=10.6.0.5/24", want: "10.6.0.5/24"},
		{keys: `"type": "whereabouts"`, args: "IP=10.7.0.5/24", want: "10.7.0.5/24"},
		{keys: small, args: "IP=10.5.0.3", want: "refuses CNI_ARGS IP"},
		{keys: small, args: "GATEWAY=router", want: "refuses CNI_ARGS GATEWAY"},

		{keys: `"range": "", "exclude": []`, defaults: small + `, "exclude": ["10.5.0.2"]`, want: whole + " not 10.5.0.2/32"},
		{keys: `"ipRanges": [{` + small + `}]`, defaults: `"ipRanges": [{"range": "10.5.0.0/24", "range_start": "10.5.0.5"}]`, want: whole},
		{keys: small, defaults: `"enable_overlapping_ranges": false`, want: whole},
		{keys: small + `, "enable_overlapping_ranges": false`, defaults: `"enable_overlapping_ranges": true`, want: whole + " unchecked"},
		{keys: small, defaults: `"sticky": true`, want: whole + " sticky"},
		{keys: small + `, "sticky": false`, defaults: `"sticky": true`, want: whole},
	} {
		if got := readWhereabouts(t, test.keys, test.args, test.defaults); got != test.want {
			t.Errorf("%s with the arguments %q and the defaults {%s}:\n got %s\nwant %s", test.keys, test.args, test.defaults, got, test.want)
		}
	}
}

func TestLeadingZerosChangeNoPrefix(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		addr, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.SampledFrom([]byte{0, 0, 1, 8, 10, 100, 255}), size, size).Draw(t, "bytes"))
		want := netip.PrefixFrom(addr, rapid.IntRange(0, addr.BitLen()).Draw(t, "bits"))
		var padded strings.Builder
		for i, c := range want.String() {
			if !strings.ContainsRune(".:/", c) && (i == 0 || strings.ContainsAny(want.String()[i-1:i], ".:/")) {
				padded.WriteString(strings.Repeat("0", rapid.IntRange(0, 3).Draw(t, "zeros")))
			}
			padded.WriteRune(c)
		}
		if got := withoutLeadingZeros(padded.String()); got != want.String() {
			t.Fatalf("%s is read as %s, want %s", &padded, got, want)
		}
	})
}
