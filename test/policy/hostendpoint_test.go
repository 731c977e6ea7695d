package policy

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/nft"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

func (l *hostLab) randomWorld(seed uint64) policytest.HostWorld {
	dice := policytest.NewDice(seed)
	for _, link := range hostLabLinks {
		dice.Addresses = slices.Concat(dice.Addresses, l.hosts[link].Addresses, l.services[link])
	}
	return dice.HostWorld(l.base, l.hosts["eth1"].Addresses)
}

// judge returns the evaluator's verdict, and what it would be with the policies on trial.
func (l *hostLab) judge(d policytest.Datagram) (allowed, onTrial bool) {
	allowed, onTrial = true, true
	for _, r := range l.cluster.JudgePassage(policy.Passage{Node: "node", In: d.In, Out: d.Out, DialledOut: d.DialledOut,
		FromPod: d.In == policytest.PodLink, ToPod: d.Out == policytest.PodLink, Flow: flowOf(d.From, d.To), Dialled: flowOf(d.From, d.Dialled),
	}, l.settings) {
		allowed, onTrial = allowed && r.Allowed, onTrial && r.Allowed == (r.Trial == nil)
	}
	return allowed, onTrial
}

func (l *hostLab) explainer() policy.Explainer {
	never := func(netip.Addr) bool { return false }
	return policy.Explainer{Cluster: l.cluster, Settings: l.settings, Own: l.owns, Masquerades: never, Tunnelled: never,
		LinkTo: func(addr netip.Addr) string {
			return map[bool]string{false: "eth0", true: "eth1"}[slices.Contains(l.hosts["eth1"].Addresses, addr)]
		}}
}

func (l *hostLab) explain(d policytest.Datagram) agentapi.Explanation {
	x := l.explainer()
	if d.Dialled == d.To {
		return x.Explain(flowOf(d.From, d.To))
	}
	all, err := x.ExplainFront(x.End(d.From.Addr()), d.From.Port(), policy.Front{AddrPort: d.Dialled, Protocol: ledger.UDP, Node: "node",
		Endpoints: []policy.Endpoint{{Address: d.To.Addr(), Node: "node", Ports: map[string]uint16{"": d.To.Port()}, Ready: true}}})
	if err != nil {
		l.Fatal(err)
	}
	return all[0]
}

func (l *hostLab) deniedOnTrial() (sum int) {
	l.Must(func() error {
		for reason := range nft.HostDenials() {
			packets, err := enforce.Denied(nft.TrialPrefix + reason)
			if sum += int(packets); err != nil {
				return err
			}
		}
		return nil
	})
	return sum
}

func TestHostEndpointsInModelJudgeAndKernel(t *testing.T) {
	t.Parallel()
	l, seen := newHostLab(t), map[string]int{}
	var world policytest.HostWorld
	for seed := range *seeds {
		// Most worlds keep the failsafe ports of the last, and so are loaded as a change.
		last := world
		if world = l.randomWorld(seed); seed%4 != 0 {
			world.Inbound, world.Outbound = last.Inbound, last.Outbound
		}
		l.tell(world)
		what := fmt.Sprintf("seed %d with %s", seed, cni.JSON(world))
		quiet, reported := map[policytest.Datagram]bool{}, map[policytest.Datagram]bool{}
		for _, d := range l.datagrams() {
			allowed, untracked := world.Judge(d, false)
			if untracked && d.Dialled != d.To {
				continue // It is not translated.
			}
			onTrial, _ := world.Judge(d, true)
			if got, gotOnTrial := l.judge(d); got != allowed || gotOnTrial != onTrial {
				t.Fatalf("%s: %+v: the model says %t and on trial %t, and the judge %t and %t", what, d, allowed, onTrial, got, gotOnTrial)
			}
			// Only a Service tells the explainer that the node is between two machines outside.
			between := d.Dialled == d.To && strings.HasPrefix(d.In, "eth") && strings.HasPrefix(d.Out, "eth")
			if e := l.explain(d); !between && e.Allowed != allowed {
				t.Fatalf("%s: %+v: the model says %t, and the explanation %+v", what, d, allowed, e)
			}
			seen[fmt.Sprintf("in=%t out=%t allowed=%t", d.In != "", d.Out != "", allowed)]++
			if untracked {
				seen["untracked"]++
			}
			if allowed && !onTrial {
				reported[d], seen["trial"] = true, seen["trial"]+1
			} else {
				quiet[d] = allowed
			}
		}
		if len(reported) == 0 && !slices.ContainsFunc(world.Policies, func(p policytest.HostPolicy) bool { return p.Staged }) {
			l.deliver(what, quiet)
			continue
		}
		// A trial can also count a packet that a later stage drops.
		denied := maps.Clone(quiet)
		maps.DeleteFunc(denied, func(_ policytest.Datagram, allowed bool) bool { return allowed })
		maps.DeleteFunc(quiet, func(_ policytest.Datagram, allowed bool) bool { return !allowed })
		l.deliver(what, denied)
		before := l.deniedOnTrial()
		l.deliver(what, quiet)
		between := l.deniedOnTrial()
		l.deliver(what, reported)
		if got := l.deniedOnTrial() - between; between != before || got < len(reported) {
			t.Fatalf("%s: the trial counted %d packets that it allows, and %d of %d that it denies", what, between-before, got, len(reported))
		}
	}
	t.Log(seen)
	if len(seen) != 8 || slices.Min(slices.Collect(maps.Values(seen))) < int(*seeds) {
		t.Error("the dice are too one-sided to prove much")
	}
}

func TestAHostEndpointCannotLockANodeOut(t *testing.T) {
	t.Parallel()
	l := newHostLab(t)
	const pod = policytest.PodLink
	for _, link := range []string{"", "eth0", "eth1"} {
		l.hosts[link].Answer(22, 80, 443, 4789, 6443)
	}
	tcp := func(probes []policytest.Probe) []policytest.Probe {
		return slices.DeleteFunc(probes, func(p policytest.Probe) bool { return p.Protocol != ledger.TCP })
	}
	udp := func(probes []policytest.Probe) []policytest.Probe {
		return slices.DeleteFunc(probes, func(p policytest.Probe) bool { return p.Protocol != ledger.UDP })
	}
	l.tell(l.written(nil, `{"selector": "has(host)"}`))
	untouched := l.listing()
	l.send(l.probes("eth0", "", 80, true), l.probes("", "eth0", 80, true))

	// Nothing is allowed, and no neighbour is known yet behind eth1.
	l.cluster.SetTunnelPeers([]netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), kernel.SingleIP(l.hosts["eth0"].Addresses[1])})
	l.tell(l.written([]policytest.HostEndpoint{{Link: "*"}}), func(s *policy.Settings) { s.TunnelPorts = []uint16{4789} })
	closed := slices.Concat(
		tcp(l.probes("eth1", "", 22, true)), tcp(l.probes("", "eth1", 6443, true)), l.probes("", "", 80, true),
		udp(l.probes("eth1", "", 22, false)), l.probes("", "eth1", 22, false), l.probes("eth0", "", 80, false), l.probes("", "eth0", 80, false),
		udp(l.probes("eth0", "", 4789, true)), udp(l.probes("", "eth0", 4789, true)), l.probes("eth1", "", 4789, false), l.probes("", "eth1", 4789, false),
		l.probes(pod, "", 80, true), l.probes("", pod, 80, true), l.probes("eth0", pod, 80, true), l.probes("eth0", "eth1", 80, true))
	l.send(closed)

	l.tell(l.written([]policytest.HostEndpoint{{Link: "*"}}), func(s *policy.Settings) { s.Host.SkipIPv6, s.Host.DenyFromPods = true, true })
	probes := l.probes("eth0", "", 80, false)
	for i := range probes {
		probes[i].Allowed = probes[i].From.Is6()
	}
	l.send(probes, l.probes(pod, "", 80, false), l.probes("", pod, 80, true))

	// Felix skips a policy that it cannot read. Even with no failsafe port, only the policy with no fault closes a way to repair it.
	broken := l.written([]policytest.HostEndpoint{{Link: "eth0", Profiles: []string{"projectcalico-default-allow"}}},
		`{"selector": "app = 'web'", "tier": "kube-admin", "doNotTrack": true, "applyOnForward": true,
			"ingress": [{"action": "Deny"}], "egress": [{"action": "Deny"}]}`,
		`{"selector": "has(host)", "ingress": [{"action": "Allow", "source": {"selector": "has("}}]}`,
		`{"selector": "has(host)", "tier": "kube-baseline", "ingress": [{"action": "Deny", "protocol": "TCP", "destination": {"ports": [443]}}]}`)
	broken.Inbound, broken.Outbound = []policytest.HostPort{}, []policytest.HostPort{}
	l.tell(broken)
	l.forgetConnections()
	probes = slices.Concat(tcp(l.probes("eth0", "", 22, true)), tcp(l.probes("", "eth0", 443, true)),
		l.probes("eth0", "", 443, false), l.probes("eth0", "", 80, false), l.probes("", "eth0", 22, false))
	l.send(probes)
	for _, probe := range probes {
		if e := l.explainer().Explain(probe.Question()); e.Allowed != probe.Allowed {
			t.Errorf("%s is explained as %+v", probe.Flow, e)
		}
	}

	// The early stages deny everything but the untracked port 80 of eth0, and the journal and nft can both load that again.
	l.tell(l.written([]policytest.HostEndpoint{{Link: "eth0"}, {Link: "eth1"}},
		`{"selector": "host == 'eth0'", "doNotTrack": true, "applyOnForward": true,
			"ingress": [{"action": "Allow", "protocol": "TCP", "destination": {"ports": [80]}}, {"action": "Deny"}],
			"egress": [{"action": "Allow", "protocol": "TCP", "source": {"ports": [80]}}, {"action": "Deny"}]}`,
		`{"selector": "has(host)", "preDNAT": true, "applyOnForward": true, "types": ["Ingress"], "ingress": [{"action": "Deny"}]}`,
		`{"selector": "host == 'eth1'", "applyOnForward": true}`))
	early := slices.Concat(tcp(l.probes("eth0", "", 80, true)), udp(l.probes("eth0", "", 80, false)), l.probes("eth1", "", 80, false),
		tcp(l.probes("eth0", "", 22, true)), tcp(l.probes("eth1", "", 22, true)), tcp(l.probes("", "eth0", 6443, true)))
	l.Sh("ip neigh flush all")
	l.forgetConnections()
	l.send(early)
	l.Must(func() error {
		return enforce.DeleteFlows(func(flow agentapi.Flow) bool {
			if flow.Port == 80 && flow.Protocol == ledger.TCP && slices.Contains(l.hosts["eth0"].Addresses, flow.From.Address) {
				t.Errorf("%+v is tracked", flow)
			}
			return false
		})
	})
	before := l.listing()
	l.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	if diff := cmp.Diff(before, l.listing()); diff != "" {
		t.Errorf("nft has loaded other rules:\n%s", diff)
	}
	l.Sh("nft flush ruleset")
	l.Must(func() error { _, err := ruleset.Restore(ledger.FromEnvironment()); return err })
	if diff := cmp.Diff(before, l.listing()); diff != "" {
		t.Errorf("the journal has other rules:\n%s", diff)
	}
	l.send(early)

	l.tell(l.written(nil, `{"selector": "has(host)"}`))
	if diff := cmp.Diff(untouched, l.listing()); diff != "" {
		t.Errorf("the last endpoint has left rules:\n%s", diff)
	}
	if text := strings.Join(untouched, "\n"); strings.Contains(text, "host_") || strings.Contains(text, "mark") {
		t.Errorf("a node with no endpoint has rules for one:\n%s", text)
	}
}
