package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// Each cluster is loaded as a change to the last, and every tenth by a new compiler.
func TestModelJudgeAndKernelAgree(t *testing.T) {
	t.Parallel()
	l := newLab(t, 3)
	l.withRandomNames()
	verdicts, byName := map[bool]int{}, 0
	for seed := range *seeds {
		if seed%10 == 0 {
			l.lookUpAtRandom(seed)
		}
		world := l.randomWorld(seed)
		if seed%10 == 9 {
			l.nodes[seed/10%2].restartSnooper()
		}
		l.load(world)
		probes := l.probes(world)
		l.compare(fmt.Sprintf("seed %d with %s", seed, cni.JSON(world)), probes)
		world.Lookups = nil
		for _, probe := range probes {
			if verdicts[probe.Allowed]++; world.Allows(probe.Flow) != probe.Allowed {
				byName++
			}
		}
	}
	t.Logf("%d were allowed, %d of them by name, and %d denied", verdicts[true], byName, verdicts[false])
	if min(verdicts[true], verdicts[false]) < (verdicts[true]+verdicts[false])/5 || byName < int(*seeds) {
		t.Error("the dice are too one-sided to prove much")
	}
}

// The model knows nothing of doubt, so here the kernel is held to the judge alone.
func TestJudgeAndKernelAgreeWhileStatusesAreMissingOrWrong(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	for seed := range *seeds / 3 {
		world := l.randomWorld(seed)
		l.compareInDoubt(seed, world, l.probes(world))
	}
}

// compareInDoubt takes one pod's status away, gives another's address to a second pod, and may hide a namespace.
func (l *lab) compareInDoubt(seed uint64, world policytest.World, probes []policytest.Probe) {
	l.Helper()
	dice := policytest.NewDice(seed)
	unlisted, contested := world.Pods[dice.IntN(len(world.Pods))], new(*world.Pods[dice.IntN(len(world.Pods))])
	contested.Name, contested.Labels, contested.Ports = "earlier", dice.Labels(), dice.NamedPorts()
	unlisted.Addresses, world.Pods = nil, append(world.Pods, contested)
	if seed%4 == 3 {
		delete(world.Namespaces, namespaces[0])
	}
	l.load(world)
	l.forgetConnections()
	for i, probe := range probes {
		flow := probe.Question()
		probes[i].Allowed = !slices.ContainsFunc(l.nodes, func(n *node) bool {
			e := policy.Explainer{Cluster: n.cluster, Own: n.owns}.Explain(flow)
			return n.cluster.Forbids(flow, n.owns) || strings.Contains(e.Egress.Reason+e.Ingress.Reason, "earlier pod's")
		})
	}
	if err := policytest.Send(probes); err != nil {
		l.Fatalf("seed %d with %s: %v", seed, cni.JSON(world), err)
	}
}

// The trial's counters must move for just the connections that the model would deny with the trials enforced.
func TestATrialCountsWhatItWouldDeny(t *testing.T) {
	t.Parallel()
	l, reported := newLab(t, 2), 0
	count := func() (sum int) {
		for _, n := range l.nodes {
			for _, d := range policy.Directions {
				n.Must(func() error {
					packets, err := enforce.Denied(nft.TrialPrefix + string(d))
					sum += int(packets)
					return err
				})
			}
		}
		return sum
	}
	// The last few clusters have Calico's staged kinds.
	for seed := range *seeds/3 + *seeds/16 {
		world := l.randomWorld(seed)
		world.Policies[0].Trial = true
		probes := l.probes(world)
		if seed >= *seeds/3 {
			world, probes = l.calicoWorld(seed)
			world.Calico.Policies[0].Staged = true
		}
		l.load(world)
		l.forgetConnections()
		tried, byVerdict := world.WithTrialsEnforced(), map[bool][]policytest.Probe{}
		for _, probe := range probes {
			if probe.Allowed = world.Allows(probe.Flow); probe.Allowed {
				byVerdict[tried.Allows(probe.Flow)] = append(byVerdict[tried.Allows(probe.Flow)], probe)
			}
		}
		before := count()
		l.send(byVerdict[true])
		between := count()
		l.send(byVerdict[false])
		// Both sides may count a connection.
		if got, want := count()-between, len(byVerdict[false]); between != before || got < want {
			t.Fatalf("seed %d: the trial counted %d packets that it allows, and %d of %d that it denies", seed, between-before, got, want)
		}
		reported += len(byVerdict[false])
	}
	if reported == 0 {
		t.Error("no trial denied anything")
	}
}

// listing has the lines of the policy's tables, whose order depends on their history.
func (n *node) listing() []string {
	text := n.Sh("nft --stateless list table inet cleat_policy; nft --stateless list table bridge cleat_policy")
	lines := strings.FieldsFunc(strings.NewReplacer("elements = {", "", "}", "", "\t", "").Replace(text), func(r rune) bool { return r == '\n' || r == ',' })
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	return slices.Sorted(slices.Values(lines))
}

// reloadListing replaces the ruleset with what nft lists of it, which must come out the same.
func (n *node) reloadListing(t *testing.T) {
	t.Helper()
	before := n.listing()
	n.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	if diff := cmp.Diff(before, n.listing()); diff != "" {
		t.Fatalf("the listing has changed:\n%s", diff)
	}
}

func TestTheHostsListingLoadsAgain(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	for seed := range uint64(4) {
		world := l.randomWorld(seed)
		l.load(world)
		for _, n := range l.nodes {
			n.reloadListing(t)
		}
		l.compare(fmt.Sprint("seed ", seed), l.probes(world))
	}
}

func TestAWholeLoadLeavesNothingOfWhatWasThere(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	n, world := l.nodes[1], l.randomWorld(1)
	l.load(world)
	want := n.listing()
	for _, damage := range []string{
		"flush table inet cleat_policy",
		"insert rule inet cleat_policy forward_ingress ip saddr { 10.0.0.1, 10.0.0.2 } accept",
		"add element inet cleat_policy self4 { 10.0.0.1 . 10.0.0.2 }",
		"add chain inet cleat_policy forward_egress { policy drop; }",
		"add chain bridge cleat_policy foreign { type filter hook forward priority 0; policy drop; }",
		"add table inet cleat_policy { flags dormant; }",
		"flush chain inet cleat_policy input_egress; delete chain inet cleat_policy input_egress; add chain inet cleat_policy input_egress",
		"flush table inet cleat_policy; delete set inet cleat_policy self4; add set inet cleat_policy self4 { type inet_service; }",
	} {
		l.load(l.randomWorld(2))
		n.Sh("nft '%s'", damage)
		n.restart()
		l.load(world)
		if diff := cmp.Diff(want, n.listing()); diff != "" {
			t.Fatalf("after %q:\n%s", damage, diff)
		}
	}
}

// onlyFrom lets one pod reach one port of the namespace red.
func onlyFrom(name, app string, port source.Port) *policytest.NetworkPolicy {
	peer := source.Peer{NamespaceSelector: new(policy.Selector), PodSelector: &policy.Selector{MatchLabels: policy.Labels{"app": app}}}
	return &policytest.NetworkPolicy{Namespace: "red", Name: name, Spec: source.NetworkPolicy{Ingress: []source.Rule{{From: []source.Peer{peer}, Ports: []source.Port{port}}}}}
}

func numbered(protocol string, number int64) source.Port {
	return source.Port{Protocol: protocol, Port: source.PortID{Number: number}}
}

func TestAPodWithManyPolicies(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	policies := []*policytest.NetworkPolicy{onlyFrom("last", "pod1", numbered("TCP", 80))}
	for _, count := range []int{31, 32, 200} {
		for len(policies) < count {
			policies = append(policies, onlyFrom(fmt.Sprint("filler", len(policies)), "pod3", numbered("UDP", int64(80+len(policies)))))
		}
		world := l.fixed(policies...)
		l.load(world)
		l.compare(fmt.Sprint(count, " policies"), l.probes(world))
	}
}

func TestAWholeLoadUnderTrafficChangesNoVerdict(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	const open, closed = 90, 91
	world := l.fixed(onlyFrom("open", "pod1", numbered("UDP", open)))
	l.load(world)
	l.compare("at first", l.probes(world))
	n, server := l.nodes[0], l.ends[0]
	allowed, denied := server.Count(open), server.Count(closed)
	stop := l.ends[1].Stream(server.Addresses, 0, open, closed)
	defer stop()
	for range *seeds {
		n.restart()
		n.load()
	}
	if sent := stop(); allowed() != sent || denied() != 0 {
		t.Errorf("of %d datagrams each, %d allowed ones and %d denied ones arrived", sent, allowed(), denied())
	}
}

func TestOtherProtocolsPassOnlyByARuleWithNoPorts(t *testing.T) {
	t.Parallel()
	l := newLab(t, 2)
	anyPort := onlyFrom("any", "pod1", source.Port{})
	anyPort.Spec.Ingress[0].Ports = nil
	l.load(l.fixed(anyPort, onlyFrom("tcp", "pod3", source.Port{})))
	for _, server := range []policytest.End{l.ends[0], l.ends[2]} {
		pings := func(timeout string) (script string) {
			return fmt.Sprintf("busybox ping -c 1 -W %s %s & busybox ping -c 1 -W %[1]s %[3]s && echo answered; wait $! && echo answered; true", timeout, server.Addresses[0], server.Addresses[1])
		}
		if allowed, denied := l.ends[1].Sh("%s", pings("10")), l.ends[3].Sh("%s", pings("1")); strings.Count(allowed, "answered") != 2 || strings.Contains(denied, "answered") {
			t.Errorf("the pod with a rule for all ports got\n%s\nand the pod with a rule for TCP\n%s", allowed, denied)
		}
	}
}
