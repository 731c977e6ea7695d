package plugins

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/nettest"
)

const referenceDir = "/usr/lib/cni"

// mixed returns a directory of Cleat's plugins, with the named ones from the reference.
func mixed(t *testing.T, theirs ...string) string {
	t.Helper()
	dir := t.TempDir()
	for _, name := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(allTypes, theirs)))) {
		from := nettest.Plugins
		if slices.Contains(theirs, name) {
			from = referenceDir
		}
		if err := os.Symlink(filepath.Join(from, name), filepath.Join(dir, name)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestMixedChains(t *testing.T) {
	t.Parallel()
	for _, theirs := range []string{
		"bridge", "ptp", "host-local", "bridge host-local", "portmap firewall", "bandwidth tuning loopback",
		"bridge host-local bandwidth firewall", "sbr",
	} {
		t.Run(theirs, func(t *testing.T) {
			h, c := newHost(t)
			h.BinDir = mixed(t, strings.Fields(theirs)...)
			const ipam = `"ipam":{"type":"host-local","subnet":"10.1.0.0/24","routes":[{"dst":"0.0.0.0/0","gw":"10.1.0.1"}]}`
			plugins := []string{
				plugin("bridge", isGateway, ipam), plugin("tuning", `"txQLen":7`), plugin("portmap"),
				plugin("bandwidth", `"ingressRate":8000000,"ingressBurst":800000,"egressRate":8000000,"egressBurst":800000`), plugin("firewall"), plugin("loopback"),
			}
			switch theirs {
			case "ptp":
				plugins[0] = plugin("ptp", ipam)
			case "sbr":
				plugins = append(plugins, plugin("sbr"))
			}
			conf, call := chain(plugins...), c.Call().Publish(8080)
			call.Prev = h.Add(conf, call).Raw
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.1", 8080)
			equal(t, "limits", len(buckets(t, h)), 2)
			for _, object := range plugins {
				// Their portmap's CHECK wants IPv6 rules on an IPv4 network.
				if _, err := h.Chain("CHECK", chain(object), call); err != nil && (theirs != "portmap firewall" || object != plugin("portmap")) {
					t.Error(err)
				}
			}
			h.Del(conf, call)
			vacant(t, h)
			facts{"nft list ruleset | grep 10.1.0.2 || true": "^$"}.holdIn(t, h.Namespace)
		})
	}
}

func TestStaticIPAM(t *testing.T) {
	h, c := newHost(t)
	h.BinDir = mixed(t, "static")
	for _, version := range []string{"0.2.0", "0.4.0", "1.0.0"} {
		conf := chainAt(version, plugin("bridge", defaultGateway,
			`"ipam":{"type":"static","addresses":[{"address":"10.1.0.5/24"}],"routes":[{"dst":"10.2.0.0/16"}],"dns":{"nameservers":["10.1.0.53"]}}`))
		call := with(c, "IP=fd01::5/64;GATEWAY=fd01::9", "")
		added := h.Add(conf, call)
		equal(t, "dns", field(t, added.Raw, "dns"), `{"nameservers":["10.1.0.53"]}`)
		facts{"ip addr show eth0": "10.1.0.5/24.*fd01::5/64", "ip route": "default via 10.1.0.1 .*10.2.0.0/16 via 10.1.0.1", "ip -6 route": "default via fd01::9"}.holdIn(t, c.Namespace)
		if version != "0.2.0" {
			equal(t, "CHECK", check(h, conf, call, added), nil)
		}
		h.Del(conf, call)
		vacant(t, h)
	}
}

func TestThirdPartyIPAMFails(t *testing.T) {
	h, c := newHost(t)
	h.BinDir = mixed(t, "static", "host-local")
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
		refused(t, err, tc.code, tc.text)
		vacant(t, h)
	}
}

func TestBandwidthNeedsAVeth(t *testing.T) {
	h, c := newHost(t)
	c.Sh("ip link add eth0 type bridge")
	_, err := h.Chain("ADD", chain(plugin("loopback"), plugin("bandwidth", `"ingressRate":8000`)), c.Call())
	refused(t, err, 7, "not a veth")
}

// A node can change sides, in either direction, with containers running.
func TestLeasesAreShared(t *testing.T) {
	t.Parallel()
	for name, ours := range map[string]int{"ours first": 0, "theirs first": 1} {
		t.Run(name, func(t *testing.T) {
			h, c1 := newHost(t)
			sides := []string{referenceDir, referenceDir}
			sides[ours] = nettest.Plugins
			conf, c2 := bridge(isGateway, dualStack), h.NewContainer("c2")
			h.BinDir = sides[0]
			first := h.Add(conf, c1.Call())
			h.BinDir = sides[1]
			second := h.Add(conf, c2.Call())
			equal(t, "the second's addresses", leased(second), "10.1.0.3/24 via 10.1.0.1, fd01::3/64 via fd01::1")
			c1.Serve("c1", 80)
			c2.Reaches("c1", "10.1.0.2", 80)
			equal(t, "the other side's CHECK", check(h, conf, c1.Call(), first), nil)

			h.Del(conf, c1.Call())
			equal(t, "leases", h.Leases("net"), []string{"10.1.0.3", "fd01::3"})
			h.BinDir = sides[0]
			h.Del(conf, c2.Call())
			equal(t, "leases", h.Leases("net"), []string{})
		})
	}
}
