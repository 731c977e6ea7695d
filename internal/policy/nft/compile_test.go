package nft_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

const here = "here"

var (
	networks = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/64")}
	settings = policy.Settings{Families: kernel.Families, Bridges: true, TunnelPorts: []uint16{8472}}
)

// tables refuses what the kernel would.
type tables struct {
	Chains map[ruleset.Name]ruleset.Chain
	// Sets has each element's chain, by its key.
	Sets map[ruleset.Name]map[ruleset.Key]string
}

func (k *tables) apply(t *testing.T, change ruleset.Change) *tables {
	t.Helper()
	require := func(holds bool, what string, which any) {
		t.Helper()
		if !holds {
			t.Fatalf("%s: %#v", what, which)
		}
	}
	if change.Replace {
		*k = tables{map[ruleset.Name]ruleset.Chain{}, map[ruleset.Name]map[ruleset.Key]string{}}
	}
	for _, set := range change.AddSets {
		require(k.Sets[set.Name] == nil, "a set is added twice", set.Name)
		k.Sets[set.Name] = map[ruleset.Key]string{}
	}
	for _, chain := range change.AddChains {
		require(k.Chains[chain.Name].Text == "", "a chain is added twice", chain.Name)
		k.Chains[chain.Name] = chain
	}
	for _, name := range change.EmptySets {
		require(k.Sets[name] != nil, "no set to empty", name)
		clear(k.Sets[name])
	}
	for _, element := range change.RemoveElements {
		_, has := k.Sets[element.Set][element.Key]
		require(has, "no element to remove", element)
		delete(k.Sets[element.Set], element.Key)
	}
	for _, element := range change.AddElements {
		_, has := k.Sets[element.Set][element.Key]
		require(k.Sets[element.Set] != nil && !has, "no room for an element", element)
		k.Sets[element.Set][element.Key] = element.Chain
	}
	for _, name := range change.RemoveChains {
		require(k.Chains[name].Text != "", "no chain to remove", name)
		delete(k.Chains, name)
	}
	for _, name := range change.RemoveSets {
		require(k.Sets[name] != nil, "no set to remove", name)
		delete(k.Sets, name)
	}
	for name, chain := range k.Chains {
		for _, expression := range slices.Concat(chain.Rules...) {
			if lookup, ok := expression.(*expr.Lookup); ok && k.Sets[ruleset.Name{Bridge: name.Bridge, Text: lookup.SetName}] == nil {
				t.Fatalf("chain %s uses the missing set %s", name.Text, lookup.SetName)
			} else if verdict, ok := expression.(*expr.Verdict); ok && verdict.Chain != "" && k.Chains[ruleset.Name{Bridge: name.Bridge, Text: verdict.Chain}].Text == "" {
				t.Fatalf("chain %s leads to the missing %s", name.Text, verdict.Chain)
			}
		}
	}
	for name, elements := range k.Sets {
		for _, chain := range elements {
			require(chain == "" || k.Chains[ruleset.Name{Bridge: name.Bridge, Text: chain}].Text != "", "an element leads to a missing chain", chain)
		}
	}
	return k
}

// outline is the tables less the rules, which a chain's name determines.
func (k *tables) outline() (lines []string) {
	for name := range k.Chains {
		lines = append(lines, fmt.Sprint("chain ", name))
	}
	for name, elements := range k.Sets {
		lines = append(lines, fmt.Sprintf("set %v %q", name, elements))
	}
	return slices.Sorted(slices.Values(lines))
}

var addressesOf, tagOf = policytest.PodAddresses, policytest.Tag

// history changes a cluster at random. Names and addresses are so few that they often pass from hand to hand.
type history struct {
	*policytest.Dice
	cluster *policy.Cluster
	now     time.Time
}

func newHistory(seed uint64) *history {
	h := &history{Dice: policytest.NewDice(seed, "red", "blue"), cluster: policy.NewCluster(here)}
	h.Domains = true
	h.cluster.SetResolvers([]policy.Resolver{{Address: addressesOf(53)[0], OfCluster: true}, {Address: addressesOf(53)[1]}})
	h.Addresses = slices.Concat(addressesOf(1), addressesOf(2), addressesOf(3))
	h.World(nil).Tell(h.cluster)
	return h
}

func (h *history) name() ledger.Pod {
	return ledger.Pod{Namespace: policytest.Pick(h.Dice, h.Namespaces...), Name: fmt.Sprint("pod", h.IntN(3)), UID: policytest.Pick(h.Dice, "1", "1", "1", "2")}
}

func (h *history) changePods() {
	h.now = h.now.Add(time.Second)
	addresses := addressesOf(h.IntN(8))[:policytest.Pick(h.Dice, 2, 2, 2, 1)]
	attachment := policy.Local{
		Pod: h.name(), Link: fmt.Sprint("veth", h.IntN(5)), Bridged: h.IntN(2) == 0, Addresses: addresses, Created: h.now,
		MACs: []net.HardwareAddr{{2, 0, 0, 0, 0, byte(h.IntN(6))}},
	}
	switch h.IntN(10) {
	case 8:
		attachment.Pod = ledger.Pod{}
		h.cluster.SetUnrecorded([]policy.Local{attachment}[:h.IntN(2)])
	case 9:
		node := func() *policy.Node {
			subnet := netip.PrefixFrom(addressesOf(4 * h.IntN(3))[0], policytest.Pick(h.Dice, 30, 30, -1))
			return &policy.Node{Labels: h.Labels(), Addresses: addressesOf(7 + h.IntN(3)), PodCIDRs: kernel.PerFamily[netip.Prefix]{V4: subnet}}
		}
		h.cluster.SetNodes(map[string]*policy.Node{here: node(), "there": node()})
		h.cluster.SetNetworks(networks[h.IntN(2):])
		h.cluster.SetSubnets([]netip.Prefix{netip.PrefixFrom(addressesOf(0)[0], 26+h.IntN(3))})
	case 0:
		h.cluster.RemovePod(h.name())
	case 1:
		h.cluster.Detach(tagOf(h.IntN(4)))
	case 2, 3:
		h.cluster.Attach(tagOf(h.IntN(4)), attachment)
	default:
		h.cluster.SetPod(&policy.Pod{
			Pod: h.name(), Labels: h.Labels(), Node: policytest.Pick(h.Dice, here, here, "there"), Addresses: policytest.Pick(h.Dice, addresses, addresses, addresses, nil),
			ServiceAccount: "robot", Ports: h.NamedPorts(), HostNetwork: h.IntN(10) == 0,
		})
	}
}

func (h *history) changeAnything() {
	namespace, name := policytest.Pick(h.Dice, h.Namespaces...), fmt.Sprint("policy", h.IntN(6))
	switch h.IntN(14) {
	case 12:
		h.CalicoObjects().Tell(h.cluster)
	case 13:
		h.cluster.SetPolicy(h.CalicoPolicy(name).Model())
	case 0:
		h.cluster.SetNamespace(namespace, policytest.Pick(h.Dice, h.NamespaceLabels(namespace), h.NamespaceLabels(namespace), nil))
	case 1:
		h.cluster.RemovePolicy(policy.ID{Kind: policy.NetworkPolicy, Namespace: namespace, Name: name})
	case 2:
		h.cluster.SetPolicy(h.Policy(name).Model())
	case 3:
		h.cluster.SetPolicy(h.ClusterPolicy(policytest.ClusterKind, name).Model())
	case 4:
		h.World(nil).TellPolicies(h.cluster)
	default:
		h.changePods()
	}
}

func TestChangesAddUpToTheWhole(t *testing.T) {
	t.Parallel()
	settings := settings
	settings.Snooping.Queue = policy.NativeQueue
	for seed := range uint64(15) {
		h, compiler, kept := newHistory(seed), nft.NewCompiler(settings), new(tables)
		for step := range 40 {
			for range 1 + h.IntN(4) {
				h.changeAnything()
			}
			kept.apply(t, compiler.Compile(h.cluster))
			if again := compiler.Compile(h.cluster); !again.Empty() {
				t.Fatalf("seed %d, step %d: nothing has changed, and there is %+v to write", seed, step, again)
			}
			if got, want := kept.outline(), new(tables).apply(t, nft.NewCompiler(settings).Compile(h.cluster)).outline(); !slices.Equal(got, want) {
				t.Fatalf("seed %d, step %d (-whole +changes):\n%s", seed, step, cmp.Diff(want, got))
			}
		}
	}
}

// A pod changes only elements if it is on another node, or has the policies of a pod that is here already.
func TestMostPodsAreOnlyElements(t *testing.T) {
	t.Parallel()
	elements := 0
	for seed := range uint64(50) {
		h, compiler := newHistory(seed), nft.NewCompiler(settings)
		h.cluster.SetNetworks(networks)
		h.cluster.SetNodes(map[string]*policy.Node{here: {}, "there": {}})
		first := policy.Pod{Pod: h.name(), Labels: h.Labels(), Node: here, Addresses: addressesOf(1)}
		h.cluster.SetPod(&first)
		compiler.Compile(h.cluster)
		for step := range 100 {
			n := 2 + h.IntN(8)
			pod := policy.Pod{Pod: h.name(), Labels: h.Labels(), Node: "there"}
			if h.IntN(2) == 0 {
				pod = first
			}
			pod.Name, pod.Addresses, pod.Ports = fmt.Sprint("replica", n), addressesOf(n), h.NamedPorts()
			for _, namespace := range h.Namespaces {
				h.cluster.RemovePod(ledger.Pod{Namespace: namespace, Name: pod.Name})
			}
			h.cluster.SetPod(&pod)
			change := compiler.Compile(h.cluster)
			if change.Replace || len(change.AddChains)+len(change.RemoveChains)+len(change.AddSets)+len(change.RemoveSets) > 0 {
				t.Fatalf("seed %d, step %d: a pod has changed more than elements: %+v", seed, step, change)
			}
			elements += len(change.AddElements)
		}
	}
	if elements == 0 {
		t.Error("no pod has changed anything")
	}
}

// reachable counts the rules that a packet between two addresses could meet: it follows every jump, and each map's for those keys.
func (k *tables) reachable(from, to netip.Addr) (count int) {
	var walk func(ruleset.Name)
	walk = func(name ruleset.Name) {
		count += len(k.Chains[name].Rules)
		for _, expression := range slices.Concat(k.Chains[name].Rules...) {
			var next []string
			if verdict, ok := expression.(*expr.Verdict); ok {
				next = []string{verdict.Chain}
			} else if lookup, ok := expression.(*expr.Lookup); ok {
				elements := k.Sets[ruleset.Name{Bridge: name.Bridge, Text: lookup.SetName}]
				next = []string{elements[ruleset.Key(from.AsSlice())], elements[ruleset.Key(to.AsSlice())]}
			}
			for _, text := range next {
				if text != "" {
					walk(ruleset.Name{Bridge: name.Bridge, Text: text})
				}
			}
		}
	}
	for name, chain := range k.Chains {
		if chain.Hook != nil {
			walk(name)
		}
	}
	return count
}

func TestAPacketsPathDoesNotGrowWithTheCluster(t *testing.T) {
	t.Parallel()
	for seed := range uint64(5) {
		h := newHistory(seed)
		// A node's first trial adds a few fixed rules for every packet, so there is none here.
		h.World(nil).WithTrialsEnforced().TellPolicies(h.cluster)
		addPod := func(n int, labels policy.Labels) {
			h.cluster.SetNetworks(networks)
			pod := &policy.Pod{Pod: ledger.Pod{Namespace: h.Namespaces[n%2], Name: fmt.Sprint("pod", n)}, Labels: labels, Node: "there", Addresses: addressesOf(n), Ports: h.NamedPorts()}
			if n < 100 {
				pod.Node = here
				h.cluster.Attach(tagOf(n), policy.Local{Pod: pod.Pod, Link: pod.Name, Bridged: n%2 == 0, Addresses: pod.Addresses})
			}
			h.cluster.SetPod(pod)
		}
		compiler, kept := nft.NewCompiler(settings), new(tables)
		path := func() int {
			return kept.apply(t, compiler.Compile(h.cluster)).reachable(addressesOf(1)[0], addressesOf(2)[0])
		}
		bare := path()
		addPod(1, h.Labels())
		addPod(2, h.Labels())
		all := source.NetworkPolicy{Ingress: []source.Rule{{From: []source.Peer{{NamespaceSelector: new(policy.Selector)}}}}}
		h.cluster.SetPolicy(all.Translate(source.Meta{Namespace: "red", Name: "all"}))
		small := path()
		for n := 3; n < 1000; n++ {
			labels := h.Labels()
			labels["team"] = fmt.Sprint(n % 100)
			addPod(n, labels)
		}
		for n := range 300 {
			unrelated := h.Policy(fmt.Sprint("other", n))
			wide := h.ClusterPolicy(policytest.ClusterKind, unrelated.Name)
			team := policy.Selector{MatchLabels: policy.Labels{"team": fmt.Sprint(n % 100)}}
			unrelated.Spec.PodSelector, wide.Spec.Subject = team, source.PodSet{Pods: &source.NamespacedPods{PodSelector: team}}
			unrelated.Trial, wide.Trial = false, false
			h.cluster.SetPolicy(unrelated.Model())
			h.cluster.SetPolicy(wide.Model())
		}
		if large := path(); large != small || small <= bare {
			t.Errorf("seed %d: a packet can meet %d rules with no pods, %d with its own two, and %d among a thousand", seed, bare, small, large)
		}
	}
}

// At each transaction that adds a pod, older kernels follow every jump to check it, however often they have been in that chain.
func TestARulesPeersAndPortsDoNotMultiply(t *testing.T) {
	t.Parallel()
	const count = 200
	var rule source.Rule
	for n := range count {
		rule.From = append(rule.From, source.Peer{PodSelector: &policy.Selector{MatchLabels: policy.Labels{"team": fmt.Sprint(n)}}})
		rule.Ports = append(rule.Ports, source.Port{Port: source.PortID{Number: int64(1 + n)}})
	}
	cluster := policy.NewCluster(here)
	cluster.SetPod(&policy.Pod{Pod: ledger.Pod{Namespace: "red", Name: "db"}, Node: here, Addresses: addressesOf(1)})
	cluster.SetPolicy(source.NetworkPolicy{Ingress: []source.Rule{rule}}.Translate(source.Meta{Namespace: "red", Name: "wide"}))
	kept := new(tables).apply(t, nft.NewCompiler(settings).Compile(cluster))
	if walked := kept.reachable(addressesOf(2)[0], addressesOf(1)[0]); walked < count || walked > 20*count {
		t.Errorf("%d peers and as many ports make the kernel check %d rules", count, walked)
	}
}

// A change that narrows makes the node scan its conntrack table, which must not follow each pod's start in the whole cluster.
func TestANewPodElsewhereForbidsNoOpenConnection(t *testing.T) {
	t.Parallel()
	cluster, compiler := policy.NewCluster(here), nft.NewCompiler(settings)
	narrows := func(name, node, app string, addresses ...netip.Addr) bool {
		cluster.SetPod(&policy.Pod{Pod: ledger.Pod{Namespace: "red", Name: name}, Node: node, Labels: policy.Labels{"app": app}, Addresses: addresses})
		return compiler.Compile(cluster).Narrows
	}
	strangers := source.PodSet{Pods: &source.NamespacedPods{PodSelector: policy.Selector{MatchLabels: policy.Labels{"app": "stranger"}}}}
	cluster.SetPolicy(source.ClusterNetworkPolicy{
		Tier: "Admin", Subject: source.PodSet{Namespaces: new(policy.Selector)},
		Ingress: []source.ClusterRule{{Action: "Deny", From: []source.ClusterPeer{{PodSet: strangers}}}},
	}.Translate(source.Meta{Name: "guard"}))
	cluster.SetNamespace("red", policy.Labels{})
	cluster.SetNetworks(networks)
	narrows("db", here, "db", addressesOf(1)...)
	narrows("web", "there", "web", addressesOf(2)...)
	if narrows("new", "there", "stranger", addressesOf(3)...) {
		t.Error("an address that was denied while no pod had it has made the change narrow")
	}
	if !narrows("web", "there", "stranger", addressesOf(2)...) {
		t.Error("a pod has become a stranger, and the change does not narrow")
	}
	if !narrows("outside", "there", "stranger", netip.MustParseAddr("192.0.2.1")) {
		t.Error("an address outside the pod network has become a stranger's, and the change does not narrow")
	}
}
