package source

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
)

// NetworksAnnotation lists the NetworkAttachmentDefinitions that a MultiNetworkPolicy is for.
const NetworksAnnotation = "k8s.v1.cni.cncf.io/policy-for"

// MultiNetworkPolicy is the specification of k8s.cni.cncf.io's MultiNetworkPolicy, which is NetworkPolicy's.
type MultiNetworkPolicy NetworkPolicy

// Kind implements Spec.
func (MultiNetworkPolicy) Kind() policy.Kind { return "MultiNetworkPolicy" }

var (
	definitionName = regexp.MustCompile(`^[a-z0-9][-a-z0-9]*/[a-z0-9][-a-z0-9.]*$`)
	spacedSlash    = regexp.MustCompile(`\s*/\s*`)
)

// Translate implements Spec. The API server checks much less of this kind than of a NetworkPolicy.
func (s MultiNetworkPolicy) Translate(meta Meta) *policy.Policy {
	unknown := slices.IndexFunc(s.PolicyTypes, func(name string) bool {
		return !strings.EqualFold(name, string(policy.Ingress)) && !strings.EqualFold(name, string(policy.Egress))
	})
	spec, selectorErr := NetworkPolicy(s), checkSelectors(&s.PodSelector)
	if unknown >= 0 {
		spec.PolicyTypes = []string{string(policy.Ingress), string(policy.Egress)}
	}
	p := spec.Translate(meta)
	if p.Kind = s.Kind(); unknown >= 0 {
		addFault(p, "policyTypes has %.40q, not Ingress or Egress, so the policy applies to both", s.PolicyTypes[unknown])
	}
	if selectorErr != nil {
		addFault(p, "podSelector: %v, so the policy isolates every pod that it may mean, and allows nothing", selectorErr)
		p.Subject.Selector = validPart(s.PodSelector)
		for d := range p.Rules {
			p.Rules[d] = nil
		}
	}
	for name := range strings.SplitSeq(meta.Annotations[NetworksAnnotation], ",") {
		name = spacedSlash.ReplaceAllString(strings.TrimSpace(name), "/")
		full := name
		if !strings.Contains(name, "/") {
			full = meta.Namespace + "/" + name
		}
		if definitionName.MatchString(full) {
			p.Networks = append(p.Networks, full)
		} else if name != "" {
			addFault(p, "the annotation %s has %.80q, which is not [NAMESPACE/]NAME", NetworksAnnotation, name)
		}
	}
	slices.Sort(p.Networks)
	if p.Networks = slices.Compact(p.Networks); len(p.Networks) == 0 {
		addFault(p, "the annotation %s names no network, so the policy does nothing", NetworksAnnotation)
		clear(p.Rules) // Otherwise it would be for the pod network.
	}
	return p
}
