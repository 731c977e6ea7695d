package policy

import (
	"encoding"
	"fmt"
	"slices"
)

// Labels are the labels of a pod, a namespace or a node.
type Labels = map[string]string

// Selector picks objects by their labels. The zero value picks all.
type Selector struct {
	MatchLabels      Labels        `json:"matchLabels,omitempty"`
	MatchExpressions []Requirement `json:"matchExpressions,omitempty"`
}

// Requirement is one test in a Selector.
type Requirement struct {
	Key      string   `json:"key"`
	Operator string   `json:"operator"`
	Values   []string `json:"values,omitempty"`
}

// Matches reports whether the labels pass every test. An operator that is not known passes none.
func (s *Selector) Matches(labels Labels) bool {
	for key, wanted := range s.MatchLabels {
		if value, has := labels[key]; !has || value != wanted {
			return false
		}
	}
	for _, r := range s.MatchExpressions {
		value, has := labels[r.Key]
		listed := has && slices.Contains(r.Values, value)
		if passes := r.Operator == "In" && listed || r.Operator == "NotIn" && !listed ||
			r.Operator == "Exists" && has || r.Operator == "DoesNotExist" && !has; !passes {
			return false
		}
	}
	return true
}

// Match is the result of a test whose facts may be incomplete. A rule allows only on Yes, and denies on Maybe too.
type Match int

// The results, from the weakest to the strongest.
const (
	No Match = iota
	Maybe
	Yes
)

// Opposite returns the result of the opposite test.
func (m Match) Opposite() Match { return Yes - m }

func matchOf(holds bool) Match {
	if holds {
		return Yes
	}
	return No
}

// Entity is what a Filter can know of a pod, an address set or a host's interface.
type Entity struct {
	// Namespace is empty for what is cluster-wide. NamespaceLabels is nil while they are not known.
	Namespace       string
	NamespaceLabels Labels
	Labels          Labels
	// AccountLabels are those of a pod's service account, if the cluster has that.
	AccountLabels Labels
	// Unknown says that nothing but the namespace is known.
	Unknown bool
}

// Filter is a test that a Selector cannot express. A translation supplies it, and it never changes.
type Filter interface {
	Match(Entity) Match
	// Two filters with the same text give the same results. MarshalText returns that text too.
	fmt.Stringer
	encoding.TextMarshaler
}

// Pods selects the pods that pass all of its tests.
type Pods struct {
	// Namespace, if set, is the only one that counts. Namespaces, if set, tests the labels of a pod's namespace.
	Namespace  string
	Namespaces *Selector
	Selector   Selector
	Filter     Filter `json:",omitempty"`
}

// MatchNamespace tests a namespace, whose labels are nil while they are not known.
func (p *Pods) MatchNamespace(name string, labels Labels) Match {
	switch {
	case p.Namespace != "" && p.Namespace != name:
		return No
	case p.Namespaces == nil:
		return Yes
	case labels == nil:
		return Maybe
	}
	return matchOf(p.Namespaces.Matches(labels))
}

func (p *Pods) match(c candidate) Match {
	match := p.MatchNamespace(c.Namespace, c.namespace)
	if match != No && p.Filter != nil {
		match = min(match, c.matchFilter(p.Filter))
	}
	if match == No || c.Unknown {
		return min(match, Maybe)
	}
	return min(match, matchOf(p.Selector.Matches(c.Labels)))
}

func (c candidate) matchFilter(filter Filter) Match {
	return filter.Match(Entity{Namespace: c.Namespace, NamespaceLabels: c.namespace, Labels: c.Labels,
		AccountLabels: c.account, Unknown: c.Unknown})
}
