package multinet

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 1000) }

var (
	label  = rapid.StringMatching(`[a-z0-9]([a-z0-9.-]{0,6}[a-z0-9])?`)
	ifName = rapid.SampledFrom([]string{"", "", "", "eth0", "net1", "net2", "net3", "lan"})
	space  = rapid.SampledFrom([]string{"", " ", "\r\n", "\t"})
)

func TestBothFormsOfAnAnnotationAgree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var want []Selection
		var short, long []string
		for range rapid.IntRange(1, 5).Draw(t, "count") {
			selection, pad := Selection{Name: label.Draw(t, "name"), Namespace: "own", Interface: ifName.Draw(t, "interface")}, space.Draw(t, "space")
			text, namespace := selection.Name, ""
			if rapid.Bool().Draw(t, "qualified") {
				namespace = label.Draw(t, "namespace")
				selection.Namespace, text = namespace, namespace+"/"+text
			}
			if selection.Interface != "" {
				text += "@" + selection.Interface
			}
			key := rapid.SampledFrom([]string{"interface", "INTERFACE", "interfaceRequest"}).Draw(t, "key")
			want, short = append(want, selection), append(short, pad+text+pad)
			long = append(long, fmt.Sprintf(`%s{"name":%q,"Namespace":%q,%q:%q}`, pad, selection.Name, namespace, key, selection.Interface))
		}
		mark := rapid.SampledFrom([]string{"", "\ufeff"}).Draw(t, "mark")
		for _, text := range []string{strings.Join(short, ","), "[" + strings.Join(long, ",") + "]", string(cni.JSON(want))} {
			got, err := ParseSelections("a", mark+text, "own")
			if diff := cmp.Diff(want, got); err != nil || diff != "" {
				t.Fatalf("%q: %v\n%s", text, err, diff)
			}
		}
	})
}

func TestAnyAnnotationIsSafeOrRefused(t *testing.T) {
	field := rapid.Custom(func(t *rapid.T) string {
		return fmt.Sprintf(`,%q:%s`,
			rapid.SampledFrom(strings.Fields("name namespace interface ips mac infiniband-guid portMappings bandwidth cni-args default-route")).Draw(t, "key"),
			rapid.SampledFrom(strings.Fields(`null 1 "" "a" "../a" "lo" [] [null] [""] ["10.0.0.1"] ["10.0.0.1;A=b"] ["fe80::1%a;b"] ["fe80::1%a;b/64"] ["::1","::2"] {} [{}] {"ingressRate":-1}`)).Draw(t, "value"))
	})
	entry := rapid.Map(rapid.SliceOfN(field, 0, 3), func(fields []string) string { return `[{"name":"a"` + strings.Join(fields, "") + "}]" })
	rapid.Check(t, func(t *rapid.T) {
		selections, err := ParseSelections("the-key", rapid.OneOf(rapid.String(), rapid.StringMatching(`[ab/@,. \[\]{}":]{0,12}`), entry).Draw(t, "text"), "own")
		if err != nil && (selections != nil || cni.CodeOf(err) != cni.InvalidConfig || !strings.HasPrefix(err.Error(), "annotation the-key: ")) {
			t.Fatalf("got %v, %v", selections, err)
		}
		for _, selection := range selections {
			// Names go into paths, and addresses into CNI_ARGS.
			if selection.Name == "" || strings.Contains(selection.Name+selection.Namespace+selection.Interface, "/") || strings.ContainsAny(strings.Join(selection.IPs, "")+selection.MAC, ";=") {
				t.Fatalf("accepted %+v", selection)
			}
		}
	})
}

func TestInterfaceNames(t *testing.T) {
	list := &conflist.List{Name: "net", Plugins: []conflist.Plugin{{Type: "ptp", Raw: json.RawMessage(`{"type":"ptp"}`)}}}
	rapid.Check(t, func(t *rapid.T) {
		asked := append([]string{"eth0"}, rapid.SliceOfN(ifName, 0, 6).Draw(t, "asked")...)
		named := slices.DeleteFunc(slices.Clone(asked), func(name string) bool { return name == "" })
		clash := len(slices.Compact(slices.Sorted(slices.Values(named)))) < len(named)
		sandbox := Sandbox{IfName: "eth0", Reserved: named}
		var got []string
		for i, name := range asked {
			if err := sandbox.Add(Network{Name: "net", List: list, Selection: &Selection{Name: "net", Interface: name}}); err != nil && clash {
				return
			} else if err != nil {
				t.Fatal(err)
			}
			given, usual := sandbox.Members[i].IfName, fmt.Sprint("net", i)
			if slices.Contains(got, given) || name != "" && given != name || name == "" && given != usual && !slices.Contains(slices.Concat(got, named), usual) {
				t.Fatalf("place %d got %s after %v", i, given, got)
			}
			got = append(got, given)
		}
	})
}

// drawMembers gives member i the subnets 10.i.0.0/24 and fd0i::/64, or one of them. asked has who has the best right to each family's default route.
func drawMembers(t *rapid.T) (members []ledger.Member, asked map[kernel.Family][]int) {
	asked = map[kernel.Family][]int{}
	routed, unrouted := map[kernel.Family][]int{}, map[kernel.Family][]int{}
	for i := range rapid.IntRange(1, 4).Draw(t, "count") {
		name := fmt.Sprint("net", i)
		result := &cni.Result{Interfaces: []cni.Interface{{Name: "host"}, {Name: name, Sandbox: "/pod"}}}
		way, named := rapid.SampledFrom([]string{"", "", "", "own", "named"}).Draw(t, "default-route"), []string{}
		for _, family := range rapid.SampledFrom([][]kernel.Family{{kernel.IPv4}, {kernel.IPv6}, {kernel.IPv4, kernel.IPv6}}).Draw(t, "families") {
			address := netip.MustParsePrefix(fmt.Sprintf(kernel.Pick(family, "10.%d.0.2/24", "fd0%d::2/64"), i))
			result.IPs = append(result.IPs, cni.IP{Address: address, Gateway: address.Addr().Prev(), Interface: rapid.SampledFrom([]*int{nil, new(1)}).Draw(t, "index")})
			if result.Routes = append(result.Routes, cni.Route{Dst: address.Masked()}); rapid.Bool().Draw(t, "default") {
				result.Routes = append(result.Routes, cni.Route{Dst: netip.PrefixFrom(family.Any(), 0)})
			}
			switch {
			case way == "named":
				named, asked[family] = append(named, address.Addr().Next().String()), append(asked[family], i)
			case way == "own" && countDefaults(*result, family) > 0:
				routed[family] = append(routed[family], i)
			case way == "own":
				unrouted[family] = append(unrouted[family], i)
			}
		}
		member := ledger.Member{Key: ledger.Key{IfName: name}, Name: "ns/" + name, Result: result}
		if way != "" {
			member.Selection = cni.JSON(Selection{Name: name, DefaultRoute: &named})
		}
		members = append(members, member)
	}
	for _, family := range kernel.Families {
		if unnamed := slices.Concat(routed[family], unrouted[family]); len(asked[family]) == 0 && len(unnamed) > 0 {
			asked[family] = unnamed[:1]
		}
	}
	return members, asked
}

func countDefaults(result cni.Result, family kernel.Family) int {
	return len(slices.DeleteFunc(slices.Clone(result.Routes), func(route cni.Route) bool { return !isDefault(route, family) }))
}

func TestDefaultRoutes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		members, asked := drawMembers(t)
		before := string(cni.JSON(members))
		defaults, err := DefaultRoutes(members)
		if contested := len(asked[kernel.IPv4]) > 1 || len(asked[kernel.IPv6]) > 1; contested != (err != nil) {
			t.Fatalf("%v asked, and got %v", asked, err)
		} else if contested {
			return
		}
		for i, result := range Results(members, defaults) {
			others := len(result.Routes)
			for _, family := range kernel.Families {
				want := countDefaults(*members[i].Result, family)
				if slices.Contains(asked[family], i) {
					want = 1
				} else if len(asked[family]) > 0 {
					want = 0
				}
				if others -= want; countDefaults(result, family) != want {
					t.Fatalf("member %d has %v, want %d default routes of %s", i, result.Routes, want, family)
				}
			}
			if others != len(result.IPs) {
				t.Fatalf("member %d has lost another route: %v", i, result.Routes)
			}
		}
		if string(cni.JSON(members)) != before {
			t.Fatal("the recorded results have changed")
		}
	})
}

func TestStatusDescribesEachMember(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		members, _ := drawMembers(t)
		defaults, _ := DefaultRoutes(members)
		results := Results(members, defaults)
		var entries []struct {
			Name, Interface string
			IPs, Gateway    []netip.Addr
			Default         bool
			DNS             *struct{}
		}
		if text := Status(members, results); json.Unmarshal([]byte(text), &entries) != nil || len(entries) != len(members) {
			t.Fatalf("got %s", text)
		}
		for i, entry := range entries {
			if entry.Name != members[i].Name || entry.Interface != members[i].IfName || entry.Default != (i == 0) || entry.DNS == nil ||
				!slices.EqualFunc(entry.IPs, results[i].IPs, func(addr netip.Addr, ip cni.IP) bool { return addr == ip.Address.Addr() }) ||
				len(entry.Gateway) != countDefaults(results[i], kernel.IPv4)+countDefaults(results[i], kernel.IPv6) || slices.Contains(entry.Gateway, netip.Addr{}) {
				t.Fatalf("entry %d is %+v for %+v", i, entry, results[i])
			}
		}
	})
}
