package source

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/policy"
)

// CalicoPolicy is what the specifications of Calico's NetworkPolicy, GlobalNetworkPolicy and their staged kinds have.
type CalicoPolicy struct {
	Tier                   string       `json:"tier,omitempty"`
	Order                  *float64     `json:"order,omitempty"`
	Selector               string       `json:"selector,omitempty"`
	ServiceAccountSelector string       `json:"serviceAccountSelector,omitempty"`
	Types                  []string     `json:"types,omitempty"`
	Ingress                []CalicoRule `json:"ingress,omitempty"`
	Egress                 []CalicoRule `json:"egress,omitempty"`
	// PerformanceHints change no verdict.
	PerformanceHints []string `json:"performanceHints,omitempty"`

	// Only the global kinds have these.
	NamespaceSelector string `json:"namespaceSelector,omitempty"`
	DoNotTrack        bool   `json:"doNotTrack,omitempty"`
	PreDNAT           bool   `json:"preDNAT,omitempty"`
	ApplyOnForward    bool   `json:"applyOnForward,omitempty"`

	// Only the staged kinds have this.
	StagedAction string `json:"stagedAction,omitempty"`

	decodeErr error
}

// UnmarshalJSON leaves any fault to the translation.
func (s *CalicoPolicy) UnmarshalJSON(text []byte) error {
	type plain CalicoPolicy
	s.decodeErr = decodeStrictly(text, (*plain)(s))
	return nil
}

type (
	// CalicoNetworkPolicy is for the pods of one namespace.
	CalicoNetworkPolicy struct{ CalicoPolicy }
	// GlobalNetworkPolicy is for any pods, and for host endpoints.
	GlobalNetworkPolicy struct{ CalicoPolicy }
	// StagedNetworkPolicy is a CalicoNetworkPolicy on trial.
	StagedNetworkPolicy struct{ CalicoPolicy }
	// StagedGlobalNetworkPolicy is a GlobalNetworkPolicy on trial.
	StagedGlobalNetworkPolicy struct{ CalicoPolicy }
	// StagedKubernetesNetworkPolicy is a NetworkPolicy on trial.
	StagedKubernetesNetworkPolicy struct {
		NetworkPolicy
		StagedAction string `json:"stagedAction,omitempty"`
	}
)

// Kind implements Spec. The group tells it from Kubernetes' kind, as it does for kubectl.
func (CalicoNetworkPolicy) Kind() policy.Kind { return "NetworkPolicy.projectcalico.org" }

// Kind implements Spec.
func (GlobalNetworkPolicy) Kind() policy.Kind { return "GlobalNetworkPolicy" }

// Kind implements Spec.
func (StagedNetworkPolicy) Kind() policy.Kind { return "StagedNetworkPolicy" }

// Kind implements Spec.
func (StagedGlobalNetworkPolicy) Kind() policy.Kind { return "StagedGlobalNetworkPolicy" }

// Kind implements Spec.
func (StagedKubernetesNetworkPolicy) Kind() policy.Kind { return "StagedKubernetesNetworkPolicy" }

// Translate implements Spec.
func (s CalicoNetworkPolicy) Translate(meta Meta) *policy.Policy { return s.translate(s.Kind(), meta) }

// Translate implements Spec.
func (s GlobalNetworkPolicy) Translate(meta Meta) *policy.Policy { return s.translate(s.Kind(), meta) }

// Translate implements Spec.
func (s StagedNetworkPolicy) Translate(meta Meta) *policy.Policy {
	return staged(s.translate(s.Kind(), meta), s.StagedAction)
}

// Translate implements Spec.
func (s StagedGlobalNetworkPolicy) Translate(meta Meta) *policy.Policy {
	return staged(s.translate(s.Kind(), meta), s.StagedAction)
}

// Translate implements Spec.
func (s StagedKubernetesNetworkPolicy) Translate(meta Meta) *policy.Policy {
	p := s.NetworkPolicy.Translate(meta)
	p.Kind = s.Kind()
	return staged(p, s.StagedAction)
}

// staged puts a policy on trial. One that only marks a deletion to come applies to nothing.
func staged(p *policy.Policy, action string) *policy.Policy {
	if p.Trial = true; action == "Delete" {
		clear(p.Rules)
	}
	return p
}

func (s CalicoPolicy) translate(kind policy.Kind, meta Meta) *policy.Policy {
	p := newPolicy(kind, meta)
	p.Tier, p.Order = tierNamed(cmp.Or(s.Tier, defaultTier.Name)), *cmp.Or(s.Order, new(math.Inf(1)))
	metaFaults := len(p.Faults)
	var scopeErr error
	if p.Subject, scopeErr = s.subject(meta.Namespace); scopeErr != nil {
		addFault(p, "%v, so the policy applies to all that it may have meant, its Allow rules match nothing, and its Pass rules deny",
			scopeErr)
	}
	directions, typesErr := s.directions()
	for _, d := range directions {
		p.Rules[d] = nil
		for i, written := range inDirection(d, s.Ingress, s.Egress) {
			rule, err := written.translate(meta.Namespace)
			switch {
			case err != nil:
				rule = closed(rule)
				addFault(p, "%s rule %d: %v, so the rule %s", d, i+1, err, effectOf(rule))
			case scopeErr != nil && rule.Action == policy.Pass:
				rule.Action = policy.Deny
			case scopeErr != nil && rule.Action == policy.Allow:
				rule = closed(rule)
			}
			p.Rules[d] = append(p.Rules[d], rule)
		}
	}
	if err := cmp.Or(s.decodeErr, typesErr); err != nil {
		FailClosed(p, err)
	}
	if meta.Namespace == "" {
		p.Host = &policy.HostScope{ApplyOnForward: s.ApplyOnForward, PreDNAT: s.PreDNAT, DoNotTrack: s.DoNotTrack,
			Unreadable: len(p.Faults) > metaFaults}
	}
	return p
}

func effectOf(closed policy.Rule) string {
	if closed.Action == policy.Deny {
		return "denies everything"
	}
	return "matches nothing"
}

// directions returns both with an error. With no types, a stored policy is for both too.
func (s CalicoPolicy) directions() (all []policy.Direction, _ error) {
	for _, name := range s.Types {
		d := policy.Direction(strings.ToLower(name))
		if !slices.Contains(policy.Directions, d) {
			return policy.Directions, fmt.Errorf("the type %.40q is not Ingress or Egress", name)
		} else if !slices.Contains(all, d) {
			all = append(all, d)
		}
	}
	if all == nil {
		return policy.Directions, nil
	}
	return all, nil
}

// subject leaves out a selector that it cannot read, so with an error it returns all that may have been meant.
func (s CalicoPolicy) subject(namespace string) (_ policy.Pods, err error) {
	var terms []selector.Selector
	add := func(field, text, prefix, presence string) {
		if text == "" {
			return
		}
		parsed, parseErr := parseSelector(field, text)
		if err = errors.Join(err, parseErr); parseErr != nil {
			parsed = selector.Selector{}
		}
		terms = append(terms, parsed.Prefixed(prefix))
		// Once a global policy asks for a namespace or an account, all() means all that have one.
		for i := 0; i < len(terms) && namespace == "" && presence != ""; i++ {
			terms[i] = terms[i].ReplacingAll(selector.Has(presence))
		}
	}
	add("selector", s.Selector, "", "")
	add("namespaceSelector", s.NamespaceSelector, namespacePrefix, namespaceLabel)
	add("serviceAccountSelector", s.ServiceAccountSelector, accountPrefix, accountLabel)
	return policy.Pods{Namespace: namespace, Filter: filterOf(terms...)}, err
}

func parseSelector(field, text string) (selector.Selector, error) {
	parsed, err := selector.Parse(text)
	if err != nil {
		return parsed, fmt.Errorf("%s: %.300w", field, err)
	}
	return parsed, nil
}

// CalicoTier is the specification of Calico's Tier.
type CalicoTier struct {
	Order         *float64 `json:"order,omitempty"`
	DefaultAction string   `json:"defaultAction,omitempty"`
}

// Translate returns the tier. Calico gives one with no order that of the default tier, and takes any action but Pass for Deny.
func (s CalicoTier) Translate(name string) policy.Tier {
	tier := policy.Tier{Name: name, Order: *cmp.Or(s.Order, &defaultTier.Order), Default: policy.Deny}
	if s.DefaultAction == "Pass" {
		tier.Default = policy.Pass
	}
	return tier
}

// tierNamed returns a tier as it is while the cluster has no object for it. Calico puts an unknown one after all others.
func tierNamed(name string) policy.Tier {
	for _, tier := range []policy.Tier{adminTier, defaultTier, baselineTier} {
		if tier.Name == name {
			return tier
		}
	}
	return policy.Tier{Name: name, Order: math.Inf(1), Default: policy.Deny, Undefined: true}
}
