//go:build e2e

package api

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/frontend/doctor"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// requireSoleProblem requires that the doctor finds one problem, with these words in it or its fix.
func (n *node) requireSoleProblem(words string) {
	n.site.Helper()
	var findings []doctor.Finding
	report := n.Cleat("doctor --json --bin-dir " + n.BinDir + " || true")
	must(json.Unmarshal([]byte(report), &findings))
	findings = slices.DeleteFunc(findings, func(f doctor.Finding) bool { return f.Level != doctor.Problem })
	if len(findings) != 1 || !strings.Contains(findings[0].Message+"; "+findings[0].Fix, words) || strings.Contains(report, "start the agent") {
		n.site.Errorf("want one problem about %q, got:\n%s", words, report)
	}
}

func TestDoctorNamesEachCauseOnce(t *testing.T) {
	s := newSite(t)
	n, peer := s.newPolicedNode(native), s.newPolicedNode(native).enforce()
	n.WriteFile("/etc/cni/net.d/05-old.conflist", "{")
	start := func() {
		n.agent = n.StartAgent(slices.Concat(overlayFlags, []string{"--write-conflist", "--network-policy", "--multi-network", "--kubeconfig-file=" + kubeconfig})...)
		agent := n.agent
		t.Cleanup(func() {
			if t.Failed() {
				t.Log(agent.Log())
			}
		})
	}
	start()
	n.awaitUnready("stops at its first file")
	n.requireSoleProblem("stops at its first file: /etc/cni/net.d/05-old.conflist")
	n.Sh("rm /etc/cni/net.d/05-old.conflist")
	n.agent.Stop()
	start()
	n.agent.Await()
	s.meet(n, peer)

	n.agent.Stop()
	restore := n.cutOff(closedPort)
	start()
	n.awaitUnready("connection refused")
	n.awaitUnready("policy-pods: waiting")
	n.requireSoleProblem("restore the node's connection to the API server")
	restore()
	nettest.Eventually(t, "all watches", func() bool { ready, why := n.agent.Ready(); return ready && !strings.Contains(why, "contact") })

	must(server.Delete("/api/v1/nodes/" + n.name))
	n.awaitUnready("files: waiting for a subnet")
	nettest.Eventually(t, "the peer to drop the node", func() bool { return peer.agent.Metric(`cleat_peers{state="routed"}`) == 0 })
	n.requireSoleProblem("the cluster has no node")
}
