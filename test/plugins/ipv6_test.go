package plugins

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestIPv6IsUsableAtOnce(t *testing.T) {
	t.Parallel()
	for name, conf := range map[string]string{
		"plain":   bridge(isGateway, dualStack),
		"hairpin": bridge(isGateway, dualStack, `"hairpinMode":true`),
		"native":  chain(plugin("cleat", `"bridge":"cni0","subnets":["10.1.0.0/24","fd01::/64"]`)),
	} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Add(conf, c.Call())
			// A tentative address cannot be bound.
			h.ServeAt("gateway", "[fd01::1]:80")
			c.ServeAt("c1", "[fd01::2]:80")
			expect.Equal(t, "the source", c.Reaches("gateway", "fd01::1", 80), "fd01::2")
			h.Reaches("c1", "fd01::2", 80)
			// With no detection, ADD had nothing to wait for.
			facts{"cat /proc/sys/net/ipv6/conf/cni0/accept_dad": "0", "ip -6 addr show cni0 scope global": "nodad"}.holdIn(t, h.Namespace)
			facts{"cat /proc/sys/net/ipv6/conf/eth0/accept_dad": "0", "ip -6 addr show eth0 scope global": "nodad"}.holdIn(t, c.Namespace)
		})
	}
}

func TestDuplicateAddressFailsAdd(t *testing.T) {
	h, c := newHost(t)
	conf, second := bridge(isGateway, ipv6, `"enabledad":true`), h.NewContainer("c2")
	h.Add(bridge(isGateway, ipv6), c.Call())
	c.Sh("ip addr add fd01::3/64 dev eth0 nodad")
	// More probes, so that a busy machine cannot miss the answer.
	second.Sh("echo 5 >/proc/sys/net/ipv6/conf/default/dad_transmits")
	_, err := h.Chain("ADD", conf, second.Call())
	expect.Refused(t, err, 999, "already has the address fd01::3")
	expect.Equal(t, "leases", h.Leases("net"), []string{"fd01::2"})
}

const disableIPv6 = "cd /proc/sys/net/ipv6/conf; echo 1 >all/disable_ipv6; echo 1 >default/disable_ipv6"

func TestIPv4NeedsNoIPv6(t *testing.T) {
	t.Parallel()
	// A link with so small an MTU has no IPv6 sysctls at all, as on a kernel without IPv6.
	for name, keys := range map[string]string{"disabled": "", "absent": `"mtu":1000`} {
		t.Run(name, func(t *testing.T) {
			h, c := newHost(t)
			h.Sh(disableIPv6)
			c.Sh(disableIPv6)
			conf := chain(plugin("loopback"), plugin("bridge", defaultGateway, ipv4, `"ipMasq":true,"enabledad":true`, keys), plugin("portmap"), plugin("firewall"))
			addChecked(t, h, conf, c.Call().Publish(8080))
			c.Serve("c1", 80)
			h.Reaches("c1", "10.1.0.1", 8080)
			facts{"ip -6 addr": "^$"}.holdIn(t, h.Namespace)
		})
	}
}

func TestIPv6IsEnabledWhereAskedFor(t *testing.T) {
	h, c := newHost(t)
	h.Sh(disableIPv6)
	c.Sh(disableIPv6)
	addChecked(t, h, bridge(isGateway, ipv6), c.Call())
	c.Serve("c1", 80)
	h.Reaches("c1", "fd01::2", 80)
}

// The kernel logs a container that hears its own announcement as an address conflict.
func TestHairpinDoesNotReflectTheAnnouncement(t *testing.T) {
	h, c := newHost(t)
	addChecked(t, h, bridge(isGateway, dualStack, `"hairpinMode":true`), c.Call())
	facts{
		"grep Icmp6OutNeighborAdvertisements /proc/net/snmp6": `\s[1-9]`,
		"grep Icmp6InNeighborAdvertisements /proc/net/snmp6":  `\s0`,
	}.holdIn(t, c.Namespace)
}
