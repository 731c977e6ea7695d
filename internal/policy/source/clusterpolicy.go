package source

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
)

// ClusterNetworkPolicy is the specification of policy.networking.k8s.io's kind of that name, in v1beta1 and v1alpha2.
type ClusterNetworkPolicy struct {
	Tier     string        `json:"tier,omitempty"`
	Priority int64         `json:"priority"`
	Subject  PodSet        `json:"subject"`
	Ingress  []ClusterRule `json:"ingress,omitempty"`
	Egress   []ClusterRule `json:"egress,omitempty"`
}

// The values of its Tier.
const admin, baseline = "Admin", "Baseline"

// PodSet is whole namespaces, or some of their pods.
type PodSet struct {
	Namespaces *policy.Selector `json:"namespaces,omitempty"`
	Pods       *NamespacedPods  `json:"pods,omitempty"`
}

// NamespacedPods selects pods in selected namespaces.
type NamespacedPods struct {
	NamespaceSelector policy.Selector `json:"namespaceSelector"`
	PodSelector       policy.Selector `json:"podSelector"`
}

// ClusterRule is a rule of a cluster-wide kind.
type ClusterRule struct {
	Name      string        `json:"name,omitempty"`
	Action    string        `json:"action"`
	From      []ClusterPeer `json:"from,omitempty"`
	To        []ClusterPeer `json:"to,omitempty"`
	Protocols []Protocol    `json:"protocols,omitempty"`
	// Ports is what the older kinds have in place of Protocols.
	Ports []AdminPort `json:"ports,omitempty"`
}

// ClusterPeer has one field set. An ingress rule can have only the PodSet.
type ClusterPeer struct {
	PodSet
	Nodes       *policy.Selector `json:"nodes,omitempty"`
	Networks    []string         `json:"networks,omitempty"`
	DomainNames []string         `json:"domainNames,omitempty"`

	decodeErr error
}

// UnmarshalJSON leaves any fault to the translation.
func (p *ClusterPeer) UnmarshalJSON(text []byte) error {
	type plain ClusterPeer
	p.decodeErr = decodeStrictly(text, (*plain)(p))
	return nil
}

// Protocol has one field set.
type Protocol struct {
	TCP                  *ProtocolPorts `json:"tcp,omitempty"`
	UDP                  *ProtocolPorts `json:"udp,omitempty"`
	SCTP                 *ProtocolPorts `json:"sctp,omitempty"`
	DestinationNamedPort string         `json:"destinationNamedPort,omitempty"`

	decodeErr error
}

// UnmarshalJSON leaves any fault to the translation.
func (p *Protocol) UnmarshalJSON(text []byte) error {
	type plain Protocol
	p.decodeErr = decodeStrictly(text, (*plain)(p))
	return nil
}

// ProtocolPorts is what a rule tests in one protocol.
type ProtocolPorts struct {
	DestinationPort struct {
		Number int64      `json:"number,omitempty"`
		Range  *PortRange `json:"range,omitempty"`
	} `json:"destinationPort"`
}

// PortRange has both of its ends. Only the older kinds give it a protocol.
type PortRange struct {
	Protocol string `json:"protocol,omitempty"`
	Start    int64  `json:"start"`
	End      int64  `json:"end"`
}

// Kind implements Spec.
func (ClusterNetworkPolicy) Kind() policy.Kind { return "ClusterNetworkPolicy" }

// Translate implements Spec.
func (s ClusterNetworkPolicy) Translate(meta Meta) *policy.Policy { return s.translate(s.Kind(), meta) }

func (s ClusterNetworkPolicy) translate(kind policy.Kind, meta Meta) *policy.Policy {
	p := newPolicy(kind, meta)
	p.Order = float64(s.Priority)
	var scopeErr error
	if p.Subject, scopeErr = s.Subject.translate(); scopeErr != nil {
		addFault(p, "subject: %v, so the policy applies to every pod that it may have meant, "+
			"its Accept rules match nothing, and its Pass rules deny", scopeErr)
	}
	if p.Tier = adminTier; s.Tier == baseline {
		p.Tier = baselineTier
	} else if s.Tier != admin {
		scopeErr = fmt.Errorf("the tier %.40q is not Admin or Baseline", s.Tier)
		addFault(p, "%v, so the policy is in Admin, its Accept rules match nothing, and its Pass rules deny", scopeErr)
	}
	for _, d := range policy.Directions {
		for i, written := range inDirection(d, s.Ingress, s.Egress) {
			rule, err := written.translate(d)
			switch {
			case rule.Action == policy.Allow && cmp.Or(err, scopeErr) != nil:
				if rule = closed(rule); err != nil {
					addFault(p, "%s rule %d: %v, so the rule matches nothing", d, i+1, err)
				}
			case err != nil:
				rule = closed(rule)
				addFault(p, "%s rule %d: %v, so the rule denies everything", d, i+1, err)
			case scopeErr != nil:
				rule.Action = policy.Deny
			}
			p.Rules[d] = append(p.Rules[d], rule)
		}
	}
	return p
}

// translate returns, with an error, all the pods that may have been meant.
func (s PodSet) translate() (policy.Pods, error) {
	written := s.Pods
	if written == nil && s.Namespaces == nil {
		return policy.Pods{}, errors.New("it has no field that this version of Cleat knows")
	} else if written == nil {
		written = &NamespacedPods{NamespaceSelector: *s.Namespaces}
	}
	return policy.Pods{Namespaces: new(validPart(written.NamespaceSelector)), Selector: validPart(written.PodSelector)},
		checkSelectors(&written.NamespaceSelector, &written.PodSelector)
}

// actions has "Allow" for the older kinds.
var actions = map[string]policy.Action{"Accept": policy.Allow, "Allow": policy.Allow, "Deny": policy.Deny, "Pass": policy.Pass}

// translate returns the rule's name and action even with an error.
func (r ClusterRule) translate(d policy.Direction) (policy.Rule, error) {
	rule, peers := policy.Rule{Name: r.Name, Action: actions[r.Action]}, inDirection(d, r.From, r.To)
	if rule.Action == "" {
		return rule, fmt.Errorf("the action %.40q is not Accept, Deny or Pass", r.Action)
	} else if len(peers) == 0 {
		return rule, errors.New("it has no peer")
	}
	for _, written := range peers {
		peer, err := written.translate(d)
		switch {
		case err != nil:
			return rule, err
		case peer.Domains != nil && rule.Action != policy.Allow:
			return rule, errors.New("only an Accept rule can have domainNames")
		case written.decodeErr != nil:
			return rule, fmt.Errorf("this version of Cleat cannot read a peer (%.200w)", written.decodeErr)
		}
		rule.Peers = append(rule.Peers, peer)
	}
	protocols := make([]interface{ translate() ([]policy.Port, error) }, 0, len(r.Protocols)+len(r.Ports))
	for _, protocol := range r.Protocols {
		protocols = append(protocols, protocol)
	}
	for _, port := range r.Ports {
		protocols = append(protocols, port)
	}
	for _, written := range protocols {
		ports, err := written.translate()
		if err != nil {
			return rule, err
		}
		rule.Ports = append(rule.Ports, ports...)
	}
	for _, written := range r.Protocols {
		if written.decodeErr != nil {
			return rule, fmt.Errorf("this version of Cleat cannot read a protocol (%.200w)", written.decodeErr)
		}
	}
	return rule, nil
}

// domainPattern takes a name in lower case, with no final dot.
var domainPattern = regexp.MustCompile(`^(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]+$`)

func (p ClusterPeer) translate(d policy.Direction) (peer policy.Peer, _ error) {
	switch {
	case p.PodSet != PodSet{}:
		pods, err := p.PodSet.translate()
		return policy.Peer{Pods: &pods}, err
	case d == policy.Ingress:
	case p.Nodes != nil:
		return policy.Peer{Nodes: p.Nodes}, checkSelectors(p.Nodes)
	case len(p.Networks) > 0:
		for _, network := range p.Networks {
			ranges, err := rangesOf(network)
			if err != nil {
				return peer, err
			}
			peer.Ranges = append(peer.Ranges, ranges...)
		}
		return peer, nil
	case len(p.DomainNames) > 0:
		for _, written := range p.DomainNames {
			name := strings.ToLower(strings.TrimSuffix(written, "."))
			if !domainPattern.MatchString(name) {
				return peer, fmt.Errorf("%.80q is not a DNS name, or one with \"*.\" in front", written)
			}
			peer.Domains = append(peer.Domains, name)
		}
		return peer, nil
	}
	return peer, errUnknownPeer
}

func (p Protocol) translate() ([]policy.Port, error) {
	switch {
	case p.DestinationNamedPort != "":
		return portsNamed(p.DestinationNamedPort), nil
	case p.TCP != nil:
		return p.TCP.translate("TCP")
	case p.UDP != nil:
		return p.UDP.translate("UDP")
	case p.SCTP != nil:
		return p.SCTP.translate("SCTP")
	}
	return nil, errUnknownPort
}

// portsNamed returns a name in every protocol, since the container's port decides which one it is.
func portsNamed(name string) (ports []policy.Port) {
	for _, protocol := range protocols {
		ports = append(ports, policy.Port{Protocol: protocol, Name: name})
	}
	return ports
}

func (p ProtocolPorts) translate(protocol string) ([]policy.Port, error) {
	if ports := p.DestinationPort; ports.Range != nil {
		return PortRange{protocol, ports.Range.Start, ports.Range.End}.translate()
	} else if ports.Number != 0 {
		return PortRange{protocol, ports.Number, ports.Number}.translate()
	}
	return nil, errUnknownPort
}

func (r PortRange) translate() ([]policy.Port, error) {
	port, err := portRange(r.Protocol, r.Start, r.End)
	return []policy.Port{port}, err
}
