package commands

import (
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The machine outside stands for the internet at these addresses.
const farV4, farV6 = "198.51.100.7", "2001:db8:f::7"

// connected returns a host with one container that publishes 8080, and a server beyond its uplink.
func connected(t *testing.T, network string) (*nettest.Node, *nettest.Pod) {
	t.Helper()
	n := installed(t, network, "nft")
	n.Sh("sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0 net.ipv4.conf.uplink.rp_filter=0")
	n.Outside.Sh("ip addr add %s/32 dev lo; ip addr add %s/128 dev lo", farV4, farV6)
	n.Outside.Serve("outside", 80)
	return n, startPod(n, "a", 8080)
}

// addSecondLink gives the host another link, with the addresses 100.64.0.1 and fd64::1.
func addSecondLink(n *nettest.Node, name string) *nettest.Container {
	peer := n.NewContainer(name)
	n.Sh(`ip link add %[1]s up type veth peer eth0 netns %[1]s; ip addr add 100.64.0.1/24 dev %[1]s; ip addr add fd64::1/64 dev %[1]s nodad`, name)
	peer.Sh("ip link set eth0 up; ip addr add 100.64.0.2/24 dev eth0; ip addr add fd64::2/64 dev eth0 nodad")
	nettest.Eventually(n.T, "the carrier", func() bool { return strings.Contains(n.Sh("ip link show %s", name), "state UP") })
	return peer
}

// remarksOf returns all that the doctor says other than "ok", a line for each finding.
func remarksOf(n *nettest.Node, args string) (lines []string) {
	n.T.Helper()
	out, _ := n.Try(nettest.Plugins + "/cleat doctor --json " + args)
	for _, f := range expect.Decode[[]finding](n.T, out) {
		if f.Level != "ok" {
			lines = append(lines, f.Level+" "+f.Topic+": "+f.Message+" => "+f.Fix)
		}
	}
	return lines
}

func wantQuiet(n *nettest.Node, args string) {
	n.T.Helper()
	if lines := remarksOf(n, args); len(lines) > 0 {
		n.T.Fatalf("the doctor is not quiet:\n%s", strings.Join(lines, "\n"))
	}
}

// wantRemarkOnce requires exactly one finding, with these words.
func wantRemarkOnce(n *nettest.Node, words ...string) {
	n.T.Helper()
	lines := remarksOf(n, "")
	if len(lines) != 1 {
		n.T.Fatalf("want one finding with %q, got:\n%s", words, strings.Join(lines, "\n"))
	}
	expect.Contains(n.T, lines[0], words...)
}

// Each fault kills the port for real packets, and the fix that the doctor prints revives it.
func TestDoctorFindsWhatKillsAPort(t *testing.T) {
	t.Parallel()
	n, a := connected(t, native)
	addSecondLink(n, "other")
	wantQuiet(n, "")
	for _, test := range []struct {
		inside              bool
		host, damage, words string
		// fix is in the doctor's advice, unless it is undo.
		fix, undo string
	}{
		{false, nettest.HostV4, "sysctl -w net.ipv4.conf.uplink.forwarding=0", "IPv4 forwarding is off for what arrives on uplink", "sysctl -w net/ipv4/conf/uplink/forwarding=1", ""},
		{false, nettest.HostV4, "sysctl -w net.ipv4.conf.br0.forwarding=0", "arrives on br0", "sysctl -w net/ipv4/conf/br0/forwarding=1", ""},
		{false, nettest.HostV4, "ip route add 10.89.0.0/29 via 100.64.0.2", "takes packets", "ip route del 10.89.0.0/29 via 100.64.0.2 dev other", ""},
		{false, nettest.HostV6, "ip route add fd00:89::/80 via fd64::2", "takes packets", "ip -6 route del fd00:89::/80 via fd64::2 dev other", ""},
		{false, nettest.HostV4, "ip route add blackhole 10.89.0.2", "cannot send to containers in 10.89.0.0/28", "", "ip route del blackhole 10.89.0.2"},
		{false, nettest.HostV6, "ip -6 rule add from fd00:89::/64 prohibit", "refuses to forward containers' IPv6", "", "ip -6 rule del from fd00:89::/64 prohibit"},
		{false, nettest.HostV4, "ip addr add 10.89.0.2/32 dev other", "10.89.0.2 is an address of the host too", "", "ip addr del 10.89.0.2/32 dev other"},
		{false, nettest.HostV4, "ip route add default via 100.64.0.2 table 7; ip rule add pref 9 from 10.89.0.0/28 lookup 7", "on uplink leave by other", "", "ip rule del pref 9"},
		{true, nettest.HostV4, "ip route del default", "lost its IPv4 default route", "ip route add 0.0.0.0/0 via 10.89.0.1 dev eth0", ""},
		{true, nettest.HostV6, "ip -6 route del default", "lost its IPv6 default route", "ip -6 route add ::/0 via fd00:89::1 dev eth0", ""},
		{true, nettest.HostV6, "ip addr del fd00:89::2/64 dev eth0", "lost its address fd00:89::2", "", "ip addr add fd00:89::2/64 dev eth0 nodad"},
	} {
		where := n.Namespace
		if test.inside {
			where = a.Namespace
		}
		where.Sh("%s", test.damage)
		if _, err := n.Outside.Fetch("tcp", test.host, 8080, 50*time.Millisecond); err == nil {
			t.Fatalf("the port works after %s", test.damage)
		}
		wantRemarkOnce(n, "problem routing", test.words, test.fix, "container a")
		where.Sh("%s", test.fix+test.undo)
		n.Outside.Reaches("a", test.host, 8080)
	}
	wantQuiet(n, "")
}

func TestDoctorFindsARuleThatDivertsContainers(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	addSecondLink(n, "vpn0")
	for ip, host := range map[string]string{"ip -4": nettest.HostV4, "ip -6": nettest.HostV6} {
		lan := map[string]string{"ip -4": "192.0.2.0/24", "ip -6": "2001:db8::/64"}[ip]
		n.Sh("%[1]s route add default dev vpn0 table 52; %[1]s route add throw %s table 52; %[1]s rule add pref 5270 lookup 52", ip, lan)
		n.Outside.CannotReach(host, 8080)
		wantRemarkOnce(n, "problem routing", "rule 5270", "default dev vpn0 table 52", "cleat repair")
		runCleat(n, 0, "repair")
		n.Outside.Reaches("a", host, 8080)
		wantQuiet(n, "--probe")

		// The VPN now keeps the local network from the host too.
		n.Sh("%s route del throw %s table 52", ip, lan)
		n.Outside.CannotReach(host, 8080)
		wantRemarkOnce(n, "note routing", "do not answer clients in "+lan, "route add throw "+lan+" table 52")
		n.Sh("%s route add throw %s table 52", ip, lan)
	}

	// A table that is empty diverts nothing yet. Cleat leaves a rule for one link alone.
	n.Sh("ip rule add pref 100 lookup 53")
	wantRemarkOnce(n, "note routing", "cleat repair")
	n.Sh("ip rule del pref 100; ip route add default dev vpn0 table 53; ip rule add pref 100 iif uplink lookup 53")
	n.Outside.CannotReach(nettest.HostV4, 8080)
	const fix = "ip rule add pref 99 to 10.89.0.0/28 lookup main"
	wantRemarkOnce(n, "problem routing", "rule 100", fix)
	n.Sh(fix)
	n.Outside.Reaches("a", nettest.HostV4, 8080)
}

func TestDoctorOnReversePathFilters(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	client := addSecondLink(n, "second")
	n.Sh("sysctl -w net.ipv4.conf.all.rp_filter=1; ip route add default via 100.64.0.2 metric 200")
	wantQuiet(n, "") // The host itself takes nothing from afar on the spare uplink.

	// Now it does, by a rule that containers' replies do not match.
	n.Sh("ip route add default via 100.64.0.2 table 2; ip route add 100.64.0.0/24 dev second table 2; ip rule add pref 100 from 100.64.0.1 lookup 2")
	client.Sh("ip link set lo up; ip addr add 198.51.100.7 dev lo; ip route add 100.64.0.1 dev eth0 src 198.51.100.7")
	client.CannotReach("100.64.0.1", 8080)
	wantRemarkOnce(n, "problem", "cleat repair")
	runCleat(n, 0, "repair")
	client.Reaches("a", "100.64.0.1", 8080)
	wantQuiet(n, "")

	// Another program marks packets that arrive there, and would lose them if the filter went by marks.
	n.Sh("ip rule add pref 50 fwmark 0x20000/0x20000 lookup main; iptables -t mangle -A PREROUTING -p udp -j MARK --set-mark 0x20000")
	runCleat(n, 0, "repair")
	client.CannotReach("100.64.0.1", 8080)
	wantRemarkOnce(n, "problem routing", "strict rp_filter", "arrives on second", "sysctl -w net/ipv4/conf/second/rp_filter=2")
	n.Sh("sysctl -w net/ipv4/conf/second/rp_filter=2")
	client.Reaches("a", "100.64.0.1", 8080)
	wantQuiet(n, "")

	// A rule for the containers that comes first takes their replies.
	n.Sh("ip route add default via %s table 3; ip rule add pref 70 from 10.89.0.0/28 lookup 3", nettest.OutsideV4)
	runCleat(n, 0, "repair")
	client.CannotReach("100.64.0.1", 8080)
	wantRemarkOnce(n, "note routing", "on second leave by uplink")

	// A port on that uplink's own address is meant to work there.
	b := newPod(n, "b")
	b.Call.Runtime = `{"portMappings": [{"hostIP": "100.64.0.1", "hostPort": 8081, "containerPort": 80, "protocol": "tcp"}]}`
	n.Add(native, b.Call)
	wantRemarkOnce(n, "problem routing", "on second leave by uplink", "and 1 more")
	_, fix, _ := strings.Cut(remarksOf(n, "")[0], "`cleat repair`: ")
	n.Sh("%s", fix)
	runCleat(n, 0, "repair")
	client.Reaches("a", "100.64.0.1", 8080)
	client.Reaches("b", "100.64.0.1", 8081)
	n.Outside.Reaches("a", nettest.HostV4, 8080)
	wantQuiet(n, "")
}

func TestDoctorIsQuietOnHealthyHosts(t *testing.T) {
	t.Parallel()
	const vpn = `for ip in "ip -4" "ip -6"; do $ip route add default dev second table 52; $ip rule add pref 32765 not fwmark 52 lookup 52
		$ip rule add pref 32764 lookup main suppress_prefixlength 0; done; sysctl -w net.ipv4.conf.all.src_valid_mark=1`
	for name, shape := range map[string]string{
		"wg-quick":     vpn,
		"two halves":   "ip route add 0.0.0.0/1 via 100.64.0.2; ip route add 128.0.0.0/1 via 100.64.0.2",
		"spare uplink": "ip route add default via 100.64.0.2 metric 200; ip route add default via fd64::2 metric 2000",
		"multipath":    "ip route replace default nexthop via 192.0.2.2 nexthop via 100.64.0.2",
		"no way out":   "ip route del default; ip -6 route del default",
		"bogons":       "ip route add unreachable 10.0.0.0/8; ip route add unreachable fc00::/7; ip route add blackhole 192.88.99.0/24",
		"docker":       "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0; iptables -P FORWARD DROP; /opt/cni/bin/cleat repair",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, _ := connected(t, native)
			addSecondLink(n, "second")
			n.Sh("sysctl -w net.ipv4.conf.all.rp_filter=1; %s", shape)
			n.Outside.Reaches("a", nettest.HostV4, 8080)
			n.Outside.Reaches("a", nettest.HostV6, 8080)
			wantQuiet(n, "--probe")
		})
	}
}

func TestDoctorOnSubnetsAndMTU(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	for _, test := range []struct{ damage, undo, words string }{
		{"route add 10.0.0.0/8 via 192.0.2.2", "route del 10.0.0.0/8", "10.89.0.0/28 of network web lies inside the route 10.0.0.0/8 via 192.0.2.2 dev uplink"},
		{"route add fd00::/16 dev uplink", "route del fd00::/16", "fd00:89::/64 of network web lies inside the route fd00::/16 dev uplink"},
		{"route add 10.89.0.8/29 via 192.0.2.2", "route del 10.89.0.8/29", "would be cut off"},
		{"link set uplink mtu 1400", "link set uplink mtu 1500", `the MTU 1500, and the way out by uplink only 1400`},
		{"link set br0 mtu 9000", "link set br0 mtu 1500", "the MTU 1500, and its bridge br0 has 9000"},
		{"route change default via 2001:db8::2 mtu 1300", "route change default via 2001:db8::2", `"mtu": 1300`},
	} {
		n.Sh("ip %s", test.damage)
		wantRemarkOnce(n, "note", test.words)
		n.Sh("ip %s", test.undo)
	}
	wantQuiet(n, "")
}

func TestDoctorFindsAListenerBehindAPort(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	listen := func(network, address string) (socket *net.TCPListener) {
		n.Must(func() error {
			listener, err := net.Listen(network, address)
			socket, _ = listener.(*net.TCPListener)
			return err
		})
		t.Cleanup(func() { _ = socket.Close() })
		return socket
	}
	for _, address := range []string{":8080", "127.0.0.1:8080", "[2001:db8::1]:8080"} {
		socket := listen("tcp", address)
		wantRemarkOnce(n, "problem ports", "(PID ", "8080/tcp", "container a", "publish another port")
		_ = socket.Close()
	}

	// Neither of these loses a client, nor does a socket that nerdctl holds to reserve the port.
	listen("tcp", "[::1]:8080")
	listen("tcp", ":8081")
	socket := listen("tcp4", ":8080")
	file, err := socket.File()
	if err != nil {
		t.Fatal(err)
	}
	reserver := exec.Command("sleep", "600")
	reserver.ExtraFiles = append(reserver.ExtraFiles, file)
	if err := reserver.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = reserver.Process.Kill(); _ = reserver.Wait() })
	_, _ = file.Close(), socket.Close()
	wantQuiet(n, "")
}

// The table's limit is the whole machine's, so the test covers the files in its own mount namespace.
func TestDoctorFindsAFullConntrackTable(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	n.Sh(`mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,ro /proc/sys/net; echo 1000 | tee /run/max >/run/count
		for name in max count; do mount --bind /run/$name /proc/sys/net/netfilter/nf_conntrack_$name; done`)
	wantRemarkOnce(n, "problem conntrack", "1000 of 1000", "nf_conntrack_max=2000")
	n.Sh("echo 800 >/run/count")
	wantRemarkOnce(n, "note conntrack", "nearly full")
	n.Sh("echo 799 >/run/count")
	wantQuiet(n, "")
}

func TestDoctorAcceptsAPinnedAddress(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, strings.Replace(chain, `"10.89.0.0/28"`, `"10.89.0.0/28", "rangeStart": "10.89.0.9", "rangeEnd": "10.89.0.9"`, 1))
	const wire = `{"cniVersion": "1.0.0", "name": "wire", "plugins": [{"type": "host-device", "device": "eth1",
		"ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "rangeStart": "203.0.113.9", "rangeEnd": "203.0.113.9"}}]}`
	n.WriteFile("/etc/cni/net.d/20-wire.conflist", wire)
	n.Sh("ip link add eth1 up type veth peer far; ip link set far up")
	n.Add(wire, n.NewContainer("b").Call())
	wantQuiet(n, "")
}

func TestDoctorFindsAListenerBehindAReferencePluginsPort(t *testing.T) {
	t.Parallel()
	n := withReference(t, chain, "nft")
	startPod(n, "a", 8080)
	n.Serve("host", 8080)
	wantDiagnosis(n, "ports", "8080/tcp", "container a")
}

func TestDoctorFindsAnUplinkThatIgnoresAdvertisements(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, native)
	n.Sh("ip -6 route del default; ip addr add 2001:db8:aa::1/64 dev uplink valid_lft 600 preferred_lft 600 nodad")
	wantQuiet(n, "")
	n.Sh("sysctl -w net.ipv6.conf.uplink.accept_ra=1")
	wantRemarkOnce(n, "problem routing", "uplink ignores router advertisements", "net/ipv6/conf/uplink/accept_ra=2")
}

// The container's port is on its first network, and its default route moves to the second.
func TestDoctorFollowsRepliesAcrossNetworks(t *testing.T) {
	t.Parallel()
	n, a := connected(t, native)
	second := a.Container.Call()
	second.IfName = "net1"
	n.Add(`{"cniVersion": "1.0.0", "name": "side", "plugins": [{"type": "cleat", "bridge": "br1", "subnets": ["10.90.0.0/24"], "routes": []}]}`, second)
	wantQuiet(n, "--probe")
	a.Sh("ip route replace default via 10.90.0.1; sysctl -w net.ipv4.conf.all.rp_filter=1 net.ipv4.conf.eth0.rp_filter=1")
	n.Outside.CannotReach(nettest.HostV4, 8080)
	wantRemarkOnce(n, "problem routing", "rp_filter in the container", "arrive on eth0", "net1")

	a.Sh("sysctl -w net.ipv4.conf.all.rp_filter=2")
	n.Sh("sysctl -w net.ipv4.conf.br1.rp_filter=1")
	n.Outside.CannotReach(nettest.HostV4, 8080)
	wantRemarkOnce(n, "problem routing", "strict rp_filter", "net/ipv4/conf/br1/rp_filter=2")

	n.Sh("sysctl -w net/ipv4/conf/br1/rp_filter=2")
	n.Outside.Reaches("a", nettest.HostV4, 8080)
	wantQuiet(n, "--probe")
}

// A container with a VPN of its own has a route to the LAN, for which its ports are.
func TestDoctorOnAContainersOwnVPN(t *testing.T) {
	t.Parallel()
	n, a := connected(t, native)
	a.Sh("ip link add wg0 up type veth peer far; ip link set far up; ip route add 0.0.0.0/1 dev wg0; ip route add 128.0.0.0/1 dev wg0")
	n.Outside.CannotReach(nettest.HostV4, 8080)
	wantRemarkOnce(n, "problem routing", "by wg0, past the host")

	a.Sh("ip route add 192.0.2.0/24 via 10.89.0.1")
	n.Outside.Reaches("a", nettest.HostV4, 8080)
	wantQuiet(n, "")
	if lines := remarksOf(n, "--probe"); len(lines) != 1 || !strings.HasPrefix(lines[0], "note probe") {
		t.Errorf("want only a step that is skipped, got:\n%s", strings.Join(lines, "\n"))
	}
}

func TestDoctorFindsANativeChainThatANetworkDoesNotAskToPass(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, strings.Replace(chain, `{"type": "firewall"}, `, "", 1))
	n.Sh("nft add table inet house; nft add chain inet house door '{ type filter hook forward priority 0; policy drop; }'")
	n.Outside.CannotReach(nettest.HostV4, 8080)
	wantRemarkOnce(n, "problem firewall", "chain door of nftables table inet house has a DROP", `add {"type": "firewall"}`)
}

func TestDoctorFindsAPortOnAMacvlan(t *testing.T) {
	t.Parallel()
	n, _ := connected(t, `{"cniVersion": "1.0.0", "name": "web", "plugins": [{"type": "macvlan", "master": "uplink",
		"ipam": {"type": "static", "addresses": [{"address": "192.0.2.9/24", "gateway": "192.0.2.2"}], "routes": [{"dst": "0.0.0.0/0"}]}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`)
	n.Outside.CannotReach(nettest.HostV4, 8080)
	wantRemarkOnce(n, "problem routing", "the host cannot reach", "container a")
	expect.Contains(t, runProbe(n, "--probe"), "IPv4 gateway passed", "IPv4 port-from-host stopped host problem")
}
