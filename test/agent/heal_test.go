package agent

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// state lists all that the agent heals. It leaves out what the kernel numbers anew.
func (n *node) state() string {
	n.t.Helper()
	return n.Sh(`
		nft --stateless list table inet cleat 2>/dev/null || true
		nft list table bridge cleat_spoof 2>/dev/null || true
		for tool in iptables ip6tables; do $tool-legacy-save; $tool-nft-save; done | sed -n 's/ \[.*\]$//; /^-A\|^:CLEAT/p'
		ip -oneline link | sed -E 's/^[0-9]+: //; s/@if[0-9]+//; s/ qdisc \w+//; s/ (state|qlen|link-netnsid|link-netns) \w+//g; s/,LOWER_UP|NO-CARRIER,//'
		ip -oneline addr show scope global | awk '{print $2, $4}'
		{ ip route; ip -6 route; } | sed '/^fe80/d; s/ linkdown//'
		ip neigh show nud permanent; bridge fdb | sed '/ dst /!d'
		bridge -d -oneline link | sed -E 's/^[0-9]+: (\w+).*(hairpin \w+).*/\1 \2/'
		tc qdisc show | sed -E '/tbf|ingress|clsact/!d; s/ [0-9a-f]+: / /; s/ refcnt [0-9]+//'
		cd /proc/sys/net; grep -H 1 ipv4/conf/*/route_localnet ipv4/ip_forward ipv6/conf/all/forwarding || true`)
}

func (n *node) repairsLogged() int { return strings.Count(n.agent.Log(), "event=restore") }

// Timers back up the events: the attachments' every 10 s, and the overlay's and nftables' every 30 s.
// So many repairs in a row fit into one Eventually only if events trigger them.
const (
	outrunsAttachmentTimer = 5
	outrunsSlowTimer       = 3
)

// heals does damage, times times over, and requires that each is undone, logged, and counted for part.
func (n *node) heals(part string, times int, format string, args ...any) {
	n.t.Helper()
	series, damage := fmt.Sprintf("cleat_repairs_total{part=%q}", part), fmt.Sprintf(format, args...)
	want, counted, deadline := n.state(), n.agent.Metric(series), time.Now().Add(30*time.Second)
	for round := range times {
		logged := n.repairsLogged()
		n.Sh("%s", damage)
		for ; n.repairsLogged() == logged || difference(want, n.state()) != ""; time.Sleep(20 * time.Millisecond) {
			if time.Now().After(deadline) {
				n.t.Fatalf("%s: in round %d, %d repairs are logged, and the host differs by:\n%s", damage, round+1, n.repairsLogged()-logged, difference(want, n.state()))
			}
		}
	}
	nettest.Eventually(n.t, series+" to count the repairs after "+damage, func() bool { return n.agent.Metric(series) >= counted+float64(times) })
}

func TestOverlayHeals(t *testing.T) {
	type row struct {
		netConf string
		// In damages, $v4 and $v6 are the peer's subnets.
		damages []string
	}
	each(t, map[string]row{
		"vxlan entries": {dualStack(vxlan), []string{
			"ip route del $v4", "ip route del $v6", "ip route replace $v4 via 192.0.2.254",
			"ip neigh flush dev flannel.1 nud permanent", "ip -6 neigh flush dev flannel-v6.1 nud permanent",
			"bridge fdb del $(bridge fdb show dev flannel.1 | cut -d' ' -f1) dev flannel.1", "ip -4 addr flush dev flannel.1",
		}},
		"vxlan devices": {dualStack(vxlan), []string{
			"ip link del flannel.1", "ip link del flannel-v6.1", "ip link set flannel.1 down", "ip link set flannel.1 mtu 1300",
			"ip link set flannel.1 address 02:00:00:00:04:04", "ip link set flannel-v6.1 address 02:00:00:00:06:06",
		}},
		"host-gw":   {dualStack(hostGW), []string{"ip route del $v4", "ip route del $v6"}},
		"udp":       {ipv4(udp), []string{"ip route del 10.244.0.0/16", "ip link set flannel0 down", "ip link del flannel0"}},
		"wireguard": {dualStack(wireguard), []string{"ip route del fd00:244::/56", "ip link set flannel-wg down", "ip link del flannel-wg"}},
	}, func(t *testing.T, r row) {
		a, b := newSite(t, r.netConf).pair()
		near, far := a.pod("near", routed), b.pod("far", routed)
		a.Sh("ip route add 203.0.113.0/24 via 192.0.2.254; ip route add 10.244.0.128/25 via 192.0.2.254")
		subnets := b.env().Subnets
		for _, damage := range r.damages {
			a.heals("overlay", outrunsSlowTimer, "v4=%s v6=%s; %s", subnets[0], subnets[len(subnets)-1], damage)
			awaitPath(far, near)
		}
		expect.Equal(t, "foreign routes", a.Sh("ip route | grep -c 'via 192.0.2.254'"), "3")
		expect.Equal(t, "the peer's repairs", b.repairsLogged(), 0)
	})
}

func TestUplinkComesBack(t *testing.T) {
	each(t, map[string]string{"vxlan": dualStack(vxlan), "host-gw": dualStack(hostGW), "udp": ipv4(udp), "wireguard": dualStack(wireguard)}, func(t *testing.T, netConf string) {
		a, b := newSite(t, netConf).pair()
		near, far := a.pod("near", bridged), b.pod("far", routed)
		a.Sh("ip link set eth0 down")
		a.awaitUnready("eth0")
		a.Sh("ip link set eth0 up; ip addr replace %s/64 dev eth0 nodad; ip route add default via %s; ip route add default via %s", a.V6, outside[0], outside[1])
		awaitPath(near, far)

		mac := a.mac("eth0")
		a.Plug()
		a.Sh("ip link set eth0 address %s", mac)
		a.site.Sh("ip neigh flush all")
		b.Sh("ip neigh flush dev eth0")
		awaitPath(near, far)
		a.agent.Await()
		wantMasquerade(near)
	})
}

func TestAttachmentsHeal(t *testing.T) {
	type row struct {
		network string
		// In damages, $veth is the host's end, and $addr the pod's address.
		damages []string
	}
	each(t, map[string]row{
		"port":   {bridged, []string{"ip link set $veth nomaster", "ip link set $veth down", "bridge link set dev $veth hairpin off"}},
		"bridge": {bridged, []string{"ip -4 addr flush dev cni0", "ip link set cni0 down", "ip link del cni0", "tc qdisc del dev cni0 clsact"}},
		"routed": {routed, []string{"ip route del $addr", "ip link set $veth down", "echo 0 >/proc/sys/net/ipv4/ip_forward"}},
		"limits": {routed, []string{"tc qdisc del dev $veth root", "tc qdisc del dev $veth parent ffff:fff1"}},
	}, func(t *testing.T, r row) {
		n := newSite(t, dualStack(hostGW)).node().up("--ip-masq")
		p := n.limited("p", r.network, 8080)
		for _, damage := range r.damages {
			n.heals("attachment", outrunsAttachmentTimer, "veth=%s addr=%s; %s", vethOf(p), p.Result.Addr(0), damage)
			p.MustRun("CHECK")
			wantMasquerade(p)
			wantPublished(p, 8080)
		}
	})
}

func TestSpoofCheckHeals(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node().up()
	p := n.pod("p", conflist("guarded", `{"type": "bridge", "bridge": "local0", "macspoofchk": true, "ipam": {"type": "host-local", "subnet": "10.89.0.0/24"}}`))
	for _, damage := range []string{"flush ruleset", "flush chain bridge cleat_spoof prerouting", "flush set bridge cleat_spoof ports"} {
		n.heals("attachment", outrunsAttachmentTimer, "nft %s", damage)
		p.MustRun("CHECK")
	}
}

func TestSubnetFileComesBack(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node().up()
	before := n.key()
	n.Sh("rm -r /run/flannel")
	nettest.Eventually(t, "subnet.env", func() bool { return n.key() == before })
}

func TestBridgeKeepsItsMAC(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node().up()
	first := n.pod("first", bridged)
	mac := n.mac("cni0")
	n.Sh("ip link add low address 00:00:00:00:00:01 master cni0 type veth peer name other")
	n.pod("second", bridged)
	first.MustRun("DEL")
	expect.Equal(t, "the bridge's MAC address", n.mac("cni0"), mac)
}

func TestNodeGetsAnotherAddress(t *testing.T) {
	each(t, map[string]string{"vxlan": vxlan, "host-gw": hostGW, "udp": udp, "wireguard": wireguard}, func(t *testing.T, backend string) {
		s := newSite(t, ipv4(backend))
		a, b := s.pair()
		near, far, name := a.pod("near", bridged), b.pod("far", routed), a.key()
		a.renumber("192.0.2.101")
		nettest.Eventually(t, "the new address in the old key", func() bool { return strings.Contains(string(s.keys()[name].Value), a.V4) })
		awaitPath(far, near)
		wantMasquerade(near)
		expect.Equal(t, "keys", len(s.keys()), 2)
	})
}

func TestReusedAddressIsReachedAtOnce(t *testing.T) {
	t.Parallel()
	n := newSite(t, dualStack(hostGW)).node().up()
	client := n.pod("client", bridged)
	// Left alone, the client would believe its first entries for minutes.
	client.Sh("cd /proc/sys/net; echo 600000 | tee ipv4/neigh/eth0/base_reachable_time_ms ipv6/neigh/eth0/base_reachable_time_ms")
	subnets := n.env().Subnets
	for i, network := range []string{bridged, bridged, routed, bridged} {
		p := n.newPod(fmt.Sprint("p", i), network)
		p.Call.Extra = fmt.Sprintf(`{"args": {"cni": {"ips": ["%s", "%s"]}}}`, subnets[0].Addr().Next().Next().Next(), subnets[1].Addr().Next().Next().Next())
		client.TalksTo(p.MustRun("ADD"))
		p.MustRun("DEL")
	}
}
