package dhcp_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestUnderMacvlan(t *testing.T) {
	s := newSite(t)
	s.lifecycle(network(macvlan, ""), s.serve(everyFew))
}

func TestUnderBridge(t *testing.T) {
	s := newSite(t)
	s.bridged()
	s.lifecycle(network(bridge, ""), s.serve(everyFew))
}

func TestUnderTheReferenceMacvlan(t *testing.T) {
	s := newSite(t)
	s.withReference("macvlan")
	s.lifecycle(older(macvlan), s.serve(everyFew))
}

func TestUnderHostDevice(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(), network(`"type":"host-device","device":"eth0"`, "")
	s.LAN.Serve("lan", 80)
	s.daemon()
	a := s.NewContainer("a")
	call, addr := s.attach(conflist, a.Call())
	a.Reaches("lan", nettest.LANV4, 80)
	s.Del(conflist, call)
	dnsmasq.awaitRelease(t, addr)
	s.Sh("ip link show eth0")
}

func TestWhatTheServerIsTold(t *testing.T) {
	s := newSite(t)
	dnsmasq := s.serve()
	s.daemon("-broadcast")
	for i, c := range []struct{ ipam, name, id, logged string }{
		{"", "web-0", "\x00c0/lan/eth0", "requested options: 3:router, 1:netmask"},
		{`,"provide":[{"option":"host-name","value":"fixed"},{"option":"60","value":"cleat"}]`, "fixed", "\x00c1/lan/eth0", "vendor class: cleat"},
		{`,"provide":[{"option":"host-name","value":"fixed","fromArg":"ALIAS"}]`, "other", "\x00c2/lan/eth0", "broadcast response"},
		{`,"provide":[{"option":"12"},{"option":"dhcp-client-identifier","value":"mine"}],"request":[{"option":"42","skipDefault":true},{"option":"subnet-mask"}]`,
			"*", "mine", "requested options: 42:ntp-server, 1:netmask\n"},
	} {
		call := s.NewContainer(fmt.Sprint("c", i)).Call()
		call.Args = "IgnoreUnknown=1;K8S_POD_NAME=web-0;ALIAS=other"
		_, addr := s.attach(network(macvlan, c.ipam), call)
		lease, id := dnsmasq.awaitLease(t, addr), strings.ReplaceAll(fmt.Sprintf("% x", c.id), " ", ":")
		if lease[3] != c.name || lease[4] != id {
			t.Errorf("%s: the server has %v, want the name %s and the identifier %s", c.ipam, lease, c.name, id)
		}
		awaitLog(t, dnsmasq.Daemon, c.logged, 1)
	}
}

func TestRoutes(t *testing.T) {
	s := newSite(t)
	s.serve("--dhcp-option=33,10.0.0.0,192.0.2.9,172.16.0.0,192.0.2.9", "--dhcp-option=121,198.51.100.0/25,0.0.0.0,203.0.113.0/24,192.0.2.8")
	s.daemon()
	for i, c := range []struct{ ipam, want string }{
		{"", "default via 192.0.2.254 dev eth0\nOWN"},
		{`,"priority":50,"request":[{"option":"33"}]`,
			"default via 192.0.2.254 dev eth0 metric 50\n10.0.0.0/8 via 192.0.2.9 dev eth0 metric 50\n172.16.0.0/16 via 192.0.2.9 dev eth0 metric 50\nOWN"},
		{`,"request":[{"option":"33"},{"option":"121"}]`, "OWN\n198.51.100.0/25 dev eth0 scope link\n203.0.113.0/24 via 192.0.2.8 dev eth0"},
	} {
		container := s.NewContainer(fmt.Sprint("c", i))
		call, addr := s.attach(network(macvlan, c.ipam), container.Call())
		want := strings.Replace(c.want, "OWN", "192.0.2.0/24 dev eth0 proto kernel scope link src "+addr, 1)
		if got := routesOf(container); got != want {
			t.Errorf("%s: the routes are\n%s\nwant\n%s", c.ipam, got, want)
		}
		s.passes("CHECK", network(macvlan, c.ipam), call)
	}
}

func TestNothingIsLeasedThatNobodyWouldRenew(t *testing.T) {
	s := newSite(t)
	s.serve()
	a, conflist := s.NewContainer("a"), network(macvlan, "")
	s.refuses("ADD", conflist, a.Call(), "code 11", "nobody would renew", "cleatd --standalone", socket)
	s.refuses("STATUS", conflist, nettest.Call{}, "code 50", "nobody would renew")
	s.leftNothing()

	daemon := s.daemon()
	s.passes("STATUS", conflist, nettest.Call{})
	call, _ := s.attach(conflist, a.Call())
	daemon.Stop()
	s.passes("STATUS", conflist, nettest.Call{})
	_, err := s.Chain("CHECK", conflist, call)
	nettest.Logged(t, err, "nobody would renew")
}

func TestNoServer(t *testing.T) {
	s := newSite(t)
	s.daemon("-timeout=300ms", "-resendtimeout=1s")
	a := s.NewContainer("a")
	s.refuses("ADD", network(macvlan, ""), a.Call(), "code 11", "no answer", "see that a DHCP server")
	s.leftNothing()
	if _, err := a.Try("ip link show eth0"); err == nil {
		t.Error("the interface is left")
	}
}

func TestTheDeadMakeRoom(t *testing.T) {
	s := newSite(t)
	startServer(t, s.LAN.Host, "--dhcp-range=192.0.2.100,192.0.2.100,2m")
	s.daemon("-timeout=1s")
	a := s.NewContainer("a")
	s.Add(network(macvlan, ""), a.Call())
	s.Kill(a)
	s.Add(network(macvlan, ""), s.NewContainer("b").Call())
}

func TestGC(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(), network(macvlan, "")
	s.daemon()
	_, kept := s.attach(conflist, s.NewContainer("a").Call())
	_, omitted := s.attach(conflist, s.NewContainer("b").Call())
	s.passes("GC", conflist, nettest.Call{Extra: `{"cni.dev/valid-attachments":[{"containerID":"a","ifname":"eth0"}]}`})
	dnsmasq.awaitRelease(t, omitted)
	dnsmasq.awaitLease(t, kept)
}

func TestLateDelKeepsTheNextSandboxOfThePod(t *testing.T) {
	s := newSite(t)
	dnsmasq, conflist := s.serve(), network(macvlan, `,"provide":[{"option":"61","value":"web-0"}]`)
	s.daemon()
	first, addr := s.attach(conflist, s.NewContainer("a").Call())
	second, again := s.attach(conflist, s.NewContainer("b").Call())
	s.Del(conflist, first)
	// The server takes its messages in order.
	s.Add(network(macvlan, ""), s.NewContainer("c").Call())
	if again != addr || strings.Contains(dnsmasq.Log(), "DHCPRELEASE") {
		t.Fatalf("%s, then %s:\n%s", addr, again, dnsmasq.Log())
	}
	s.Del(conflist, second)
	dnsmasq.awaitRelease(t, addr)
}

func TestBadKeys(t *testing.T) {
	s := newSite(t)
	call := s.NewContainer("a").Call()
	for ipam, want := range map[string]string{
		`,"provide":[{"option":"hostname"}]`:                                      "ipam.provide[0].option",
		`,"provide":[{"option":"53","value":"x"}]`:                                "the protocol's own",
		`,"provide":[{"option":"60","value":"` + strings.Repeat("x", 256) + `"}]`: "an option holds 255",
		`,"request":[{"option":"1"},{"option":"256"}]`:                            "ipam.request[1].option",
		`,"priority":-1`: "ipam.priority",
	} {
		s.refuses("ADD", network(macvlan, ipam), call, "code 7", want)
		s.Del(network(macvlan, ipam), call)
	}
	s.leftNothing()
}

func TestKilledAddLeavesNothing(t *testing.T) {
	s := newSite(t)
	s.daemon()
	a := s.NewContainer("a")
	add := s.Command("macvlan", "ADD", []byte(`{"cniVersion":"1.1.0","name":"lan",`+macvlan+`,"ipam":{"type":"dhcp"}}`), a.Call())
	s.Must(add.Start)
	nettest.Eventually(t, "the recorded lease", func() bool {
		_, err := s.Try(`grep -q '"dhcp":' /var/lib/cni/cleat/attachments/*.json`)
		return err == nil
	})
	_, _ = add.Process.Kill(), add.Wait()
	s.Del(network(macvlan, ""), a.Call())
	s.leftNothing()
	if _, err := a.Try("ip link show eth0"); err == nil {
		t.Error("the interface is left")
	}
}
