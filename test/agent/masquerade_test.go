package agent

import (
	"path"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestMasquerade(t *testing.T) {
	each(t, drivers, func(t *testing.T, prefer func(*node)) {
		s := newSite(t, dualStack(vxlan))
		a, b := s.node(), s.node()
		prefer(a)
		exempt := []string{"203.0.113.1", "2001:db8:e::1"}
		meet(a.start("--ip-masq", "--masquerade-exempt=203.0.113.0/24", "--masquerade-exempt=2001:db8:e::/48"), b.start("--ip-masq"))
		near, far := a.pod("near", bridged), b.pod("far", routed)
		s.Sh(`ip addr add %s dev lan; ip addr add %s dev lan nodad
			ip route add 10.244.0.0/16 via %s; ip route add fd00:244::/56 via %s`, exempt[0], exempt[1], a.V4, a.V6)

		wantMasquerade(near)
		near.TalksTo(far)
		for i, subnet := range a.env().Subnets {
			expect.Equal(t, "the source at an exempt network", near.Reaches("outside", exempt[i], 80), near.Result.Addr(i))
			// The pod's answer must come back this way only if it is on another node.
			expect.Equal(t, "the source at the node's own pod", s.Reaches("near", near.Result.Addr(i), 80) == subnet.Addr().Next().String(), false)
			expect.Equal(t, "the source at another node's pod", s.Reaches("far", far.Result.Addr(i), 80), subnet.Addr().String())
			expect.Equal(t, "the source of the node's own traffic", a.Reaches("far", far.Result.Addr(i), 80), subnet.Addr().String())
		}
		expect.Contains(t, a.Rules(), "random")

		a.stop()
		a.up("--ip-masq", "--ip-masq-fully-random-disable")
		expect.Lacks(t, a.Rules(), "random", "203.0.113")
		expect.Equal(t, "the source once the exemption has gone", near.Reaches("outside", exempt[0], 80), a.V4)

		a.stop()
		a.up()
		expect.Equal(t, "FLANNEL_IPMASQ", a.env().Masquerade, false)
		expect.Equal(t, "the source without --ip-masq", near.Reaches("outside", outside[0], 80), near.Result.Addr(0))
		// The flannel plugin then has its delegate do it.
		wantMasquerade(a.pod("late", bridged))
	})
}

// A Service proxy marks a packet for masquerade, and VXLAN's outer packet inherits the mark.
func TestOuterPacketIsNeverTranslated(t *testing.T) {
	each(t, drivers, func(t *testing.T, prefer func(*node)) {
		s := newSite(t, dualStack(vxlan))
		a, b := s.node(), s.node()
		prefer(a)
		variant := "nft"
		if a.holds("iptables-legacy-save | grep KUBE") {
			variant = "legacy"
		}
		a.iptables(variant, "-t nat -A POSTROUTING -o eth0 -j MASQUERADE --random-fully")
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		far := b.pod("far", routed)
		a.iptables(variant, "-t mangle -A OUTPUT -p tcp --dport 80 -j MARK --set-mark 0x4000")
		for _, proxy := range []func(){
			func() {
				a.iptables(variant, "-t nat -I POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE --random-fully")
			},
			func() {
				a.Sh("nft 'table inet proxy { chain postrouting { type nat hook postrouting priority 99; mark & 0x4000 != 0 masquerade fully-random; }; }'")
			},
		} {
			proxy()
			for i := range far.Result.IPs {
				a.Reaches("far", far.Result.Addr(i), 80)
			}
			expect.Contains(t, a.Sh("conntrack -L -p udp --dport 8472"), b.V4, b.V6)
			expect.Equal(t, "translated outer flows", a.Sh("conntrack -L -p udp --dport 8472 --src-nat 2>/dev/null"), "")
			expect.Contains(t, a.Sh("conntrack -L -p tcp --dport 80 --src-nat"), far.Result.Addr(0))
		}
	})
}

// statefulFirewall lets out only what conntrack knows, and lets in only answers and the tunnels.
var statefulFirewall = []string{
	"-A OUTPUT -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT", "-A OUTPUT -p ipv6-icmp -j ACCEPT", "-P OUTPUT DROP",
	"-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT", "-A INPUT -i lo -j ACCEPT", "-A INPUT -p ipv6-icmp -j ACCEPT",
	"-A INPUT -p udp -m multiport --dports 8472,8285,51820 -m conntrack --ctstate NEW -j ACCEPT", "-P INPUT DROP",
}

func TestStatefulFirewall(t *testing.T) {
	type row struct{ netConf, variant string }
	each(t, map[string]row{
		"vxlan": {dualStack(vxlan), "nft"}, "vxlan in legacy": {dualStack(vxlan), "legacy"}, "udp": {ipv4(udp), "nft"}, "wireguard": {ipv4(wireguard), "legacy"},
	}, func(t *testing.T, r row) {
		s := newSite(t, r.netConf)
		a, b := s.node(), s.node()
		a.iptables(r.variant, statefulFirewall...)
		b.iptables(r.variant, statefulFirewall...)
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		near, far := a.pod("near", bridged), b.pod("far", routed)
		near.TalksTo(far)
		far.TalksTo(near)
		a.Reaches("far", far.Result.Addr(0), 80)
	})
}

// The first release kept the outer packets from conntrack.
func TestUpgradeEndsUntracking(t *testing.T) {
	each(t, map[string]string{
		"nft": `nft 'delete chain inet cleat cluster_tunnel
			table inet cleat { chain cluster_tunnel { type filter hook output priority raw; udp dport 8472 notrack; }; }'`,
		"iptables-legacy": "iptables-legacy -w -t raw -A CLEAT-TUNNEL -p udp --dport 8472 -j CT --notrack -m comment --comment cleat::0123456789ab",
	}, func(t *testing.T, untrack string) {
		n := newSite(t, ipv4(vxlan)).node()
		drivers[path.Base(t.Name())](n)
		n.up("--ip-masq").stop()
		want := n.state()
		n.Sh("%s", untrack)
		n.up("--ip-masq")
		expect.Equal(t, "changes", difference(want, n.state()), "")
	})
}
