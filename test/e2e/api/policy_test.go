//go:build e2e

package api

import (
	"testing"
)

func eachPolicedNetwork(t *testing.T, test func(*site, *policedNode)) {
	for name, network := range policedNetworks {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			test(s, s.newPolicedNode(network))
		})
	}
}

func TestPolicyOnEachNetwork(t *testing.T) {
	eachPolicedNetwork(t, func(s *site, n *policedNode) {
		s.onlyWebToDB()
		n.enforce()
		web, db, stranger := n.launch("web"), n.launch("db"), n.launch("stranger")
		s.probe(web.reaches(db, 80), web.misses(db, 81), stranger.misses(db, 80), db.misses(web, 80),
			n.end.Probes(db.end, 81, true), db.end.Probes(n.end, 80, false), web.end.Probes(n.end, 80, true))
	})
}
