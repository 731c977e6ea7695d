//go:build vm

package dhcp_test

import "testing"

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
