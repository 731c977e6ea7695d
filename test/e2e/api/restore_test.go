//go:build e2e

package api

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// restoreCluster goes back to the snapshot, as Kubernetes documents: with the API server stopped.
func (s *site) restoreCluster() {
	// The later tests need both.
	running.TB = program
	defer func() { running.TB = s.T }()
	server.Kill()
	etcd = lan.RestoreEtcd(etcd)
	server.Start(lan)
}

func TestAPIServerIsRestored(t *testing.T) {
	s := newSite(t)
	n, web, db := s.shop(native)
	lan.BackUpEtcd()

	// The backup lacks a node, a pod, a label and a policy. The node's agent cannot publish it again.
	lost := s.newPolicedNode(native).enforce()
	far, stranger := lost.launch("db2"), n.launch("stranger")
	s.meet(n, lost)
	lost.awaitVerdict(web, far, "80", true)
	lost.agent.Stop()
	// A restored server would pass the old version only long after this test.
	must(nettest.InParallel(300, func(int) error {
		return server.Create("/api/v1/namespaces/"+s.namespace+"/configmaps", object{"metadata": object{"generateName": "filler"}})
	}))
	s.addPolicy("later", `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"ports": [{"port": 81}]}]}`)
	relabel(web.path(), labels{"app": "stranger"})
	n.awaitVerdict(web, db, "80", false)
	n.awaitVerdict(web, db, "81", true)

	s.restoreCluster()
	n.awaitVerdict(web, db, "80", true)
	n.awaitVerdict(web, db, "81", false)
	s.probe(web.reaches(db, 80), web.misses(db, 81), stranger.misses(db, 80), web.misses(stranger, 80), web.reaches(far, 80))

	// What happens afterwards has lower versions than the agent has seen.
	late := s.newPolicedNode(native).enforce()
	nettest.Eventually(t, "the new peer beside the lost one", func() bool { return n.agent.Metric(`cleat_peers{state="routed"}`) == 2 })
	remote, local := late.launch("web2"), n.launch("web3")
	n.awaitVerdict(remote, db, "80", true)
	late.awaitVerdict(remote, db, "80", true)
	s.probe(remote.reaches(db, 80), local.reaches(db, 80), remote.misses(db, 81), web.reaches(far, 80))
	relabel(web.path(), labels{"app": "stranger"})
	n.awaitVerdict(web, db, "80", false)
	s.probe(web.misses(db, 80))
	n.agent.Await()
}
