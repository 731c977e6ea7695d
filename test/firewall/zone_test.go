package firewall

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/ledger"
)

func TestZoneOfManyRanges(t *testing.T) {
	t.Parallel()
	h := newHost(t, nft)
	h.startFirewalld("nftables")
	h.Serve("host", 7000)
	h.Serve("kubelet", 10250)
	pod := h.NewContainer("pod")
	h.Sh("ip link add pod up type veth peer name eth0 netns pod; ip addr add 100.64.0.1/24 dev pod")
	pod.Sh("ip addr add 100.64.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 100.64.0.1")
	h.Outside.Sh("ip route add 100.64.0.0/24 via %s", v4.host)
	h.Sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
	pod.CannotReach(v4.outside, 80)

	subnet := func(i int) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{100, byte(64 + i/256), byte(i), 0}), 24)
	}
	var scattered []netip.Prefix
	for i := range 100 {
		scattered = append(scattered, subnet(2*i))
	}
	keep := func(subnets []netip.Prefix) {
		h.withFirewall(func(f *firewall.Firewall) error {
			return f.KeepZone(ledger.Node{Networks: kernel.Aggregate(subnets), Forward: true, Uplink: "eth0", KubeletPort: 10250}, nil, true)
		})
	}
	check := func() {
		t.Helper()
		pod.Reaches("outside", v4.outside, 80)
		pod.Reaches("kubelet", v4.host, 10250)
		pod.CannotReach(v4.host, 7000)
	}

	// Until the zone is loaded there is no IP set, and some releases write rules for each pair of sources.
	keep(scattered)
	if sources := h.firewalld("zone.getSources", "trusted"); strings.Count(sources, "/") > 16 {
		t.Fatalf("the zone trusted has %s", sources)
	}
	check()
	h.firewalld("reload")
	check()

	for _, row := range []struct {
		subnets      []netip.Prefix
		sources, set string
	}{
		{scattered[:1], "100.64.0.0/24", ""},
		{scattered, "ipset:cleat-pods4", "100.64.0.0/24"},
		{append(scattered, subnet(1)), "ipset:cleat-pods4", "100.64.0.0/23"},
		{scattered[:1], "100.64.0.0/24", ""},
	} {
		keep(row.subnets)
		for range 2 {
			sources, entries := strings.Join(strings.Fields(h.firewalld("zone.getSources", "cleat")), " "), h.firewalld("ipset.getEntries", "cleat-pods4")
			if sources != "array [ "+row.sources+" ]" || !strings.Contains(entries, row.set) || row.set == "" && strings.Contains(entries, "/") {
				t.Fatalf("the zone has %s, and the set %s", sources, entries)
			}
			check()
			h.firewalld("reload")
		}
	}
	h.Outside.CannotReach(v4.host, 10250)
}
