package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestStaticIPAM(t *testing.T) {
	h, c := newHost(t)
	h.BinDir = nettest.Mixed(t, "static")
	for _, version := range []string{"0.2.0", "0.4.0", "1.0.0"} {
		conf := chainAt(version, plugin("bridge", defaultGateway,
			`"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24"}],"routes":[{"dst":"10.2.0.0/16"}],"dns":{"nameservers":["10.1.0.53"]}}`))
		call := with(c, "IP=fd01::5/64;GATEWAY=fd01::9", "")
		added := h.Add(conf, call)
		expect.Equal(t, "dns", field(t, added.Raw, "dns"), `{"nameservers":["10.1.0.53"]}`)
		facts{"ip addr show eth0": "10.1.0.5/24.*fd01::5/64", "ip route": "default via 10.1.0.1 .*10.2.0.0/16 via 10.1.0.1", "ip -6 route": "default via fd01::9"}.holdIn(t, c.Namespace)
		if version != "0.2.0" {
			expect.Equal(t, "CHECK", check(h, conf, call, added), nil)
		}
		h.Del(conf, call)
		wantNoAttachments(t, h)
	}
}

func TestThirdPartyIPAMFails(t *testing.T) {
	h, c := newHost(t)
	h.BinDir = nettest.Mixed(t, "static", "host-local")
	for _, tc := range []struct {
		keys string
		code int
		text string
	}{
		{`"ipam":{"type":"static"}`, 6, "no address"},
		{`"ipam":{"type":"static","addresses":[{"address":"nonsense"}]}`, 999, "nonsense"},
		{isGateway + `,"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24","gateway":"fd01::1"}]}`, 6, "fd01::1"},
		{`"mtu":1000,` + ipv6, 7, "mtu"},
	} {
		_, err := h.Chain("ADD", bridge(tc.keys), c.Call())
		expect.Refused(t, err, tc.code, tc.text)
		wantNoAttachments(t, h)
	}
}

func TestBandwidthNeedsAVeth(t *testing.T) {
	h, c := newHost(t)
	c.Sh("ip link add eth0 type bridge")
	_, err := h.Chain("ADD", chain(plugin("loopback"), plugin("bandwidth", `"ingressRate":8000`)), c.Call())
	expect.Refused(t, err, 7, "not a veth")
}

// A node can change sides, in either direction, with containers running.
func TestLeasesAreShared(t *testing.T) {
	t.Parallel()
	for name, ours := range map[string]int{"ours first": 0, "theirs first": 1} {
		t.Run(name, func(t *testing.T) {
			h, c1 := newHost(t)
			sides := []string{nettest.Reference, nettest.Reference}
			sides[ours] = nettest.Plugins
			conf, c2 := bridge(isGateway, dualStack), h.NewContainer("c2")
			h.BinDir = sides[0]
			first := h.Add(conf, c1.Call())
			h.BinDir = sides[1]
			second := h.Add(conf, c2.Call())
			expect.Equal(t, "the second's addresses", leased(second), "10.1.0.3/24 via 10.1.0.1, fd01::3/64 via fd01::1")
			c1.Serve("c1", 80)
			c2.Reaches("c1", "10.1.0.2", 80)
			expect.Equal(t, "the other side's CHECK", check(h, conf, c1.Call(), first), nil)

			h.Del(conf, c1.Call())
			expect.Equal(t, "leases", h.Leases("net"), []string{"10.1.0.3", "fd01::3"})
			h.BinDir = sides[0]
			h.Del(conf, c2.Call())
			expect.Equal(t, "leases", h.Leases("net"), []string{})
		})
	}
}
