package flows

import (
	"context"
	"net/netip"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/base/ipproto"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

type serviceObject struct {
	Metadata kube.Meta
	Spec     struct {
		ClusterIPs, ExternalIPs []string
		Ports                   []struct {
			Protocol       string
			Port, NodePort uint16
		}
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP string } }
	}
}

func (s serviceObject) Identity() kube.Meta { return s.Metadata }

// frontend is an address and a port of a Service. A node port has no address.
type frontend struct {
	netip.AddrPort
	protocol ipproto.Name
}

func (s serviceObject) frontends() (all []frontend) {
	addresses := append(append([]string{}, s.Spec.ClusterIPs...), s.Spec.ExternalIPs...)
	for _, balancer := range s.Status.LoadBalancer.Ingress {
		addresses = append(addresses, balancer.IP)
	}
	for _, port := range s.Spec.Ports {
		protocol := ipproto.Name(strings.ToLower(port.Protocol))
		if port.NodePort != 0 {
			all = append(all, frontend{netip.AddrPortFrom(netip.Addr{}, port.NodePort), protocol})
		}
		for _, text := range addresses {
			if addr, err := netip.ParseAddr(text); err == nil {
				all = append(all, frontend{netip.AddrPortFrom(addr, port.Port), protocol})
			}
		}
	}
	return all
}

// services has the names of the cluster's Services. It is empty unless follow runs.
type services struct {
	mu          sync.Mutex
	names       map[frontend]string
	frontendsOf map[string][]frontend
}

func (s *services) follow(ctx context.Context, client *kube.Client) {
	kube.Feed[serviceObject]{
		Path: "/api/v1/services",
		Replace: func(objects []serviceObject, _ string) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.names, s.frontendsOf = map[frontend]string{}, map[string][]frontend{}
			for _, object := range objects {
				s.set(object, false)
			}
		},
		Change: func(object serviceObject, deleted bool) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.set(object, deleted)
		},
	}.Follow(ctx, client)
}

func (s *services) set(object serviceObject, deleted bool) {
	name := object.Metadata.Namespace + "/" + object.Metadata.Name
	for _, old := range s.frontendsOf[name] {
		if s.names[old] == name {
			delete(s.names, old)
		}
	}
	if delete(s.frontendsOf, name); deleted {
		return
	}
	s.frontendsOf[name] = object.frontends()
	for _, one := range s.frontendsOf[name] {
		s.names[one] = name
	}
}

// at names the Service that a client has dialled, if any. onNode says that the address is this node's.
func (s *services) at(dialled netip.AddrPort, protocol ipproto.Name, onNode bool) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := s.names[frontend{dialled, protocol}]
	if name == "" && onNode {
		return s.names[frontend{netip.AddrPortFrom(netip.Addr{}, dialled.Port()), protocol}]
	}
	return name
}
