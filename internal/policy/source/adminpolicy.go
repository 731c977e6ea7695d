package source

import "github.com/cleatnet/cleat/internal/policy"

// AdminNetworkPolicy is the specification of the older kind that became ClusterNetworkPolicy's Admin tier. It has no Tier.
type AdminNetworkPolicy ClusterNetworkPolicy

// Kind implements Spec.
func (AdminNetworkPolicy) Kind() policy.Kind { return "AdminNetworkPolicy" }

// Translate implements Spec.
func (s AdminNetworkPolicy) Translate(meta Meta) *policy.Policy {
	s.Tier = admin
	return ClusterNetworkPolicy(s).translate(s.Kind(), meta)
}

// BaselineAdminNetworkPolicy is the specification of the older kind that became the Baseline tier. It has no Tier or Priority.
type BaselineAdminNetworkPolicy ClusterNetworkPolicy

// lastPriority is the highest that a ClusterNetworkPolicy can have.
const lastPriority = 1000

// Kind implements Spec.
func (BaselineAdminNetworkPolicy) Kind() policy.Kind { return "BaselineAdminNetworkPolicy" }

// Translate implements Spec. The policy comes after every ClusterNetworkPolicy of the tier, as the cluster's last word.
func (s BaselineAdminNetworkPolicy) Translate(meta Meta) *policy.Policy {
	s.Tier, s.Priority = baseline, lastPriority+1
	return ClusterNetworkPolicy(s).translate(s.Kind(), meta)
}

// AdminPort has one field set.
type AdminPort struct {
	PortNumber *PortNumber `json:"portNumber,omitempty"`
	PortRange  *PortRange  `json:"portRange,omitempty"`
	NamedPort  string      `json:"namedPort,omitempty"`
}

// PortNumber is one port of a protocol.
type PortNumber struct {
	Protocol string `json:"protocol"`
	Port     int64  `json:"port"`
}

func (p AdminPort) translate() ([]policy.Port, error) {
	switch {
	case p.NamedPort != "":
		return portsNamed(p.NamedPort), nil
	case p.PortRange != nil:
		return p.PortRange.translate()
	case p.PortNumber != nil:
		return PortRange{p.PortNumber.Protocol, p.PortNumber.Port, p.PortNumber.Port}.translate()
	}
	return nil, errUnknownPort
}
