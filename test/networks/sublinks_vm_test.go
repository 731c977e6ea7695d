//go:build vm

package networks

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestIPVlan(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"l2", "L3", "l3s"} {
		t.Run(mode, func(t *testing.T) {
			n := newNode(t)
			network := list("lan", plugin("ipvlan", `"masterSubnet":"192.0.2.0/24","mtu":1400,"mode":"`+mode+`"`, fixed))
			if mode != "l2" {
				n.Outside.Sh("ip route add 192.0.2.10 via %s; ip route add 2001:db8::10 via %s", nettest.HostV4, nettest.HostV6)
			}
			p := n.NewPod("p", network).MustRun("ADD", "CHECK")
			n.Outside.Reaches("p", "192.0.2.10", 80)
			n.Outside.Reaches("p", "2001:db8::10", 80)
			expect.Contains(t, p.Sh("ip -details link show eth0"), "mtu 1400", "ipvlan")
			p.Network = list("lan", plugin("ipvlan", `"master":"uplink","mode":"`+map[bool]string{true: "l3", false: "l2"}[mode == "l2"]+`"`, fixed))
			expect.Refused(t, p.Run("CHECK"), 999, "is not in")
			p.MustRun("DEL", "DEL")
			wantClean(n, p)
		})
	}
}

func TestIPVlanKeepsTheModeOfTheLiving(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	inMode := func(master, mode string) string {
		return list(master+mode, plugin("ipvlan", `"master":"`+master+`","mode":"`+mode+`"`, onWire))
	}
	first, second := n.NewPod("first", inMode("nic", "l2")).MustRun("ADD"), n.NewPod("second", inMode("nic", "l3"))
	expect.Refused(t, second.Run("ADD"), 7, "mode: ", "first", "l2")
	n.Outside.Reaches("first", first.MustRun("CHECK").Result.Addr(0), 80)
	n.NewPod("elsewhere", inMode("uplink", "l3")).MustRun("ADD", "DEL")
	n.NewPod("alike", inMode("nic", "l2")).MustRun("ADD", "DEL")

	// Neither an attachment's own last ADD nor a dead one holds the mode.
	first.Network = list("nicl2", plugin("ipvlan", `"master":"nic","mode":"l3s"`, onWire))
	n.Kill(first.MustRun("ADD", "CHECK").Container)
	second.MustRun("ADD", "CHECK", "DEL")
}

func TestIPVlanInheritsFromAnEarlierPlugin(t *testing.T) {
	n := newNode(t)
	n.Script("finder", `test $CNI_COMMAND != ADD || echo '{"cniVersion":"1.0.0","interfaces":[{"name":"uplink"}],"ips":[{"address":"192.0.2.10/24","interface":0}]}'`)
	p := n.NewPod("p", list("lan", plugin("finder"), plugin("ipvlan"))).MustRun("ADD", "CHECK")
	n.Outside.Reaches("p", "192.0.2.10", 80)
	p.MustRun("DEL")
	wantClean(n, p)
}

func TestIPVlanAnnouncesItself(t *testing.T) {
	n := newNode(t)
	n.Outside.Sh("for a in 192.0.2.10 2001:db8::10; do ip neigh add $a lladdr 02:00:00:00:00:99 dev eth0 nud stale; done; echo 0 >/proc/sys/net/ipv4/neigh/eth0/locktime")
	n.NewPod("p", list("lan", plugin("ipvlan", fixed))).MustRun("ADD")
	nettest.Eventually(t, "the neighbour to forget the last holder", func() bool { return n.Outside.Sh("ip neigh | grep -c 00:99 || true") == "0" })
}

func TestVLANLink(t *testing.T) {
	n := newNode(t)
	addDevice(n)
	n.Outside.Sh("ip link add far.5 link far up type vlan id 5; ip addr del 10.5.0.1/24 dev far; ip addr add 10.5.0.1/24 dev far.5")
	network := list("tagged", plugin("vlan", `"master":"nic","vlanId":5,"mtu":1300`, onWire))
	p, competitor := n.NewPod("p", network).MustRun("ADD", "CHECK"), n.NewPod("rival", network)
	n.Outside.Reaches("p", p.Result.Addr(0), 80)
	expect.Contains(t, p.Sh("ip -details link show eth0"), "mtu 1300", "802.1Q id 5")
	expect.Refused(t, competitor.Run("ADD"), 999, "no other interface in that VLAN")
	p.Network = list("tagged", plugin("vlan", `"master":"nic","vlanId":6`, onWire))
	expect.Refused(t, p.Run("CHECK"), 999, "in VLAN 5, not 6")

	// The master's going takes the link, and DEL still frees the address.
	n.Sh("ip link del nic")
	p.MustRun("DEL")
	expect.Equal(t, "leases", n.Leases("tagged"), []string{})
	expect.Equal(t, "links", competitor.Links(), "lo")
}

func TestLinksOnAMasterInTheContainer(t *testing.T) {
	n := newNode(t)
	p := n.NewPod("p", list("lo", plugin("dummy", onWire, dns))).MustRun("ADD", "CHECK")
	expect.Contains(t, p.Sh("ip -details addr show eth0")+string(p.Result.Raw), "dummy", "10.5.0.2/24", "192.0.2.53")
	p.Reaches("p", "10.5.0.2", 80)
	inner := p.Second("net1", list("inner", plugin("vlan", `"master":"eth0","linkInContainer":true,"vlanId":7`, leasing(7)))).MustRun("ADD", "CHECK")
	innermost := p.Second("net2", list("innermost", plugin("ipvlan", `"master":"net1","linkInContainer":true`, leasing(8)))).MustRun("ADD", "CHECK")
	expect.Equal(t, "links", p.Links(), "eth0 lo net1 net2")
	innermost.MustRun("DEL")
	inner.MustRun("DEL")
	p.MustRun("DEL")
	wantClean(n, p)
}

func TestSublinksOfTheDeadAreReaped(t *testing.T) {
	n := newNode(t)
	for i, one := range []string{plugin("ipvlan", onWire), plugin("vlan", `"master":"uplink","vlanId":5`, onWire), plugin("dummy", onWire), plugin("tap", onWire)} {
		n.Kill(n.NewPod(fmt.Sprint("p", i), list("net", one)).MustRun("ADD").Container)
	}
	n.Cleat("gc")
	wantClean(n)
}

// The load balancer eql has no link type, so the kernel treats it as it does a card: when a namespace
// ends, it returns to the machine's first one. That is the guest's own, and is the host in this test.
func TestHostDeviceSurvivesItsNamespace(t *testing.T) {
	script := fmt.Sprintf(`modprobe eql; mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/lib
		ip link set eql alias spare mtu 900 up; ip addr add 198.51.100.1/24 dev eql
		call() { echo '{"cniVersion":"1.0.0","name":"wire","type":"host-device","device":"eql"}' |
			CNI_COMMAND=$1 CNI_CONTAINERID=p CNI_NETNS=/run/netns/p CNI_IFNAME=net1 CNI_PATH=%[1]s %[1]s/host-device; }
		ip netns add p; call ADD; ip -netns p link show net1 >/dev/null
		ip netns del p; call DEL; call DEL
		ip addr show eql; ip link show eql; %[1]s/cleat ps --json; rmmod eql`, nettest.Plugins)
	out, err := exec.Command("unshare", "--mount", "sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	expect.Contains(t, string(out), ",UP", "mtu 900", "alias spare", "198.51.100.1/24", "[]")
}

func TestVRF(t *testing.T) {
	n := newNode(t)
	n.Outside.Serve("outside", 80)
	p := n.NewPod("p", list("main", plugin("ptp", leasing(9)))).MustRun("ADD")
	alone := routingOf(p)
	lan := p.Second("net1", list("lan", plugin("macvlan", fixed), plugin("vrf", `"vrfname":"blue"`))).MustRun("ADD", "CHECK")
	routed := p.Second("net2", list("routed", plugin("ptp", dualStack), plugin("vrf", `"vrfname":"blue","table":1`))).MustRun("ADD", "CHECK")
	expect.Contains(t, p.Sh("ip route; ip -6 route"), "!net1", "!net2")
	expect.Contains(t, p.Sh("ip route show vrf blue; ip -6 route show vrf blue"), "10.7.0.0/16 via 192.0.2.7 dev net1", "10.1.0.0/24 via 10.1.0.1 dev net2", "via 2001:db8::2 dev net1", "fd01::/64 via fd01::1")
	expect.Contains(t, p.Sh("socat -u TCP:%s:80,so-bindtodevice=blue -; socat -u TCP6:[%s]:80,so-bindtodevice=blue -", nettest.OutsideV4, nettest.OutsideV6), "outside 192.0.2.10", "outside 2001:db8::10")

	other := p.Second("net3", list("other", plugin("ptp", leasing(3)), plugin("vrf", `"vrfname":"blue","table":2`)))
	expect.Refused(t, other.Run("ADD"), 7, "has table 1 already")
	other.Network = list("other", plugin("ptp", leasing(3)), plugin("vrf", `"vrfname":"red"`))
	expect.Contains(t, other.MustRun("ADD").Sh("ip vrf | xargs"), "blue 1", "red 2")
	p.Sh("ip link set net3 nomaster")
	expect.Refused(t, other.Run("CHECK"), 999, "not in the VRF red")
	p.Sh("ip link del net3")
	other.MustRun("DEL")

	expect.Equal(t, "links", lan.MustRun("DEL").Links(), "blue eth0 lo net2")
	expect.Equal(t, "links", routed.MustRun("DEL").Links(), "eth0 lo")
	// The kernel adds its rule for VRFs once, and never removes it.
	p.Sh("ip rule del pref 1000; ip -6 rule del pref 1000")
	expect.Equal(t, "routing", routingOf(p), alone)
	p.MustRun("DEL")
	wantClean(n, p)
}
