package policy_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// calicoCluster returns a random cluster with Calico's kinds, and flows in it.
func calicoCluster(seed uint64) (world policytest.World, flows []policytest.Flow) {
	dice := policytest.NewDice(seed, "red", "blue")
	dice.Addresses = policytest.Addresses("192.0.2.9", "2001:db8::9")
	var pods []*policy.Pod
	for n := range 4 {
		pods = append(pods, &policy.Pod{Pod: ledger.Pod{Namespace: dice.Namespaces[n%2], Name: fmt.Sprint(n)},
			Node: here, Addresses: addressesOf(n)})
		dice.Addresses = append(dice.Addresses, addressesOf(n)...)
	}
	for world = dice.CalicoWorld(pods); len(flows) < 60; {
		from, to := dice.IntN(len(dice.Addresses)), dice.IntN(len(dice.Addresses))
		flow := policytest.Ping(dice.Addresses[from], dice.Addresses[to&^1|from&1], uint8(dice.IntN(2)))
		switch protocol := policytest.Pick[ledger.Protocol](dice, "tcp", "tcp", "udp", "sctp", "icmp", "47"); {
		case protocol == "47":
			flow = policytest.Flow{From: flow.From, To: flow.To, Protocol: protocol}
		case protocol != "icmp":
			flow = policytest.Flow{From: flow.From, To: flow.To, Protocol: protocol,
				Port: policytest.Pick(dice, policytest.Ports...), SourcePort: policytest.Pick(dice, dice.SourcePorts...)}
		}
		flows = append(flows, flow)
	}
	return world, flows
}

// One cluster goes through all the worlds, so its caches must keep up too.
func TestJudgeAgreesWithCalicosModel(t *testing.T) {
	t.Parallel()
	cluster := policy.NewCluster(here)
	for seed := range uint64(120) {
		world, flows := calicoCluster(seed)
		world.Tell(cluster)
		tried := world.WithTrialsEnforced()
		for _, flow := range flows {
			want, e := world.Allows(flow), cluster.Judge(flow.Question(), nobody)
			if cut := cluster.Forbids(flow.Question(), nobody); e.Allowed != want || cut == want {
				t.Fatalf("seed %d: %s: the model says allowed = %t, the judge %+v, and Forbids %t in %s",
					seed, flow, want, e, cut, cni.JSON(world))
			} else if want := tried.Allows(flow); want != (cmp.Or(e.Egress.Trial, &e.Egress).Allowed &&
				cmp.Or(e.Ingress.Trial, &e.Ingress).Allowed) {
				t.Fatalf("seed %d: %s: with its trials enforced, the model says allowed = %t, and the judge %+v", seed, flow, want, e)
			}
		}
	}
}

// Whatever a rule negates, a missing or a stale fact about a peer may only take rights away.
func TestDoubtNeverAllowsWhatCalicoWouldDeny(t *testing.T) {
	t.Parallel()
	lost := 0
	for seed := range uint64(120) {
		world, flows := calicoCluster(seed)
		cluster, unsure := policy.NewCluster(here), world.Pods[0]
		cluster.SetNetworks(networks)
		world.Tell(cluster)
		switch other, _ := calicoCluster(seed + 1); seed % 3 {
		case 0:
			cluster.RemovePod(unsure.Pod)
		case 1:
			other.Pods[1].Name, other.Pods[1].Addresses = "earlier", unsure.Addresses
			cluster.SetPod(other.Pods[1])
		default:
			cluster.SetNamespace(unsure.Namespace, nil)
		}
		for _, flow := range flows {
			e := cluster.Judge(flow.Question(), nobody)
			// The pod's own node knows it, and judges its side.
			from, to := slices.Contains(unsure.Addresses, flow.From), slices.Contains(unsure.Addresses, flow.To)
			for d, allowed := range map[policy.Direction]bool{policy.Egress: e.Egress.Allowed, policy.Ingress: e.Ingress.Allowed} {
				if d == policy.Egress && from || d == policy.Ingress && to {
					continue
				} else if want := world.Permits(d, flow); allowed && !want {
					t.Fatalf("seed %d: %s is allowed for %s, which the complete facts deny: %+v in %s", seed, flow, d, e, cni.JSON(world))
				} else if want && !allowed {
					lost++
				}
			}
		}
	}
	if lost == 0 {
		t.Error("no doubt has mattered")
	}
}
