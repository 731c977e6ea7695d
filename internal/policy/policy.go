// Package policy is Kubernetes' NetworkPolicy: what it says of a connection, and
// the nftables ruleset that says the same. It is pure: nothing here touches a host.
package policy

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Labels are the labels of a pod or a namespace.
type Labels = map[string]string

// Selector picks pods or namespaces. The zero value picks all.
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

// Direction is the direction of a connection, as the selected pod sees it.
type Direction string

// The directions.
const (
	Ingress Direction = "ingress"
	Egress  Direction = "egress"
)

var directions = []Direction{Egress, Ingress}

// Policy is a NetworkPolicy. It is never changed once a Cluster has it.
type Policy struct {
	Namespace, Name string
	Spec
}

// Spec is a policy's specification, as the API has it.
type Spec struct {
	PodSelector Selector `json:"podSelector"`
	Ingress     []Rule   `json:"ingress,omitempty"`
	Egress      []Rule   `json:"egress,omitempty"`
	PolicyTypes []string `json:"policyTypes,omitempty"`
}

// Rule allows any of its peers on any of its ports. An empty list stands for all.
type Rule struct {
	From  []Peer `json:"from,omitempty"`
	To    []Peer `json:"to,omitempty"`
	Ports []Port `json:"ports,omitempty"`
}

// Peer is a block of addresses, or pods.
type Peer struct {
	PodSelector       *Selector `json:"podSelector,omitempty"`
	NamespaceSelector *Selector `json:"namespaceSelector,omitempty"`
	IPBlock           *IPBlock  `json:"ipBlock,omitempty"`
}

// IPBlock is a network, except for some of its subnets.
type IPBlock struct {
	CIDR   string   `json:"cidr"`
	Except []string `json:"except,omitempty"`
}

// Port selects a protocol's ports by number, range or name. With neither a number nor a name, it selects all of them.
type Port struct {
	Protocol string `json:"protocol,omitempty"`
	Port     PortID `json:"port,omitzero"`
	EndPort  uint16 `json:"endPort,omitempty"`
}

// PortID is a number or a name.
type PortID struct {
	Number uint16
	Name   string
}

// UnmarshalJSON accepts a number or a string.
func (p *PortID) UnmarshalJSON(text []byte) error {
	if strings.HasPrefix(string(text), `"`) {
		return json.Unmarshal(text, &p.Name)
	}
	return json.Unmarshal(text, &p.Number)
}

// MarshalJSON writes the name if there is one, and otherwise the number.
func (p PortID) MarshalJSON() ([]byte, error) {
	if p.Name != "" {
		return json.Marshal(p.Name)
	}
	return json.Marshal(p.Number)
}

// ProtocolNamed converts the API's name of a protocol. An empty name means TCP.
func ProtocolNamed(name string) ledger.Protocol {
	return ledger.Protocol(strings.ToLower(cmp.Or(name, "tcp")))
}

func (p *Policy) String() string { return p.Namespace + "/" + p.Name }

// isolates reports whether the policy applies to a direction.
func (p *Policy) isolates(d Direction) bool {
	if len(p.PolicyTypes) == 0 {
		return d == Ingress || len(p.Egress) > 0
	}
	return slices.ContainsFunc(p.PolicyTypes, func(name string) bool { return strings.EqualFold(name, string(d)) })
}

func (p *Policy) rules(d Direction) []Rule {
	if !p.isolates(d) {
		return nil
	} else if d == Ingress {
		return p.Ingress
	}
	return p.Egress
}

func (r Rule) peers(d Direction) []Peer {
	if d == Ingress {
		return r.From
	}
	return r.To
}

// covers reports whether a peer of a policy in one namespace takes pods from another, whose labels are nil while they are not known.
// A peer of a kind that is not known takes none.
func (p Peer) covers(own, namespace string, labels Labels) bool {
	if p.NamespaceSelector != nil {
		return labels != nil && p.NamespaceSelector.Matches(labels)
	}
	return p.PodSelector != nil && namespace == own
}

// picks reports whether the peer selects a pod, given that it covers the pod's namespace.
func (p Peer) picks(pod *Pod) bool {
	return !pod.Unknown && (p.PodSelector == nil || p.PodSelector.Matches(pod.Labels))
}

// span is a run of addresses.
type span struct{ first, last netip.Addr }

func (s span) contains(addr netip.Addr) bool { return !addr.Less(s.first) && !s.last.Less(addr) }
