package agent

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// tunnel is what shows of a back end on a node.
type tunnel struct {
	backend, device string
	mtu, dualMTU    int
	// inAgent says that the agent may carry the packets, which then wait while it restarts.
	inAgent bool
}

var tunnels = map[string]tunnel{
	"vxlan":     {vxlan + `, "VNI": 7, "Port": 4789`, "flannel.7", 1450, 1430, false},
	"host-gw":   {hostGW, "eth0", 1500, 1500, false},
	"udp":       {udp, "flannel0", 1472, 0, true},
	"wireguard": {wireguard, "flannel-wg", 1420, 1420, true},
}

// startLargeStreams sends datagrams that fill the pods' links, both ways and in every family.
func startLargeStreams(one, other *nettest.Pod, mtu int) (end func()) {
	var ends []func()
	for i := range one.Result.IPs {
		size := mtu - []int{28, 48}[i]
		ends = append(ends, startStreamOf(one, other, i, size), startStreamOf(other, one, i, size))
	}
	return func() {
		one.Node.T.Helper()
		for _, end := range ends {
			end()
		}
	}
}

// throughNodePort opens a TCP connection in each family from outside, which a node translates and masquerades as kube-proxy does.
// The function that it returns requires that they still work both ways.
func throughNodePort(outside *nettest.Namespace, n *node, to *nettest.Pod) (check func()) {
	var ends [][2]net.Conn
	for i := range to.Result.IPs {
		var listener net.Listener
		to.Must(func() (err error) { listener, err = net.Listen("tcp", ":0"); return err })
		port := listener.Addr().(*net.TCPAddr).Port
		n.Sh("nft 'table %[1]s proxy; flush table %[1]s proxy; table %[1]s proxy { "+
			"chain in { type nat hook prerouting priority -100; tcp dport 30080 dnat to %[2]s; }; "+
			"chain out { type nat hook postrouting priority 90; tcp dport %[3]d masquerade fully-random; }; }'",
			[]string{"ip", "ip6"}[i], net.JoinHostPort(to.Result.Addr(i), fmt.Sprint(port)), port)
		var pair [2]net.Conn
		outside.Must(func() (err error) {
			defer listener.Close()
			if pair[0], err = net.DialTimeout("tcp", net.JoinHostPort(n.Addresses()[i], "30080"), nettest.Scaled(10*time.Second)); err == nil {
				pair[1], err = listener.Accept()
			}
			return err
		})
		n.t.Cleanup(func() { pair[0].Close(); pair[1].Close() })
		ends = append(ends, pair, [2]net.Conn{pair[1], pair[0]})
	}
	return func() {
		n.t.Helper()
		for _, pair := range ends {
			_ = pair[1].SetReadDeadline(time.Now().Add(nettest.Scaled(10 * time.Second)))
			_, sent := pair[0].Write(make([]byte, 4000))
			if _, err := io.ReadFull(pair[1], make([]byte, 4000)); sent != nil || err != nil {
				n.t.Fatalf("the connection through the node port has ended: %v", errors.Join(sent, err))
			}
		}
	}
}

// awaitChange waits until what /readyz says of the change has a text. The node must be ready meanwhile.
func (n *node) awaitChange(text string) {
	n.t.Helper()
	nettest.Eventually(n.t, fmt.Sprintf("%q from /readyz of %s", text, n.V4), func() bool {
		ready, why := n.agent.Ready()
		return ready && strings.Contains(why, text)
	})
}

// awaitOnly waits for the end of a change, and requires that the node has no trace of any other back end.
func (n *node) awaitOnly(name string) {
	n.t.Helper()
	n.awaitMetric("cleat_backend_changing", 0)
	nettest.Eventually(n.t, "the node's key to have only "+name, func() bool {
		value := string(n.site.keys()[n.key()].Value)
		return !strings.Contains(value, "BackendChange") && strings.Contains(value, `"BackendType":"`+name) == (name != "udp")
	})
	state := n.Sh("ip -brief link; ip route; ip -6 route; cat /run/cleat/node.json")
	for other, former := range tunnels {
		if other != name && other != "host-gw" {
			expect.Lacks(n.t, state, former.device)
		}
	}
	expect.Lacks(n.t, state, "metric 6500")
	expect.Lacks(n.t, n.agent.Log(), "level=ERROR", "event=restore")
}

// awaitMTU waits until both ends of a pod's veth have an MTU, and nothing else limits what the pod sends.
func awaitMTU(p *nettest.Pod, mtu int) {
	p.Node.T.Helper()
	want := fmt.Sprintf("%d 0", mtu)
	nettest.Eventually(p.Node.T, fmt.Sprintf("the MTU %d in %s", mtu, p.ID), func() bool {
		return want == p.Sh(`echo $(ip -json link show eth0 | grep -o '"mtu":[0-9]*' | cut -d: -f2) $({ ip route; ip -6 route; } | grep -c mtu)`)
	})
	nettest.Eventually(p.Node.T, fmt.Sprintf("the MTU %d at the host's end of %s", mtu, p.ID), func() bool {
		return strings.Contains(p.Node.Sh("ip link show %s", vethOf(p)), fmt.Sprint(" mtu ", mtu))
	})
}

func TestChangeOfBackendAndBack(t *testing.T) {
	rows := map[string][2]string{}
	names := []string{"vxlan", "host-gw", "udp", "wireguard"}
	for i, first := range names {
		for _, second := range names[i+1:] {
			rows[first+" and "+second] = [2]string{first, second}
		}
	}
	each(t, rows, func(t *testing.T, row [2]string) {
		netConf, mtuOf := dualStack, func(one tunnel) int { return one.dualMTU }
		if row[0] == "udp" || row[1] == "udp" {
			netConf, mtuOf = ipv4, func(one tunnel) int { return one.mtu }
		}
		s := newSite(t, netConf(tunnels[row[0]].backend))
		a, b := s.node(), s.node()
		const filters = "cd /proc/sys/net/ipv4/conf; cat all/rp_filter */rp_filter | sort -u"
		for _, n := range []*node{a, b} {
			n.Sh("echo 1 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
		}
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		near, far := a.pod("near", bridged), b.pod("far", routed)
		awaitPath(near, far)

		for _, name := range []string{row[1], row[0]} {
			from, to := tunnels[row[0]], tunnels[name]
			if name == row[0] {
				from = tunnels[row[1]]
			}
			s.Configure(netConf(to.backend))
			if from.inAgent {
				// With no answer to its trial, the pair stays on the former back end until the streams run.
				a.Sh("nft 'table inet hold { chain input { type filter hook input priority 0; " +
					"icmp type { echo-request, echo-reply } drop; icmpv6 type { echo-request, echo-reply } drop; }; }'")
				a.restart()
				b.restart()
				awaitPath(near, far)
			}
			end, checkNodePort := startLargeStreams(near, far, max(mtuOf(from), mtuOf(to))), func() {}
			if from.backend != hostGW { // There it gets the node's own address, which tunnels do not take.
				checkNodePort = throughNodePort(s.Namespace, a, far)
			}
			if from.inAgent {
				a.Sh("nft delete table inet hold")
			} else {
				a.restart()
				a.awaitChange("has switched for 0 of 1 peers")
				b.restart()
			}
			a.awaitOnly(name)
			b.awaitOnly(name)
			awaitMTU(near, mtuOf(to))
			awaitMTU(far, mtuOf(to))
			end()
			checkNodePort()

			expect.Contains(t, a.Sh("ip route get %s; ip link show cni0", far.Result.Addr(0)), "dev "+to.device+" ", fmt.Sprint("mtu ", mtuOf(to)))
			expect.Equal(t, "the MTU for new pods", a.env().MTU, mtuOf(to))
			expect.Equal(t, "the links' rp_filter", a.Sh(filters), "1")
			for i := range far.Result.IPs {
				if err := sendWhole(near, far.Result.Addr(i), mtuOf(to)); err != nil {
					t.Errorf("a full-size packet over %s: %v", name, err)
				}
			}
		}
		near.MustRun("CHECK")
		far.MustRun("CHECK")
	})
}

func TestChangeToWireGuardThatStopsHalfway(t *testing.T) {
	t.Parallel()
	before, after := dualStack(tunnels["vxlan"].backend), dualStack(wireguard)
	s := newSite(t, before)
	a, b, c := s.node().start("--ip-masq"), s.node().start("--ip-masq"), s.node().start("--ip-masq")
	meet(a, b, c)
	first, second, third := a.pod("first", bridged), b.pod("second", routed), c.pod("third", routed)
	endAcross, endBetween := startLargeStreams(first, third, 1430), startLargeStreams(first, second, 1430)
	s.Configure(after)
	a.restart()
	b.restart()
	const halfway = "from vxlan to wireguard, and has switched for 1 of 2 peers; traffic to 1 of them is not yet encrypted; waiting for "
	a.awaitChange(halfway + c.V4)
	b.awaitChange(halfway + c.V4)
	endBetween()
	expect.Contains(t, a.findings("peers"), "note: the back end is changing "+halfway)
	expect.Lacks(t, a.findings("peers"), "problem", "ok: ")
	expect.Equal(t, "the back ends of a's peers", a.peers()[1].Backend+" "+a.peers()[2].Backend, "wireguard vxlan")
	expect.Equal(t, "peers on vxlan", a.agent.Metric("cleat_peers_on_former_backend"), 1)
	expect.Contains(t, c.findings("peers"), "ok: full-size packets reach 2 other nodes over vxlan")

	// An agent that is killed carries on, and so does a node that reboots, although the configuration has lost vxlan's VNI and port.
	a.agent.Kill()
	a.up(a.flags...).awaitChange(halfway)
	b.stop()
	b.Reboot()
	b.Plug()
	b.up(b.flags...).awaitChange(halfway)
	second = b.pod("again", routed)
	awaitPath(second, third)
	awaitPath(second, first)

	// A new node has never had vxlan.
	d := s.node().up("--ip-masq")
	d.awaitChange("has switched for 2 of 3 peers")
	fourth := d.pod("fourth", routed)
	awaitPath(fourth, third)
	awaitPath(fourth, first)

	s.Configure(before)
	for _, n := range []*node{a, b, d} {
		n.restart()
		awaitPath(second, first)
	}
	for _, n := range []*node{a, b, c, d} {
		n.awaitOnly("vxlan")
	}
	awaitMTU(first, 1430)
	awaitMTU(fourth, 1430)
	endAcross()
	fourth.TalksTo(first)
}

func TestChangeWaitsForABlockedPort(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.node().stock(), s.node()
	stock := a.stockPod("stock")
	meet(a.start("--ip-masq"), b.start("--ip-masq"))
	near, far := a.pod("near", bridged), b.pod("far", routed)
	own := b.pod("own", conflist("own", `{"type": "cleat", "mtu": 1300}`))
	b.Sh("nft 'table inet block { chain input { type filter hook input priority 0; udp dport 8285 drop; }; }'")
	endStock := startLargeStreams(near, stock, 1472)
	s.Configure(ipv4(udp))
	a.restart()
	b.restart()
	nettest.Eventually(t, "the bridge to take udp's packets", func() bool { return strings.Contains(a.Sh("ip link show cni0"), "mtu 1472") })
	endStock()
	a.awaitChange("open UDP port 8285")
	expect.Contains(t, a.soleProblem(), "node "+b.V4+" answers over vxlan, but not over udp; open UDP port 8285")

	far.TalksTo(stock)
	endFar := startLargeStreams(stock, far, 1472)
	b.Sh("nft delete table inet block")
	a.awaitOnly("udp")
	b.awaitOnly("udp")
	for p, mtu := range map[*nettest.Pod]int{near: 1472, far: 1472, stock: 1472, own: 1300} {
		awaitMTU(p, mtu)
	}
	endFar()
}

// Nodes that tried WireGuard at the same time would open such a firewall for each other, until they are idle.
func TestChangeWaitsForAPortThatAStatefulFirewallHasClosed(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(vxlan))
	a, b := s.pair()
	s.Configure(ipv4(wireguard))
	for _, n := range []*node{a, b} {
		n.Sh("nft 'table inet block { chain input { type filter hook input priority 0; ct state new udp dport 51820 drop; }; }'")
		n.restart()
	}
	first := a
	if b.env().Subnets[0].Addr().Less(a.env().Subnets[0].Addr()) {
		first = b
	}
	first.awaitChange("open UDP port 51820")
	for _, n := range []*node{a, b} {
		n.awaitChange("has switched for 0 of 1 peers")
	}
}

func TestPeerCannotBringBackPlainText(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(tunnels["vxlan"].backend))
	a, b := s.pair()
	ownKey, formerValue := a.key(), string(s.keys()[a.key()].Value)
	s.Configure(ipv4(wireguard))
	a.restart()
	b.restart()
	a.awaitOnly("wireguard")
	b.awaitOnly("wireguard")

	// One node has only vxlan, and another claims to be in the middle of a change.
	const data = `{"VNI":7,"VtepMAC":"02:00:00:00:00:99"}`
	s.put("10.244.0.0-25", `{"PublicIP":"192.0.2.98","BackendType":"vxlan","BackendData":`+data+`}`)
	s.put("10.244.0.128-25", `{"PublicIP":"192.0.2.99","BackendType":"vxlan","BackendData":`+data+`,"BackendChange":{"Stage":"prepared",`+
		`"Offers":[{"Type":"vxlan","Data":`+data+`},{"Type":"host-gw"}]}}`)
	b.awaitMetric(`cleat_peers{state="refused"}`, 2)
	// Nor does it help to rewrite what a node has published while it is down, or to wait for a new node.
	a.stop()
	a.Reboot()
	a.Plug()
	s.put(ownKey, formerValue)
	for _, n := range []*node{b, a.up(a.flags...), s.node().up()} {
		n.awaitMetric(`cleat_peers{state="refused"}`, 2)
		n.awaitOnly("wireguard")
		expect.Lacks(t, n.Sh("ip route"), "10.244.0.0/25", "10.244.0.128/25")
	}
}
