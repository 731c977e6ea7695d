package main

import (
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// podsOnCleat joins two hosts as a user would: etcd, cleatd with masquerade, and the plugin.
func podsOnCleat(t *nettest.Program, opts options, installed, backend string) podPair {
	nettest.AgentProgram = opts.cleatd()
	lan := nettest.NewLAN(t)
	lan.StartEtcd()
	lan.Configure(fmt.Sprintf(`{"Network":"10.5.0.0/16","Backend":{"Type":%q}}`, backend))
	var pair podPair
	for _, pod := range []**nettest.Container{&pair.client, &pair.server} {
		node := lan.Join(installed)
		node.StartAgent("--etcd-endpoints="+nettest.EtcdURL, "--ip-masq").Await()
		*pod = node.NewContainer("pod")
		result := node.Add(`{"cniVersion":"1.0.0","name":"bench","plugins":[{"type":"cleat"}]}`, (*pod).Call())
		pair.address = result.IPs[0].Address.Addr()
	}
	return pair
}

// side is one of two hosts that are joined by hand.
type side struct {
	*nettest.Node
	// number makes its subnet, 10.5.NUMBER.0/24.
	number int
}

// joiner leads one host's packets to the other's subnet, and returns the pods' MTU.
type joiner func(t *nettest.Program, here, there side) (mtu int)

// podsByHand joins two hosts with nothing of Cleat's. Like any node, they track connections.
func podsByHand(t *nettest.Program, join joiner) podPair {
	lan := nettest.NewLAN(t)
	client, server := side{lan.Join(""), 1}, side{lan.Join(""), 2}
	attach := func(here, there side) *nettest.Container {
		mtu, pod := join(t, here, there), here.NewContainer("pod")
		here.Sh(`echo 1 >/proc/sys/net/ipv4/ip_forward
			nft 'add table ip track; add chain ip track input { type filter hook input priority 0; }; add rule ip track input ct state invalid drop'
			ip link add pod mtu %[2]d up type veth peer name eth0 mtu %[2]d netns pod
			ip addr add 10.5.%[1]d.1/32 dev pod; ip route add 10.5.%[1]d.2 dev pod`, here.number, mtu)
		pod.Sh(`ip addr add 10.5.%[1]d.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.5.%[1]d.1`, here.number)
		return pod
	}
	return podPair{attach(client, server), attach(server, client), netip.MustParseAddr("10.5.2.2")}
}

func joinByRoutes(_ *nettest.Program, here, there side) int {
	here.Sh("ip route add 10.5.%d.0/24 via %s", there.number, there.V4)
	return 1500
}

func joinByVXLAN(_ *nettest.Program, here, there side) int {
	here.Sh(`ip link add tunnel address 02:00:00:00:01:0%[1]d up type vxlan id 1 dev eth0 local %[2]s dstport 8472 nolearning
		ip addr add 10.5.%[1]d.0/32 dev tunnel
		ip neigh add 10.5.%[3]d.0 lladdr 02:00:00:00:01:0%[3]d dev tunnel nud permanent
		bridge fdb add 02:00:00:00:01:0%[3]d dev tunnel dst %[4]s self permanent
		ip route add 10.5.%[3]d.0/24 via 10.5.%[3]d.0 dev tunnel onlink`, here.number, here.V4, there.number, there.V4)
	return 1450
}

func joinByRelay(t *nettest.Program, here, there side) int {
	const mtu = 1472
	startRelay(t, here.Host, "tunnel", netip.MustParseAddr(here.V4), netip.MustParseAddr(there.V4))
	here.Sh("ip link set tunnel mtu %d up; ip route add 10.5.%d.0/24 dev tunnel", mtu, there.number)
	return mtu
}
