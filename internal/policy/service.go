package policy

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Service has the fields of a Service that kube-proxy uses.
type Service struct {
	Namespace, Name, ExternalName string
	// ClusterIPs is empty for a headless Service. ExternalIPs includes the addresses of its load balancer.
	ClusterIPs, ExternalIPs []netip.Addr
	// BalancerIPs take only clients in SourceRanges, if any of those is of their family.
	BalancerIPs  []netip.Addr
	SourceRanges []netip.Prefix
	Ports        []ServicePort
	// InternalLocal and ExternalLocal are its traffic policies: a node then uses only its own endpoints.
	InternalLocal, ExternalLocal bool
}

// ServicePort is a port of a Service.
type ServicePort struct {
	Name             string
	Protocol         ledger.Protocol
	Number, NodePort uint16
}

// Endpoint is where a Service leads.
type Endpoint struct {
	Address netip.Addr
	Node    string
	// Ports has the number for each of the Service's ports, by name.
	Ports map[string]uint16
	// Ready is false for one that is terminating, and so is used only when no other is left.
	Ready bool
}

func (s *Service) String() string { return s.Namespace + "/" + s.Name }

// Front is an address and port that are translated before any policy sees them.
type Front struct {
	netip.AddrPort
	Protocol ledger.Protocol
	// Service is nil for a pod's host port.
	Service  *Service
	PortName string
	// Node is set if only that node translates it.
	Node string
	// Endpoints are where it leads.
	Endpoints []Endpoint
}

func (f Front) String() string {
	switch {
	case f.Service == nil:
		return fmt.Sprintf("host port %d of node %s", f.Port(), f.Node)
	case f.Node != "":
		return fmt.Sprintf("node port %d of Service %s on node %s", f.Port(), f.Service, f.Node)
	default:
		return fmt.Sprintf("Service %s (%s)", f.Service, f.AddrPort)
	}
}

// external reports whether it is a way in for clients outside the cluster.
func (f Front) external() bool {
	return f.Service != nil && !slices.Contains(f.Service.ClusterIPs, f.Addr())
}

// admits reports whether kube-proxy's own filter lets a client in.
func (f Front) admits(client netip.Addr) bool {
	if f.Service == nil || f.Node != "" || !slices.Contains(f.Service.BalancerIPs, f.Addr()) {
		return true
	}
	limited := slices.ContainsFunc(f.Service.SourceRanges, func(p netip.Prefix) bool { return p.Addr().Is4() == client.Is4() })
	return !limited || kernel.Covers(f.Service.SourceRanges, kernel.SingleIP(client))
}

// treatment says whether the translating node uses only its own endpoints, and whether it hides the client from those of other nodes.
func (f Front) treatment(fromPod, fromSameNode bool) (local, masqueraded bool) {
	switch {
	case f.Service == nil:
		return true, false
	case !f.external():
		return f.Service.InternalLocal, !fromPod
	case !f.Service.ExternalLocal:
		return false, true
	case fromPod || fromSameNode:
		return false, !fromPod // The external traffic policy does not apply to these clients.
	default:
		return true, false
	}
}

// FrontAt returns the front for a port on one of the Service's own addresses, without its endpoints.
func (s *Service) FrontAt(at netip.AddrPort, protocol ledger.Protocol) (Front, error) {
	var offered []string
	for _, port := range s.Ports {
		if port.Number == at.Port() && port.Protocol == protocol {
			return Front{AddrPort: at, Protocol: protocol, Service: s, PortName: port.Name}, nil
		}
		offered = append(offered, fmt.Sprintf("%d/%s", port.Number, port.Protocol))
	}
	return Front{}, fmt.Errorf("the Service %s has no port %d/%s; it has %v", s, at.Port(), protocol, offered)
}

// FindFront returns the front at an address and port, if there is one. The caller fills in a Service's endpoints. node is the
// node that has the address, if any.
func (c *Cluster) FindFront(services []*Service, at netip.AddrPort,
	protocol ledger.Protocol, node string) (front Front, found bool, err error) {
	for _, s := range services {
		// Several Services can share an external address.
		if own := slices.Contains(s.ClusterIPs, at.Addr()); own || slices.Contains(s.ExternalIPs, at.Addr()) {
			if front, err = s.FrontAt(at, protocol); err == nil || own {
				return front, err == nil, err
			}
		}
		for _, port := range s.Ports {
			if node != "" && port.NodePort == at.Port() && port.Protocol == protocol {
				return Front{AddrPort: at, Protocol: protocol, Service: s, PortName: port.Name, Node: node}, true, nil
			}
		}
	}
	for pod := range c.pods.all {
		for _, port := range pod.HostPorts {
			bound := port.Address.IsValid() && !port.Address.IsUnspecified()
			if pod.Node != node || port.Number != at.Port() || port.Protocol != protocol || bound && port.Address != at.Addr() {
				continue
			}
			for _, addr := range c.AddressesOf(pod) {
				front.Endpoints = append(front.Endpoints,
					Endpoint{Address: addr, Node: node, Ports: map[string]uint16{"": port.Target}, Ready: true})
			}
		}
	}
	front.AddrPort, front.Protocol, front.Service, front.Node = at, protocol, nil, node
	return front, len(front.Endpoints) > 0, nil
}

// usable returns the endpoints among which kube-proxy chooses, in order. With a node, it chooses among that node's.
func (f Front) usable(node string) []Endpoint {
	all := slices.DeleteFunc(slices.Clone(f.Endpoints), func(e Endpoint) bool {
		return e.Address.Is4() != f.Addr().Is4() || e.Ports[f.PortName] == 0 || node != "" && e.Node != node
	})
	if slices.ContainsFunc(all, func(e Endpoint) bool { return e.Ready }) {
		all = slices.DeleteFunc(all, func(e Endpoint) bool { return !e.Ready })
	}
	slices.SortFunc(all, func(a, b Endpoint) int { return a.Address.Compare(b.Address) })
	return slices.CompactFunc(all, func(a, b Endpoint) bool { return a.Address == b.Address })
}
