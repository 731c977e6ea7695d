// Package dhcp_test runs the dhcp plugin against real servers.
package dhcp_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestMain(m *testing.M) {
	// The tests mostly wait for a lease's times.
	_ = flag.Set("test.parallel", "12")
	os.Exit(nettest.MainWithAgent(m.Run))
}

const (
	socket   = "/run/cni/dhcp.sock"
	pool     = "--dhcp-range=192.0.2.100,192.0.2.150,2m"
	macvlan  = `"type":"macvlan","master":"eth0"`
	bridge   = `"type":"bridge","bridge":"br0"`
	everyFew = "--dhcp-option=option:T1,3"
)

// network returns a configuration list. ipam has more keys, each after a comma.
func network(link, ipam string, chained ...string) string {
	first := fmt.Sprintf(`{%s,"ipam":{"type":"dhcp"%s}}`, link, ipam)
	return fmt.Sprintf(`{"cniVersion":"1.1.0","name":"lan","plugins":[%s]}`, strings.Join(append([]string{first}, chained...), ","))
}

// older is network for Debian's plugins, which know no later version.
func older(link string) string { return strings.Replace(network(link, ""), "1.1.0", "1.0.0", 1) }

// site is a node on a LAN.
type site struct {
	*nettest.Node
	t *testing.T
}

func newSite(t *testing.T) *site {
	t.Parallel()
	return &site{nettest.NewLAN(t).Join(nettest.Plugins), t}
}

// bridged puts the node's link into br0.
func (s *site) bridged() {
	s.Sh("ip link add br0 up type bridge; ip addr flush dev eth0; ip link set eth0 master br0; ip addr add %s/24 dev br0", s.V4)
}

// withReference gives the node a plugin directory in which some plugins are Debian's.
func (s *site) withReference(names ...string) {
	s.Sh("cp -a %s /var/lib/plugins", nettest.Plugins)
	s.BinDir = "/var/lib/plugins"
	s.Sh("rm %s/.cleat-plugins", s.BinDir) // An agent would put back the plugins that this lists.
	for _, name := range names {
		s.Sh("ln -sf /usr/lib/cni/%s %s", name, s.BinDir)
	}
}

// server is a running dnsmasq.
type server struct {
	*nettest.Daemon
	host *nettest.Host
}

func startServer(t *testing.T, host *nettest.Host, flags ...string) server {
	t.Helper()
	flags = append(flags, "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--dhcp-authoritative", "--log-dhcp", "--dhcp-leasefile=/run/leases")
	s := server{host.Start(nil, "/usr/sbin/dnsmasq", flags...), host}
	awaitLog(t, s.Daemon, "IP range", 1)
	return s
}

func (s *site) serve(flags ...string) server {
	s.t.Helper()
	return startServer(s.t, s.LAN.Host, append(flags, pool)...)
}

// lease returns the server's line for an address: expiry, MAC address, address, name and client identifier.
func (s server) lease(addr string) []string {
	for line := range strings.Lines(s.host.Sh("cat /run/leases")) {
		if fields := strings.Fields(line); slices.Contains(fields, addr) {
			return fields
		}
	}
	return nil
}

func (s server) awaitLease(t *testing.T, addr string) (fields []string) {
	t.Helper()
	nettest.Eventually(t, "the lease of "+addr, func() bool { fields = s.lease(addr); return fields != nil })
	return fields
}

func (s server) awaitRelease(t *testing.T, addr string) {
	t.Helper()
	nettest.Eventually(t, "the release of "+addr, func() bool {
		return slices.ContainsFunc(strings.Split(s.Log(), "\n"), func(line string) bool {
			return strings.Contains(line, "DHCPRELEASE") && strings.Contains(line, addr+" ")
		}) && s.lease(addr) == nil
	})
}

func (s *site) daemon(flags ...string) *nettest.Daemon {
	s.t.Helper()
	d := s.Start(nil, filepath.Join(nettest.Plugins, "dhcp"), append([]string{"daemon"}, flags...)...)
	awaitLog(s.t, d, "msg=started", 1)
	return d
}

func awaitLog(t *testing.T, d *nettest.Daemon, text string, times int) {
	t.Helper()
	found := false
	defer func() {
		if !found {
			t.Log(d.Log())
		}
	}()
	nettest.Eventually(t, fmt.Sprintf("%q in the log", text), func() bool { return strings.Count(d.Log(), text) >= times })
	found = true
}

// refuses expects an error that has all the words.
func (s *site) refuses(verb, conflist string, call nettest.Call, words ...string) {
	s.t.Helper()
	_, err := s.Chain(verb, conflist, call)
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			s.t.Fatalf("%s: got %v, want an error with %q", verb, err, word)
		}
	}
}

func (s *site) passes(verb, conflist string, call nettest.Call) {
	s.t.Helper()
	if _, err := s.Chain(verb, conflist, call); err != nil {
		s.t.Fatal(err)
	}
}

// attach adds a container, and returns the call for its later verbs.
func (s *site) attach(conflist string, call nettest.Call) (_ nettest.Call, addr string) {
	s.t.Helper()
	result := s.Add(conflist, call)
	call.Prev = result.Raw
	return call, result.Addr(0)
}

func (s *site) leftNothing() {
	s.t.Helper()
	if states := s.States(); len(states) > 0 {
		s.t.Fatalf("records are left: %v", states)
	}
}

func addressesOf(c *nettest.Container) string {
	return c.Sh(`ip -4 -o addr show dev eth0 | awk '{print $4}'`)
}

func routesOf(c *nettest.Container) string { return c.Sh(`ip -4 route | sed 's/ *$//'`) }

// lifecycle takes two containers through every verb, and has the second die with no DEL.
func (s *site) lifecycle(conflist string, dnsmasq server) {
	s.t.Helper()
	s.LAN.Serve("lan", 80)
	daemon := s.daemon()
	a, b := s.NewContainer("a"), s.NewContainer("b")
	call, addr := s.attach(conflist, a.Call())
	_, other := s.attach(conflist, b.Call())
	if seen := a.Reaches("lan", nettest.LANV4, 80); seen != addr || addr == other {
		s.t.Errorf("a has %s and is seen as %s, and b has %s", addr, seen, other)
	}
	awaitLog(s.t, daemon, "renewed "+addr, 1)
	s.passes("CHECK", conflist, call)

	daemon.Kill()
	s.Del(conflist, call)
	dnsmasq.awaitRelease(s.t, addr)
	s.Del(conflist, call)

	dnsmasq.awaitLease(s.t, other)
	s.Kill(b)
	s.Cleat("gc")
	dnsmasq.awaitRelease(s.t, other)
	s.leftNothing()
}
