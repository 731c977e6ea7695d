package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

// summary is all that a configuration says.
func summary(text string) (string, error) {
	config, err := ParseConfig([]byte(text))
	if err != nil {
		return "", err
	}
	pools, err := config.Pools()
	return fmt.Sprint(config.Networks, config.NFTables, " "+config.BackendType+" ", pools), err
}

func TestDefaults(t *testing.T) {
	for text, want := range map[string]string{
		`{"Network": "10.5.0.0/16"}`:                  "[10.5.0.0/16] false udp [10.5.1.0/24 to 10.5.255.0/24]",
		`{"Network": "10.5.0.0/22", "Backend": null}`: "[10.5.0.0/22] false udp [10.5.1.0/24 to 10.5.3.0/24]",
		`{"Network": "10.5.0.0/23"}`:                  "[10.5.0.0/23] false udp [10.5.0.128/25 to 10.5.1.128/25]",
		`{"Network": "10.5.0.0/28"}`:                  "[10.5.0.0/28] false udp [10.5.0.4/30 to 10.5.0.12/30]",

		`{"Network": "10.5.0.0/16", "IPv6Network": "off, so never read"}`:              "[10.5.0.0/16] false udp [10.5.1.0/24 to 10.5.255.0/24]",
		`{"Network": "10.5.0.0/16", "SubnetLen": 20, "SubnetMin": "10.5.0.0"}`:         "[10.5.0.0/16] false udp [10.5.0.0/20 to 10.5.240.0/20]",
		`{"EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fc00::/48", "x":1}`: "[fc00::/48] false udp [fc00:0:0:1::/64 to fc00:0:0:ffff::/64]",
	} {
		if got, err := summary(text); got != want || err != nil {
			t.Errorf("%s:\n got %s (%v)\nwant %s", text, got, err, want)
		}
	}
}

func TestAnySpellingGivesTheSame(t *testing.T) {
	const text = `{
	"Network": "10.5.0.0/16", "SubnetLen": 26, "SubnetMax": "10.5.9.64", "EnableNFTables": true,
	"EnableIPv6": true, "IPv6Network": "fc00::/48", "IPv6SubnetMin": "fc00:0:0:a::",
	"Backend": {"Type": "vxlan"}
}`
	const want = "[10.5.0.0/16 fc00::/48] true vxlan [10.5.0.64/26 to 10.5.9.64/26 fc00:0:0:a::/64 to fc00:0:0:ffff::/64]"
	rapid.Check(t, func(t *rapid.T) {
		parts := strings.Split(text, `"`)
		for i := 1; i < len(parts); i += 2 {
			parts[i] = rapid.SampledFrom([]string{parts[i], strings.ToLower(parts[i]), strings.ToUpper(parts[i])}).Draw(t, "spelling")
		}
		newline := rapid.SampledFrom([]string{"\n", "\r\n", "\r", " \n\n"}).Draw(t, "newline")
		saved := rapid.SampledFrom([]string{"", "\ufeff"}).Draw(t, "mark") + strings.ReplaceAll(strings.Join(parts, `"`)+"\n", "\n", newline)
		if got, err := summary(saved); got != want || err != nil {
			t.Fatalf("got %s (%v)", got, err)
		}
	})
}

func TestRefusalsNameTheKey(t *testing.T) {
	const dual = `{"Network": "10.5.0.0/16", "EnableIPv6": true, "IPv6Network": `
	for _, row := range [][2]string{
		{``, "the configuration is not valid JSON"},
		{"\xff\xfe{\x00}\x00", "the configuration is not valid JSON in UTF-8"},
		{strings.Repeat(" ", MaxConfigBytes) + "{}", "the configuration is larger than the limit"},
		{`{"Network": 10}`, "Network: got a JSON number, want a string"},
		{`{"Network": "fc00::/48"}`, "Network: "},
		{`{"Network": "0.0.0.0/0"}`, "Network: "},
		{`{"Network": "224.0.0.0/8"}`, "Network: "},
		{`{"EnableIPv4": false}`, "EnableIPv4: "},
		{`{"Network": "10.5.0.0/16", "SubnetLen": "24"}`, "SubnetLen: got a JSON string, want a whole number"},
		{`{"Network": "10.5.0.0/16", "SubnetLen": -1}`, "SubnetLen: "},
		{`{"Network": "10.5.0.0/16", "SubnetLen": 17}`, "SubnetLen: "},
		{`{"Network": "10.5.0.0/16", "SubnetMin": "10.5.9.0", "SubnetMax": "10.5.8.0"}`, "SubnetMin: "},
		{`{"Network": "10.5.0.0/16", "Backend": {"Type": 1}}`, "Backend.Type: "},
		{dual + `"::ffff:10.0.0.0/104"}`, "IPv6Network: "},
		{dual + `"fc00::/48", "IPv6SubnetLen": 127}`, "IPv6SubnetLen: "},
		{dual + `"fc00::/48", "IPv6SubnetMax": "fc00::1"}`, "IPv6SubnetMax: "},
	} {
		_, err := summary(row[0])
		if _, invalid := errors.AsType[Invalid](err); !invalid || !strings.HasPrefix(err.Error(), row[1]) {
			t.Errorf("%.80q: got %v, want an Invalid that starts with %q", row[0], err, row[1])
		}
	}
}

func TestCoverIsTheSmallestThatHoldsBoth(t *testing.T) {
	holds := func(outer, inner netip.Prefix) bool {
		return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
	}
	rapid.Check(t, func(t *rapid.T) {
		network := rapid.SampledFrom([]netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("10.0.0.0/20"), netip.MustParsePrefix("fd00::/48")}).Draw(t, "network")
		a, b := within(t, network, 12), within(t, network, 12)
		cover := Cover(a, b)
		if !holds(cover, a) || !holds(cover, b) || cover != cover.Masked() || cover != Cover(b, a) || Cover(netip.Prefix{}, b) != b {
			t.Fatalf("got %s for %s and %s", cover, a, b)
		}
		if half := netip.PrefixFrom(a.Addr(), cover.Bits()+1); half.IsValid() && holds(half, a) && holds(half, b) {
			t.Fatalf("got %s, and %s would do", cover, half)
		}
	})
}

func TestASyntaxErrorHasItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"": "line 1: ",
		"{\n\"Network\": \"10.5.0.0/16\"\n\"Backend\": {}}":  "line 3: ",
		"\ufeff{\r\n\"Backend\": {\r\n\"VNI\": 1,\r\n}\r\n}": "line 4: ",
		"{\n\"Network\": \"10.5.0.0/16\n}":                   "line 2: ",
	} {
		if _, err := ParseConfig([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q in it", text, err, want)
		}
	}
}
