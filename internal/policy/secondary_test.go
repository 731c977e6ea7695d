package policy_test

import (
	"net/netip"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/policytest"
)

// The pod db allows the pod web of its own node. A pod on another node has web's address too.
func TestAnAddressThatTwoPodsHaveOnASecondaryNetwork(t *testing.T) {
	const network = "shop/lan"
	named := func(name string) ledger.Pod { return ledger.Pod{Namespace: "shop", Name: name} }
	fromWeb := []source.Rule{{From: []source.Peer{{PodSelector: &policy.Selector{MatchLabels: policy.Labels{"app": "web"}}}}}}
	for _, nodeLocal := range []bool{false, true} {
		cluster := policy.NewCluster(here)
		cluster.SetPolicy((&policytest.MultiPolicy{
			NetworkPolicy: policytest.NetworkPolicy{Namespace: "shop", Name: "db", Spec: source.NetworkPolicy{Ingress: fromWeb}},
			Networks:      []string{network},
		}).Model())
		var interfaces []policy.Interface
		for i, name := range []string{"web", "db"} {
			cluster.SetPod(&policy.Pod{Pod: named(name), Node: here, Labels: policy.Labels{"app": name}})
			interfaces = append(interfaces, policy.Interface{Pod: named(name), Network: network, Addresses: addressesOf(i + 1),
				NodeLocal: nodeLocal})
		}
		cluster.SetInterfaces(interfaces)
		allowed := func() bool {
			return !cluster.ForbidsThrough(interfaces[1],
				policytest.Flow{From: addressesOf(1)[0], To: addressesOf(2)[0]}.Question(), policy.Ingress)
		}
		expect.Equal(t, "the verdict at first", allowed(), true)
		expect.Equal(t, "the pods to publish", len(cluster.Unpublished()), 2)

		cluster.SetPod(&policy.Pod{Pod: named("other"), Node: "there", Secondary: map[string][]netip.Addr{network: addressesOf(1)}})
		expect.Equal(t, "the verdict with both", allowed(), nodeLocal)
		cluster.RemovePod(named("other"))
		expect.Equal(t, "the verdict once the other has gone", allowed(), true)

		// What this node has published counts for nothing here, once the interface has gone.
		cluster.SetPod(&policy.Pod{Pod: named("web"), Node: here, Labels: policy.Labels{"app": "web"},
			Secondary: map[string][]netip.Addr{network: addressesOf(1)}})
		expect.Equal(t, "the pods to publish", len(cluster.Unpublished()), 1)
		cluster.SetInterfaces(interfaces[1:])
		expect.Equal(t, "the verdict with no interface", allowed(), false)
		expect.Equal(t, "the pods to publish", len(cluster.Unpublished()), 2)
	}
}

// Each rise of the version makes the agent read its ledger, and resolve the rules of every interface again.
func TestOnlyWhatConcernsAnInterfaceRaisesTheVersion(t *testing.T) {
	cluster := policy.NewCluster(here)
	plain := policytest.NetworkPolicy{Namespace: "shop", Name: "db"}
	multi := policytest.MultiPolicy{NetworkPolicy: plain, Networks: []string{"shop/lan"}}
	rises := func(change func()) bool {
		before := cluster.SecondaryVersion()
		change()
		return cluster.SecondaryVersion() != before
	}
	expect.Equal(t, "the rise with no interface", rises(func() {
		cluster.SetNamespace("shop", policy.Labels{})
		cluster.SetPolicy(multi.Model())
		cluster.SetPod(&policy.Pod{Node: "there", Secondary: map[string][]netip.Addr{"shop/lan": addressesOf(1)}})
	}), false)
	expect.Equal(t, "the rises", []bool{
		rises(func() { cluster.SetInterfaces([]policy.Interface{{Network: "shop/lan"}}) }),
		rises(func() { cluster.SetPolicy(plain.Model()) }),
		rises(func() { cluster.RemovePolicy(multi.Model().ID) }),
		rises(func() { cluster.SetInterfaces(nil) }),
	}, []bool{true, false, true, true})
}
