//go:build vm

package dhcp_test

import (
	"strings"
	"testing"
)

func TestUnderIPVLAN(t *testing.T) {
	s := newSite(t)
	s.lifecycle(network(`"type":"ipvlan","master":"eth0"`, ""), s.serve(everyFew))
}

func TestUnderVLAN(t *testing.T) {
	s := newSite(t)
	s.LAN.Sh("ip link add lan.7 up link lan type vlan id 7; ip addr add 10.7.0.1/24 dev lan.7")
	dnsmasq, daemon := startServer(t, s.LAN.Host, everyFew, "--dhcp-range=10.7.0.10,10.7.0.20,2m"), s.daemon()
	a := s.NewContainer("a")
	_, addr := s.attach(network(`"type":"vlan","master":"eth0","vlanId":7`, ""), a.Call())
	awaitLog(t, daemon, "renewed "+addr, 1)
	// The release leaves by the master, and must be tagged.
	s.Kill(a)
	s.Cleat("gc")
	dnsmasq.awaitRelease(t, addr)
}

func TestNewRoutesStayInTheVRF(t *testing.T) {
	s := newSite(t)
	dnsmasq, daemon := startServer(t, s.LAN.Host, everyFew, "--dhcp-range=192.0.2.100,192.0.2.100,2m"), s.daemon()
	a := s.NewContainer("a")
	s.Add(network(macvlan, "", `{"type":"vrf","vrfname":"blue"}`), a.Call())
	dnsmasq.Kill()
	s.LAN.Sh("rm /run/leases; ip addr add 10.7.0.1/24 dev lan")
	startServer(t, s.LAN.Host, "--dhcp-range=10.7.0.9,10.7.0.9,2m")

	awaitLog(t, daemon, "its address has changed", 1)
	if routes := a.Sh("ip route show vrf blue"); !strings.Contains(routes, "default via 10.7.0.1 dev eth0") || routesOf(a) != "" {
		t.Errorf("the VRF has\n%s\nand the main table\n%s", routes, routesOf(a))
	}
}
