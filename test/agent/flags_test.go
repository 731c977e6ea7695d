package agent

import (
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestFlagsAndVariables(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	s.Etcdctl("put /other/config '" + ipv4(hostGW) + "'")
	n := s.node()
	n.Env = []string{"FLANNELD_ETCD_PREFIX=/other", "FLANNELD_IP_MASQ=true", "FLANNELD_SUBNET_FILE=/run/loses.env", "FLANNELD_VERSION=0.26.1", "FLANNELD_ETCD_ENDPOINTS=http://192.0.2.254:1"}
	n.up("-subnet-file", "/run/wins.env", "-ip-blackhole-route", "-v=1", "--vmodule=main=2", "--log_backtrace_at=main.go:1", "--subnet-lease-renew-margin=10")
	expect.Contains(t, n.Sh("cat /run/wins.env; test ! -e /run/loses.env; ip route"), "FLANNEL_IPMASQ=true", "blackhole 10.244.")
	expect.Contains(t, s.Etcdctl("get --prefix /other/subnets/"), `"PublicIP":"192.0.2.1"`)
	expect.Contains(t, n.agent.Log(), "level=DEBUG")
	expect.Contains(t, n.Sh("%[1]s --help; %[1]s --version", nettest.AgentProgram), "-iface-can-reach", "cleat")

	n.stop()
	n.up()
	expect.Lacks(t, n.Sh("ip route"), "blackhole")
}

func TestChoiceOfLink(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n := s.node()
	n.Sh(`ip link add back up type veth peer name other; ip link set other up
		ip addr add 203.0.113.1/24 dev back; ip addr add 203.0.113.2/24 dev back`)
	for _, r := range []struct {
		flags         []string
		device, known string
	}{
		{nil, "local 192.0.2.1 dev eth0", "192.0.2.1"},
		{[]string{"--iface=back"}, "local 203.0.113.1 dev back", "203.0.113.1"},
		{[]string{"--iface=missing", "--iface=203.0.113.2", "--iface=eth0"}, "local 203.0.113.2 dev back", "203.0.113.2"},
		{[]string{"--iface-regex=^ba", "--iface=eth0"}, "local 192.0.2.1 dev eth0", "192.0.2.1"},
		{[]string{"--iface-regex=^none$", "--iface-regex=^ba"}, "local 203.0.113.1 dev back", "203.0.113.1"},
		{[]string{`--iface-regex=^192\.0\.`, "--iface-can-reach=203.0.113.9"}, "local 192.0.2.1 dev eth0", "192.0.2.1"},
		{[]string{"--iface-can-reach=203.0.113.9"}, "local 203.0.113.1 dev back", "203.0.113.1"},
		{[]string{"--public-ip=203.0.113.2"}, "local 203.0.113.2 dev back", "203.0.113.2"},
		{[]string{"--public-ip=198.51.100.7"}, "local 192.0.2.1 dev eth0", "198.51.100.7"},
	} {
		n.up(r.flags...)
		expect.Contains(t, n.Sh("ip -d link show flannel.1"), r.device)
		expect.Contains(t, string(s.keys()[n.key()].Value), `"PublicIP":"`+r.known+`"`)
		n.stop()
		s.remove(n.key())
	}
}

// The address that an agent took from its cache must not outrank what the cluster says once it answers.
func TestChoiceOfLinkAfterASlowAnswer(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	n := s.node()
	n.Sh("ip link add back up type veth peer name other; ip link set other up; ip addr add 203.0.113.1/24 dev back")
	n.up("--iface=back")
	n.stop()
	s.remove(n.key())
	n.Sh("ip link del flannel.1")

	s.etcd.Signal(syscall.SIGSTOP)
	n.start()
	nettest.Eventually(t, "the device of the cached address", func() bool {
		return strings.Contains(n.Sh("ip -d link show"), "local 203.0.113.1 dev back")
	})
	s.etcd.Signal(syscall.SIGCONT)
	n.agent.Await()
	expect.Contains(t, n.Sh("ip -d link show flannel.1"), "local 192.0.2.1 dev eth0")
}

// Vagrant gives every machine the same address on the link of its default route.
func TestSameAddressOnTwoNodes(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.node(), s.node()
	for _, n := range []*node{a, b} {
		n.Sh(`ip link add nat up type veth peer name other; ip link set other up
			ip addr add 10.0.2.15/24 dev nat; ip route replace default via 10.0.2.2`)
	}
	a.up()
	before := string(s.keys()[a.key()].Value)
	b.start().awaitUnready("10.0.2.15 too; name the link between the nodes with --iface")
	expect.Equal(t, "the first node's key", string(s.keys()[a.key()].Value), before)
	expect.Equal(t, "the second node's subnets", b.key(), "")

	b.stop()
	a.stop()
	s.remove(a.key())
	meet(a.start("--iface=eth0"), b.start("--iface=eth0"))
	a.pod("a", routed).TalksTo(b.pod("b", routed))
}

func TestAddressOnLoopback(t *testing.T) { testDetachedAddress(t, "lo", "ip link set lo up") }

// testDetachedAddress puts a node's address on a link that leads nowhere.
func testDetachedAddress(t *testing.T, link, setUp string) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.node(), s.node()
	a.Sh("%s; ip addr add 203.0.113.1/32 dev %s", setUp, link)
	b.Sh("ip route add 203.0.113.1 via %s", a.V4)
	meet(a.start("--public-ip=203.0.113.1"), b.start())
	expect.Contains(t, a.Sh("ip -d link show flannel.1"), "mtu 1450", "local 203.0.113.1 dev eth0")
	a.pod("a", routed).TalksTo(b.pod("b", routed))

	a.Sh("ip route del default; ip route del 192.0.2.0/24")
	a.awaitUnready("203.0.113.1 is on " + link)
}
