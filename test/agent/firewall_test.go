package agent

import (
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestForwardingThroughADrop(t *testing.T) {
	type row struct{ variant, drop string }
	each(t, map[string]row{
		"policy in legacy": {"legacy", "-P FORWARD DROP"}, "policy in nft": {"nft", "-P FORWARD DROP"},
		"reject in legacy": {"legacy", "-A FORWARD -j REJECT"}, "reject in nft": {"nft", "-A FORWARD -j REJECT"},
	}, func(t *testing.T, r row) {
		s := newSite(t, dualStack(vxlan))
		s.Serve("mail", 25)
		early, late := s.node(), s.node()
		rules := []string{"-A FORWARD -p tcp --dport 25 -j REJECT", r.drop}
		early.iptables(r.variant, rules...)
		const foreign = "iptables-%s -S FORWARD | grep -v CLEAT"
		want := early.Sh(foreign, r.variant)
		meet(early.start("--ip-masq", "--iptables-resync=1"), late.start("--ip-masq", "--iptables-resync=1"))
		a, b := early.pod("a", bridged, 8080), late.pod("b", routed, 8080)
		late.iptables(r.variant, rules...)

		awaitPath(a, b)
		b.TalksTo(a)
		for _, p := range []*nettest.Pod{a, b} {
			wantMasquerade(p)
			wantPublished(p, 8080)
			p.CannotReach(outside[0], 25)
			expect.Equal(t, "the host's own rules", p.Node.Sh(foreign, r.variant), want)
		}
		// What is not the pods' stays blocked.
		guest := early.NewContainer("guest")
		guest.Serve("guest", 80)
		early.Sh("ip link add guest up type veth peer name eth0 netns guest; ip addr add 203.0.113.1/24 dev guest")
		guest.Sh("ip addr add 203.0.113.2/24 dev eth0; ip link set eth0 up; ip route add default via 203.0.113.1")
		s.Sh("ip route add 203.0.113.0/24 via %s", early.V4)
		early.Reaches("guest", "203.0.113.2", 80)
		s.CannotReach("203.0.113.2", 80)
	})
}

func TestPodsPassANativeDrop(t *testing.T) {
	t.Parallel()
	s := newSite(t, dualStack(vxlan))
	s.Serve("mail", 25)
	early, late := s.node(), s.node()
	const load = "nft 'flush ruleset; table inet filter { chain forward { type filter hook forward priority 0; policy drop; tcp dport 25 reject; }; }'"
	early.Sh(load)
	meet(early.start("--ip-masq"), late.start("--ip-masq"))
	a, b := early.pod("a", bridged, 8080), late.pod("b", routed, 8080)
	late.Sh(load)

	awaitPath(a, b)
	b.TalksTo(a)
	for _, p := range []*nettest.Pod{a, b} {
		wantMasquerade(p)
		wantPublished(p, 8080)
		p.CannotReach(outside[0], 25)
	}
}

func TestDropThatCannotBeOpenedIsNamed(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(vxlan)).node()
	n.OwnTable("inet early", "forward")
	n.up("--ip-masq").awaitLog("chain forward of nftables table inet early drops forwarded traffic")
	n.OwnTable("inet late", "forward")
	n.awaitLog("chain forward of nftables table inet late drops forwarded traffic")
	expect.Contains(t, n.findings("firewall"), "inet early", "inet late")
	expect.Equal(t, "the rejects", n.Sh("nft list ruleset | grep -c '^\t*reject'"), "2")
}

func TestForwardRulesCanBeLeftOut(t *testing.T) {
	t.Parallel()
	n := newSite(t, ipv4(hostGW)).node()
	n.iptables("nft", "-P FORWARD DROP")
	p := n.up("--ip-masq", "--iptables-forward-rules=false").pod("p", routed)
	p.CannotReach(outside[0], 80)
	n.iptables("nft", "-P FORWARD ACCEPT")
	wantMasquerade(p)
}

// scripts are the ways to harm one driver's rules.
type scripts struct{ driver, flush, deleteOne, save, restore string }

var firewallTools = map[string]scripts{
	"nft": {
		"nft", "nft flush ruleset", "nft delete rule inet cleat cluster_masquerade handle $(nft -a list chain inet cleat cluster_masquerade | awk '/ masquerade /{print $NF; exit}')",
		"{ echo flush ruleset; nft list ruleset; } >/run/saved", "nft -f /run/saved",
	},
	"iptables-legacy": {
		"iptables-legacy", `printf '*%s\nCOMMIT\n' nat raw filter | tee /run/empty | iptables-legacy-restore -w; ip6tables-legacy-restore -w </run/empty`, "iptables-legacy -w -t nat -D CLEAT-CLUSTER 4",
		"iptables-legacy-save >/run/saved", "iptables-legacy-restore -w </run/saved",
	},
	"iptables-nft": {
		"iptables-nft", "nft flush ruleset", "iptables-nft -t nat -D CLEAT-CLUSTER 4", "iptables-nft-save >/run/saved", "iptables-nft-restore /run/saved",
	},
}

func TestRulesHeal(t *testing.T) {
	each(t, firewallTools, func(t *testing.T, tools scripts) {
		n := newSite(t, dualStack(vxlan)).node()
		drivers[tools.driver](n)
		n.up("--ip-masq", "--iptables-resync=1")
		expect.Contains(t, n.agent.Log(), "rules go to "+tools.driver)
		n.ServeAt("private", "127.0.0.1:7000")
		first, dead := n.pod("first", bridged, 8080), n.pod("dead", routed, 8089)
		n.Sh("%s", tools.save)
		dead.MustRun("DEL")
		second := n.pod("second", routed, 8082)

		for _, damage := range []string{tools.flush, tools.deleteOne, tools.restore} {
			n.heals("firewall", outrunsSlowTimer, "%s", damage)
			for port, p := range map[int]*nettest.Pod{8080: first, 8082: second} {
				wantMasquerade(p)
				wantPublished(p, port)
				p.MustRun("CHECK")
			}
		}
		expect.Lacks(t, n.Rules(), "8089")

		// route_localnet is on for the host ports, and its guard is back.
		first.Sh(`echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet; ip addr flush dev lo; ip route add 127.0.0.1 via %s`, first.Result.IPs[0].Gateway)
		first.CannotReach("127.0.0.1", 7000)

		n.stop()
		n.Sh("%s", tools.flush)
		n.Drifted(second.ID, "lacks")
		first.MustRun("DEL")
		n.up(n.flags...)
		wantPublished(second, 8082)
		wantMasquerade(second)
		expect.Lacks(t, n.Rules(), "8080")
	})
}

// With this flag the timer is slower than the timeout of Eventually.
func TestNFTablesAreRepairedOnAnEvent(t *testing.T) {
	t.Parallel()
	n := standalone(t, "--iptables-resync=3600")
	p := n.pod("p", local, 8080)
	n.heals("firewall", outrunsSlowTimer, "nft flush ruleset")
	wantMasquerade(p)
	wantPublished(p, 8080)
}

func TestFlushedRangesHeal(t *testing.T) {
	t.Parallel()
	n := newSite(t, dualStack(vxlan)).node().up("--ip-masq")
	p := n.pod("p", routed)
	n.heals("firewall", outrunsSlowTimer, "nft flush set inet cleat pod_network4; nft flush set inet cleat pod_network6")
	n.awaitThat("nft list set inet cleat pod_network6 | grep fd00:244::/56")
	wantMasquerade(p)
}

func TestRulesFollowTheHost(t *testing.T) {
	t.Parallel()
	n := newSite(t, dualStack(vxlan)).node().up("--ip-masq", "--iptables-resync=1")
	p := n.pod("p", routed, 8080)
	placed := func(inNFT bool) {
		t.Helper()
		nettest.Eventually(t, "the rules to move", func() bool {
			rules := n.Rules()
			hasNFT, families := strings.Contains(rules, "cluster_masquerade"), strings.Count(rules, ":CLEAT-CLUSTER")
			// nftables is listed first, so on the way from there no listing can miss both.
			if !inNFT && !hasNFT && families < 2 {
				t.Fatalf("the old rules went before the new were in force:\n%s", rules)
			}
			return hasNFT == inNFT && (families == 0) == inNFT
		})
		wantMasquerade(p)
		wantPublished(p, 8080)
	}
	placed(true)
	n.iptables("legacy", kubeletHint)
	placed(false)
	n.iptables("legacy", "-t mangle -X KUBE-IPTABLES-HINT")
	placed(true)
	time.Sleep(time.Second) // Two more rounds, in which the choice must hold.
	expect.Equal(t, "choices", strings.Count(n.agent.Log(), "rules go to"), 3)
}

func TestEnableNFTablesOverrulesTheHost(t *testing.T) {
	t.Parallel()
	n := newSite(t, `{"Network": "10.244.0.0/16", "EnableNFTables": true, "Backend": {"Type": "host-gw"}}`).node()
	n.iptables("legacy", kubeletHint, "-P FORWARD DROP")
	wantMasquerade(n.up("--ip-masq").pod("p", routed))
	expect.Contains(t, n.Rules(), "cluster_masquerade")
	expect.Lacks(t, n.Rules(), "CLEAT-CLUSTER")
}
