//go:build e2e

package api

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// conntrackEntries lists the node's connections that have one of the addresses at either end.
func (n *policedNode) conntrackEntries(addresses []netip.Addr) string {
	n.site.Helper()
	return n.Sh(`for family in ipv4 ipv6; do conntrack -L -f $family 2>/dev/null; done | grep -wF -e %s -e %s || true`, addresses[0], addresses[1])
}

func TestPolicyHoldsFromTheFirstPacket(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		flag, hold := n.slowWatches("")
		s.addPolicy("revoked", `{"ingress": [{}]}`)
		// Nothing but the ADD can then end a connection.
		n.enforce(flag, "--policy-keep-connections")
		stranger, web, outside := n.launch("stranger"), n.launch("web"), s.outside(n)
		s.meet(n)

		release := hold()
		// The watch will tell of an earlier policy of the same name, which allowed all.
		s.addPolicy("deny", `{"ingress": [{}]}`)
		must(server.Delete(policiesOf(s.namespace)))
		s.onlyWebToDB()
		db := n.declare("db", labels{"app": "db"})
		next := []netip.Addr{web.end.Addresses[0].Next(), web.end.Addresses[1].Next()}
		arrived := db.end.Count(90)
		for _, sender := range []policytest.End{outside, stranger.end} {
			defer sender.Stream(next, time.Millisecond, 90)()
		}
		s.equal("the new pod's addresses", fmt.Sprint(db.attach().end.Addresses), fmt.Sprint(next))
		verdicts := func() {
			s.Helper()
			s.probe(web.reaches(db, 80), web.misses(db, 81), stranger.misses(db, 80), db.misses(stranger, 80), db.end.Probes(outside, 80, false))
			s.equal("the denied datagrams that arrived", arrived(), 0)
		}
		verdicts()
		s.equal("the connections from before its start", strings.Count(n.conntrackEntries(next), "dport=90 "), 0)

		s.addPolicy("last", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"ports": [{"port": 82}]}]}`)
		n.awaitVerdict(stranger, db, "82", false)
		release()
		n.awaitVerdict(stranger, db, "82", true)
		verdicts()
	})
}

func TestPolicyHoldsForAPodThatIsHeardOfFirst(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(flannelBridge)
	flag, hold := n.slowWatches("networkpolicies")
	n.enforce(flag)
	stranger, web := n.launch("stranger"), n.launch("web")

	hold()
	s.onlyWebToDB()
	db := n.declare("db", labels{"app": "db"})
	n.awaitPod(db)
	db.attach()
	s.probe(web.reaches(db, 80), web.misses(db, 81), stranger.misses(db, 80), db.misses(stranger, 80))
}

func TestPolicyGoesByTheNamespaceAsItIsAtAPodsStart(t *testing.T) {
	n := newSite(t).newPolicedNode(flannelBridge)
	flag, hold := n.slowWatches("namespaces")
	n.requireNewLabelsAtStart(flag, func() { hold() })
}

func TestPolicyGoesByTheReadsThatSucceedAtAKnownPodsStart(t *testing.T) {
	n := newSite(t).newPolicedNode(flannelBridge)
	flag, overloaded := n.failingPolicyReads("namespaces")
	n.requireNewLabelsAtStart(flag, func() { overloaded.Store(true) })
}

// requireNewLabelsAtStart requires that a pod gets no rights from a label that its namespace lost after the disturbance began.
func (n *policedNode) requireNewLabelsAtStart(flag string, disturb func()) {
	s := n.site
	namespace := "/api/v1/namespaces/" + s.namespace
	relabel(namespace, labels{"app": "trusted"})
	s.addPolicy("trusted", `{"ingress": [{"from": [{"namespaceSelector": {"matchLabels": {"app": "trusted"}}}]}]}`)
	n.enforce(flag)
	web, db := n.launch("web"), n.launch("db")
	s.probe(web.reaches(db, 80))

	disturb()
	relabel(namespace, labels{"app": "other"})
	late := n.declare("late", nil)
	n.awaitPod(late)
	s.probe(late.attach().misses(db, 80))
}

// awaitPod waits until the agent has heard of a pod that has yet to start.
func (n *policedNode) awaitPod(w *workload) {
	n.site.Helper()
	nettest.Eventually(n.site, "the agent to hear of "+w.String(), func() bool {
		_, err := n.explain(w, "198.51.100.1", "80")
		return strings.Contains(fmt.Sprint(err), "has no address")
	})
}

func TestPolicyLetsAKnownPodStartWithNoAPIServer(t *testing.T) {
	for name, outage := range map[string]string{"server stopped": closedPort, "server hangs": silence} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			n, web, _ := s.shop(flannelBridge)
			db := n.declare("db2", labels{"app": "db"})
			n.awaitPod(db)
			defer n.cutOff(outage)()
			db.attach()
			s.probe(web.reaches(db, 80), web.misses(db, 81))
		})
	}
}

func TestPolicyLetsNoPodStartUnconfirmed(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		n.enforce()
		w, gone := n.declare("web", nil), n.declare("gone", nil)
		// The native type then has no other need of the agent.
		w.Call.Runtime = `{"io.kubernetes.cri.pod-annotations": {"kubernetes.io/config.source": "api"}}`
		gone.Call.Runtime, gone.name = w.Call.Runtime, "never"
		s.refused(gone.try("ADD"), anyCode, "never")
		n.agent.Stop()
		s.refused(w.try("ADD"), tryAgainLater, "cleatd")
		s.refused(w.try("STATUS"), notAvailable, "cleatd")
		w.requireLinks()
		n.requireClean()
		n.enforce()
		w.must("STATUS")
		n.agent.Stop()
		w.must("STATUS")
		s.refused(w.try("ADD"), tryAgainLater, "cleatd")
		n.enforce()
		w.must("ADD")
	})
}

// The first ADD's reading of the pod must not make the second take it for one that the watches have brought.
func TestPolicyLetsNoPodStartOnHalfItsReads(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(flannelBridge)
	flag, overloaded := n.failingPolicyReads("pods")
	n.enforce(flag)
	overloaded.Store(true)
	w := n.declare("web", nil)
	for range 2 {
		s.refused(w.try("ADD"), tryAgainLater, "look up pod")
	}
	overloaded.Store(false)
	w.must("ADD")
}

func TestPolicyLetsAStaticPodStartWithNoAPIServer(t *testing.T) {
	s := newSite(t)
	n, web, _ := s.shop(flannelBridge)
	static := func(name string) *workload {
		w := &workload{pod: n.newSandbox(name)}
		w.uid = strings.Repeat("5a", 16)
		w.end.Namespace = w.Namespace
		return w.attach()
	}
	restore, guarded := n.cutOff(closedPort), s.namespace
	db := static("db-" + n.name)
	s.namespace = "default"
	free := static("free-" + n.name)
	s.namespace = guarded
	s.probe(web.misses(db, 80), db.end.Probes(n.end, 80, false), web.reaches(free, 80))

	restore()
	must(server.Create("/api/v1/namespaces/"+s.namespace+"/pods", object{
		"metadata": object{"name": db.name, "labels": labels{"app": "db"}, "annotations": annotations{"kubernetes.io/config.mirror": db.uid}},
		"spec":     object{"nodeName": n.name, "containers": []object{{"name": "main", "image": "cleat.invalid/none"}}},
	}))
	n.awaitVerdict(web, db.end.Addresses[0], "80", true)
	s.probe(web.reaches(db, 80), web.misses(db, 81))
}

// exchange reports whether a datagram from a fixed port is answered, so that a second one is of the same connection.
func (w *workload) exchange(to *workload, timeout time.Duration) (answered bool) {
	w.node.site.Helper()
	w.Must(func() error {
		conn, err := net.DialUDP("udp", &net.UDPAddr{Port: 5000}, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.end.Addresses[0], 80)))
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _ = conn.Write([]byte("?"))
		_ = conn.SetDeadline(time.Now().Add(timeout))
		_, err = conn.Read(make([]byte, 100))
		answered = err == nil
		return nil
	})
	return answered
}

const longWait, shortWait = 15 * time.Second, 100 * time.Millisecond

// Connections are kept, so that nothing but the change of hands can end one.
func TestPolicyGivesAReusedAddressNothing(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		n.enforce("--policy-keep-connections")
		db := n.launch("db")
		for i, end := range []func(*workload){
			func(w *workload) { w.must("DEL") },
			func(w *workload) { n.agent.Stop(); w.must("DEL"); n.enforce("--policy-keep-connections") },
		} {
			web, stranger := n.launch(fmt.Sprint("web", i)), n.declare(fmt.Sprint("stranger", i), labels{"app": "stranger"})
			s.equal("an answer to the first holder", web.exchange(db, longWait), true)
			// Its object stays, with the address in its status.
			end(web)
			n.Sh("rm /var/lib/cni/networks/*/last_reserved_ip.*")
			s.equal("the second holder's addresses", fmt.Sprint(stranger.attach().end.Addresses), fmt.Sprint(web.end.Addresses))
			s.equal("its connections", n.conntrackEntries(stranger.end.Addresses), "")
			s.equal("an answer to it", stranger.exchange(db, shortWait), false)
			s.probe(stranger.misses(db, 80), stranger.end.Probes(n.end, 80, true))
		}
	})
}

func TestPolicyStaysWithASuccessorOfTheSameName(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		s.addPolicy("stream", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"ports": [{"port": 90, "protocol": "UDP"}]}]}`)
		n.enforce()
		web, stranger, first := n.launch("web"), n.launch("stranger"), n.launch("db")
		must(server.Delete(first.path()))
		second := n.launch("db")
		verdicts := func(db *workload) {
			s.Helper()
			s.probe(web.reaches(db, 80), stranger.misses(db, 80), db.end.Probes(n.end, 80, false))
		}
		verdicts(first)
		verdicts(second)
		steady := s.streamAt(web, second)
		first.must("DEL")
		nettest.Eventually(s, "the first sandbox's rules to go", func() bool {
			return !strings.Contains(n.Rules(), first.end.Addresses[0].String()) && n.conntrackEntries(first.end.Addresses) == ""
		})
		steady()
		verdicts(second)
	})
}

// streamAt sends new connections to the ports 90 and 91. Its result ends that, and requires that all arrived at the first and none at the second.
func (s *site) streamAt(from, to *workload) (end func()) {
	s.Helper()
	allowed, denied := to.end.Count(90), to.end.Count(91)
	stop := from.end.Stream(to.end.Addresses, time.Millisecond, 90, 91)
	s.Cleanup(func() { stop() })
	return func() {
		s.Helper()
		sent := stop()
		nettest.Eventually(s, fmt.Sprint("all of ", sent, " allowed datagrams"), func() bool { return allowed() == sent })
		s.equal("the denied datagrams that arrived", denied(), 0)
	}
}
