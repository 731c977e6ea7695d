package plugin

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 1000) }

// Whatever is accepted must treat each packet as the keys, read one by one, say.
func TestResolvedMappingsFollowTheKeys(t *testing.T) {
	networks := rapid.SliceOfN(rapid.SampledFrom([]string{"0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/16", "10.1.0.0/16", "10.1.0.1/32", "::/0", "fd00::/8"}), 1, 3)
	maybe := rapid.OneOf(rapid.Just([]string(nil)), networks)
	allows := func(list []string, client netip.Addr) bool {
		return list == nil || slices.ContainsFunc(list, func(text string) bool { return netip.MustParsePrefix(text).Contains(client) })
	}
	rapid.Check(t, func(t *rapid.T) {
		port := rapid.IntRange(65526, 65535)
		keys := portKeys{AllowedSources: maybe.Draw(t, "sources"), AllowedSourcesByPort: map[string][]string{}}
		byPort := map[int][]string{}
		for first := 65526; first <= 65535; {
			last := min(first+rapid.IntRange(0, 3).Draw(t, "width"), 65535)
			list := maybe.Draw(t, "by port")
			if list != nil {
				keys.AllowedSourcesByPort[fmt.Sprintf("%d-%d", first, last)] = list
			}
			for ; first <= last; first++ {
				byPort[first] = list
			}
		}
		widened := port.Draw(t, "widened")
		keys.PortRanges = []string{fmt.Sprintf("%d-65535/tcp", widened)}
		list := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) portMapping {
			first := port.Draw(t, "first")
			return portMapping{
				HostPort: first, HostPortEnd: rapid.OneOf(rapid.Just(0), rapid.IntRange(first, 65535)).Draw(t, "last"),
				ContainerPort: first - rapid.SampledFrom([]int{0, 0, 100}).Draw(t, "shift"), AllowedSources: maybe.Draw(t, "own"),
			}
		}), 1, 3).Draw(t, "mappings")
		resolved, err := keys.resolve(list)
		if err != nil && len(list) == 1 && !strings.Contains(err.Error(), "nobody could use") {
			t.Fatalf("one mapping clashes with itself: %v", err)
		} else if err != nil {
			return
		}
		for hostPort := 65525; hostPort <= 65535; hostPort++ {
			for _, text := range []string{"10.0.0.1", "10.1.0.1", "10.1.0.2", "10.2.0.1", "192.0.2.1", "fd00::1", "2001:db8::1"} {
				client, network := netip.MustParseAddr(text), byPort[hostPort]
				if network == nil {
					network = keys.AllowedSources
				}
				var got, want []int
				for _, m := range list {
					last := cmp.Or(m.HostPortEnd, map[int]int{widened: 65535}[m.HostPort], m.HostPort)
					if m.HostPort <= hostPort && hostPort <= last && allows(network, client) && allows(m.AllowedSources, client) {
						want = append(want, m.ContainerPort+hostPort-m.HostPort)
					}
				}
				for _, m := range resolved {
					if m.Span().Overlaps(ledger.Span{Protocol: ledger.TCP, HostIP: client, First: uint16(hostPort), Last: uint16(hostPort)}) && m.Admits(client) {
						got = append(got, int(m.PortFor(uint16(hostPort))))
					}
				}
				if !slices.Equal(got, slices.Compact(want)) {
					t.Fatalf("%s to port %d gets %v, want %v; mappings: %+v", client, hostPort, got, want, resolved)
				}
			}
		}
	})
}

func TestPortRangesAbsorbSinglePorts(t *testing.T) {
	var list []portMapping
	for port := 10000; port <= 20000; port++ {
		list = append(list, portMapping{HostPort: port, ContainerPort: port, Protocol: "udp"})
	}
	got, err := portKeys{PortRanges: []string{"10000-20000/udp"}}.resolve(list)
	if want := "[0.0.0.0:10000-20000/udp [::]:10000-20000/udp]"; err != nil || fmt.Sprint(got) != want {
		t.Errorf("got %.200s (%v), want %s", fmt.Sprint(got), err, want)
	}
}

func TestLimitsOnMappings(t *testing.T) {
	many := func(count int, one func(i int) portMapping) (list []portMapping) {
		for i := range count {
			list = append(list, one(i))
		}
		return list
	}
	for want, list := range map[string][]portMapping{
		"256 ranges": many(257, func(i int) portMapping { return portMapping{HostPort: 2*i + 1, HostPortEnd: 2*i + 2, ContainerPort: 1} }),
		"65536 ports": many(2, func(i int) portMapping {
			return portMapping{HostPort: 2, HostPortEnd: 40000, ContainerPort: 1, HostIP: fmt.Sprint("10.0.0.", i+1)}
		}),
		"limit of 16384": many(8193, func(i int) portMapping {
			return portMapping{HostPort: i + 1, ContainerPort: 1, AllowedSources: []string{"10.0.0.1", "::2"}}
		}),
	} {
		if _, err := new(portKeys).resolve(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal that names %q", err, want)
		}
	}
}
