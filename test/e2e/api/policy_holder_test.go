//go:build e2e

package api

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func TestPolicyOnOtherNodesGoesByTheRealHolder(t *testing.T) {
	s := newSite(t)
	a, b := s.newPolicedNode(native).enforce(), s.newPolicedNode(flannelBridge).enforce()
	s.addPolicy("db", `{"podSelector": {"matchLabels": {"app": "db"}}, "policyTypes": ["Ingress", "Egress"],
		"ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}, {"from": [{"podSelector": {}}], "ports": [{"port": 82}, {"port": 82, "protocol": "UDP"}]}],
		"egress": [{"to": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}`)
	// The stranger is the older object.
	stranger := a.declare("stranger", labels{"app": "stranger"})
	web, db, open := a.launch("web"), b.launch("db"), b.launch("open")
	s.meet(a, b)
	a.awaitVerdict(web, db, "80", true)
	b.awaitVerdict(web, db, "80", true)
	s.probe(web.reaches(db, 80), db.reaches(web, 80))

	web.must("DEL")
	a.Sh("rm /var/lib/cni/networks/*/last_reserved_ip.*")
	s.equal("the second holder's addresses", fmt.Sprint(stranger.attach().end.Addresses), fmt.Sprint(web.end.Addresses))
	// Only the first holder's status has them.
	s.probe(stranger.misses(db, 80), db.misses(stranger, 80), stranger.reaches(open, 80), open.reaches(stranger, 80))
	a.awaitVerdict(stranger, db, "80", false)

	stranger.report()
	b.awaitVerdict(stranger.end.Addresses[0], db, "80", false)
	a.awaitVerdict(stranger, db, "82", true)
	s.probe(stranger.misses(db, 80), db.misses(stranger, 80), stranger.reaches(db, 82))
	s.requireIn(b.Cleat(fmt.Sprintf("explain %s %s 80 || true", stranger.end.Addresses[0], db)), fmt.Sprintf("%s or %s", stranger, web))

	// A pod of the second node lists the first one's addresses, and then some outside.
	must(server.Delete(web.path()))
	liar, outside := b.declare("liar", labels{"app": "web"}), s.outside(b)
	marker := b.launch("web2")
	s.Cleanup(func() { _ = server.Delete(liar.path()) })
	for i, addresses := range []policytest.End{stranger.end, outside} {
		liar.end = addresses
		liar.report()
		relabel(marker.path(), labels{"app": []string{"other", "web"}[i]})
		b.awaitVerdict(marker, db, "80", i == 1)
		s.probe(addresses.Probes(db.end, 80, false), db.end.Probes(addresses, 80, false), stranger.reaches(db, 82))
	}

	// Nor is that believed of a pod whose node has gone.
	gone := s.newPolicedNode(native)
	orphan := gone.declare("orphan", labels{"app": "web"})
	s.Cleanup(func() { _ = server.Delete(orphan.path()) })
	must(errors.Join(server.Delete(liar.path()), server.Delete("/api/v1/nodes/"+gone.name)))
	orphan.end = outside
	orphan.report()
	b.awaitVerdict(orphan, db, "80", false)
	s.probe(outside.Probes(db.end, 80, false))
}

func TestPolicyChecksTheSourcesOfPodsFromBeforeATakeover(t *testing.T) {
	for name, test := range map[string]struct {
		plugin string
		cached bool
	}{"bridge": {`"type": "bridge", "bridge": "cni0", "isGateway": true`, true}, "bridge with no cache": {`"type": "bridge", "bridge": "cni0", "isGateway": true`, false}, "ptp": {`"type": "ptp"`, true}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.onlyWebToDB()
			n := s.newPolicedNode("")
			n.Network = fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{%s, "ipam": {"type": "host-local",
				"ranges": [[{"subnet": %q}], [{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`, test.plugin, n.subnets[0], n.subnets[1])
			n.BinDir = nettest.Reference
			web, db, stranger := n.launch("web"), n.launch("db"), n.launch("stranger")
			n.BinDir = nettest.Plugins
			forge := func() {
				stranger.Sh("ip addr add %s dev eth0; ip addr add %s dev eth0 nodad preferred_lft 0", web.end.Addresses[0], web.end.Addresses[1])
			}
			if test.cached {
				for _, w := range []*workload{web, db, stranger} {
					n.WriteFile("/var/lib/cni/results/cbr0-"+w.ID+"-eth0", fmt.Sprintf(`{"kind": "cniCacheV1", "containerId": %q, "result": %s}`, w.ID, w.Result.Raw))
				}
				// What it has taken before the takeover does not become its own.
				forge()
			}
			n.enforce()
			nettest.Eventually(t, "the links' own addresses", func() bool { return n.Sh("ip -6 addr show tentative") == "" })
			s.probe(web.reaches(db, 80), stranger.misses(db, 80), stranger.end.Probes(n.end, 80, true))
			if !test.cached {
				// What was first seen outlasts the agent, and the loss of its file.
				n.Sh("rm /run/cleat/unrecorded-links.memo")
				nettest.Eventually(t, "the cache", func() bool { return strings.Contains(n.Sh("ls /run/cleat"), "unrecorded-links.memo") })
				forge()
				n.agent.Stop()
				n.enforce()
			}

			n.Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
			s.probe(web.reaches(db, 80))
			arrived := db.end.Count(80)
			s.probe(policytest.End{Namespace: stranger.Namespace, Addresses: web.end.Addresses}.Probes(db.end, 80, false))
			s.equal("the datagrams that arrived", arrived(), 0)
			n.awaitDrop(fmt.Sprintf("forged   %s (%s) -> ", stranger, web.end.Addresses[0]))

			n.BinDir = nettest.Reference
			link := strings.Fields(n.Sh(`echo '%s' | jq -r '.interfaces[] | select(.name | startswith("veth")) | .name'`, stranger.Result.Raw))[0]
			stranger.must("DEL")
			nettest.Eventually(t, "its elements to go", func() bool { return !strings.Contains(n.Rules(), link) })
		})
	}
}

func TestPolicyRefusesANeighboursMAC(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(`{"cniVersion": "1.1.0", "name": "cbr0", "plugins": [
		{"type": "flannel", "delegate": {"isDefaultGateway": true}}, {"type": "tuning", "capabilities": {"mac": true}}]}`).enforce()
	web, db, thief := n.launch("web"), n.declare("db", nil), n.declare("thief", nil)
	db.Call.Runtime = `{"mac": "02:00:00:00:77:77"}`
	thief.Call.Runtime = db.Call.Runtime
	s.probe(web.reaches(db.attach(), 80))
	s.refused(thief.try("ADD"), tryAgainLater, "has the MAC address 02:00:00:00:77:77")
	thief.must("DEL")
	s.probe(web.reaches(db, 80), db.reaches(web, 80))
}
