package source

import (
	"fmt"

	"github.com/cleatnet/cleat/internal/policy"
)

// The kinds of address set.
const (
	NetworkSetKind       policy.Kind = "NetworkSet"
	GlobalNetworkSetKind policy.Kind = "GlobalNetworkSet"
	EndpointSliceKind    policy.Kind = "EndpointSlice"
)

// NetworkSet is the specification of Calico's NetworkSet and GlobalNetworkSet.
type NetworkSet struct {
	Nets []string `json:"nets,omitempty"`

	decodeErr error
}

// UnmarshalJSON leaves any fault to the translation.
func (s *NetworkSet) UnmarshalJSON(text []byte) error {
	type plain NetworkSet
	s.decodeErr = decodeStrictly(text, (*plain)(s))
	return nil
}

// Translate returns the set. It is a global one unless it has a namespace.
func (s NetworkSet) Translate(namespace, name string, labels policy.Labels) *policy.AddressSet {
	set := &policy.AddressSet{ID: policy.ID{Kind: GlobalNetworkSetKind, Namespace: namespace, Name: name}, Labels: labels}
	if namespace != "" {
		set.Kind, set.Labels = NetworkSetKind, withLabel(labels, namespaceLabel, namespace)
	}
	var err error
	set.Ranges, err = rangesOfNets(s.Nets)
	for _, err := range []error{s.decodeErr, err} {
		if err != nil {
			set.Faults = append(set.Faults, fmt.Sprintf("%.200v, so the set has only the networks that can be read", err))
		}
	}
	return set
}

// endpointPort is the name of every port in the sets of a Service's endpoints.
const endpointPort = "endpoint"

// EndpointSlice is what policies need of that kind. As in Calico, an endpoint counts whether or not it is ready.
type EndpointSlice struct {
	Endpoints []SliceEndpoint `json:"endpoints"`
	Ports     []SlicePort     `json:"ports,omitempty"`
}

// SliceEndpoint is one endpoint of a Service.
type SliceEndpoint struct {
	Addresses []string `json:"addresses"`
}

// SlicePort is a port that all of a slice's endpoints have.
type SlicePort struct {
	Protocol string `json:"protocol,omitempty"`
	Port     uint16 `json:"port,omitempty"`
}

// Translate returns the slice as one of its Service's sets.
func (s EndpointSlice) Translate(namespace, name, service string) *policy.AddressSet {
	set := &policy.AddressSet{ID: policy.ID{Kind: EndpointSliceKind, Namespace: namespace, Name: name}, Service: namespace + "/" + service}
	for _, endpoint := range s.Endpoints {
		for _, text := range endpoint.Addresses {
			// A slice can have DNS names instead, which no proxy uses. Its addresses are not merged, since each has the ports.
			ranges, _ := rangesOfNets([]string{text})
			set.Ranges = append(set.Ranges, ranges...)
		}
	}
	for _, port := range s.Ports {
		if port.Port != 0 {
			set.Ports = append(set.Ports,
				policy.NamedPort{Name: endpointPort, Protocol: policy.ProtocolNamed(port.Protocol), Number: port.Port})
		}
	}
	return set
}
