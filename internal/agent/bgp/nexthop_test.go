package bgp

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
)

func TestKernelRouteOfALearnedPrefix(t *testing.T) {
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	const eth0, eth1, tunl0 = 2, 3, 9
	host := &hostTable{routes: map[netip.Prefix]hostRoute{}, ipip: tunl0}
	host.add(prefix("0.0.0.0/0"), hostRoute{hops: []hop{{gateway: addr("10.0.1.1"), link: eth1}}, metric: 200})
	host.add(prefix("0.0.0.0/0"), hostRoute{hops: []hop{{gateway: addr("10.0.0.1"), link: eth0}}, metric: 100})
	host.add(prefix("10.0.0.0/24"), hostRoute{hops: []hop{{link: eth0}}, connected: true})
	host.add(prefix("10.0.1.0/24"), hostRoute{hops: []hop{{link: eth1}}, connected: true})
	host.add(prefix("fd00::/64"), hostRoute{hops: []hop{{link: eth0}}, connected: true})
	host.add(prefix("10.7.0.0/16"), hostRoute{hops: []hop{{gateway: addr("10.0.0.7"), link: eth0}, {gateway: addr("10.0.1.7"), link: eth1}}})
	host.add(prefix("10.8.0.0/16"), hostRoute{})
	c := newChooser(&peering.Plan{
		Sessions: []peering.Session{{Connection: peering.Connection{Peer: netip.MustParseAddrPort("10.9.0.1:179")}, Gateway: addr("10.0.1.9")}},
		Kernel: peering.KernelPolicy{
			Address: kernel.PerFamily[netip.Prefix]{V4: prefix("10.0.0.2/24"), V6: prefix("fd00::2/64")},
			Own:     []netip.Prefix{prefix("192.168.0.0/26")}, Services: []netip.Prefix{prefix("10.96.0.0/12")},
			Pools: []peering.Pool{
				{CIDR: prefix("10.0.0.128/25")}, {CIDR: prefix("192.168.0.0/16")},
				{CIDR: prefix("172.16.0.0/16"), Encapsulation: calico.IPIP},
				{CIDR: prefix("172.17.0.0/16"), Encapsulation: calico.IPIP, CrossSubnet: true},
				{CIDR: prefix("172.18.0.0/16"), Encapsulation: calico.VXLAN, CrossSubnet: true},
			},
		},
	}, host)

	// A prefix is followed by its paths' next hops. Those after a ">" have a lower rank.
	for learned, want := range map[string]string{
		"192.168.1.0/26 10.0.0.3":                   "10.0.0.3%2",
		"192.168.1.0/26 10.5.0.3":                   "10.0.0.1%2",
		"192.168.1.0/26 10.7.0.3":                   "10.0.0.7%2 10.0.1.7%3",
		"192.168.1.0/26 10.9.0.1":                   "10.0.1.9%3",
		"192.168.1.0/26 10.8.0.3":                   "",
		"192.168.1.0/26 10.0.0.2":                   "",
		"192.168.1.0/26 10.8.0.3 > 10.0.0.4":        "10.0.0.4%2",
		"192.168.1.0/26 10.0.0.4 10.0.0.3 10.0.0.4": "10.0.0.3%2 10.0.0.4%2",
		"192.168.1.0/26 10.0.0.4 > 10.0.0.3":        "10.0.0.4%2",
		"192.168.0.0/26 10.0.0.3":                   "",
		"192.168.0.9/32 10.0.0.3":                   "10.0.0.3%2",
		"172.16.0.0/26 10.0.0.3":                    "10.0.0.3%9,onlink",
		"172.17.0.0/26 10.0.0.3":                    "10.0.0.3%2",
		"172.17.0.0/26 10.5.0.3":                    "10.5.0.3%9,onlink",
		"172.18.0.0/26 10.0.0.3":                    "",
		"10.96.0.1/32 10.0.0.3":                     "",
		"0.0.0.0/0 10.0.0.3":                        "10.0.0.3%2",
		"10.0.0.0/8 10.0.0.3":                       "10.0.0.3%2",
		"10.0.0.0/24 10.0.0.3":                      "",
		"10.0.0.1/32 10.0.0.3":                      "",
		"10.0.0.128/26 10.0.0.3":                    "10.0.0.3%2",
		"10.9.0.1/32 10.0.0.3":                      "10.0.1.9%3",
		"127.0.0.0/24 10.0.0.3":                     "",
		"169.254.1.1/32 10.0.0.3":                   "",
		"fd10::/122 fd00::3":                        "fd00::3%2",
		"fd10::/122 fe80::3":                        "fe80::3%2",
		"fd10::/122 fd01::3":                        "",
	} {
		words, got := strings.Fields(learned), []string{}
		var paths []path
		var current rank
		for _, word := range words[1:] {
			if word == ">" {
				current.med++
			} else {
				paths = append(paths, path{peer: addr("fd00::3"), nextHop: addr(word), rank: current})
			}
		}
		for _, one := range c.routeTo(prefix(words[0]), paths) {
			got = append(got, fmt.Sprint(one.gateway, "%", one.link, map[bool]string{true: ",onlink"}[one.onlink]))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: the route has the hops %q, want %q", learned, got, want)
		}
	}
}
