//go:build vm

package networks

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestIPVlan(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"l2", "L3", "l3s"} {
		t.Run(mode, func(t *testing.T) {
			n := newNode(t)
			network := list("lan", plugin("ipvlan", `"masterSubnet":"192.0.2.0/24","mtu":1400,"mode":"`+mode+`"`, fixed))
			if mode != "l2" {
				n.outside.Sh("ip route add 192.0.2.10 via %s; ip route add 2001:db8::10 via %s", nettest.HostV4, nettest.HostV6)
			}
			p := n.pod("p", network).must("ADD", "CHECK")
			n.outside.Reaches("p", "192.0.2.10", 80)
			n.outside.Reaches("p", "2001:db8::10", 80)
			says(t, p.Sh("ip -details link show eth0"), "mtu 1400", "ipvlan")
			p.network = list("lan", plugin("ipvlan", `"master":"uplink","mode":"`+map[bool]string{true: "l3", false: "l2"}[mode == "l2"]+`"`, fixed))
			refused(t, p.try("CHECK"), 999, "is not in")
			p.must("DEL", "DEL")
			n.isClean(p)
		})
	}
}

func TestIPVlanKeepsTheModeOfTheLiving(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	inMode := func(master, mode string) string {
		return list(master+mode, plugin("ipvlan", `"master":"`+master+`","mode":"`+mode+`"`, onWire))
	}
	first, second := n.pod("first", inMode("nic", "l2")).must("ADD"), n.pod("second", inMode("nic", "l3"))
	refused(t, second.try("ADD"), 7, "mode: ", "first", "l2")
	n.outside.Reaches("first", first.must("CHECK").result.Addr(0), 80)
	n.pod("elsewhere", inMode("uplink", "l3")).must("ADD", "DEL")
	n.pod("alike", inMode("nic", "l2")).must("ADD", "DEL")

	// Neither an attachment's own last ADD nor a dead one holds the mode.
	first.network = list("nicl2", plugin("ipvlan", `"master":"nic","mode":"l3s"`, onWire))
	n.Kill(first.must("ADD", "CHECK").Container)
	second.must("ADD", "CHECK", "DEL")
}

func TestIPVlanInheritsFromAnEarlierPlugin(t *testing.T) {
	n := newNode(t)
	n.Script("finder", `test $CNI_COMMAND != ADD || echo '{"cniVersion":"1.0.0","interfaces":[{"name":"uplink"}],"ips":[{"address":"192.0.2.10/24","interface":0}]}'`)
	p := n.pod("p", list("lan", plugin("finder"), plugin("ipvlan"))).must("ADD", "CHECK")
	n.outside.Reaches("p", "192.0.2.10", 80)
	p.must("DEL")
	n.isClean(p)
}

func TestIPVlanAnnouncesItself(t *testing.T) {
	n := newNode(t)
	n.outside.Sh("for a in 192.0.2.10 2001:db8::10; do ip neigh add $a lladdr 02:00:00:00:00:99 dev eth0 nud stale; done; echo 0 >/proc/sys/net/ipv4/neigh/eth0/locktime")
	n.pod("p", list("lan", plugin("ipvlan", fixed))).must("ADD")
	nettest.Eventually(t, "the neighbour to forget the last holder", func() bool { return n.outside.Sh("ip neigh | grep -c 00:99 || true") == "0" })
}

func TestVLANLink(t *testing.T) {
	n := newNode(t)
	n.withDevice()
	n.outside.Sh("ip link add far.5 link far up type vlan id 5; ip addr del 10.5.0.1/24 dev far; ip addr add 10.5.0.1/24 dev far.5")
	network := list("tagged", plugin("vlan", `"master":"nic","vlanId":5,"mtu":1300`, onWire))
	p, rival := n.pod("p", network).must("ADD", "CHECK"), n.pod("rival", network)
	n.outside.Reaches("p", p.result.Addr(0), 80)
	says(t, p.Sh("ip -details link show eth0"), "mtu 1300", "802.1Q id 5")
	refused(t, rival.try("ADD"), 999, "no other interface in that VLAN")
	p.network = list("tagged", plugin("vlan", `"master":"nic","vlanId":6`, onWire))
	refused(t, p.try("CHECK"), 999, "in VLAN 5, not 6")

	// The master's going takes the link, and DEL still frees the address.
	n.Sh("ip link del nic")
	p.must("DEL")
	equal(t, "leases", n.Leases("tagged"), []string{})
	equal(t, "links", rival.links(), "lo")
}

func TestLinksOnAMasterInTheContainer(t *testing.T) {
	n := newNode(t)
	p := n.pod("p", list("lo", plugin("dummy", onWire, dns))).must("ADD", "CHECK")
	says(t, p.Sh("ip -details addr show eth0")+string(p.result.Raw), "dummy", "10.5.0.2/24", "192.0.2.53")
	p.Reaches("p", "10.5.0.2", 80)
	inner := p.second("net1", list("inner", plugin("vlan", `"master":"eth0","linkInContainer":true,"vlanId":7`, leasing(7)))).must("ADD", "CHECK")
	innermost := p.second("net2", list("innermost", plugin("ipvlan", `"master":"net1","linkInContainer":true`, leasing(8)))).must("ADD", "CHECK")
	equal(t, "links", p.links(), "eth0 lo net1 net2")
	innermost.must("DEL")
	inner.must("DEL")
	p.must("DEL")
	n.isClean(p)
}

func TestSublinksOfTheDeadAreReaped(t *testing.T) {
	n := newNode(t)
	for i, one := range []string{plugin("ipvlan", onWire), plugin("vlan", `"master":"uplink","vlanId":5`, onWire), plugin("dummy", onWire), plugin("tap", onWire)} {
		n.Kill(n.pod(fmt.Sprint("p", i), list("net", one)).must("ADD").Container)
	}
	n.Cleat("gc")
	n.isClean()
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
	says(t, string(out), ",UP", "mtu 900", "alias spare", "198.51.100.1/24", "[]")
}

func TestVRF(t *testing.T) {
	n := newNode(t)
	n.outside.Serve("outside", 80)
	p := n.pod("p", list("main", plugin("ptp", leasing(9)))).must("ADD")
	alone := p.routing()
	lan := p.second("net1", list("lan", plugin("macvlan", fixed), plugin("vrf", `"vrfname":"blue"`))).must("ADD", "CHECK")
	routed := p.second("net2", list("routed", plugin("ptp", dualStack), plugin("vrf", `"vrfname":"blue","table":1`))).must("ADD", "CHECK")
	says(t, p.Sh("ip route; ip -6 route"), "!net1", "!net2")
	says(t, p.Sh("ip route show vrf blue; ip -6 route show vrf blue"), "10.7.0.0/16 via 192.0.2.7 dev net1", "10.1.0.0/24 via 10.1.0.1 dev net2", "via 2001:db8::2 dev net1", "fd01::/64 via fd01::1")
	says(t, p.Sh("socat -u TCP:%s:80,so-bindtodevice=blue -; socat -u TCP6:[%s]:80,so-bindtodevice=blue -", nettest.OutsideV4, nettest.OutsideV6), "outside 192.0.2.10", "outside 2001:db8::10")

	other := p.second("net3", list("other", plugin("ptp", leasing(3)), plugin("vrf", `"vrfname":"blue","table":2`)))
	refused(t, other.try("ADD"), 7, "has table 1 already")
	other.network = list("other", plugin("ptp", leasing(3)), plugin("vrf", `"vrfname":"red"`))
	says(t, other.must("ADD").Sh("ip vrf | xargs"), "blue 1", "red 2")
	p.Sh("ip link set net3 nomaster")
	refused(t, other.try("CHECK"), 999, "not in the VRF red")
	p.Sh("ip link del net3")
	other.must("DEL")

	equal(t, "links", lan.must("DEL").links(), "blue eth0 lo net2")
	equal(t, "links", routed.must("DEL").links(), "eth0 lo")
	// The kernel adds its rule for VRFs once, and never removes it.
	p.Sh("ip rule del pref 1000; ip -6 rule del pref 1000")
	equal(t, "routing", p.routing(), alone)
	p.must("DEL")
	n.isClean(p)
}
