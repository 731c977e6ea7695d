package policytest

import (
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// Calico is the objects that count only in a cluster that has Calico's kinds.
type Calico struct {
	Policies []CalicoPolicy
	Tiers    map[string]source.CalicoTier
	Sets     []NetworkSet
	Accounts []ServiceAccount
	Slices   []EndpointSlice
	Release  source.CalicoRelease
}

// CalicoPolicy is a global one unless it has a namespace.
type CalicoPolicy struct {
	Namespace, Name string
	Staged          bool
	Spec            source.CalicoPolicy
}

// NetworkSet is a global one unless it has a namespace.
type NetworkSet struct {
	Namespace, Name string
	Labels          policy.Labels
	Nets            []string
}

// ServiceAccount is one as a user writes it.
type ServiceAccount struct {
	Namespace, Name string
	Labels          policy.Labels
}

// EndpointSlice is some of a Service's endpoints.
type EndpointSlice struct {
	Namespace, Name, Service string
	source.EndpointSlice
}

// Translation returns the specification in the type of its kind.
func (p CalicoPolicy) Translation() source.Spec {
	switch global := p.Namespace == ""; {
	case global && p.Staged:
		return source.StagedGlobalNetworkPolicy{CalicoPolicy: p.Spec}
	case global:
		return source.GlobalNetworkPolicy{CalicoPolicy: p.Spec}
	case p.Staged:
		return source.StagedNetworkPolicy{CalicoPolicy: p.Spec}
	}
	return source.CalicoNetworkPolicy{CalicoPolicy: p.Spec}
}

// Model translates it.
func (p CalicoPolicy) Model() *policy.Policy {
	return p.Translation().Translate(source.Meta{Namespace: p.Namespace, Name: p.Name})
}

// calicoKinds has one policy of each kind.
var calicoKinds = []CalicoPolicy{{}, {Staged: true}, {Namespace: "any"}, {Namespace: "any", Staged: true}}

func (c *Calico) withTrialsEnforced() *Calico {
	if c == nil {
		return nil
	}
	enforced := *c
	enforced.Policies = slices.Clone(c.Policies)
	for i := range enforced.Policies {
		enforced.Policies[i].Staged = false
	}
	return &enforced
}

// withCalicoLabels returns the world with the labels that the agent adds to pods and namespaces.
func (w World) withCalicoLabels() World {
	w.Pods, w.Namespaces = slices.Clone(w.Pods), maps.Clone(w.Namespaces)
	for i, pod := range w.Pods {
		w.Pods[i] = new(*pod)
		w.Pods[i].Labels = source.CalicoPodLabels(pod)
	}
	for name, labels := range w.Namespaces {
		w.Namespaces[name] = source.CalicoLabels(name, labels)
	}
	return w
}

// Tell replaces all of a cluster's objects that only Calico's policies depend on.
func (c *Calico) Tell(cluster *policy.Cluster) {
	tiers, accounts := map[string]policy.Tier{}, map[policy.ID]policy.Labels{}
	for name, tier := range c.Tiers {
		tiers[name] = tier.Translate(name)
	}
	cluster.SetTiers(tiers)
	for _, a := range c.Accounts {
		accounts[policy.ID{Namespace: a.Namespace, Name: a.Name}] = source.CalicoLabels(a.Name, a.Labels)
	}
	cluster.SetServiceAccounts(accounts)
	sets := map[policy.Kind][]*policy.AddressSet{source.NetworkSetKind: nil, source.GlobalNetworkSetKind: nil, source.EndpointSliceKind: nil}
	for _, s := range c.Sets {
		set := source.NetworkSet{Nets: s.Nets}.Translate(s.Namespace, s.Name, s.Labels)
		sets[set.Kind] = append(sets[set.Kind], set)
	}
	for _, s := range c.Slices {
		sets[source.EndpointSliceKind] = append(sets[source.EndpointSliceKind], s.Translate(s.Namespace, s.Name, s.Service))
	}
	for kind, all := range sets {
		cluster.SetAddressSets(kind, all)
	}
}
