package bgp

import (
	"context"
	"net/netip"
	"reflect"
	"sync"

	"github.com/cleatnet/cleat/internal/cluster/calico/peering"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// services follows Services and their endpoints, for a cluster that advertises any.
type services struct {
	stop context.CancelFunc

	mu sync.Mutex
	// Each map is nil until its kind is listed.
	specs     map[objectName]peering.Service
	endpoints map[objectName]readiness
}

type objectName struct{ namespace, name string }

// readiness is all that matters of an EndpointSlice.
type readiness struct {
	service          string
	ready, readyHere bool
}

type serviceObject struct {
	Metadata kube.Meta
	Spec     struct {
		ClusterIPs, ExternalIPs []string
		ExternalTrafficPolicy   string
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP string } }
	}
}

func (o serviceObject) Identity() kube.Meta { return o.Metadata }

func (o serviceObject) view() peering.Service {
	// A headless Service has the cluster IP "None", and a load balancer may have only a host name.
	parse := func(texts ...string) (addresses []netip.Addr) {
		for _, text := range texts {
			if addr, err := netip.ParseAddr(text); err == nil {
				addresses = append(addresses, addr.Unmap())
			}
		}
		return addresses
	}
	service := peering.Service{
		ClusterIPs: parse(o.Spec.ClusterIPs...), ExternalIPs: parse(o.Spec.ExternalIPs...), TrafficPolicy: o.Spec.ExternalTrafficPolicy,
	}
	for _, ingress := range o.Status.LoadBalancer.Ingress {
		service.LoadBalancerIPs = append(service.LoadBalancerIPs, parse(ingress.IP)...)
	}
	return service
}

type sliceObject struct {
	Metadata struct {
		kube.Meta
		Labels struct {
			Service string `json:"kubernetes.io/service-name"`
		}
	}
	Endpoints []struct {
		NodeName   string
		Conditions struct{ Ready *bool }
	}
}

func (o sliceObject) Identity() kube.Meta { return o.Metadata.Meta }

func (o sliceObject) readiness(node string) readiness {
	r := readiness{service: o.Metadata.Labels.Service}
	for _, endpoint := range o.Endpoints {
		if ready := endpoint.Conditions.Ready; ready == nil || *ready {
			r.ready, r.readyHere = true, r.readyHere || endpoint.NodeName == node
		}
	}
	return r
}

func followServices(ctx context.Context, client *kube.Client, node string, changed func()) *services {
	s := new(services)
	ctx, s.stop = context.WithCancel(ctx)
	go feedInto(&s.mu, &s.specs, "/api/v1/services", serviceObject.view, changed).Follow(ctx, client)
	go feedInto(&s.mu, &s.endpoints, "/apis/discovery.k8s.io/v1/endpointslices",
		func(o sliceObject) readiness { return o.readiness(node) }, changed).Follow(ctx, client)
	return s
}

// feedInto returns a feed that keeps a view of each object in a map, and reports only the changes that the view shows.
func feedInto[T kube.Object, V any](mu *sync.Mutex, views *map[objectName]V, path string, view func(T) V, changed func()) kube.Feed[T] {
	nameOf := func(object T) objectName { return objectName{object.Identity().Namespace, object.Identity().Name} }
	return kube.Feed[T]{
		Path: path,
		Replace: func(objects []T, _ string) {
			mu.Lock()
			defer mu.Unlock()
			*views = make(map[objectName]V, len(objects))
			for _, object := range objects {
				(*views)[nameOf(object)] = view(object)
			}
			changed()
		},
		Change: func(object T, deleted bool) {
			mu.Lock()
			defer mu.Unlock()
			if name, now := nameOf(object), view(object); deleted {
				delete(*views, name)
				changed()
			} else if !reflect.DeepEqual((*views)[name], now) {
				(*views)[name] = now
				changed()
			}
		},
	}
}

// all returns the Services, in no order.
func (s *services) all() (all []peering.Service, listed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.specs == nil || s.endpoints == nil {
		return nil, false
	}
	merged := map[objectName]readiness{}
	for name, one := range s.endpoints {
		service := objectName{name.namespace, one.service}
		merged[service] = readiness{ready: merged[service].ready || one.ready, readyHere: merged[service].readyHere || one.readyHere}
	}
	for name, service := range s.specs {
		service.Ready, service.ReadyHere = merged[name].ready, merged[name].readyHere
		all = append(all, service)
	}
	return all, true
}
