package model

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestClusterNATHasTheEffectOfFlannelsChain(t *testing.T) {
	for family, texts := range map[kernel.Family][]string{
		kernel.IPv4: {"10.244.0.0/16", "10.244.1.0/24", "192.168.0.0/16", "10.244.2.0/24", "192.0.2.0/24", "224.0.1.0/24"},
		kernel.IPv6: {"fd00::/56", "fd00:0:0:1::/64", "fd99::/16", "fd00:0:0:2::/64", "2001:db8::/32", "ff05::/16"},
	} {
		var places []netip.Prefix
		for _, text := range texts {
			places = append(places, netip.MustParsePrefix(text))
		}
		network, subnet, exempt := places[0], places[1], places[2]
		stock := func(from, to netip.Addr) bool {
			switch {
			case network.Contains(from) && exempt.Contains(to): // Cleat's addition
				return false
			case subnet.Contains(from) && network.Contains(to), network.Contains(from) && subnet.Contains(to), !network.Contains(from) && subnet.Contains(to):
				return false
			}
			return network.Contains(from) && !to.IsMulticast() || !network.Contains(from) && network.Contains(to)
		}
		steps := ClusterNAT(ledger.Node{Networks: places[:1], Subnets: places[1:2], Exempt: places[2:3]}, family)
		passes := func(m Match, addr netip.Addr) bool {
			if m.PodNetwork {
				return network.Contains(addr)
			}
			return !m.IsValid() || m.Contains(addr) != m.Not
		}
		for _, from := range places {
			for _, to := range places {
				at := slices.IndexFunc(steps, func(s NATStep) bool { return passes(s.From, from.Addr()) && passes(s.To, to.Addr()) })
				if got := at >= 0 && steps[at].Masquerade; got != stock(from.Addr(), to.Addr()) {
					t.Errorf("%s to %s: masquerade is %t", from.Addr(), to.Addr(), got)
				}
			}
		}
	}
}
