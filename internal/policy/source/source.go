// Package source translates each policy API into the one model. Its types have the APIs' JSON form.
//
// A translation never fails. What cannot be enforced as written fails closed, and is described in the policy's Faults.
package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// TrialAnnotation puts a policy on trial if its value is true.
const TrialAnnotation = "cleat.trial"

// The tiers of Kubernetes' own APIs. They have the names and the orders that Calico gives them among its tiers.
var (
	adminTier    = policy.Tier{Name: "kube-admin", Order: 1e3, Default: policy.Pass}
	defaultTier  = policy.Tier{Name: "default", Order: 1e6, Default: policy.Deny}
	baselineTier = policy.Tier{Name: "kube-baseline", Order: 1e7, Default: policy.Pass}
)

// Meta is what a translation needs of an object's metadata.
type Meta struct {
	Namespace, Name string
	Annotations     map[string]string
}

// Spec is the specification of one kind of policy.
type Spec interface {
	Kind() policy.Kind
	Translate(Meta) *policy.Policy
}

// newPolicy returns a policy with no subject or rules yet.
func newPolicy(kind policy.Kind, meta Meta) *policy.Policy {
	p := &policy.Policy{
		ID:    policy.ID{Kind: kind, Namespace: meta.Namespace, Name: meta.Name},
		Rules: map[policy.Direction][]policy.Rule{},
	}
	if text, annotated := meta.Annotations[TrialAnnotation]; annotated {
		var err error
		if p.Trial, err = strconv.ParseBool(text); err != nil {
			addFault(p, `the annotation %s is %.40q, so the policy is enforced; set it to "true" or "false"`, TrialAnnotation, text)
		}
	}
	return p
}

func addFault(p *policy.Policy, format string, args ...any) {
	p.Faults = append(p.Faults, fmt.Sprintf(format, args...))
}

// FailClosed is for a policy that was translated from a specification of which only a part could be decoded.
func FailClosed(p *policy.Policy, cause error) {
	addFault(p, "%.200v, so the policy's rules allow nothing, and any Deny or Pass rule denies everything", cause)
	for _, rules := range p.Rules {
		for i, rule := range rules {
			rules[i] = closed(rule)
		}
	}
}

// closed returns what is enforced in place of a rule that cannot be read.
func closed(rule policy.Rule) policy.Rule {
	if rule.Action == policy.Allow || rule.Action == policy.Log {
		return policy.Rule{Name: rule.Name, Action: rule.Action, Peers: []policy.Peer{{}}}
	}
	return policy.Rule{Name: rule.Name, Action: policy.Deny}
}

// decodeStrictly fails on a field that is not known. Leaving one out of a peer or a protocol would widen its rule.
func decodeStrictly(text []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

var (
	errUnknownPeer = errors.New("a peer has no field that this version of Cleat knows")
	errUnknownPort = errors.New("a protocol or port has no field that this version of Cleat knows")
)

// checkRequirement refuses what the API server refuses in a built-in kind. It does not check the selectors of a CRD.
func checkRequirement(r policy.Requirement) error {
	switch takesValues := r.Operator == "In" || r.Operator == "NotIn"; {
	case !takesValues && r.Operator != "Exists" && r.Operator != "DoesNotExist":
		return fmt.Errorf("a selector has the operator %.40q, not In, NotIn, Exists or DoesNotExist", r.Operator)
	case takesValues && len(r.Values) == 0:
		return fmt.Errorf("a selector has the operator %s with no values", r.Operator)
	case !takesValues && len(r.Values) > 0:
		return fmt.Errorf("a selector has the operator %s, which takes no values", r.Operator)
	}
	return nil
}

// checkSelectors returns the first fault in any of the selectors, which may be nil.
func checkSelectors(selectors ...*policy.Selector) error {
	for _, selector := range selectors {
		if selector == nil {
			continue
		}
		for _, r := range selector.MatchExpressions {
			if err := checkRequirement(r); err != nil {
				return err
			}
		}
	}
	return nil
}

// validPart returns a selector without its faulty requirements. It selects at least what its author meant.
func validPart(s policy.Selector) policy.Selector {
	s.MatchExpressions = slices.DeleteFunc(slices.Clone(s.MatchExpressions),
		func(r policy.Requirement) bool { return checkRequirement(r) != nil })
	return s
}

// allPorts returns the ports of a protocol, as Kubernetes names it.
func allPorts(protocol string) (policy.Port, error) {
	if port := (policy.Port{Protocol: policy.ProtocolNamed(protocol)}); slices.Contains(protocols, port.Protocol) {
		return port, nil
	}
	return policy.Port{}, fmt.Errorf("the protocol %.40q is not TCP, UDP or SCTP", protocol)
}

var protocols = []ledger.Protocol{"tcp", "udp", "sctp"}

// portRange returns some ports of a protocol.
func portRange(protocol string, first, last int64) (policy.Port, error) {
	port, err := allPorts(protocol)
	if err != nil {
		return port, err
	} else if first < 1 || last < first || last > math.MaxUint16 {
		return policy.Port{}, fmt.Errorf("the ports %d to %d are not a range within 1 to 65535", first, last)
	}
	port.First, port.Last = uint16(first), uint16(last)
	return port, nil
}
