package policytest

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// World is a cluster's objects.
type World struct {
	Namespaces      map[string]policy.Labels
	Nodes           map[string]*policy.Node
	Pods            []*policy.Pod
	Policies        []*NetworkPolicy
	ClusterPolicies []*ClusterPolicy
	MultiPolicies   []*MultiPolicy
	Lookups         []Lookup `json:"-"`
	// Calico is nil unless the cluster has its kinds.
	Calico *Calico `json:",omitempty"`
}

// Lookup is an answer that a pod has had from a trusted resolver.
type Lookup struct {
	Pod   []netip.Addr
	Name  string
	Given []netip.Addr
}

// NetworkPolicy is one as a user writes it.
type NetworkPolicy struct {
	Namespace, Name string
	Trial           bool
	Spec            source.NetworkPolicy
}

// ClusterPolicy is a policy of a cluster-wide kind, as a user writes it.
type ClusterPolicy struct {
	Kind  policy.Kind
	Name  string
	Trial bool
	Spec  source.ClusterNetworkPolicy
}

// The cluster-wide kinds.
const (
	ClusterKind  policy.Kind = "ClusterNetworkPolicy"
	AdminKind    policy.Kind = "AdminNetworkPolicy"
	BaselineKind policy.Kind = "BaselineAdminNetworkPolicy"
)

// Annotations returns those of a policy that is on trial, or is not.
func Annotations(trial bool) map[string]string {
	return map[string]string{source.TrialAnnotation: strconv.FormatBool(trial)}
}

// Model translates it.
func (p *NetworkPolicy) Model() *policy.Policy {
	return p.Spec.Translate(source.Meta{Namespace: p.Namespace, Name: p.Name, Annotations: Annotations(p.Trial)})
}

// Model translates it.
func (p *ClusterPolicy) Model() *policy.Policy {
	return map[policy.Kind]source.Spec{
		ClusterKind: p.Spec, AdminKind: source.AdminNetworkPolicy(p.Spec), BaselineKind: source.BaselineAdminNetworkPolicy(p.Spec),
	}[p.Kind].Translate(source.Meta{Name: p.Name, Annotations: Annotations(p.Trial)})
}

// WithTrialsEnforced returns the world as it would be if no policy were on trial.
func (w World) WithTrialsEnforced() World {
	w.Policies, w.ClusterPolicies = slices.Clone(w.Policies), slices.Clone(w.ClusterPolicies)
	for i, p := range w.Policies {
		w.Policies[i] = &NetworkPolicy{Namespace: p.Namespace, Name: p.Name, Spec: p.Spec}
	}
	for i, p := range w.ClusterPolicies {
		w.ClusterPolicies[i] = &ClusterPolicy{Kind: p.Kind, Name: p.Name, Spec: p.Spec}
	}
	w.Calico = w.Calico.withTrialsEnforced()
	return w
}

// Tell replaces what a cluster has heard from the API.
func (w World) Tell(cluster *policy.Cluster) {
	if w.Calico != nil {
		w = w.withCalicoLabels()
		w.Calico.Tell(cluster)
	}
	// A node that the world lacks has no podCIDR, so it can have any address.
	nodes := map[string]*policy.Node{}
	for _, pod := range w.Pods {
		nodes[pod.Node] = new(policy.Node)
	}
	maps.Copy(nodes, w.Nodes)
	cluster.SetNodes(nodes)
	cluster.SetNamespaces(w.Namespaces)
	cluster.SetPods(w.Pods)
	w.TellPolicies(cluster)
}

// TellPolicies replaces only the cluster's policies.
func (w World) TellPolicies(cluster *policy.Cluster) {
	byKind := map[policy.Kind][]*policy.Policy{policy.NetworkPolicy: nil, ClusterKind: nil, AdminKind: nil, BaselineKind: nil, MultiKind: nil}
	byKind[source.StagedKubernetesNetworkPolicy{}.Kind()] = nil
	for _, p := range w.MultiPolicies {
		byKind[MultiKind] = append(byKind[MultiKind], p.Model())
	}
	for _, p := range w.Policies {
		model := p.Model()
		if p.Trial && w.Calico != nil {
			model = source.StagedKubernetesNetworkPolicy{NetworkPolicy: p.Spec}.Translate(source.Meta{Namespace: p.Namespace, Name: p.Name})
		}
		byKind[model.Kind] = append(byKind[model.Kind], model)
	}
	for _, p := range w.ClusterPolicies {
		byKind[p.Kind] = append(byKind[p.Kind], p.Model())
	}
	if w.Calico != nil {
		for _, p := range calicoKinds {
			byKind[p.Translation().Kind()] = nil
		}
		for _, p := range w.Calico.Policies {
			model := p.Model()
			byKind[model.Kind] = append(byKind[model.Kind], model)
		}
	}
	for kind, all := range byKind {
		for i := 0; i < len(all) && w.Calico != nil; i++ {
			all[i] = w.Calico.Release.Place(all[i])
		}
		cluster.SetPolicies(kind, "", all)
	}
}

// PodAddresses returns the nth pod's address in 10.0.0.0/16, and in fd00::/64.
func PodAddresses(n int) []netip.Addr {
	return Addresses(fmt.Sprintf("10.0.%d.%d", n/256, n%256), fmt.Sprintf("fd00::%x", n))
}

// Tag returns the tag of the nth attachment.
func Tag(n int) ledger.Tag { return ledger.Key{ContainerID: fmt.Sprint(n)}.Tag() }
