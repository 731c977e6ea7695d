//go:build e2e

package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

const (
	policyGroup     = "policy.networking.k8s.io"
	clusterPolicies = "/apis/" + policyGroup + "/v1beta1/clusternetworkpolicies"
	definitions     = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
)

// installPolicyKinds applies the project's definitions, until the test ends.
func (s *site) installPolicyKinds() {
	s.Helper()
	file := " -f " + absolute("../../../deploy/crds-policy.yaml")
	kubectl("create" + file)
	s.Cleanup(func() { kubectl("delete --ignore-not-found" + file) })
	nettest.Eventually(s, "the kind ClusterNetworkPolicy", func() bool { return server.Get(clusterPolicies, nil) == nil })
}

// definePolicyKind defines a cluster-wide kind in one version, with no schema, and returns its collection.
func (s *site) definePolicyKind(kind policy.Kind, version string) string {
	s.Helper()
	plural := strings.ToLower(strings.TrimSuffix(string(kind), "y")) + "ies"
	name, collection := plural+"."+policyGroup, "/apis/"+policyGroup+"/"+version+"/"+plural
	must(server.Create(definitions, object{
		"metadata": object{"name": name, "annotations": object{"api-approved.kubernetes.io": "unapproved, for a test"}},
		"spec": object{"group": policyGroup, "scope": "Cluster", "names": object{"plural": plural, "kind": kind}, "versions": []object{{
			"name": version, "served": true, "storage": true, "subresources": object{"status": object{}},
			"schema": object{"openAPIV3Schema": object{"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
		}}},
	}))
	s.Cleanup(func() {
		_ = server.Delete(definitions + "/" + name) // The test may have deleted it.
		nettest.Eventually(s, "the end of "+name, func() bool { return server.Get(definitions+"/"+name, nil) != nil })
	})
	nettest.Eventually(s, "the kind "+plural, func() bool { return server.Get(collection, nil) == nil })
	return collection
}

func createClusterPolicy(collection string, kind policy.Kind, metadata object, spec any) {
	running.Helper()
	apiVersion := strings.Join(strings.Split(collection, "/")[2:4], "/")
	must(server.Create(collection, object{"apiVersion": apiVersion, "kind": kind, "metadata": metadata, "spec": spec}))
}

// addClusterPolicy creates a ClusterNetworkPolicy from JSON.
func (s *site) addClusterPolicy(name, spec string) {
	s.Helper()
	createClusterPolicy(clusterPolicies, policytest.ClusterKind, object{"name": name}, json.RawMessage(spec))
}

func appPods(app string) string {
	return `{"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "` + app + `"}}}}`
}

// noStrangers is an Admin policy that keeps the app stranger from the app db.
var noStrangers = `{"tier": "Admin", "priority": 1, "subject": ` + appPods("db") +
	`, "ingress": [{"name": "no strangers", "action": "Deny", "from": [` + appPods("stranger") + `]}]}`

func TestClusterPolicyOutranksATenantsFromTheMomentItsKindExists(t *testing.T) {
	s := newSite(t)
	n := s.newPolicedNode(flannelBridge).enforce()
	s.addPolicy("open", `{"ingress": [{}]}`)
	web, stranger, db := n.launch("web"), n.launch("stranger"), n.launch("db")
	spared, forbidden := web.connect(db, 0, 90), stranger.connect(db, 0, 90)

	s.installPolicyKinds()
	s.addClusterPolicy("guard", noStrangers)
	n.awaitVerdict(stranger, db, "80", false)
	s.probe(web.reaches(db, 80), stranger.misses(db, 80), db.reaches(stranger, 80))
	nettest.Eventually(t, "the cut", func() bool { return n.agent.Metric("cleat_policy_cut_connections_total") > 0 })
	s.equal("what the connections carry", [][2]bool{spared.carries(longWait), forbidden.carries(shortWait)}, [][2]bool{{true, true}, {}})
	s.requireIn(n.Cleat(fmt.Sprintf("explain %s %s 80 || true", stranger, db)),
		`ingress  denied   policy ClusterNetworkPolicy/guard, ingress rule 1 "no strangers"`)
	n.awaitDrop(`80/tcp, denied by ClusterNetworkPolicy/guard, rule 1 "no strangers"`)

	n.agent.Stop()
	s.probe(web.reaches(db, 80), stranger.misses(db, 80))
	n.enforce()
	s.probe(web.reaches(db, 80), stranger.misses(db, 80))

	must(server.Delete(definitions + "/clusternetworkpolicies." + policyGroup))
	n.awaitVerdict(stranger, db, "80", true)
	s.probe(stranger.reaches(n.launch("db2"), 80))
}

func TestClusterPolicyHoldsFromAPodsFirstPacket(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	near, far := s.newPolicedNode(native), s.newPolicedNode(native).enforce()
	flag, hold := near.slowWatches("clusternetworkpolicies")
	near.enforce(flag)
	web, stranger := far.launch("web"), near.launch("stranger1")
	s.meet(near, far)

	// The server's node has not heard of the policy from its watch.
	hold()
	s.addClusterPolicy("guard", noStrangers)
	db := near.declare("db", labels{"app": "db"})
	near.awaitPod(db)
	s.probe(stranger.misses(db.attach().report(), 80))
	near.awaitVerdict(web, db, "80", true)
	s.probe(web.reaches(db, 80))

	// No status has the new client's address, so the server's node cannot know that it is a stranger.
	late := far.declare("stranger2", labels{"app": "stranger"}).attach()
	s.probe(late.misses(db, 80))
	s.requireIn(near.Cleat(fmt.Sprintf("explain %s %s 80 || true", late.end.Addresses[0], db)), "not certain which pod has")
	// The other node itself comes through the tunnel, from an address of the pod network that is no pod's.
	far.Reaches("server", db.end.Addresses[0].String(), 80)
}

func TestClusterPolicyIsFollowedInAnyVersion(t *testing.T) {
	for name, test := range map[string]struct {
		version         string
		mayWatchTheKind bool
	}{"older": {"v1alpha2", true}, "unknown": {"v2", true}, "by discovery": {"v1alpha2", false}} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			collection := s.definePolicyKind(policytest.ClusterKind, test.version)
			createClusterPolicy(collection, policytest.ClusterKind, object{"name": "guard"}, json.RawMessage(noStrangers))
			n := s.newPolicedNode(native)
			n.enforce(n.intercept(func(answer *http.Response) error {
				if answer.Request.URL.Path == definitions && !test.mayWatchTheKind {
					answer.StatusCode, answer.Body, answer.ContentLength = http.StatusForbidden, http.NoBody, 0
					answer.Header.Del("Content-Length")
				}
				return nil
			}))
			web, stranger, db := n.launch("web"), n.launch("stranger"), n.launch("db")
			s.probe(web.reaches(db, 80), stranger.misses(db, 80))
		})
	}
}

// awaitCondition waits until a policy's status has the words, for its present generation.
func (s *site) awaitCondition(path string, words string) {
	s.Helper()
	nettest.Eventually(s, "the condition "+words, func() bool {
		var found struct {
			Metadata struct{ Generation int }
			Status   struct {
				Conditions []struct {
					Type, Status, Reason, Message string
					ObservedGeneration            int
				}
			}
		}
		must(server.Get(path, &found))
		text := fmt.Sprint(found.Status.Conditions)
		return strings.Contains(text, words) && strings.HasSuffix(text, fmt.Sprintf(" %d}]", found.Metadata.Generation))
	})
}

func (s *site) awaitEvent(namespace, about, words string) {
	s.Helper()
	nettest.Eventually(s, "the event "+words, func() bool {
		var events struct {
			Items []struct{ Type, Message string }
		}
		must(server.Get("/api/v1/namespaces/"+namespace+"/events?fieldSelector=involvedObject.name="+about, &events))
		return len(events.Items) == 1 && events.Items[0].Type == "Warning" && strings.Contains(events.Items[0].Message, words)
	})
}

func TestClusterPolicyFailsClosedAndSaysWhy(t *testing.T) {
	s := newSite(t)
	collection := s.definePolicyKind(policytest.ClusterKind, "v1beta1")
	// Both agents report, and there must still be one event.
	n := s.newPolicedNode(native).enforce()
	s.newPolicedNode(native).enforce()
	web, db, name := n.launch("web"), n.launch("db"), unique("future")
	path := collection + "/" + name
	s.addClusterPolicy(name, strings.Replace(noStrangers, appPods("stranger"), `{"serviceAccounts": {}}`, 1))
	const fault = "ingress rule 1: a peer has no field that this version of Cleat knows, so the rule denies everything"
	s.awaitCondition(path, "Accepted False FailsClosed "+fault)
	s.awaitEvent("default", name, fault)
	n.awaitVerdict(web, db, "80", false)
	s.probe(web.misses(db, 80), db.reaches(web, 80))

	must(server.Patch(path, object{"spec": json.RawMessage(noStrangers)}))
	s.awaitCondition(path, "Accepted True AsWritten")
	n.awaitVerdict(web, db, "80", true)

	// A kind with no status has only the event.
	must(server.Create(policiesOf(s.namespace), object{"metadata": object{"name": "typo", "annotations": object{"cleat.trial": "yes"}}}))
	s.awaitEvent(s.namespace, "typo", "so the policy is enforced")
	n.awaitVerdict(web, db, "80", false)
}

func TestPolicyOnTrialOnlyReports(t *testing.T) {
	s := newSite(t)
	s.installPolicyKinds()
	n := s.newPolicedNode(flannelBridge).enforce()
	trial := policytest.Annotations(true)
	createClusterPolicy(clusterPolicies, policytest.ClusterKind, object{"name": "guard", "annotations": trial}, json.RawMessage(noStrangers))
	must(server.Create(policiesOf(s.namespace), object{"metadata": object{"name": "sealed", "annotations": trial},
		"spec": json.RawMessage(`{"podSelector": {"matchLabels": {"app": "web"}}, "policyTypes": ["Egress"]}`)}))
	web, stranger, db := n.launch("web"), n.launch("stranger"), n.launch("db")
	open := stranger.connect(db, 0, 90)

	s.probe(web.reaches(db, 80), stranger.reaches(db, 81), db.reaches(stranger, 82))
	n.awaitDrop(fmt.Sprintf("80/udp, isolated by %s/sealed (trial: let through)", s.namespace))
	n.awaitDrop(`81/tcp, denied by ClusterNetworkPolicy/guard, rule 1 "no strangers" (trial: let through)`)
	s.equal("the drops of what a trial allows", strings.Count(n.Cleat("drops"), " 82/"), 0)
	s.equal("the denied packets", n.denied("ingress")+n.denied("egress"), 0)
	s.equal("that the trial's packets are counted", n.agent.Metric(`cleat_policy_trial_packets_total{reason="egress"}`) > 0, true)
	s.requireIn(n.Cleat(fmt.Sprintf("explain %s %s 80", stranger, db)),
		"allowed: ", "With the policies on trial it would be denied: policy ClusterNetworkPolicy/guard")
	s.awaitCondition(clusterPolicies+"/guard", "Accepted True OnTrial")
	s.equal("what an open connection carries", open.carries(longWait), [2]bool{true, true})

	must(server.Patch(clusterPolicies+"/guard", object{"metadata": object{"annotations": nil}}))
	must(server.Delete(policiesOf(s.namespace)))
	n.awaitVerdict(stranger, db, "80", false)
	s.probe(stranger.misses(db, 80), web.reaches(db, 80))
	nettest.Eventually(t, "the end of the trial's hooks", func() bool { return !strings.Contains(n.Rules(), "forward_trial") })
}
