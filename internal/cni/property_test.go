package cni

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

// The seed is fixed, and -rapid.seed chooses another.
func TestMain(m *testing.M) { proptest.Main(m, 1000) }

// drawAddress draws an address, and a gateway of its family or none.
func drawAddress(t *rapid.T) (address netip.Prefix, gateway netip.Addr) {
	format := rapid.SampledFrom([]string{"10.0.%d.1", "fd00::%d:1"}).Draw(t, "family")
	addr := netip.MustParseAddr(fmt.Sprintf(format, rapid.Byte().Draw(t, "address")))
	if rapid.Bool().Draw(t, "has a gateway") {
		gateway = addr.Next()
	}
	return netip.PrefixFrom(addr, rapid.IntRange(0, addr.BitLen()).Draw(t, "bits")), gateway
}

// drawResult draws what all of the versions from 0.3.0 on can say, and what 1.1.0 adds if newest is set.
func drawResult(t *rapid.T, newest bool) (r Result) {
	words, number := rapid.StringMatching(`[a-z"<é]{1,4}`), rapid.IntRange(0, 2)
	for range number.Draw(t, "interfaces") {
		link := Interface{Name: words.Draw(t, "name"), MAC: "02:00:00:00:00:01", Sandbox: rapid.SampledFrom([]string{"", "/run/netns/a"}).Draw(t, "sandbox")}
		if newest {
			link.MTU, link.SocketPath, link.PCIID = number.Draw(t, "mtu"), words.Draw(t, "socket"), words.Draw(t, "pci")
		}
		r.Interfaces = append(r.Interfaces, link)
	}
	for range rapid.IntRange(0, 4).Draw(t, "ips") {
		address, gateway := drawAddress(t)
		r.IPs = append(r.IPs, IP{rapid.Ptr(number, true).Draw(t, "interface"), address, gateway})
	}
	for range rapid.IntRange(0, 4).Draw(t, "routes") {
		dst, gateway := drawAddress(t)
		route := Route{Dst: dst.Masked(), Gateway: gateway}
		if newest {
			route.MTU, route.AdvMSS, route.Priority = number.Draw(t, "mtu"), number.Draw(t, "advmss"), number.Draw(t, "priority")
			route.Table, route.Scope = rapid.Ptr(number, true).Draw(t, "table"), rapid.Ptr(number, true).Draw(t, "scope")
		}
		r.Routes = append(r.Routes, route)
	}
	r.DNS = types.DNS{Nameservers: rapid.SliceOfN(words, 0, 2).Draw(t, "servers"), Search: rapid.SliceOfN(words, 0, 2).Draw(t, "search")}
	return r
}

// byFamily is what is left of a result in the versions before 0.3.0.
func byFamily(r Result) Result {
	left := Result{DNS: r.DNS}
	for _, is4 := range []bool{true, false} {
		if i := slices.IndexFunc(r.IPs, func(ip IP) bool { return ip.Address.Addr().Is4() == is4 }); i >= 0 {
			left.IPs = append(left.IPs, IP{Address: r.IPs[i].Address, Gateway: r.IPs[i].Gateway})
			left.Routes = append(left.Routes, slices.DeleteFunc(slices.Clone(r.Routes), func(route Route) bool { return route.Dst.Addr().Is4() != is4 })...)
		}
	}
	return left
}

func TestResultsSurviveEveryVersion(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		version := rapid.SampledFrom(Versions).Draw(t, "version")
		want := drawResult(t, version == Newest)
		data, err := want.Encode(version)
		if version.Before("0.3.0") {
			if want = byFamily(want); len(want.IPs) == 0 && CodeOf(err) == IncompatibleVersion {
				return
			}
		}
		if err != nil {
			t.Fatal(err)
		}
		if theirs, err := create.CreateFromBytes(data); err != nil || theirs.Version() != string(version) {
			t.Fatalf("a runtime cannot read %s as %s: %v", data, version, err)
		}
		got, err := DecodeResult(data, rapid.SampledFrom(Versions).Draw(t, "assumed"))
		got.Version = ""
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})); diff != "" || err != nil {
			t.Fatalf("%s (%v):\n%s", data, err, diff)
		}
	})
}

// damage replaces one value, at any depth.
func damage(t *rapid.T, value any) any {
	if object, ok := value.(map[string]any); ok && len(object) > 0 && rapid.IntRange(0, 5).Draw(t, "deeper") > 0 {
		key := rapid.SampledFrom(slices.Sorted(maps.Keys(object))).Draw(t, "key")
		object[key] = damage(t, object[key])
		return object
	} else if list, ok := value.([]any); ok && len(list) > 0 && rapid.IntRange(0, 5).Draw(t, "deeper") > 0 {
		list[0] = damage(t, list[0])
		return list
	}
	return rapid.SampledFrom([]any{
		nil, -1, 99, "", "x", "0.2.0", "::ffff:10.0.0.1", "::ffff:10.0.0.1/120", "fe80::1%eth0", []any{nil}, map[string]any{},
	}).Draw(t, "junk")
}

// What another plugin prints is refused, or is safe to use and to pass on.
func TestDamagedResults(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		version := rapid.SampledFrom(Versions).Draw(t, "version")
		data, _ := drawResult(t, true).Encode(version)
		var value any
		_ = json.Unmarshal(data, &value)
		data, _ = json.Marshal(damage(t, value))
		result, err := DecodeResult(data, version)
		if err != nil {
			return
		}
		for _, address := range result.Addresses("a") {
			if !address.IsValid() || address.Addr().Is4In6() {
				t.Fatalf("%s gave the address %s", data, address)
			}
		}
		if _, err := result.Encode("0.4.0"); err != nil {
			t.Fatalf("%s cannot be passed on: %v", data, err)
		}
	})
}
