//go:build e2e

package api

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func (n *node) path() string { return "/api/v1/nodes/" + n.name }

// deletePods does what Kubernetes does about a minute after a Node is deleted.
func (n *node) deletePods() {
	n.site.Helper()
	for _, namespace := range []string{n.site.namespace, "kube-system"} {
		must(server.Delete("/api/v1/namespaces/" + namespace + "/pods?fieldSelector=spec.nodeName%3D" + n.name))
	}
}

func (n *node) awaitClaimTo(address string) {
	n.site.Helper()
	nettest.Eventually(n.site, n.name+" to list "+address, func() bool { return strings.Contains(n.claim(), `"`+address+`"`) })
}

func TestANodeThatRegistersAgainKeepsItsAddresses(t *testing.T) {
	s := newPoolSite(t)
	other, holder := s.newNode(onePoolNetwork).start(often, "-v=1"), s.newNode(onePoolNetwork).start()
	first := holder.gets(1)
	holder.agent.Signal(syscall.SIGSTOP)
	defer holder.agent.Signal(syscall.SIGCONT)
	must(server.Delete(holder.path()))
	other.awaitPoolRounds()
	s.equal("the holders", allocated(), []string{first.ID})

	// The new Node has no list, and the pod's object and the pool go too.
	must(server.Create("/api/v1/nodes", object{"metadata": object{"name": holder.name}}))
	must(server.Delete(first.path()))
	loseAll()
	second := other.gets(2)
	holder.agent.Signal(syscall.SIGCONT)
	holder.awaitClaimTo("10.5.0.1")
	s.awaitAllocated(first.ID, second.ID)
}

func TestDeletedCachesOfThePoolsComeBack(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(onePoolNetwork).start(often)
	n.gets(1)
	n.Sh("rm /run/cleat/pool*.memo")
	nettest.Eventually(t, "both memos", func() bool {
		_, err := n.Try("cd /run/cleat; grep -q 10.5.0.1 pools.memo && grep -q 10.5.0.1 pool-claims.memo")
		return err == nil
	})
}

// The holder's agent is down, and neither its Node nor the pool has the address.
func TestAnAgentCachesTheListsOverARestart(t *testing.T) {
	s := newPoolSite(t)
	holder, other := s.newNode(onePoolNetwork).start(), s.newNode(pooled(`"range": "10.6.0.0/24"`)).start()
	holder.gets(1)
	other.newPod(nil).must("ADD").must("DEL")
	holder.agent.Kill()
	other.agent.Stop()
	must(server.Patch(holder.path(), object{"metadata": object{"annotations": nil}}))
	loseAll()
	other.Network = onePoolNetwork
	other.start().gets(2)
}

func TestWithNoAgentAFullPoolTakesBackADeletedNodesAddress(t *testing.T) {
	s := newPoolSite(t)
	network := pooled(`"range": "10.5.0.1-10.5.0.1/24", "kubernetes": {"kubeconfig": "` + kubeconfig + `"}`)
	gone, n := s.newNode(network), s.newNode(network)
	gone.gets(1)
	must(server.Delete(gone.path()))
	gone.deletePods()
	p := n.newPod(nil)
	s.refused(p.try("ADD"), tryAgainLater, "no address is free")
	// This stands for five minutes of the kubelet's retries.
	n.Sh(`cd /run/cleat; jq '.[].First = "2020-01-01T00:00:00Z"' pool-absences.memo >older; mv older pool-absences.memo`)
	p.must("ADD").requireLinks("eth0 10.5.0.1/24")
}

// The holder's watch brings nothing, as while it backs off after an outage.
func TestAnAddressFromAfterTheBackupIsNotTakenBack(t *testing.T) {
	s := newPoolSite(t)
	holder, other := s.newNode(onePoolNetwork), s.newNode(onePoolNetwork).start()
	flag, hold := holder.slowWatches("nodes")
	first, ended := holder.start(often, flag).gets(1), other.gets(2)
	lan.BackUpEtcd()
	second := holder.gets(3)
	ended.must("DEL")
	other.agent.Stop()
	other.Sh("rm /run/cleat/*.memo")
	hold()
	s.restoreCluster()
	s.awaitAllocated(first.ID, ended.ID, second.ID)
	listed := holder.claim()

	holder.agent.Signal(syscall.SIGSTOP)
	defer holder.agent.Signal(syscall.SIGCONT)
	must(server.Delete(ended.path()))
	other.start(often, "-v=1").awaitPoolRounds()
	s.equal("the holders", allocated(), []string{first.ID, second.ID})
	other.gets(2)
	other.gets(4)
	if !strings.Contains(listed, `"10.5.0.3"`) {
		t.Errorf("the Node's list was %s when the pool had the address again, want it written first", listed)
	}
}

// Neither pod has a record: Whereabouts served one, and the other's is lost.
func TestASandboxThatOutlivesItsPodKeepsItsAddress(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(onePoolNetwork).start()
	lost, oldPod := n.gets(1), n.newPod(nil)
	oldPod.Sh("ip addr add 10.5.0.2/24 dev lo")
	must(server.Patch(onePool, object{"spec": object{"allocations": object{"2": object{"id": oldPod.ID, "podref": s.namespace + "/" + oldPod.name, "ifname": "eth0"}}}}))
	n.agent.Kill()
	n.Sh("rm -rf /var/lib/cni /run/cleat")
	n.start(often, "-v=1").awaitClaimTo("10.5.0.2")
	must(errors.Join(server.Delete(lost.path()), server.Delete(oldPod.path())))
	n.awaitPoolRounds()
	third := n.gets(3)

	lost.Destroy()
	oldPod.Destroy()
	s.awaitAllocated(third.ID)
}
