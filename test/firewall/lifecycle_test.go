package firewall

import (
	"fmt"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestFromAddToDel(t *testing.T) {
	inEachCase(t, map[string]network{
		"chain IPv4":        {families: []family{v4}},
		"chain IPv6":        {families: []family{v6}},
		"chain dual stack":  {},
		"no firewall":       {withoutFirewall: true},
		"native IPv4":       {native: true, families: []family{v4}},
		"native IPv6":       {native: true, families: []family{v6}},
		"native dual stack": {native: true},
	}, func(t *testing.T, h *host, n network) {
		a := h.start("a", n, tcp(8080), udp(8081), mapping{port: 8082, protocol: "SCTP"})
		b := h.start("b", n, tcp(8081))
		h.wantRulesIn(h.driver)
		a.must("CHECK")
		a.works(8080)
		b.works(8081)
		for _, f := range n.stack() {
			wantSource(t, a.Reaches("b", b.addr(f), 80), a.addr(f))
			reachesByUDP(t, h.Outside.Namespace, "a", f.host, 8081)
		}

		h.del(a)
		h.wantMapped(8080, nil)
		b.works(8081)
		b.must("CHECK")
		h.del(b, b)
		h.wantNothingLeft()
		h.wantNoEvent("warn")
		h.wantNoEvent("put back")
	})
}

func reachesByUDP(t *testing.T, from *nettest.Namespace, name, address string, port int) {
	t.Helper()
	if reply, err := from.Fetch("udp", address, port, 10*time.Second); reply.Name != name {
		t.Fatalf("%s UDP port %d: got an answer from %q (%v), want %q", address, port, reply.Name, err, name)
	}
}

func TestMasqueradeIsForEachNetworkToChoose(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		routed := network{number: 1, link: keys{"ipMasq": false}}
		h.routeFromOutside(routed)
		hidden, plain := h.start("hidden", network{}), h.start("plain", routed)
		for _, f := range dualStack {
			wantSource(t, hidden.Reaches("outside", f.outside, 80), f.host)
			wantSource(t, hidden.Reaches("plain", plain.addr(f), 80), routed.gateway(f))
			wantSource(t, plain.Reaches("outside", f.outside, 80), plain.addr(f))
		}
		h.del(hidden, plain)
		h.wantNothingLeft()
	})
}

func TestBehindTheReferencePTP(t *testing.T) {
	onEachDriver(t, func(t *testing.T, h *host) {
		h.Sh("mkdir /run/plugins; ln -s %s/* /run/plugins; ln -sf /usr/lib/cni/ptp /run/plugins", h.BinDir)
		h.BinDir = "/run/plugins"
		n := network{link: keys{"type": "ptp", "ipMasq": false}}
		a, b := h.start("a", n, tcp(8080)), h.start("b", n, tcp(8081))
		for _, f := range dualStack {
			wantSource(t, h.Outside.Reaches("a", f.host, 8080), f.outside)
			a.Reaches("a", f.host, 8080)
			b.Reaches("a", f.host, 8080)
		}
		h.Reaches("a", "127.0.0.1", 8080)
		h.Reaches("b", "127.0.0.1", 8081)
		h.del(a)
		h.Reaches("b", "127.0.0.1", 8081)
		h.del(b)
		h.wantNothingLeft()
	})
}

// A routed plugin, such as Calico's, gives each container an address with no subnet.
func TestBehindARoutedPlugin(t *testing.T) {
	const conflist = `{"cniVersion": "1.0.0", "name": "routed", "plugins": [{"type": "portmap", "backend": %q, "capabilities": {"portMappings": true}}]}`
	onEachDriver(t, func(t *testing.T, h *host) {
		c := h.NewContainer("a")
		c.Serve("a", 80)
		h.Sh(`ip link add routed type veth peer name eth0 netns a; ip addr add fe80::1/64 dev routed nodad; ip link set routed up
			ip route add 10.9.0.2 dev routed; ip route add fd09::2 dev routed
			echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding`)
		c.Sh(`ip addr add 10.9.0.2 dev eth0; ip addr add fd09::2 dev eth0 nodad; ip link set eth0 up
			ip route add default via %s dev eth0 onlink; ip route add default via fe80::1 dev eth0`, v4.host)
		call := c.Call().Publish(8080)
		call.Prev = []byte(`{"cniVersion": "1.0.0", "ips": [{"address": "10.9.0.2/32"}, {"address": "fd09::2/128"}]}`)
		h.Add(fmt.Sprintf(conflist, h.driver.backend), call)
		for range 2 {
			for _, f := range dualStack {
				wantSource(t, h.Outside.Reaches("a", f.host, 8080), f.outside)
				c.Reaches("a", f.host, 8080)
			}
			h.Reaches("a", "127.0.0.1", 8080)
			h.saveRules()
			h.loadRules()
		}
		h.Del(fmt.Sprintf(conflist, h.driver.backend), call)
		h.wantNothingLeft()
	})
}

func TestThousandsOfMappings(t *testing.T) {
	const first, count = 10000, 5000
	onEachDriver(t, func(t *testing.T, h *host) {
		var mappings []mapping
		for port := range count {
			mappings = append(mappings, tcp(first+port))
		}
		n := network{native: true, families: []family{v4}}
		few, p := h.start("few", n, tcp(8080)), h.start("many", n, mappings...)
		targets := h.targets()
		for _, m := range mappings {
			if len(targets[m.port]) != 1 {
				t.Fatalf("port %d leads to %v, and %d ports have rules", m.port, targets[m.port], len(targets))
			}
		}
		p.works(first)
		p.works(first + count - 1)
		p.must("CHECK")
		h.del(p)
		few.works(8080)
		few.Reaches("few", v4.host, 8080)
		if left := len(h.targets()); left != 1 {
			t.Errorf("%d ports have rules, want 1", left)
		}
		h.wantNoEvent("put back")
		h.del(few)
		h.wantNothingLeft()
	})
}
