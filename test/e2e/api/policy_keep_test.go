//go:build e2e

package api

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func TestPolicyComesBackWithNoAgent(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		n.enforce()
		web, db, demoted := n.launch("web1"), n.launch("db"), n.launch("web2")
		relabel(demoted.path(), labels{"app": "stranger"})
		n.awaitVerdict(demoted, db, "80", false)
		n.agent.Stop()
		verdicts := func() {
			s.Helper()
			s.probe(web.reaches(db, 80), web.misses(db, 81), demoted.misses(db, 80))
		}
		s.equal("what repair says at first", n.Cleat("repair"), "Nothing was missing.")

		n.Sh("nft flush ruleset")
		s.probe(web.reaches(db, 81))
		s.requireIn(n.Cleat("inspect "+db.String()), "DRIFT", "NetworkPolicy is not in force")
		s.requireIn(n.Cleat("repair"), "put back the last NetworkPolicy", "shared firewall entries")
		verdicts()

		n.Sh("nft flush ruleset")
		s.refused(n.declare("late", nil).try("ADD"), tryAgainLater, "cleatd")
		verdicts()
	})
}

func TestPolicyOutlastsAnAgentWithoutTheFlag(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(flannelBridge)
	verdicts := func() error {
		return policytest.Send(slices.Concat(web.reaches(db, 80), web.misses(db, 81)))
	}
	outlastsItsDirectory := func() {
		s.Helper()
		n.Sh("mv /run/cleat /run/gone; rm -r /run/gone")
		nettest.Eventually(t, "the journal", func() bool {
			_, err := n.Try("test -e /run/cleat/policy.journal")
			return err == nil
		})
	}
	survivesAFlush := func() {
		s.Helper()
		must(verdicts())
		n.Sh("nft flush ruleset")
		nettest.Eventually(t, "the tables", func() bool { return strings.Contains(n.Rules(), "isolated_ingress4") })
		must(verdicts())
	}

	// The package's unit.
	n.agent.Stop()
	packaged := n.Start(nil, nettest.AgentProgram, "--standalone")
	nettest.Eventually(t, "its answer", func() bool {
		_, err := n.explain(web, db, "81")
		return strings.Contains(err.Error(), "this one cannot follow it")
	})
	survivesAFlush()
	outlastsItsDirectory()
	survivesAFlush()
	late := n.declare("late", nil)
	s.refused(late.try("ADD"), tryAgainLater, "--network-policy=false")

	// One that cannot reach the API server.
	restore := n.cutOff(closedPort)
	blind := n.startUnready()
	nettest.Eventually(t, "the first to stand by", func() bool { return strings.Contains(packaged.Log(), "standing by") })
	survivesAFlush()
	packaged.Stop()
	outlastsItsDirectory()
	survivesAFlush()
	nettest.Eventually(t, "its answer", func() bool {
		_, err := n.explain(web, db, "81")
		return strings.Contains(err.Error(), "the last agent's rules are in force") && strings.Contains(err.Error(), "no contact with the API server")
	})
	blind.Stop()
	restore()

	// One that can follow the policies does.
	n.startAgent(overlayFlags)
	s.requireIn(n.agent.Log(), "NetworkPolicy stays on")
	s.probe(late.attach().misses(db, 80))
	n.Sh("mv /run/cleat /run/gone; rm -r /run/gone /var/lib/cni/cleat/policed")
	nettest.Eventually(t, "the journal and the mode", func() bool {
		_, err := n.Try("ls /run/cleat/policy.journal /var/lib/cni/cleat/policed")
		return err == nil
	})
	survivesAFlush()

	// Another overlay's agent has no say in it.
	lan.Etcdctl(`put /second/config '{"Network": "10.245.0.0/16", "Backend": {"Type": "vxlan", "VNI": 2}}'`)
	s.Cleanup(func() { lan.Etcdctl("del --prefix /second") })
	steady := s.streamAt(web, db)
	second := n.Start(nil, nettest.AgentProgram, "--etcd-endpoints="+nettest.EtcdURL, "--etcd-prefix=/second", "--subnet-file=/run/flannel/second.env", "--network-policy=false")
	nettest.Eventually(t, "the second overlay", func() bool { return strings.Contains(second.Log(), "msg=ready") })
	steady()
	second.Stop()

	// It does not turn an audit into an outage.
	n.agent.Stop()
	n.enforce("--policy-audit").agent.Stop()
	n.startAgent(overlayFlags)
	s.probe(web.reaches(db, 81))

	// An agent that knows no journal leaves it behind when it removes all else.
	n.agent.Stop()
	n.Sh("nft 'delete table inet cleat_policy; delete table bridge cleat_policy'; rm /var/lib/cni/cleat/policed")
	n.startAgent(overlayFlags)
	s.equal("the policy is back", strings.Contains(n.Rules(), "cleat_policy"), false)
}

func TestPolicyStaysOffWhenASavedRulesetIsLoaded(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	n.Sh("nft list table inet cleat_policy >/run/saved")
	n.agent.Stop()
	n.startAgent(append(slices.Clone(overlayFlags), "--network-policy=false"))
	n.Sh("nft -f /run/saved")
	nettest.Eventually(t, "their removal", func() bool { return !strings.Contains(n.Rules(), "cleat_policy") })
	s.probe(web.reaches(db, 81))

	// Any other agent leaves them, and every command names them.
	n.agent.Stop()
	n.startAgent(overlayFlags)
	n.Sh("nft -f /run/saved")
	for _, command := range []string{"doctor", "repair", "explain " + web.String() + " " + db.String() + " 81"} {
		s.requireIn(n.Cleat(command+" 2>&1 || echo exit $?"), "filters by old rules", "exit 1")
	}
	s.probe(web.misses(db, 81))
}

func TestPolicyKeepsAnyNumberOfFlowsCut(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(native).enforce()
	web, db := n.launch("web"), n.launch("db")
	flow := web.flowTo(db, 0)
	const sockets, ports = 7, 10000
	db.end.Sh("nft 'add table ip quiet; add chain ip quiet in { type filter hook input priority 0; }; add rule ip quiet in udp dport >= 1000 drop'")
	n.Sh("echo 300 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
	for i := range sockets {
		web.Must(func() error {
			conn, err := net.ListenUDP("udp4", &net.UDPAddr{Port: 6000 + i})
			if err != nil {
				return err
			}
			for port := range uint16(ports) {
				_, _ = conn.WriteToUDPAddrPort([]byte("."), netip.AddrPortFrom(db.end.Addresses[0], 1000+port))
			}
			return conn.Close()
		})
	}
	s.addPolicy("db", `{"podSelector": {"matchLabels": {"app": "db"}}}`)
	nettest.Eventually(t, "the cuts", func() bool { return n.agent.Metric("cleat_policy_cut_connections_total") > 1<<16 })
	s.equal("what the flow carries", flow.carries(shortWait), [2]bool{})
}

// udpFlow is both ends of one, with fixed ports.
type udpFlow struct{ client, server *net.UDPConn }

func (w *workload) flowTo(to *workload, family int) (f udpFlow) {
	w.node.site.Helper()
	back := netip.AddrPortFrom(to.end.Addresses[family], 90)
	to.Must(func() (err error) { f.server, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(back)); return err })
	w.Must(func() (err error) {
		f.client, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(w.end.Addresses[family], 5000)))
		return err
	})
	w.node.site.Cleanup(func() { _, _ = f.client.Close(), f.server.Close() })
	_, err := f.client.WriteToUDPAddrPort([]byte("."), back)
	must(errors.Join(err, f.server.SetReadDeadline(time.Now().Add(longWait))))
	_, err = f.server.Read(make([]byte, 1))
	must(err)
	return f
}

// carries reports whether a datagram gets through each way. The server sends first.
func (f udpFlow) carries(wait time.Duration) (passed [2]bool) {
	for i, ends := range [][2]*net.UDPConn{{f.server, f.client}, {f.client, f.server}} {
		_, _ = ends[0].WriteTo([]byte("."), ends[1].LocalAddr())
		_ = ends[1].SetReadDeadline(time.Now().Add(wait))
		_, err := ends[1].Read(make([]byte, 1))
		passed[i] = err == nil
	}
	return passed
}

func TestPolicyKeepsARevokedUDPFlowCut(t *testing.T) {
	// In both, nothing keeps db from starting a flow to web.
	for name, spec := range map[string]string{
		"ingress": `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}`,
		"egress":  `{"podSelector": {"matchLabels": {"app": "other"}}, "policyTypes": ["Egress"]}`,
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			a, b := s.newPolicedNode(native).enforce(), s.newPolicedNode(flannelBridge).enforce()
			s.addPolicy("only", spec)
			web, near, far := a.launch("web"), a.launch("db1"), b.launch("db2")
			s.meet(a, b)
			b.awaitVerdict(web, far, "90/udp", true)
			flows := []udpFlow{web.flowTo(near, 0), web.flowTo(far, 1)}
			require := func(when string, passes bool) {
				s.Helper()
				for _, f := range flows {
					s.equal("what a flow carries "+when, f.carries(map[bool]time.Duration{true: longWait, false: shortWait}[passes]), [2]bool{passes, passes})
				}
			}
			require("at first", true)

			relabel(web.path(), labels{"app": "other"})
			const cuts = "cleat_policy_cut_connections_total"
			nettest.Eventually(t, "two cuts", func() bool { return a.agent.Metric(cuts)+b.agent.Metric(cuts) == 2 })
			require("once it is forbidden", false)
			s.probe(near.reaches(web, 80), far.reaches(web, 80))
			for _, n := range []*policedNode{a, b} {
				n.agent.Stop()
				n.enforce()
			}
			require("after a restart", false)
			before := a.agent.Metric(repairs)
			a.Sh("nft delete table inet cleat_policy")
			nettest.Eventually(t, "the repair", func() bool { return a.agent.Metric(repairs) > before && strings.Contains(a.Rules(), " . 5000") })
			require("after a flush", false)
			a.agent.Kill()
			a.Sh("nft flush ruleset")
			a.Cleat("repair")
			require("after a repair with no agent", false)
			a.Sh("nft flush ruleset")
			a.enforce()
			require("after a flush and a start", false)

			relabel(web.path(), labels{"app": "web"})
			nettest.Eventually(t, "the release", func() bool { return !strings.Contains(a.Rules()+b.Rules(), " . 5000") })
			require("once it is allowed again", true)
		})
	}
}
