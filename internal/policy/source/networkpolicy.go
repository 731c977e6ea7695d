package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
)

// NetworkPolicy is the specification of networking.k8s.io's NetworkPolicy.
type NetworkPolicy struct {
	PodSelector policy.Selector `json:"podSelector"`
	Ingress     []Rule          `json:"ingress,omitempty"`
	Egress      []Rule          `json:"egress,omitempty"`
	PolicyTypes []string        `json:"policyTypes,omitempty"`
}

// Rule allows any of its peers on any of its ports. An empty list stands for all.
type Rule struct {
	From  []Peer `json:"from,omitempty"`
	To    []Peer `json:"to,omitempty"`
	Ports []Port `json:"ports,omitempty"`
}

// Peer is a block of addresses, or pods.
type Peer struct {
	PodSelector       *policy.Selector `json:"podSelector,omitempty"`
	NamespaceSelector *policy.Selector `json:"namespaceSelector,omitempty"`
	IPBlock           *IPBlock         `json:"ipBlock,omitempty"`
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
	EndPort  int64  `json:"endPort,omitempty"`
}

// PortID is a number or a name.
type PortID struct {
	Number int64
	Name   string
	// Invalid has the JSON of anything else. The API server lets 0, "" and some fractions into a custom kind.
	Invalid string
}

// UnmarshalJSON never fails, since that would end the decoding of the whole policy.
func (p *PortID) UnmarshalJSON(text []byte) error {
	_, _ = json.Unmarshal(text, &p.Name), json.Unmarshal(text, &p.Number) // At most one of them fits.
	if *p == (PortID{}) && string(text) != "null" {
		p.Invalid = string(text)
	}
	return nil
}

// MarshalJSON writes the name if there is one, and otherwise the number.
func (p PortID) MarshalJSON() ([]byte, error) {
	if p.Name != "" {
		return json.Marshal(p.Name)
	}
	return json.Marshal(p.Number)
}

// networkPolicyOrder is the place that Calico gives them among its own policies of the default tier.
const networkPolicyOrder = 1000

// Kind implements Spec.
func (NetworkPolicy) Kind() policy.Kind { return policy.NetworkPolicy }

// Translate implements Spec. Every rule allows, so a peer or port that cannot be read fails closed by matching nothing.
func (s NetworkPolicy) Translate(meta Meta) *policy.Policy {
	p := newPolicy(s.Kind(), meta)
	p.Tier, p.Order = defaultTier, networkPolicyOrder
	p.Subject = policy.Pods{Namespace: meta.Namespace, Selector: s.PodSelector}
	for _, d := range policy.Directions {
		if !s.isolates(d) {
			continue
		}
		p.Rules[d] = nil
		for i, written := range inDirection(d, s.Ingress, s.Egress) {
			rule := policy.Rule{Action: policy.Allow}
			note := func(err error) {
				if err != nil {
					addFault(p, "%s rule %d: %v, so that part of the rule allows nothing", d, i+1, err)
				}
			}
			for _, peer := range inDirection(d, written.From, written.To) {
				translated, err := peer.translate(meta.Namespace)
				rule.Peers = append(rule.Peers, translated)
				note(err)
			}
			for _, port := range written.Ports {
				translated, err := port.translate()
				rule.Ports = append(rule.Ports, translated)
				note(err)
			}
			p.Rules[d] = append(p.Rules[d], rule)
		}
	}
	return p
}

func inDirection[T any](d policy.Direction, ingress, egress T) T {
	if d == policy.Ingress {
		return ingress
	}
	return egress
}

// isolates reports whether the policy applies to a direction.
func (s NetworkPolicy) isolates(d policy.Direction) bool {
	if len(s.PolicyTypes) == 0 {
		return d == policy.Ingress || len(s.Egress) > 0
	}
	return slices.ContainsFunc(s.PolicyTypes, func(name string) bool { return strings.EqualFold(name, string(d)) })
}

func (p Peer) translate(namespace string) (policy.Peer, error) {
	if p.IPBlock != nil {
		ranges, err := rangesOf(p.IPBlock.CIDR, p.IPBlock.Except...)
		return policy.Peer{Ranges: ranges}, err
	} else if p.PodSelector == nil && p.NamespaceSelector == nil {
		return policy.Peer{}, errUnknownPeer
	} else if err := checkSelectors(p.PodSelector, p.NamespaceSelector); err != nil {
		return policy.Peer{}, err
	}
	pods := &policy.Pods{Namespaces: p.NamespaceSelector, Selector: *cmp.Or(p.PodSelector, new(policy.Selector))}
	if p.NamespaceSelector == nil {
		pods.Namespace = namespace
	}
	return policy.Peer{Pods: pods}, nil
}

func (p Port) translate() (policy.Port, error) {
	switch {
	case p.Port.Invalid != "":
		return policy.Port{}, fmt.Errorf("the port %.40s is not a name, or a number from 1 to 65535", p.Port.Invalid)
	case p.Port.Number != 0:
		return portRange(p.Protocol, p.Port.Number, cmp.Or(p.EndPort, p.Port.Number))
	case p.EndPort != 0:
		return policy.Port{}, errors.New("an endPort needs a port's number to start from")
	}
	port, err := allPorts(p.Protocol)
	if err == nil {
		port.Name = p.Port.Name
	}
	return port, err
}
