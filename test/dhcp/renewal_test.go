package dhcp_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestAgentRenewsAndReaps(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(everyFew), network(macvlan, `,"daemonSocketPath":"/run/nobody.sock"`)
	agent := s.StartAgent("--standalone").Await()
	a := s.NewContainer("a")
	_, addr := s.attach(conflist, a.Call())

	agent.Kill()
	agent = s.StartAgent("--standalone")
	awaitLog(t, agent.Daemon, "renewed "+addr, 1)
	awaitLog(t, dnsmasq.Daemon, "DHCPACK(lan) "+addr, 2)
	s.Kill(a)
	dnsmasq.awaitRelease(t, addr)
}

func TestAnotherServerRebinds(t *testing.T) {
	s := newSite(t)
	times := []string{everyFew, "--dhcp-option=option:T2,4", pool}
	first, daemon := startServer(t, s.LAN.Host, times...), s.daemon()
	second := s.LAN.Join("")
	a := s.NewContainer("a")
	call, addr := s.attach(network(macvlan, ""), a.Call())
	first.Kill()
	successor := startServer(t, second.Host, append(times, "--dhcp-option=3,192.0.2.77")...)

	awaitLog(t, daemon, "rebound "+addr+"/24 from DHCP server "+second.V4, 1)
	if routes := routesOf(a); addressesOf(a) != addr+"/24" || !strings.HasPrefix(routes, "default via 192.0.2.77 dev eth0\n192") {
		t.Errorf("the container has %s, with\n%s", addressesOf(a), routes)
	}
	s.Del(network(macvlan, ""), call)
	successor.awaitRelease(t, addr)
}

func TestRefusalMovesTheContainerAndItsPorts(t *testing.T) {
	s := newSite(t)
	s.Sh("ip link add br0 up address 02:00:00:00:00:01 type bridge; ip addr add 10.9.0.1/24 dev br0; echo 1 >/proc/sys/net/ipv4/ip_forward")
	conflist := network(bridge+`,"ipMasq":true`, "", `{"type":"portmap","capabilities":{"portMappings":true}}`)
	dnsmasq, daemon := startServer(t, s.Host, everyFew, "--dhcp-range=10.9.0.10,10.9.0.10,2m"), s.daemon()
	s.LAN.Serve("lan", 80)
	a := s.NewContainer("a")
	call, _ := s.attach(conflist, a.Call().Publish(8080))
	a.Serve("a", 80)
	a.Sh("ip route add 203.0.113.0/24 via 10.9.0.2")
	dnsmasq.Kill()
	s.Sh("rm /run/leases")
	dnsmasq = startServer(t, s.Host, "--dhcp-range=10.9.0.20,10.9.0.20,2m")

	awaitLog(t, daemon, "refused it", 1)
	awaitLog(t, daemon, "its address has changed from 10.9.0.10/24 to 10.9.0.20/24", 1)
	if got := addressesOf(a); got != "10.9.0.20/24" || !strings.Contains(routesOf(a), "203.0.113.0/24 via 10.9.0.2") {
		t.Errorf("the container has %s, with\n%s", got, routesOf(a))
	}
	s.LAN.Reaches("a", s.V4, 8080)
	a.Reaches("lan", nettest.LANV4, 80)
	if facts := s.Snapshot(); slices.ContainsFunc(facts, func(fact string) bool { return strings.Contains(fact, "10.9.0.10") }) {
		t.Errorf("the host still knows the old address:\n%s", strings.Join(facts, "\n"))
	}
	s.refuses("CHECK", conflist, call, "lacks the address 10.9.0.10/24")

	// The server is on the host, where no frame that leaves a link arrives.
	s.Kill(a)
	s.Del(conflist, call)
	dnsmasq.awaitRelease(t, "10.9.0.20")
	s.leftNothing()
}

func TestSourceRoutingFollowsTheAddress(t *testing.T) {
	t.Parallel()
	for name, r := range map[string]struct{ sbr, address, router, mainTable string }{
		"in its subnet":     {`{"type":"sbr"}`, "192.0.2.101", "192.0.2.254", ""},
		"to another subnet": {`{"type":"sbr"}`, "10.7.0.9", "10.7.0.1", ""},
		"with hints":        {`{"type":"sbr","addSourceHints":true}`, "10.7.0.9", "10.7.0.1", "10.7.0.0/24 dev eth0 proto kernel scope link src 10.7.0.9"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			dnsmasq, daemon := startServer(t, s.LAN.Host, everyFew, "--dhcp-range=192.0.2.100,192.0.2.100,2m"), s.daemon()
			a := s.NewContainer("a")
			s.Add(network(macvlan, "", r.sbr), a.Call())
			dnsmasq.Kill()
			s.LAN.Sh("rm /run/leases; ip addr add 10.7.0.1/24 dev lan")
			startServer(t, s.LAN.Host, "--dhcp-range="+r.address+","+r.address+",2m")

			awaitLog(t, daemon, "its address has changed", 1)
			if route, _ := a.Try("ip route get 203.0.113.1 from " + r.address); !strings.Contains(route, "via "+r.router+" dev eth0 table 100") {
				t.Errorf("the route is %s", route)
			}
			if routes := routesOf(a); routes != r.mainTable {
				t.Errorf("the main table has %q, want %q", routes, r.mainTable)
			}
			if rules := a.Sh("ip rule"); strings.Contains(rules, "192.0.2.100") {
				t.Errorf("the old rule is left:\n%s", rules)
			}
		})
	}
}

func TestExpiryAndReturn(t *testing.T) {
	s := newSite(t)
	// dnsmasq gives no lease this short.
	s.LAN.Sh(`printf 'interface lan\nstart 192.0.2.100\nend 192.0.2.100\nmin_lease 1\nlease_file /run/leases\n' >/run/udhcpd.conf
		printf 'option subnet 255.255.255.0\noption router 192.0.2.254\noption lease 3\n' >>/run/udhcpd.conf; touch /run/leases`)
	serve := func() *nettest.Daemon {
		return s.LAN.Start(nil, "busybox", "udhcpd", "-f", "-a", "0", "/run/udhcpd.conf")
	}
	udhcpd, daemon, conflist := serve(), s.daemon("-timeout=1s", "-resendmax=1s"), network(macvlan, "")
	a := s.NewContainer("a")
	// Its routes must come back ahead of an earlier interface's, and behind a later one's.
	const another = "ip link add %[1]s up type veth peer name %[1]s-end; ip link set %[1]s-end up; ip addr add %[2]s.2/24 dev %[1]s; ip route prepend %[3]s via %[2]s.1 %[4]s"
	a.Sh(another, "earlier", "10.7.0", "default", "")
	call, addr := s.attach(conflist, a.Call())
	a.Sh("ip route add 203.0.113.0/24 via 192.0.2.9 metric 7")
	a.Sh(another, "later", "10.8.0", "203.0.113.0/24", "metric 7")
	routes := routesOf(a)
	udhcpd.Kill()

	awaitLog(t, daemon, "it has expired", 1)
	if got := addressesOf(a); got != "" {
		t.Errorf("the container still has %s", got)
	}
	s.refuses("CHECK", conflist, call, "DHCP lease of "+addr+"/24 has ended")

	daemon.Kill()
	serve()
	awaitLog(t, s.daemon(), "it has its address again", 1)
	if got := routesOf(a); got != routes {
		t.Errorf("the routes are\n%s\nwant\n%s", got, routes)
	}
	s.passes("CHECK", conflist, call)
}
