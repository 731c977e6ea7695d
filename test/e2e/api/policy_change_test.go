//go:build e2e

package api

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// connection is both ends of one over TCP.
type connection struct{ client, server net.Conn }

func (w *workload) connect(to *workload, family int, port uint16) (c connection) {
	w.node.site.Helper()
	address := netip.AddrPortFrom(to.end.Addresses[family], port).String()
	var listener net.Listener
	to.Must(func() (err error) { listener, err = net.Listen("tcp", address); return err })
	defer listener.Close()
	w.Must(func() (err error) { c.client, err = net.DialTimeout("tcp", address, longWait); return err })
	accepted, err := listener.Accept()
	must(err)
	c.server = accepted
	w.node.site.Cleanup(func() { _, _ = c.client.Close(), c.server.Close() })
	return c
}

// carries reports whether a byte gets through each way. The server sends first, which tracking could take for a new connection.
func (c connection) carries(timeout time.Duration) (passed [2]bool) {
	for i, ends := range [][2]net.Conn{{c.server, c.client}, {c.client, c.server}} {
		_, _ = ends[0].Write([]byte("."))
		_ = ends[1].SetReadDeadline(time.Now().Add(timeout))
		_, err := io.ReadFull(ends[1], make([]byte, 1))
		passed[i] = err == nil
	}
	return passed
}

func TestPolicyCutsWhatAChangeForbids(t *testing.T) {
	for name, test := range map[string]struct {
		network string
		flags   []string
	}{"native": {native, nil}, "flannel": {flannelBridge, nil}, "kept": {native, []string{"--policy-keep-connections"}}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			n := s.newPolicedNode(test.network).enforce(test.flags...)
			// Nothing keeps db from starting a connection to web.
			s.addPolicy("db", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}`)
			web, demoted, db := n.launch("web1"), n.launch("web2"), n.launch("db")
			spared, forbidden := web.connect(db, 0, 90), []connection{demoted.connect(db, 0, 90), demoted.connect(db, 1, 90)}
			s.equal("an answer at first", demoted.exchange(db, longWait), true)

			relabel(demoted.path(), labels{"app": "other"})
			n.awaitVerdict(demoted, db, "90", false)
			s.probe(demoted.misses(db, 80))
			kept, timeout := test.flags != nil, longWait
			if !kept {
				timeout = shortWait
				nettest.Eventually(t, "three cuts", func() bool { return n.agent.Metric("cleat_policy_cut_connections_total") == 3 })
			}
			for _, c := range forbidden {
				s.equal("what a forbidden connection carries", c.carries(timeout), [2]bool{kept, kept})
			}
			s.equal("an answer over UDP", demoted.exchange(db, timeout), kept)
			s.equal("what an allowed connection carries", spared.carries(longWait), [2]bool{true, true})
		})
	}
}

// shop is a node with the pods web and db, of which the first may also send to port 90 of the second.
func (s *site) shop(network string, flags ...string) (n *policedNode, web, db *workload) {
	s.Helper()
	s.onlyWebToDB()
	s.addPolicy("stream", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"ports": [{"port": 90}, {"port": 90, "protocol": "UDP"}]}]}`)
	n = s.newPolicedNode(network).enforce(flags...)
	return n, n.launch("web"), n.launch("db")
}

// A bridge has both tables.
func TestPolicyHoldsWhileTheAgentRestarts(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(flannelBridge)
	s.probe(web.reaches(db, 80))
	open, steady := web.connect(db, 0, 90), s.streamAt(web, db)
	n.agent.Stop()
	s.probe(web.reaches(db, 80), web.misses(db, 81))
	n.enforce().agent.Kill()

	// One that cannot reach the API leaves the rules as they are.
	restore := n.cutOff(closedPort)
	blind := n.startUnready()
	nettest.Eventually(t, "the agent to wait", func() bool { _, why := blind.Ready(); return strings.Contains(why, "policy: waiting") })
	s.probe(web.reaches(db, 80), web.misses(db, 81))
	blind.Stop()
	restore()

	must(server.Delete(policiesOf(s.namespace) + "/db"))
	n.enforce()
	s.probe(web.misses(db, 80))
	steady()
	s.equal("what a connection from before carries", open.carries(longWait), [2]bool{true, true})
}

// startUnready starts an enforcing agent, and does not wait for it.
func (n *policedNode) startUnready() *nettest.Agent {
	return n.StartAgent(append([]string{"--network-policy", "--kubeconfig-file=" + kubeconfig}, overlayFlags...)...)
}

const repairs = `cleat_repairs_total{part="policy"}`

func TestPolicyHeals(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(flannelBridge)
	// Its rights must not come back with the ruleset that had them.
	demoted := n.launch("web2")
	n.Sh("{ echo flush ruleset; nft list ruleset; } >/run/older")
	relabel(demoted.path(), labels{"app": "stranger"})
	n.awaitVerdict(demoted, db, "80", false)
	list := func() string {
		return n.Sh(`for family in inet bridge; do nft -s list table $family cleat_policy; done | tr , '\n' | sed 's/elements = {//; s/}//' | tr -d ' \t' | sort`)
	}
	// nft prints some rules twice if a write interrupts its listing.
	rules := func() (listed string) {
		nettest.Eventually(t, "two listings that agree", func() bool {
			listed = list()
			return listed == list()
		})
		return listed
	}
	want := rules()
	s.equal("the repairs at first", n.agent.Metric(repairs), 0.0)
	for _, damage := range []string{
		"nft flush ruleset", "nft -f /run/older", "nft delete table bridge cleat_policy", "nft flush set inet cleat_policy isolated_ingress4",
		`nft delete rule inet cleat_policy forward_ingress handle $(nft -a list chain inet cleat_policy forward_ingress | awk '/goto ingress4/ {print $NF}')`,
	} {
		before := n.agent.Metric(repairs)
		n.Sh("%s", damage)
		nettest.Eventually(t, "the repair after "+damage, func() bool { return n.agent.Metric(repairs) > before })
		s.equal("the rules after "+damage, rules(), want)
		s.probe(web.reaches(db, 80), web.misses(db, 81), demoted.misses(db, 80))
	}
	n.Sh("nft flush ruleset")
	demoted.must("DEL")
	s.probe(n.launch("stranger").misses(db, 80))

	n.agent.Stop()
	db.must("CHECK")
	n.Sh("nft flush table inet cleat_policy")
	db.must("CHECK")
	s.probe(web.reaches(db, 80), web.misses(db, 81))
}

func TestPolicyThatCannotBeEnforcedIsNotReady(t *testing.T) {
	awaitRefusal := func(s *site, n *policedNode, words ...string) {
		s.Helper()
		nettest.Eventually(s, "the agent to say why", func() bool { ready, why := n.agent.Ready(); return !ready && strings.Contains(why, words[0]) })
		nettest.Eventually(s, "the node's subnet", func() bool { _, err := n.Try("test -e /run/flannel/subnet.env"); return err == nil })
		s.refused(n.declare("web", nil).try("ADD"), tryAgainLater, words...)
		n.requireClean()
	}
	t.Run("no nftables", func(t *testing.T) {
		s := newSite(t)
		n := s.newPolicedNode(flannelBridge)
		n.Env = append(n.Env, "CLEAT_WITHOUT=nftables")
		n.agent = n.startUnready()
		awaitRefusal(s, n, "NetworkPolicy needs nftables")
	})
	t.Run("macvlan", func(t *testing.T) {
		s := newSite(t)
		n := s.newPolicedNode(list("cbr0", `"type": "flannel", "delegate": {"type": "macvlan", "master": "eth0"}`)).enforce()
		s.refused(n.declare("web", nil).try("ADD"), anyCode, "NetworkPolicy cannot be enforced on this macvlan")
		n.requireClean()
	})
}

func TestPolicyEndsWithTheFlagOrTheInstallation(t *testing.T) {
	for name, end := range map[string][]string{"switched off": append([]string{"--network-policy=false"}, overlayFlags...), "handed over": {"--uninstall", "--handover"}, "uninstalled": {"--uninstall"}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			n, web, db := s.shop(flannelBridge)
			s.probe(web.misses(db, 81))
			s.requireIn(n.Sh("ip -d link show cni0"), "no_linklocal_learn 1")
			n.agent.Stop()
			if name == "uninstalled" {
				web.must("DEL")
				db.must("DEL")
			}
			// The plugins that the other tests run must stay.
			agent := n.StartAgent(append([]string{"--cni-bin-dir=/opt/cni/bin", "--kubeconfig-file=" + kubeconfig}, end...)...)
			nettest.Eventually(t, "the tables to go", func() bool {
				_, err := n.Try("test -e /var/lib/cni/cleat/policed")
				return err != nil && !strings.Contains(n.Rules(), "cleat_policy")
			})
			if name != "uninstalled" {
				s.probe(web.reaches(db, 81))
				nettest.Eventually(t, "the bridge's setting", func() bool { return strings.Contains(n.Sh("ip -d link show cni0"), "no_linklocal_learn 0") })
			}
			if name == "switched off" {
				_, err := n.explain(web, db, "81")
				s.requireIn(err.Error(), "does not enforce NetworkPolicy")
				agent.Await().Stop()
				s.probe(n.launch("stranger").reaches(db, 81))
			}
		})
	}
}
