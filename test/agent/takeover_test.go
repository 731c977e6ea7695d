package agent

import (
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const stockIPTables = `-restore --noflush <<-EOF
	*nat
	:FLANNEL-POSTRTG -
	-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG
	-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
	-A FLANNEL-POSTRTG -s 10.244.7.0/24 -d 10.244.0.0/16 -j RETURN
	-A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.7.0/24 -j RETURN
	-A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.7.0/24 -j RETURN
	-A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
	-A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.0.0/16 -j MASQUERADE --random-fully
	COMMIT
	*filter
	:FORWARD DROP
	:FLANNEL-FWD -
	-A INPUT -p tcp --dport 2525 -j REJECT
	-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
	-A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT
	-A FLANNEL-FWD -d 10.244.0.0/16 -j ACCEPT
	COMMIT
	EOF`

const stockNFTables = `nft -f - <<-EOF
	table ip mine { chain input { type filter hook input priority 0; tcp dport 2525 reject; }; }
	table ip flannel-ipv4 {
		chain postrtg {
			type nat hook postrouting priority 100
			ip saddr 10.244.7.0/24 ip daddr 10.244.0.0/16 return
			ip saddr 10.244.0.0/16 ip daddr 10.244.7.0/24 return
			ip saddr 10.244.0.0/16 ip daddr != 224.0.0.0/4 masquerade fully-random
		}
		chain forward { type filter hook forward priority 0; ip saddr 10.244.0.0/16 accept; ip daddr 10.244.0.0/16 accept; }
	}
	EOF`

func TestTakeOverFromFlannel(t *testing.T) {
	each(t, map[string]string{
		"iptables-legacy": "iptables-legacy" + stockIPTables, "iptables-nft": "iptables-nft" + stockIPTables, "nftables": stockNFTables,
	}, func(t *testing.T, rules string) {
		s := newSite(t, ipv4(vxlan))
		n := s.node().stock()
		n.Sh("%s", rules)
		peer := s.node().up("--ip-masq")
		// Flannel never removes a node that left while it was down.
		s.put("10.244.0.0-24", `{"PublicIP":"192.0.2.99","BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"02:00:00:00:00:99"}}`)
		n.stockLearns()
		s.remove("10.244.0.0-24")
		first, second, far := n.stockPod("first"), n.stockPod("second"), peer.pod("far", routed)
		const device = "ip -oneline link show flannel.1 | cut -d: -f1"
		index, key := n.Sh(device), s.keys()["10.244.7.0-24"]

		end := startStream(first, far)
		n.up("--ip-masq")
		n.awaitLog("removed flanneld's rules")
		end()
		expect.Equal(t, "the device", n.Sh(device)+" "+n.mac("flannel.1"), index+" "+stockMAC)
		expect.Equal(t, "the key's revision", s.keys()["10.244.7.0-24"].Revision, key.Revision)
		expect.Lacks(t, strings.ToLower(n.Rules()), "flannel")
		expect.Contains(t, n.Rules(), "2525")
		expect.Lacks(t, n.Sh("ip route; ip neigh; bridge fdb"), "10.244.0.0", "02:00:00:00:00:99")

		late, native := n.pod("late", bridged), n.pod("native", routed)
		for _, p := range []*nettest.Pod{second, late, native} {
			first.TalksTo(p)
			far.TalksTo(p)
			wantMasquerade(p)
		}

		// Neither the saved file nor subnet.env is needed to free a lease.
		n.stop()
		n.Sh("rm /run/flannel/subnet.env; : >/var/lib/cni/flannel/second")
		first.MustRun("DEL")
		second.MustRun("DEL")
		if leases := n.Leases("cbr0"); !slices.Equal(leases, []string{late.Result.Addr(0)}) {
			t.Errorf("the leases are %v, want only %s", leases, late.Result.Addr(0))
		}
		expect.Equal(t, "the saved files", n.Sh("ls /var/lib/cni/flannel"), "late")
		expect.Lacks(t, n.Sh("ip link"), vethOf(first), vethOf(second))
		far.TalksTo(late)
	})
}

func TestWaitsForFlanneldToEnd(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node()
	n.Sh("cp /bin/sleep /run/flanneld")
	flanneld := n.Start(nil, "/run/flanneld", "600")
	n.start().awaitUnready("flanneld is running")
	expect.Lacks(t, n.Sh("ip link"), "flannel.1")
	flanneld.Kill()
	n.agent.Await()
}
