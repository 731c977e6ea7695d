package plugins

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestNativeMTUFollowsTheBridgeOrTheUplink(t *testing.T) {
	t.Parallel()
	veth := func(name string, mtu int) string {
		return fmt.Sprintf("ip link add %s up mtu %d type veth peer name %[1]s-far; ip link set %[1]s-far up; ", name, mtu)
	}
	uplink := func(mtu int) string { return veth("up0", mtu) + "ip route add default dev up0; " }
	const v4, both = `"subnets":["10.1.0.0/24"]`, `"subnets":["10.1.0.0/24","fd01::/64"]`
	for name, tc := range map[string]struct {
		before, keys string
		want         int
	}{
		"no uplink":           {"", v4, 1500},
		"a small uplink":      {uplink(1400), v4, 1400},
		"jumbo frames":        {uplink(9000), v4, 9000},
		"the key":             {uplink(1400), v4 + `,"mtu":1450`, 1450},
		"the bridge":          {uplink(1400) + "ip link add br0 mtu 9000 type bridge", v4, 9000},
		"a bridge of 1500":    {uplink(1400) + "ip link add br0 type bridge", v4, 1500},
		"the better uplink":   {veth("up1", 1300) + "ip route add default dev up1 metric 9; " + uplink(1400), v4, 1400},
		"the route's MTU":     {veth("up0", 1500) + "ip route add default dev up0 mtu 1420", v4, 1420},
		"a VPN's table":       {uplink(1500) + veth("vpn", 1380) + "ip route add default dev vpn table 52; ip rule add table 52", v4, 1380},
		"the smaller family":  {uplink(1500) + veth("six", 1480) + "ip -6 route add default dev six", both, 1480},
		"an unused family":    {uplink(1500) + veth("six", 1480) + "ip -6 route add default dev six", v4, 1500},
		"too small for IPv6":  {uplink(1200), both, 1280},
		"a route to loopback": {"ip route add default dev lo", v4, 1500},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh("%s", tc.before)
			conf, mtu := chain(plugin("cleat", onBr0, tc.keys)), fmt.Sprint("mtu ", tc.want, " ")
			// The second time, the bridge has lost its last port.
			for range 2 {
				added := addChecked(t, h, conf, c.Call())
				facts{"ip link show br0": mtu, "ip link show " + added.Interfaces[1].Name: mtu, "ip -n c1 link show eth0": mtu}.holdIn(t, h.Namespace)
				h.Del(conf, c.Call())
			}
		})
	}
}

func TestContainersOfOneBridgeShareAnMTU(t *testing.T) {
	h, first := newHost(t)
	h.Uplink()
	conf, second, third := chain(plugin("cleat", `"subnets":["10.1.0.0/24"]`)), h.NewContainer("c2"), h.NewContainer("c3")
	added := h.Add(conf, first.Call())
	h.Sh("ip link set uplink mtu 1400")
	h.Add(conf, second.Call())
	facts{"ip link show eth0": "mtu 1500"}.holdIn(t, second.Namespace)
	expect.Equal(t, "CHECK", check(h, conf, first.Call(), added), nil)
	h.Del(conf, first.Call())
	h.Del(conf, second.Call())
	h.Add(conf, third.Call())
	facts{"ip link show eth0": "mtu 1400"}.holdIn(t, third.Namespace)
}

func TestFlannelsBridgeFollowsTheOverlay(t *testing.T) {
	h, c := newHost(t)
	h.Sh("ip link add cni0 up type bridge; ip link add pod master cni0 type veth peer name eth0 netns %s", h.NewContainer("earlier").ID)
	h.Add(bridge(`"mtu":1450`), c.Call())
	facts{"ip link show cni0": "mtu 1450"}.holdIn(t, h.Namespace)
}
