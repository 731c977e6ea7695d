package plugins

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// second returns a second network with one plugin, and the call that makes it the container's net1.
func second(c *nettest.Container, kind string, keys ...string) (string, nettest.Call) {
	call := c.Call()
	call.IfName = "net1"
	return strings.Replace(chain(plugin(kind, keys...)), `"name":"net"`, `"name":"second"`, 1), call
}

func TestTheNewestDefaultRouteCarriesTheTraffic(t *testing.T) {
	t.Parallel()
	for route, want := range map[string]string{`{"dst":"0.0.0.0/0"}`: "10.2.0.2", `{"dst":"0.0.0.0/0","priority":4000000000}`: "10.1.0.2"} {
		t.Run(route, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh("ip addr add 203.0.113.7/32 dev lo")
			h.Serve("host", 80)
			h.Add(bridge(defaultGateway, ipv4), c.Call())
			conf, call := second(c, "ptp", ipam(`"subnet":"10.2.0.0/24","routes":[`+route+`]`))
			addChecked(t, h, conf, call)
			expect.Equal(t, "the source", c.Reaches("host", "203.0.113.7", 80), want)
			h.Del(conf, call)
			expect.Equal(t, "the source after DEL", c.Reaches("host", "203.0.113.7", 80), "10.1.0.2")
		})
	}
}

func TestPTPRoutesByAnyAddressOfTheSubnet(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip addr add 10.1.0.9/32 dev lo; ip addr add 10.9.0.1/32 dev lo")
	h.Serve("host", 80)
	conf := chain(plugin("ptp", ipam(subnet+`,"routes":[{"dst":"10.9.0.0/16","gw":"10.1.0.9"}]`)))
	addChecked(t, h, conf, c.Call())
	c.Reaches("host", "10.9.0.1", 80)
	facts{"ip route get 10.1.0.9": "via 10.1.0.1 ", "ip route get 10.9.0.1": "via 10.1.0.9 "}.holdIn(t, c.Namespace)
}

func TestIPv6RoutesHaveNoScope(t *testing.T) {
	h, c := newHost(t)
	addChecked(t, h, bridge(ipam(`"subnet":"fd01::/64","routes":[{"dst":"fd09::/64","scope":253}]`)), c.Call())
	facts{"ip -6 route show fd09::/64": "via fd01::1 "}.holdIn(t, c.Namespace)
}

func TestSourceRoutingKeepsIPAMsGatewayAheadOfAHigherMetric(t *testing.T) {
	h, c := newHost(t)
	h.Add(chain(plugin("bridge", ipam(subnet+`,"routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.9","priority":50}]`)), plugin("sbr")), c.Call())
	facts{"ip route show default table 100": "^default via 10.1.0.1 .*\ndefault via 10.1.0.9 .*metric 50"}.holdIn(t, c.Namespace)
}

func TestSourceHintsOnARoutedInterface(t *testing.T) {
	h, c := newHost(t)
	h.Add(chain(plugin("ptp", dualStack), plugin("sbr", `"addSourceHints":true`)), c.Call())
	facts{"ip route get 10.1.0.9": "via 10.1.0.1 .*src 10.1.0.2 ", "ip route get fd01::9": "via fd01::1 .*src fd01::2 "}.holdIn(t, c.Namespace)
}

func TestIsolationOfARoutedInterfaceShowsNoDrift(t *testing.T) {
	h, c := newHost(t)
	addChecked(t, h, chain(plugin("ptp", ipv4), plugin("firewall", `"ingressPolicy":"isolated"`)), c.Call())
}

func TestHalvesOfASubnet(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct{ kind, ipam, address, gateway string }{
		{"ptp", ipam(`"subnet":"10.1.0.0/31"`), "10.1.0.1", "10.1.0.0"},
		{"ptp", ipam(`"subnet":"fd01::/127","gateway":"fd01::1"`), "fd01::", "fd01::1"},
		{"bridge", ipam(`"subnet":"10.1.0.0/31","gateway":"10.1.0.1"`), "10.1.0.0", "10.1.0.1"},
		{"bridge", ipam(`"subnet":"fd01::/127"`), "fd01::1", "fd01::"},
		{"bridge", `"ipam":{"type":"static","addresses":[{"address":"10.1.0.1/31"}]}`, "10.1.0.1", "10.1.0.0"},
	} {
		t.Run(tc.kind+" "+tc.address, func(t *testing.T) {
			h, c := newHost(t)
			h.Serve("host", 80)
			conf := chain(plugin(tc.kind, isGateway, `"ipMasq":true`, tc.ipam))
			expect.Equal(t, "the address", addChecked(t, h, conf, c.Call()).Addr(0), tc.address)
			expect.Equal(t, "the source", c.Reaches("host", tc.gateway, 80), tc.address)
			if !strings.Contains(tc.ipam, "static") {
				if _, err := h.Chain("ADD", conf, h.NewContainer("c2").Call()); err == nil || !strings.Contains(err.Error(), "no IP addresses available") {
					t.Errorf("a second container got %v, want a full range", err)
				}
			}
			h.Del(conf, c.Call())
			wantNoAttachments(t, h)
		})
	}
}

// warned requires a warning with the text in the log.
func warned(t *testing.T, h *nettest.Host, text string) {
	t.Helper()
	if events := h.Cleat("events"); !strings.Contains(events, text) {
		t.Errorf("the log lacks %q:\n%s", text, events)
	}
}

func TestMacvlanAttachesWithNoCarrier(t *testing.T) {
	h, c := newHost(t)
	outside := h.Uplink()
	outside.Serve("outside", 80)
	outside.Sh("ip link set eth0 down")
	addChecked(t, h, chain(plugin("macvlan", `"master":"uplink"`, ipam(`"ranges":[[{"subnet":"10.1.0.0/24"}],[{"subnet":"fd01::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]`))), c.Call())
	warned(t, h, "uplink, has no carrier")
	outside.Sh("ip link set eth0 up; ip addr add 10.1.0.1/24 dev eth0; ip addr add fd01::1/64 dev eth0 nodad")
	for _, gateway := range []string{"10.1.0.1", "fd01::1"} {
		nettest.Eventually(t, "an answer from "+gateway, func() bool {
			_, err := c.Fetch("tcp", gateway, 80, time.Second)
			return err == nil
		})
	}
	facts{"ip -6 route show default": "via fd01::1 "}.holdIn(t, c.Namespace)
}

func TestLinksByTheirAlternativeNames(t *testing.T) {
	t.Parallel()
	const name = "enp0s20f0u1u2u3u4i5"
	for kind, key := range map[string]string{"macvlan": "master", "host-device": "device"} {
		t.Run(kind, func(t *testing.T) {
			h, c := newHost(t)
			h.Uplink().Serve("outside", 80)
			h.Sh("ip link property add dev uplink altname %s", name)
			conf := chain(plugin(kind, fmt.Sprintf("%q:%q", key, name), `"ipam":{"type":"static","addresses":[{"address":"192.0.2.9/24"}]}`))
			addChecked(t, h, conf, c.Call())
			c.Reaches("outside", nettest.OutsideV4, 80)
			h.Del(conf, c.Call())
			facts{"ip link show " + name: " uplink@"}.holdIn(t, h.Namespace)
		})
	}
}

func TestIPAMWithNoTypeIsLogged(t *testing.T) {
	h, c := newHost(t)
	expect.Equal(t, "addresses", len(addChecked(t, h, bridge(`"ipam":{`+subnet+"}"), c.Call()).IPs), 0)
	warned(t, h, "ipam has no type")
}

func TestTuningRemovesWhatARouterAdvertised(t *testing.T) {
	t.Parallel()
	const address, prefix, router = "2001:db8:aa:0:", "2001:db8:aa::/64 dev eth0 ", "default via fe80:"
	for name, tc := range map[string]struct {
		setting string
		sbr     bool
		kept    []string
	}{
		"accept_ra":        {setting: `IFNAME.accept_ra`},
		"behind sbr":       {setting: `eth0.accept_ra`, sbr: true},
		"autoconf":         {setting: `eth0.autoconf`, kept: []string{prefix, router}},
		"accept_ra_pinfo":  {setting: `eth0.accept_ra_pinfo`, kept: []string{router}},
		"accept_ra_defrtr": {setting: `eth0.accept_ra_defrtr`, kept: []string{address, prefix}},
		"other links":      {setting: `default.accept_ra`, kept: []string{address, prefix, router}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			c.Sh("echo 2 >/proc/sys/net/ipv6/conf/default/use_tempaddr")
			call := c.Call()
			call.Prev = h.Add(bridge(isGateway, ipam(`"subnet":"fd01::/64","routes":[{"dst":"fd09::/64"}]`)), call).Raw
			learnt := func() (found []string) {
				state := c.Sh("ip -6 -oneline addr | sed 's/aa::/aa:0:/'; ip -6 route show table all type unicast")
				for _, thing := range []string{"inet6 " + address, prefix, router} {
					if strings.Contains(state, thing) {
						found = append(found, strings.TrimPrefix(thing, "inet6 "))
					}
				}
				return found
			}
			advertise := func() {
				h.Advertise("cni0", nettest.Advertisement{Lifetime: time.Hour, Prefix: netip.MustParsePrefix("2001:db8:aa::/64")})
			}
			nettest.Eventually(t, "the advertisement's effect", func() bool { advertise(); return len(learnt()) == 3 })
			if tc.sbr {
				h.Add(chain(plugin("sbr", `"prevResult":`+string(call.Prev))), call)
			}
			h.Add(chain(plugin("tuning", `"prevResult":`+string(call.Prev), `"sysctl":{"net.ipv6.conf.`+tc.setting+`":"0"}`)), call)
			if name == "autoconf" {
				// Newer kernels take the route to the prefix away with the address, until the router speaks again.
				nettest.Eventually(t, "the route to the prefix", func() bool { advertise(); return slices.Contains(learnt(), prefix) })
			}
			expect.Equal(t, "what is left of the advertisement", learnt(), tc.kept)
			facts{
				"ip -6 addr show eth0":                                `fd01::2/64.* fe80:`,
				"ip -6 route show table all":                          `fd01::/64 dev eth0.*fd09::/64 via fd01::1`,
				"ip -6 route get fd01::1 from fd01::2 | grep -c eth0": "1",
			}.holdIn(t, c.Namespace)
		})
	}
}
