package agent

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestPeersAreListedWithTheReasonsForRefusal(t *testing.T) {
	t.Parallel()
	s := newSite(t, `{"Network": "10.244.0.0/16", "SubnetMax": "10.244.2.0", "Backend": {"Type": "vxlan"}}`)
	a, b := s.pair()
	value := func(address, mac string) string {
		return fmt.Sprintf(`{"PublicIP":%q,"BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":%q}}`, address, mac)
	}
	refused := [][3]string{
		{"10.244.10.0-24", `{"PublicIP":"192.0.2.10","BackendType":"host-gw"}`, `its back end is "host-gw"`},
		{"10.244.11.0-24", `not JSON`, "is not JSON with a PublicIP"},
		{"10.244.12.0-24", value("192.0.2.12", "none"), "has no unicast VtepMAC"},
		{"10.244.13.0-24", value("192.0.2.13", a.mac("flannel.1")), "it publishes this node's VtepMAC"},
		{"10.9.0.0-24", value("192.0.2.14", "02:00:00:00:00:14"), "is outside the network"},
		{"junk", value("192.0.2.15", "02:00:00:00:00:15"), "does not name a subnet"},
	}
	for _, key := range refused {
		s.put(key[0], key[1])
	}
	a.awaitMetric(`cleat_peers{state="refused"}`, len(refused))
	b.awaitMetric(`cleat_peers{state="refused"}`, len(refused))
	table, findings := a.Cleat("peers"), a.findings("peers")
	for _, key := range refused {
		expect.Contains(t, table, key[2])
		expect.Contains(t, findings, key[2])
	}
	lines := strings.Split(table, "\n")
	expect.Equal(t, "the first line", fmt.Sprint(strings.Fields(lines[1])), fmt.Sprintf("[192.0.2.1 %s 192.0.2.1 vxlan self]", a.subnet()))
	expect.Equal(t, "nodes", len(a.peers()), 2+len(refused))
	expect.Equal(t, "routes", a.Sh("ip route show dev flannel.1 | cut -d' ' -f1"), b.subnet().String())
	a.agent.Await()

	// A node that knew neither cannot tell the clone from the original, and takes neither until one has gone.
	expect.Contains(t, b.Cleat("peers"), "clashes with another node's")
	b.stop()
	b.Sh("ip link del flannel.1")
	b.up(b.flags...).awaitPeers(0, len(refused)+1)
	s.remove("10.244.13.0-24")
	awaitPath(a.pod("a", routed), b.pod("b", routed))
}

func TestDoctorTellsWhyAPeerLosesPackets(t *testing.T) {
	type row struct {
		netConf string
		port    int
	}
	each(t, map[string]row{"vxlan": {dualStack(vxlan), 8472}, "udp": {ipv4(udp), 8285}, "wireguard": {ipv4(wireguard), 51820}}, func(t *testing.T, r row) {
		s := newSite(t, r.netConf)
		a, b := s.node(), s.node().moveBehindRouter()
		meet(a.start(), b.start())
		nettest.Eventually(t, "a clean report", func() bool { return strings.HasPrefix(a.findings("peers"), "ok: ") })
		only := func(want string) {
			t.Helper()
			for line := range strings.Lines(a.findings("peers")) {
				expect.Contains(t, line, want)
			}
		}

		s.Sh("nft 'table inet block { chain forward { type filter hook forward priority 0; udp dport %d drop; }; }'", r.port)
		only(fmt.Sprintf("problem: the tunnel to node %s is blocked: it answers at ", b.V4))
		s.Sh("nft delete table inet block")

		s.Sh(`ip link set %s mtu 1377
			nft 'table inet mute { chain output { type filter hook output priority 0; icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }'`, b.Port)
		only("is too small: 1377 bytes pass, and pods' packets need")

		b.Sh("ip link set eth0 down")
		only(fmt.Sprintf("problem: node %s is dead or cut off", b.V4))
	})
}

func TestMTUThatTheDoctorAdvisesWorks(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(vxlan+`, "MTU": 1377`))
	a, b := s.node(), s.node().moveBehindRouter()
	s.Sh("ip link set %s mtu 1377", b.Port)
	meet(a.start(), b.start())
	near, far := a.pod("near", bridged), b.pod("far", routed)
	for i := range far.Result.IPs {
		if err := sendWhole(near, far.Result.Addr(i), 1377-70); err != nil {
			t.Error(err)
		}
	}
	expect.Contains(t, a.findings("peers"), "ok: ")
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	a, _ := newSite(t, ipv4(vxlan)).pair()
	a.WriteFile(confDir+"/10-flannel.conflist", bridged)
	a.pod("bridged", bridged)
	a.pod("routed", routed)
	_, text := a.Get("127.0.0.1:8081", "/metrics")
	expect.Contains(t, text, "\ncleat_ready 1\n", "\ncleat_reaps_total 0\n", `cleat_repairs_total{part="overlay"} 0`, `cleat_attachments{state="alive"} 2`,
		`cleat_peers{state="routed"} 1`, `cleat_peers{state="refused"} 0`, `cleat_sync_duration_seconds_count{job="routes"} `, `cleat_sync_failures_total{job="routes"} 0`)
	var ranges []agentapi.Range
	a.Must(func() (err error) {
		ranges, err = agentapi.Ask[[]agentapi.Range]("/run/cleat", agentapi.ListRanges, nil, time.Minute)
		return err
	})
	if len(ranges) != 1 {
		t.Fatalf("the ranges are %v, want one", ranges)
	}
	// The other network's pod has one of the subnet's 253 addresses too.
	expect.Equal(t, "the range", ranges[0], agentapi.Range{Network: "cbr0", Range: ranges[0].Range, Size: 253, Free: 251})
	labels := `{network="cbr0",range="` + ranges[0].Range + `"}`
	expect.Contains(t, text, "\ncleat_addresses"+labels+" 253\n", "\ncleat_free_addresses"+labels+" 251\n")
}
