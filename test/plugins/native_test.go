package plugins

import (
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const wholeNetwork = `{"cniVersion": "1.0.0", "name": "web", "plugins": [
  {"type": "cleat", "subnets": ["10.89.0.0/24"], "capabilities": {"portMappings": true, "bandwidth": true}}]}`

func TestNativeIsAWholeNetwork(t *testing.T) {
	h, c := newHost(t)
	outside := h.Uplink()
	outside.Serve("outside", 80)
	h.Sh("iptables -P FORWARD DROP")
	call := with(c, "", `{"portMappings":[{"hostPort":8080,"containerPort":80}],"bandwidth":{"ingressRate":8000000,"egressRate":16000000}}`)
	added := addChecked(t, h, wholeNetwork, call)
	expect.Equal(t, "address and gateway", []string{added.Addr(0), added.IPs[0].Gateway.String()}, []string{"10.89.0.2", "10.89.0.1"})
	c.Serve("c1", 80)
	expect.Equal(t, "the source outside", c.Reaches("outside", nettest.OutsideV4, 80), nettest.HostV4)
	expect.Equal(t, "the source inside", outside.Reaches("c1", nettest.HostV4, 8080), nettest.OutsideV4)
	h.Reaches("c1", "127.0.0.1", 8080)
	c.Reaches("c1", nettest.HostV4, 8080)
	facts{
		"tc qdisc show dev " + added.Interfaces[1].Name: "tbf .*rate 8Mbit",
		"tc qdisc show dev " + added.Interfaces[3].Name: "tbf .*rate 16Mbit",
	}.holdIn(t, h.Namespace)

	h.Del(wholeNetwork, call)
	outside.CannotReach(nettest.HostV4, 8080)
	for _, fact := range h.Snapshot() {
		for _, trace := range []string{"10.89.0.2", " 8080", "link veth", "link bwp", "attachments/"} {
			if strings.Contains(fact, trace) {
				t.Errorf("left after DEL: %s", fact)
			}
		}
	}
}

func TestNativeFamilies(t *testing.T) {
	t.Parallel()
	v4, v6 := [2]string{nettest.HostV4, nettest.OutsideV4}, [2]string{nettest.HostV6, nettest.OutsideV6}
	for name, tc := range map[string]struct {
		keys  string
		paths [][2]string
	}{
		"IPv6":       {`"subnets":["fd01::/64"]`, [][2]string{v6}},
		"dual stack": {`"subnets":["fd01::/64","10.1.0.0/24"]`, [][2]string{v4, v6}},
		"iptables":   {`"subnets":["10.1.0.0/24","fd01::/64"],"backend":"iptables"`, [][2]string{v4, v6}},
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			outside := h.Uplink()
			outside.Serve("outside", 80)
			addChecked(t, h, chain(plugin("cleat", tc.keys)), c.Call().Publish(8080))
			c.Serve("c1", 80)
			for _, path := range tc.paths {
				expect.Equal(t, "the source outside", c.Reaches("outside", path[1], 80), path[0])
				outside.Reaches("c1", path[0], 8080)
				c.Reaches("c1", path[0], 8080)
			}
		})
	}
}

func TestNativeKeys(t *testing.T) {
	h, c := newHost(t)
	conf := chain(plugin("cleat", `"subnets":["10.1.0.0/24"],"bridge":"br7","mtu":1400,"backend":"iptables","dns":{"nameservers":["10.1.0.53"]}`))
	added := addChecked(t, h, conf, with(c, "", `{"ips":["10.1.0.77"],"mac":"02:00:00:00:00:07"}`))
	expect.Equal(t, "dns", field(t, added.Raw, "dns"), `{"nameservers":["10.1.0.53"]}`)
	facts{"ip addr show br7": "mtu 1400.*10.1.0.1/24", "iptables-save": "MASQUERADE", "ls " + store: "10.1.0.77"}.holdIn(t, h.Namespace)
	facts{"ip addr show eth0": "mtu 1400.*02:00:00:00:00:07.*10.1.0.77/24"}.holdIn(t, c.Namespace)
}

func TestContainerOnTwoNativeNetworks(t *testing.T) {
	h, c := newHost(t)
	first, second := c.Call(), c.Call()
	second.IfName = "eth1"
	a := addChecked(t, h, chain(plugin("cleat", `"subnets":["10.1.0.0/24","fd01::/64"]`)), first)
	b := addChecked(t, h, strings.Replace(wholeNetwork, `"10.89.0.0/24"`, `"10.89.0.0/24","fd02::/64"`, 1), second)
	if a.Interfaces[0].Name == b.Interfaces[0].Name {
		t.Errorf("both networks have the bridge %s", a.Interfaces[0].Name)
	}
	c.Serve("c1", 80)
	for _, address := range []string{a.Addr(0), a.Addr(1), b.Addr(0), b.Addr(1)} {
		h.Reaches("c1", address, 80)
	}
}
