package policy_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

const here = "here"

var networks = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/64")}

var addressesOf, tagOf = policytest.PodAddresses, policytest.Tag

func nobody(netip.Addr) bool { return false }

func TestJudgeAgreesWithTheModel(t *testing.T) {
	t.Parallel()
	node, outside := policytest.Addresses("192.0.2.1", "2001:db8::1"), policytest.Addresses("192.0.2.9", "2001:db8::9")
	for seed := range uint64(300) {
		dice := policytest.NewDice(seed, "red", "blue")
		dice.Addresses = slices.Concat(node, outside)
		pods := []*policy.Pod{{Pod: ledger.Pod{Namespace: "red", Name: "host"}, Node: here, HostNetwork: true, Addresses: node, Ports: dice.NamedPorts()}}
		for n := range 4 {
			pods = append(pods, &policy.Pod{Pod: ledger.Pod{Namespace: dice.Namespaces[n%2], Name: fmt.Sprint(n)}, Node: here, Addresses: addressesOf(n), NodeAddresses: node, Ports: dice.NamedPorts()})
			dice.Addresses = append(dice.Addresses, addressesOf(n)...)
		}
		world, cluster := dice.World(pods), policy.NewCluster(here)
		world.Tell(cluster)
		tried := world.WithTrialsEnforced()
		for range 300 {
			from, to := dice.IntN(len(dice.Addresses)), dice.IntN(len(dice.Addresses))
			flow := policytest.Flow{From: dice.Addresses[from], To: dice.Addresses[to&^1|from&1], Protocol: policytest.Pick[ledger.Protocol](dice, "tcp", "udp", "sctp"), Port: policytest.Pick(dice, policytest.Ports...)}
			if want, e, cut := world.Allows(flow), cluster.Judge(flow.Question(), nobody), cluster.Forbids(flow.Question(), nobody); e.Allowed != want || cut == want {
				t.Fatalf("seed %d: %s: the model says allowed = %t, the judge %+v, and Forbids %t", seed, flow, want, e, cut)
			} else if want := tried.Allows(flow); want != (cmp.Or(e.Egress.Trial, &e.Egress).Allowed && cmp.Or(e.Ingress.Trial, &e.Ingress).Allowed) {
				t.Fatalf("seed %d: %s: with its trials enforced, the model says allowed = %t, and the judge %+v", seed, flow, want, e)
			}
		}
	}
}

// scene has the pods web and db in the namespace shop, at addresses 1 and 2.
type scene struct {
	*testing.T
	*policy.Cluster
}

func shopPod(name, uid string, address int) *policy.Pod {
	return &policy.Pod{Pod: ledger.Pod{Namespace: "shop", Name: name, UID: uid}, Labels: policy.Labels{"app": name}, Node: here, Addresses: addressesOf(address)}
}

const fromWeb = `{"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [{"ports": [{"port": 1}]}, {"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]}]}`

func newScene(t *testing.T, spec string) scene {
	s, only := scene{t, policy.NewCluster(here)}, &policytest.NetworkPolicy{Namespace: "shop", Name: "only"}
	if err := json.Unmarshal([]byte(spec), &only.Spec); err != nil {
		t.Fatal(err)
	}
	policytest.World{Namespaces: map[string]policy.Labels{"shop": {}}, Pods: []*policy.Pod{shopPod("web", "1", 1), shopPod("db", "2", 2)}, Policies: []*policytest.NetworkPolicy{only}}.Tell(s.Cluster)
	return s
}

func (s scene) judge(from, to int) agentapi.Explanation {
	return s.Judge(policytest.Flow{From: addressesOf(from)[0], To: addressesOf(to)[0], Protocol: "tcp", Port: 80}.Question(), nobody)
}

func (s scene) require(when string, from, to int, allowed bool) {
	s.Helper()
	if e := s.judge(from, to); e.Allowed != allowed {
		s.Fatalf("%s: got %+v, want allowed = %t", when, e, allowed)
	}
}

func TestJudgeNamesTheRule(t *testing.T) {
	s := newScene(t, fromWeb)
	if got := s.judge(1, 2).Ingress; got.Policy != "shop/only" || got.Rule != 2 || got.Reason != "policy shop/only, ingress rule 2" {
		t.Errorf("got %+v for an allowed connection", got)
	}
	if got := s.judge(3, 2).Ingress; got.Policy != "" || got.Reason != "no ingress rule of shop/only allows it" {
		t.Errorf("got %+v for a denied one", got)
	}
}

func TestSpecsThatTheDiceDoNotDraw(t *testing.T) {
	for spec, allowed := range map[string]bool{
		`{"ingress": [{"from": [], "ports": []}], "egress": []}`: true,
		`{"ingress": []}`: false,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "010.000.0.0/024"}}]}]}`:                                true,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.9/24"}}]}]}`:                                    true,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/24", "except": ["?"]}}]}]}`:                   false,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "::ffff:10.0.0.0/120"}}]}]}`:                            true,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["::ffff:10.0.0.0/104"]}}]}]}`:   false,
		`{"ingress": [{"from": [{"ipBlock": {"cidr": ""}}]}]}`:                                               false,
		`{"ingress": [{"from": [{"aKindOfPeerYetToCome": {}}]}]}`:                                            false,
		`{"ingress": [{"ports": [{"protocol": "QUIC"}]}]}`:                                                   false,
		`{"ingress": [{"from": [{"podSelector": {"matchExpressions": [{"key": "a", "operator": "Gt"}]}}]}]}`: false,
	} {
		s := newScene(t, spec)
		s.require(spec, 1, 2, allowed)
		if faults := s.Policy(policy.ID{Kind: policy.NetworkPolicy, Namespace: "shop", Name: "only"}).Faults; allowed && faults != nil {
			t.Errorf("%s: got the faults %q", spec, faults)
		}
		nft.NewCompiler(policy.Settings{Families: kernel.Families}).Compile(s.Cluster)
	}
}

func TestAnAttachmentOutranksTheStatuses(t *testing.T) {
	s := newScene(t, fromWeb)
	s.require("at first", 1, 2, true)
	next := shopPod("next", "3", 1)
	next.Addresses = nil
	s.SetPod(next)
	s.Attach(tagOf(1), policy.Local{Pod: next.Pod, Addresses: addressesOf(1)})
	s.require("with an attachment that no status tells of", 1, 2, false)

	s.Detach(tagOf(1))
	next = shopPod("next", "3", 1)
	s.SetPod(next)
	s.require("with two pods whose status has it", 1, 2, false)
	s.RemovePod(next.Pod)
	s.require("with the first pod alone again", 1, 2, true)
}

func TestASandboxKeepsItsOwnPodsLabels(t *testing.T) {
	s := newScene(t, fromWeb)
	s.Attach(tagOf(2), policy.Local{Pod: s.Pod("shop", "db").Pod, Addresses: addressesOf(2)})
	successor := shopPod("db", "3", 3)
	successor.Labels = nil
	s.SetPod(successor)
	s.require("to the earlier sandbox", 9, 2, false)
	s.require("to the earlier sandbox from web", 1, 2, true)
	s.require("to the successor", 9, 3, true)
	s.Attach(tagOf(4), policy.Local{Pod: ledger.Pod{Namespace: "shop", Name: "gone"}, Addresses: addressesOf(4)})
	s.require("to a sandbox whose pod was never heard of", 1, 4, false)
}

func TestAPodsOwnFamilyIsPolicedToo(t *testing.T) {
	s := newScene(t, fromWeb)
	if got := s.Families(networks[:1]); !slices.Equal(got, []kernel.Family{kernel.IPv4}) {
		t.Errorf("got %v in a cluster with one family", got)
	}
	s.Attach(tagOf(2), policy.Local{Addresses: addressesOf(2)})
	if got := s.Families(networks[:1]); !slices.Equal(got, kernel.Families) {
		t.Errorf("got %v with a pod that has both", got)
	}
}

// Whichever claimant is the real one, the address has no right that this pod lacks.
func TestAContestedAddressHasOnlySharedRights(t *testing.T) {
	t.Parallel()
	allowed := 0
	for seed := range uint64(300) {
		dice := policytest.NewDice(seed, "red", "blue")
		dice.Addresses = slices.Concat(addressesOf(1), addressesOf(2))
		var pods []*policy.Pod
		for n, address := range []int{1, 2, 2} {
			pods = append(pods, &policy.Pod{Pod: ledger.Pod{Namespace: policytest.Pick(dice, "red", "red", "blue"), Name: fmt.Sprint(n)}, Node: here, Addresses: addressesOf(address), Ports: dice.NamedPorts()})
		}
		world, cluster := dice.World(pods), policy.NewCluster(here)
		world.Tell(cluster)
		for range 20 {
			from := dice.IntN(2)
			flow := policytest.Flow{From: addressesOf(1 + from)[0], To: addressesOf(2 - from)[0], Protocol: policytest.Pick[ledger.Protocol](dice, "tcp", "udp"), Port: policytest.Pick(dice, policytest.Ports...)}
			granted := cluster.Judge(flow.Question(), nobody).Allowed
			if cluster.Forbids(flow.Question(), nobody) == granted {
				t.Fatalf("seed %d: %s: Judge and Forbids disagree", seed, flow)
			}
			for _, real := range world.Pods[1:] {
				truth := world
				truth.Pods = []*policy.Pod{world.Pods[0], real}
				if granted && !truth.Allows(flow) {
					t.Fatalf("seed %d: %s is allowed, and is not for %s", seed, flow, real)
				} else if granted {
					allowed++
				}
			}
		}
	}
	if allowed == 0 {
		t.Error("nothing was allowed")
	}

	s, twin := newScene(t, fromWeb), shopPod("twin", "3", 1)
	twin.Labels["app"] = "web"
	s.SetPod(twin)
	s.require("with two claimants that are both peers", 1, 2, true)
	if got := s.End(addressesOf(1)[0]).Pod; got != "shop/twin or shop/web" {
		t.Errorf("the address is named %q", got)
	}
}

func TestAClaimThatItsNodeCouldNotHaveGivenCountsForNothing(t *testing.T) {
	s := newScene(t, fromWeb)
	subnet := func(text string) *policy.Node {
		return &policy.Node{PodCIDRs: kernel.PerFamily[netip.Prefix]{V4: netip.MustParsePrefix(text)}}
	}
	s.SetNodes(map[string]*policy.Node{here: subnet("10.0.0.0/24"), "there": subnet("10.0.1.0/24"), "bare": {}})
	s.SetNetworks([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/22")})
	claim := func(app, node string, address int) {
		pod := shopPod("claimant", "3", address)
		pod.Labels["app"], pod.Node = app, node
		s.SetPod(pod)
	}
	for _, test := range []struct {
		app, node string
		address   int
		allowed   bool
	}{
		{"web", "there", 256 + 5, true}, {"web", "there", 5, false}, {"web", "there", 512 + 5, false}, {"other", "there", 1, true},
		{"web", "bare", 512 + 5, true}, {"web", "bare", 256 + 5, false}, {"web", "deleted", 5, false},
		{"web", "deleted", 512 + 5, true}, {"web", "deleted", 1024 + 5, false},
	} {
		claim(test.app, test.node, test.address)
		s.require(fmt.Sprintf("%+v", test), test.address, 2, test.allowed)
	}

	// Doubt takes rights away, and never a pod's own isolation.
	for _, node := range []string{here, "there"} {
		claim("db", node, 1024+5)
		s.require("to a pod outside the podCIDR of "+node, 9, 1024+5, false)
		s.require("to that pod from a peer", 1, 1024+5, true)
	}
	claim("db", here, 256+5)
	s.SetUnrecorded([]policy.Local{{Link: "veth0", Addresses: addressesOf(256 + 5)}})
	s.require("to a pod here whose subnet has gone to another node", 9, 256+5, false)
}

// Whichever pod it turns out to be, an address that no status lists yet has no right that this pod lacks.
func TestAnUnlistedAddressHasNoRightThatItsPodLacks(t *testing.T) {
	t.Parallel()
	verdicts := map[bool]int{}
	for seed := range uint64(400) {
		dice := policytest.NewDice(seed, "red", "blue")
		dice.Addresses = slices.Concat(addressesOf(1), addressesOf(2))
		truth := dice.World([]*policy.Pod{
			{Pod: ledger.Pod{Namespace: "red", Name: "old"}, Node: here, Addresses: addressesOf(1), Ports: dice.NamedPorts()},
			{Pod: ledger.Pod{Namespace: dice.Namespaces[seed%2], Name: "new"}, Node: "there", Addresses: addressesOf(2), Ports: dice.NamedPorts()},
		})
		heard, early, late := truth, policy.NewCluster(here), policy.NewCluster(here)
		heard.Pods = truth.Pods[:1]
		early.SetNetworks(networks)
		heard.Tell(early)
		truth.Tell(late)
		for range 20 {
			from := dice.IntN(2)
			flow := policytest.Flow{From: addressesOf(1 + from)[0], To: addressesOf(2 - from)[0], Protocol: policytest.Pick[ledger.Protocol](dice, "tcp", "udp"), Port: policytest.Pick(dice, policytest.Ports...)}.Question()
			forbidden := early.Forbids(flow, nobody)
			if verdicts[forbidden]++; !forbidden && late.Forbids(flow, nobody) {
				t.Fatalf("seed %d: %+v is allowed until the status arrives", seed, flow)
			}
		}
	}
	if verdicts[false] < 1000 || verdicts[true] < 1000 {
		t.Errorf("the verdicts are too one-sided to prove much: %v", verdicts)
	}
}

// deny is an Admin policy for every pod, with one Deny rule.
func (s scene) deny(rule string) {
	var spec source.ClusterNetworkPolicy
	if err := json.Unmarshal([]byte(`{"tier": "Admin", "subject": {"namespaces": {}}, `+rule+`}`), &spec); err != nil {
		s.Fatal(err)
	}
	s.SetPolicy(spec.Translate(source.Meta{Name: "guard"}))
}

func TestANodeIsKnownByItsAddressesInThePodNetwork(t *testing.T) {
	s := newScene(t, `{"ingress": [{}]}`)
	s.SetNetworks(networks)
	s.SetNodes(map[string]*policy.Node{here: {}, "there": {
		Labels: policy.Labels{"role": "control"}, PodCIDRs: kernel.PerFamily[netip.Prefix]{V4: netip.MustParsePrefix("10.0.1.0/24")},
	}})
	const tunnel, gateway, vacant = 256, 257, 258
	s.deny(`"ingress": [{"action": "Deny", "from": [{"namespaces": {}}]}]`)
	s.require("from a node's tunnel", tunnel, 2, true)
	s.require("from an address that may be a new pod's", vacant, 2, false)
	s.deny(`"egress": [{"action": "Deny", "to": [{"nodes": {"matchLabels": {"role": "control"}}}]}]`)
	s.require("to a node's tunnel", 1, tunnel, false)
	s.require("to its pods' gateway", 1, gateway, false)
	s.require("to any other address of its subnet", 1, vacant, true)
}

func TestANewHolderDoesNotEscapeADenyRuleElsewhere(t *testing.T) {
	s, server, next := newScene(t, `{"ingress": [{}]}`), shopPod("far", "3", 3), shopPod("stranger", "4", 1)
	server.Node, next.Addresses = "there", nil
	s.SetPod(server)
	s.SetPod(next)
	s.deny(`"ingress": [{"action": "Deny", "from": [{"pods": {"podSelector": {"matchLabels": {"app": "stranger"}}}}]}]`)
	s.Attach(tagOf(1), policy.Local{Pod: next.Pod, Addresses: addressesOf(1)})
	if r := s.Reused(policy.Ingress); len(r.Addresses) != 2 || !slices.Equal(r.Trusting, server.Addresses) {
		t.Errorf("got %+v while only the earlier pod's status has the address", r)
	}
	s.RemovePod(shopPod("web", "1", 1).Pod)
	if r := s.Reused(policy.Ingress); r.Addresses != nil {
		t.Errorf("got %+v once that pod has gone", r)
	}
}

// Where the pod network follows the nodes' podCIDRs, it changes with every new node.
func TestANewNodeChangesNoPodsHolder(t *testing.T) {
	s := newScene(t, fromWeb)
	s.SetNetworks([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")})
	s.TakeChanges()
	s.SetNodes(map[string]*policy.Node{here: {}, "new": {PodCIDRs: kernel.PerFamily[netip.Prefix]{V4: netip.MustParsePrefix("10.0.1.0/24")}}})
	s.SetNetworks([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/23")})
	if got := s.TakeChanges().Addresses; len(got) != 2 || !got[addressesOf(256)[0]] || !got[addressesOf(257)[0]] {
		t.Errorf("got %v, want only the node's own two addresses", got)
	}
}
