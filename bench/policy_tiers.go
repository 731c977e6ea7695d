package main

import (
	"fmt"
	"os"

	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const (
	// Of the ClusterNetworkPolicies, ten select every pod, one selects each team, and the others select one namespace each.
	clusterPolicies, globalPolicies = 100, 10
	clusterPoliciesPath             = "/apis/policy.networking.k8s.io/v1beta1/clusternetworkpolicies"
	// The benchmark runs in the project's root.
	clusterPolicyDefinition = "deploy/chart/kinds/policy/clusternetworkpolicies.yaml"
)

// installClusterPolicies installs the chart's definition of ClusterNetworkPolicy.
func installClusterPolicies(t nettest.TB, server *nettest.APIServer) error {
	var definition object
	text, err := os.ReadFile(clusterPolicyDefinition)
	if err == nil {
		err = yaml.Unmarshal(text, &definition)
	}
	if err == nil {
		err = server.Create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
	}
	if err != nil {
		return fmt.Errorf("install %s: %w", clusterPolicyDefinition, err)
	}
	nettest.Eventually(t, "the kind ClusterNetworkPolicy", func() bool { return server.Get(clusterPoliciesPath, nil) == nil })
	return nil
}

// clusterPolicy returns the ith ClusterNetworkPolicy. None decides the measured connection, which so meets all of its pods' rules.
func clusterPolicy(i int) object {
	everywhere := object{"namespaces": object{}}
	named := func(w workload) object {
		return object{"namespaces": matching("kubernetes.io/metadata.name", w.namespaceName())}
	}
	rule := func(action, key string, peer object, port int) object {
		r := object{"action": action, key: []object{peer}}
		if port != 0 {
			r["protocols"] = []object{{"tcp": object{"destinationPort": object{"number": port}}}}
		}
		return r
	}
	spec := object{"tier": "Admin", "priority": i, "subject": everywhere}
	teams := policyNamespaces / teamSize
	switch {
	case i == 0:
		spec["tier"], spec["ingress"] = "Baseline", []object{rule("Deny", "from", everywhere, 0)}
	case i == 1:
		spec["egress"] = []object{rule("Deny", "to", object{"nodes": object{}}, 10250)}
	case i < globalPolicies && i%2 == 0:
		spec["egress"] = []object{rule("Deny", "to", object{"networks": []string{fmt.Sprintf("198.51.100.%d/32", i)}}, 0)}
	case i < globalPolicies:
		spec["ingress"] = []object{rule("Accept", "from", named(workload{namespace: policyNamespaces - i}), 9090)}
	case i < globalPolicies+teams:
		// A team's own NetworkPolicies decide within the team, and no other team gets in.
		team := object{"namespaces": matching("team", workload{namespace: (i - globalPolicies) * teamSize}.team())}
		spec["priority"], spec["subject"] = 1000, team
		spec["ingress"] = []object{rule("Pass", "from", team, 0), rule("Deny", "from", everywhere, 0)}
	default:
		own := i - globalPolicies - teams
		spec["subject"] = named(workload{namespace: own})
		spec["ingress"] = []object{rule("Accept", "from", named(workload{namespace: (own + teamSize) % policyNamespaces}), 8080)}
		spec["egress"] = []object{rule("Deny", "to", object{"networks": []string{"0.0.0.0/0"}}, 25)}
	}
	return object{
		"apiVersion": "policy.networking.k8s.io/v1beta1", "kind": "ClusterNetworkPolicy",
		"metadata": object{"name": fmt.Sprint("cluster-", i)}, "spec": spec,
	}
}
