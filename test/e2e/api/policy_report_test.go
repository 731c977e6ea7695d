//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (n *policedNode) awaitDrop(text string) {
	n.site.Helper()
	nettest.Eventually(n.site, "the drop "+text, func() bool { return strings.Contains(n.Cleat("drops"), text) })
}

func (n *policedNode) denied(reason string) int {
	return int(n.agent.Metric(`cleat_policy_denied_packets_total{reason="` + reason + `"}`))
}

func TestPolicyExplain(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	s.equal("the answer", n.Cleat(fmt.Sprintf("explain %s %s 80", web, db.end.Addresses[0])), fmt.Sprintf(`allowed: %[1]s/web (%[2]s2) -> %[1]s/db (%[2]s3) 80/tcp
  egress   allowed  policy %[1]s/clients, egress rule 1
  ingress  allowed  policy %[1]s/db, ingress rule 1`, s.namespace, n.subnet))
	s.equal("the answer", n.Cleat(fmt.Sprintf("explain %s 198.51.100.1 53/UDP || echo exit $?", db)), fmt.Sprintf(`denied: %[1]s/db (%[2]s3) -> 198.51.100.1 53/udp
  egress   denied   no egress rule of %[1]s/deny allows it
  ingress  allowed  it is not on the pod network, so no policy selects it
exit 1`, s.namespace, n.subnet))

	waiting, finished := n.declare("waiting", nil), n.launch("web2")
	finished.must("DEL")
	must(server.Patch(finished.path()+"/status", object{"status": object{"phase": "Succeeded"}}))
	n.awaitVerdict(finished.end.Addresses[0], db, "80", false)
	for _, bad := range [][4]string{
		{"nobody", db.String(), "80", `no pod "nobody" in namespace "default"`}, {waiting.String(), db.String(), "80", "has no address"},
		{finished.String(), db.String(), "80", "has no address"}, {"10.0.0.1", "fd00::1", "80", "no address family in common"},
		{web.String(), db.String(), "65536", "is not a port"}, {web.String(), db.String(), "80/icmp", "is not a port"},
	} {
		_, err := n.explain(bad[0], bad[1], bad[2])
		s.requireIn(fmt.Sprint(err), bad[3])
	}
}

func TestPolicyDrops(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	s.equal("the drops at first", []string{n.Cleat("drops"), n.Cleat("drops --json")}, []string{"Nothing has been denied since the agent started.", "[]"})
	follower := n.Start(nil, n.BinDir+"/cleat", "drops", "--follow", "--json")
	followed := func() (drops []agentapi.Drop) {
		for line := range strings.Lines(follower.Log()) {
			if drop := (agentapi.Drop{}); json.Unmarshal([]byte(line), &drop) == nil {
				drops = append(drops, drop)
			}
		}
		return drops
	}
	sent := db.end.Stream(web.end.Addresses[1:], time.Millisecond, 53)()
	n.awaitDrop(fmt.Sprintf("egress   %s (%s) -> %s (%s) 53/udp, isolated by %s/deny", db, db.end.Addresses[1], web, web.end.Addresses[1], s.namespace))
	nettest.Eventually(t, "the follower to show it", func() bool { return len(followed()) > 0 })
	s.equal("the count for egress", n.denied("egress"), sent)

	started, stop := time.Now(), web.end.Stream(db.end.Addresses[:1], 0, 91)
	nettest.Eventually(t, "a flood", func() bool { return n.denied("ingress") > 5000 })
	sent = stop()
	most := int(nft.LogsPerSecond * (6 + time.Since(started).Seconds()))
	s.equal("the count for ingress", n.denied("ingress"), sent)
	var all, ingress []agentapi.Drop
	nettest.Eventually(t, "the follower to show each once", func() bool {
		must(json.Unmarshal([]byte(n.Cleat("drops --json")), &all))
		return fmt.Sprint(all) == fmt.Sprint(followed()) && all[len(all)-1].Reason == "ingress"
	})
	for _, drop := range all {
		if drop.Reason == "ingress" {
			ingress = append(ingress, drop)
			s.equal("a drop", fmt.Sprint(drop.From.Pod, " ", drop.To.Pod, " ", drop.Port, " ", drop.Protocol, " ", len(drop.Isolating)), fmt.Sprint(web, " ", db, " 91 udp 3"))
		}
	}
	if len(ingress) > most {
		t.Errorf("%d of %d packets are shown, want at most %d", len(ingress), sent, most)
	}
}

func TestPolicyAudit(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(flannelBridge, "--policy-audit", "--flows")
	open := web.connect(db, 0, 91)
	s.probe(web.reaches(db, 80), web.reaches(db, 81), db.reaches(web, 80), db.end.Probes(n.end, 80, true))
	n.awaitDrop(fmt.Sprintf("81/udp, isolated by %[1]s/db, %[1]s/deny, %[1]s/stream (audit: let through)", s.namespace))
	s.requireIn(n.Cleat(fmt.Sprintf("explain %s %s 81 || true", web, db)), "denied: ", "audit mode")
	s.requireIn(n.Cleat("doctor || true"), "audit mode")
	if ingress, egress := n.denied("ingress"), n.denied("egress"); ingress < 9 || egress < 8 {
		t.Errorf("the metrics count %d for ingress and %d for egress, want at least 9 and 8", ingress, egress)
	}
	if drops := n.Cleat("drops"); strings.Contains(drops, fmt.Sprintf("%s) 80/", db.end.Addresses[0])) {
		t.Errorf("an allowed connection is reported:\n%s", drops)
	}
	nettest.Eventually(t, "the flows", func() bool {
		return strings.Contains(n.Cleat("flows --verdict denied --port 81"), "audit") &&
			strings.Contains(n.Cleat("flows --port 80 --from "+web.String()), "ingress rule 1 of "+s.namespace+"/db")
	})
	s.equal("an allowed flow among the denied", strings.Contains(n.Cleat("flows --verdict denied --port 80 --from "+web.String()), "/db"), false)
	// Each verdict would repeat the name.
	for name, want := range map[string]string{"closed": `"proposed":{`, strings.Repeat("x", 1<<20): "would cost the node too much"} {
		n.WriteFile("/run/query.json", fmt.Sprintf(`{"proposed": [{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
			"metadata": {"namespace": %q, "name": %q}, "spec": {"policyTypes": ["Ingress", "Egress"]}}]}`, s.namespace, name))
		s.requireIn(n.Cleat("query flows </run/query.json | head -c 4000"), want)
	}
	s.equal("what a denied connection carries", open.carries(longWait), [2]bool{true, true})

	n.agent.Stop()
	n.enforce()
	s.probe(web.reaches(db, 80), web.misses(db, 81))
	nettest.Eventually(t, "the cut", func() bool { return n.agent.Metric("cleat_policy_cut_connections_total") > 0 })
	s.equal("what it carries once the audit is over", open.carries(shortWait), [2]bool{})
}

func TestPolicySaysWhenItGoesStale(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	const lastContact = "cleat_api_last_contact_timestamp_seconds"
	explain, doctor := fmt.Sprintf("explain %s %s 80", web, db), "doctor || true"
	s.equal("a warning at first", strings.Contains(n.Cleat(explain), "out of date"), false)
	s.requireIn(n.Cleat(doctor), "ok       agent          the last contact with the API server was at")

	restore := n.cutOff(closedPort)
	// The agent learns of it from the next packet that it sends.
	s.refused(n.declare("late", nil).try("ADD"), tryAgainLater)
	lost := time.Now()
	nettest.Eventually(t, "explain to warn", func() bool {
		return strings.Contains(n.Cleat(explain), "may be out of date: the last contact with the API server was at")
	})
	s.requireIn(n.Cleat(doctor), "problem  agent          the agent's nodes and policies are going stale: the last contact")
	if last := n.agent.Metric(lastContact); last <= 0 || last > float64(lost.Unix()) {
		t.Errorf("%s is %f, and the contact was lost by %d", lastContact, last, lost.Unix())
	}
	ready, why := n.agent.Ready()
	s.equal("readiness", ready, true)
	s.requireIn(why, "the last contact")
	nettest.Eventually(t, "the log to tell", func() bool {
		return strings.Contains(n.agent.Log(), "since the last contact with the API server was at")
	})

	restore()
	nettest.Eventually(t, "the contact", func() bool {
		return n.agent.Metric(lastContact) >= float64(lost.Unix()) && !strings.Contains(n.Cleat(explain), "out of date") &&
			strings.Contains(n.agent.Log(), "following the API server again")
	})
}
