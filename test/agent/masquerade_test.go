package agent

import (
	"testing"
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

		near.leaves()
		near.talksTo(far)
		for i, subnet := range a.env().Subnets {
			wantEqual(t, "the source at an exempt network", near.Reaches("outside", exempt[i], 80), near.result.Addr(i))
			// The pod's answer must come back this way only if it is on another node.
			wantEqual(t, "the source at the node's own pod", s.Reaches("near", near.result.Addr(i), 80) == subnet.Addr().Next().String(), false)
			wantEqual(t, "the source at another node's pod", s.Reaches("far", far.result.Addr(i), 80), subnet.Addr().String())
			wantEqual(t, "the source of the node's own traffic", a.Reaches("far", far.result.Addr(i), 80), subnet.Addr().String())
		}
		wantIn(t, a.Rules(), "random")

		a.stop()
		a.up("--ip-masq", "--ip-masq-fully-random-disable")
		wantNotIn(t, a.Rules(), "random", "203.0.113")
		wantEqual(t, "the source once the exemption has gone", near.Reaches("outside", exempt[0], 80), a.V4)

		a.stop()
		a.up()
		wantEqual(t, "FLANNEL_IPMASQ", a.env().Masquerade, false)
		wantEqual(t, "the source without --ip-masq", near.Reaches("outside", outside[0], 80), near.addr())
		// The flannel plugin then has its delegate do it.
		a.pod("late", bridged).leaves()
	})
}

// A Service proxy marks a packet for masquerade, and VXLAN's outer packet inherits the mark.
func TestOuterPacketIsNeverTranslated(t *testing.T) {
	each(t, drivers, func(t *testing.T, prefer func(*node)) {
		s := newSite(t, dualStack(vxlan))
		a, b := s.node(), s.node()
		prefer(a)
		meet(a.start("--ip-masq"), b.start("--ip-masq"))
		far := b.pod("far", routed)
		a.Sh(`nft -f - <<-EOF
			table inet proxy {
				counter outer {}
				chain output { type route hook output priority -150; tcp dport 80 mark set 0x4000; }
				chain postrouting { type nat hook postrouting priority 99; udp dport 8472 counter name outer; mark & 0x4000 != 0 masquerade fully-random; }
			}
			EOF`)
		for i := range far.result.IPs {
			a.Reaches("far", far.result.Addr(i), 80)
		}
		wantIn(t, a.Sh("nft list counter inet proxy outer"), "packets 0 ")
		wantIn(t, a.Sh("conntrack -L -p tcp --dport 80"), far.addr())
	})
}
