//go:build e2e

package api

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	onePool  = pools + "/10.5.0.0-24"
	claimKey = "cleat.pool-addresses"
	often    = "--whereabouts-reclaim=1s"
)

var onePoolNetwork = pooled(`"range": "10.5.0.0/24"`)

func loseAll() { must(errors.Join(server.Delete(pools), server.Delete(reservations))) }

// gets requires that a new pod of the node has the address with this last number.
func (n *node) gets(last int) *pod {
	n.site.Helper()
	return n.newPod(nil).must("ADD").requireLinks(fmt.Sprintf("eth0 10.5.0.%d/24", last))
}

func (n *node) claim() string {
	var found struct{ Metadata metadata }
	must(server.Get(n.path(), &found))
	return found.Metadata.Annotations[claimKey]
}

// awaitPoolRounds waits for several more, of an agent that logs its rounds.
func (n *node) awaitPoolRounds() {
	n.site.Helper()
	before := strings.Count(n.agent.Log(), "job=pools")
	nettest.Eventually(n.site, "rounds of the job pools", func() bool { return strings.Count(n.agent.Log(), "job=pools") > before+2 })
}

// awaitHolders waits until the pools list IDs with these beginnings, in order.
func (s *site) awaitHolders(ids ...string) {
	s.Helper()
	nettest.Eventually(s, fmt.Sprint("the pools to list ", ids), func() bool { return slices.EqualFunc(allocated(), ids, strings.HasPrefix) })
}

// The other node has never used the pool, and its watch tells it nothing of the first one's pods.
func TestALostPoolGivesNoAddressTwice(t *testing.T) {
	for name, damage := range map[string]func(earlier object){
		"deleted": func(object) { loseAll() },
		"restored from a copy": func(earlier object) {
			loseAll()
			delete(earlier["metadata"].(object), "resourceVersion")
			must(server.Create(pools, earlier))
		},
		"rolled back in place": func(earlier object) {
			must(server.Delete(reservations))
			must(server.Patch(onePool, object{
				"metadata": object{"annotations": earlier["metadata"].(object)["annotations"]}, "spec": object{"allocations": object{"2": nil}},
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newPoolSite(t)
			holder, other := s.newNode(onePoolNetwork).start(), s.newNode(pooled(`"range": "10.6.0.0/24"`))
			flag, hold := other.slowWatches("nodes")
			other.start(flag).newPod(nil).must("ADD").must("DEL")
			other.Network = onePoolNetwork
			hold()
			first := holder.gets(1)
			var earlier object
			must(server.Get(onePool, &earlier))
			second := holder.gets(2)
			holder.agent.Kill()
			damage(earlier)

			third := other.gets(3)
			holder.start()
			s.awaitAllocated(first.ID, second.ID, third.ID)
			second.must("DEL")
			other.gets(2)
		})
	}
}

func TestADeadNodeKeepsOnlyItsOwnAddresses(t *testing.T) {
	s := newPoolSite(t)
	dead := s.newNode(onePoolNetwork).start()
	dead.gets(1)
	dead.agent.Kill()
	must(server.Delete(pools))
	n := s.newNode(onePoolNetwork).start(often)
	p := n.gets(2)
	s.awaitHolders("node/"+dead.name+"@", p.ID)
	must(server.Delete(dead.path()))
	dead.deletePods()
	s.awaitAllocated(p.ID)
	n.gets(1)
}

func TestALostReservationGivesNoAddressTwice(t *testing.T) {
	s := newPoolSite(t)
	holder, other := s.newNode(onePoolNetwork).start(often), s.newNode(pooled(`"range": "10.5.0.0/16"`))
	first := holder.gets(1)
	holder.agent.Signal(syscall.SIGSTOP)
	defer holder.agent.Signal(syscall.SIGCONT)
	must(server.Delete(reservations))
	second := other.start().newPod(nil).must("ADD").requireLinks("eth0 10.5.0.2/16")
	holder.agent.Signal(syscall.SIGCONT)
	s.awaitAllocated(first.ID, second.ID)
}

// A restored cluster has a pool that looks untouched, and a Node to match. Only the agents that ran meanwhile know better.
func TestARestoredClusterGivesNoAddressTwice(t *testing.T) {
	s := newPoolSite(t)
	holder, other := s.newNode(onePoolNetwork).start(), s.newNode(pooled(`"range": "10.6.0.0/24"`)).start(often)
	const key = "/registry/whereabouts.cni.cncf.io/ippools/kube-system/10.5.0.0-24"
	ended := holder.gets(1)
	lan.Etcdctl("get --print-value-only " + key + " >/run/pool.json")
	claim := holder.claim()
	must(server.Delete(ended.must("DEL").path()))
	first, second := holder.gets(1), holder.gets(2)
	// This has it read every claim.
	other.newPod(nil).must("ADD").must("DEL")

	holder.agent.Kill()
	must(server.Patch("/api/v1/nodes/"+holder.name, object{"metadata": object{"annotations": annotations{claimKey: claim}}}))
	must(server.Delete(reservations))
	lan.Etcdctl("put " + key + " </run/pool.json")
	s.awaitHolders("node/"+holder.name+"@", ended.ID)
	other.agent.Stop()
	// An agent that knows only the older claim leaves the placeholder alone.
	fresh := s.newNode(onePoolNetwork).start(often, "-v=1")
	fresh.awaitPoolRounds()
	third := fresh.gets(3)
	holder.start()
	s.awaitAllocated(first.ID, second.ID, third.ID)
	if claim := holder.claim(); !strings.Contains(claim, `"10.5.0.2"`) {
		t.Errorf("the node's claim is %s, want it written again", claim)
	}
}

// The pool is lost, made anew and allocated from after the first node's allocation, and before its claim.
func TestALossInTheMiddleOfAnAllocation(t *testing.T) {
	s := newPoolSite(t)
	slow, quick := s.newNode(onePoolNetwork), s.newNode(onePoolNetwork).start()
	reserved, overtaken, ended := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	release, hold := sync.OnceFunc(func() { close(overtaken) }), sync.OnceFunc(func() { close(reserved); <-overtaken })
	defer release()
	late := slow.start(slow.intercept(func(answer *http.Response) error {
		if answer.Request.Method == http.MethodPost && answer.Request.URL.Path == reservations {
			hold()
		}
		return nil
	})).newPod(nil)
	go func() { ended <- late.try("ADD") }()
	<-reserved
	loseAll()
	p := quick.gets(1)
	release()
	s.refused(<-ended, tryAgainLater, "10.5.0.1", p.name)
	late.must("ADD").requireLinks("eth0 10.5.0.2/24")
	s.awaitAllocated(p.ID, late.ID)
}

func TestADELAfterALossLeavesNothing(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(onePoolNetwork).start()
	p := n.gets(1)
	must(server.Delete(pools))
	p.must("DEL")
	s.awaitAllocated()
	s.newNode(onePoolNetwork).start().gets(1)
}

// Every ADD would otherwise cost more in a larger cluster.
func TestAnUndamagedPoolNeedsNoListOfNodes(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(onePoolNetwork)
	var lists atomic.Int32
	n.start(n.intercept(func(answer *http.Response) error {
		if answer.Request.URL.Path == "/api/v1/nodes" && strings.Contains(answer.Request.Header.Get("Accept"), "PartialObjectMetadataList") {
			lists.Add(1)
		}
		return nil
	}))
	other := s.newNode(onePoolNetwork).start()
	other.gets(1).must("DEL")
	for range 3 {
		p := n.gets(1)
		other.gets(2).must("DEL")
		p.must("DEL")
	}
	s.equal("the lists of nodes", lists.Load(), int32(0))
}

// Each deletion of a node wakes every agent, and a large pool has as many readers as addresses.
func TestALargePoolIsReadSeldom(t *testing.T) {
	s := newPoolSite(t)
	allocations := object{}
	for offset := range 2000 {
		allocations[fmt.Sprint(1000+offset)] = object{"id": "plain", "podref": ""}
	}
	must(server.Create(pools, object{"apiVersion": poolGroup, "kind": "IPPool", "metadata": object{"name": "10.5.0.0-16"},
		"spec": object{"range": "10.5.0.0/16", "allocations": allocations}}))
	// The first three by name reclaim for the whole cluster.
	addNode := func(name string) { must(server.Create("/api/v1/nodes", object{"metadata": object{"name": name}})) }
	for i := range 3 {
		addNode(fmt.Sprint("first", i))
		t.Cleanup(func() { _ = server.Delete(fmt.Sprint("/api/v1/nodes/first", i)) })
	}
	n := s.newNode(pooled(`"range": "10.5.0.0/16"`))
	var reads atomic.Int32
	n.start("-v=1", n.intercept(func(answer *http.Response) error {
		if answer.Request.Method == http.MethodGet && answer.Request.URL.Path == pools+"/10.5.0.0-16" {
			reads.Add(1)
		}
		return nil
	})).newPod(nil).must("ADD")
	deleteNodes := func() {
		for range 3 {
			rounds := strings.Count(n.agent.Log(), "job=pools")
			addNode("passing")
			must(server.Delete("/api/v1/nodes/passing"))
			nettest.Eventually(t, "a round of the job pools", func() bool { return strings.Count(n.agent.Log(), "job=pools") > rounds })
		}
	}
	deleteNodes()
	reads.Store(0)
	deleteNodes()
	s.equal("the reads of the pool", reads.Load(), int32(0))
}

func TestTheKindsComeAndGo(t *testing.T) {
	s := newPoolSite(t)
	crds := " -f " + absolute("../../../deploy/crds.yaml")
	apply := func() {
		kubectl("apply" + crds)
		kubectl("wait --for condition=established" + crds)
	}
	// One pod has its address from Whereabouts, so only the agent can remember it.
	holder := s.newNode(onePoolNetwork)
	oldPod := holder.newPod(nil)
	theirs := object{"id": oldPod.ID, "podref": s.namespace + "/" + oldPod.name, "ifname": "eth0"}
	must(server.Create(pools, object{"apiVersion": poolGroup, "kind": "IPPool", "metadata": object{"name": "10.5.0.0-24"},
		"spec": object{"range": "10.5.0.0/24", "allocations": object{"1": theirs}}}))
	own := holder.start().gets(2)
	nettest.Eventually(t, "the claim to both", func() bool { return strings.Contains(holder.claim(), `"10.5.0.1"`) })
	holder.agent.Stop()
	kubectl("delete" + crds)
	t.Cleanup(apply)

	idle := s.newNode(onePoolNetwork).start(often, "-v=1")
	holder.start()
	holder.awaitDoctor("deploy/crds.yaml")
	holder.agent.Await()
	p := idle.newPod(nil)
	s.refused(p.try("ADD"), tryAgainLater, "deploy/crds.yaml")
	idle.awaitPoolRounds()
	if log := idle.agent.Log(); strings.Contains(log, "level=ERROR") || strings.Contains(log, "level=WARN") || idle.claim() != "" {
		t.Errorf("an agent with no use for the kinds has the claim %q, and logs:\n%s", idle.claim(), log)
	}

	apply()
	nettest.Eventually(t, "the kinds to be served", func() bool { return p.try("ADD") == nil })
	p.requireLinks("eth0 10.5.0.3/24")
	s.awaitAllocated(oldPod.ID, own.ID, p.ID)
	s.equal("Whereabouts' allocation", specs(pools)["10.5.0.0-24"]["allocations"].(object)["1"], theirs)
	oldPod.must("DEL")
	s.awaitAllocated(own.ID, p.ID)
}

func TestAnAgentThatMayNotAnnotateItsNode(t *testing.T) {
	s := newPoolSite(t)
	n, account := s.newNode(onePoolNetwork), unique("older")
	kubectl("create serviceaccount -n default " + account)
	kubectl("create clusterrole " + account + " --verb get,list,watch,create,patch,delete --resource pods,nodes,ippools,overlappingrangeipreservations")
	kubectl("create clusterrolebinding " + account + " --clusterrole " + account + " --serviceaccount default:" + account)
	n.useToken(kubectl("create token -n default " + account))
	p := n.start().gets(1)
	n.awaitDoctor("apply this release's manifest")
	p.must("DEL")
	s.awaitAllocated()
}

// Admission policies and webhooks refuse with codes of their own choice.
func TestAnAdmissionPolicyThatRefusesTheAnnotation(t *testing.T) {
	s := newPoolSite(t)
	n := s.newNode(onePoolNetwork)
	for resource, spec := range map[string]object{
		"validatingadmissionpolicies": {
			"matchConstraints": object{"resourceRules": []object{{
				"apiGroups": []string{""}, "apiVersions": []string{"v1"}, "operations": []string{"UPDATE"}, "resources": []string{"nodes/status"}, "resourceNames": []string{n.name},
			}}},
			"validations": []object{{"expression": "false", "message": "nodes are frozen"}},
		},
		"validatingadmissionpolicybindings": {"policyName": n.name, "validationActions": []string{"Deny"}},
	} {
		collection := "/apis/admissionregistration.k8s.io/v1/" + resource
		must(server.Create(collection, object{"metadata": object{"name": n.name}, "spec": spec}))
		t.Cleanup(func() { _ = server.Delete(collection + "/" + n.name) })
	}
	nettest.Eventually(t, "the policy to be in force", func() bool { return server.Patch("/api/v1/nodes/"+n.name+"/status", object{}) != nil })
	p := n.start().gets(1)
	n.awaitDoctor("nodes are frozen")
	p.must("DEL")
	s.awaitAllocated()
}
