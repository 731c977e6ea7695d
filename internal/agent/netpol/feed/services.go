package feed

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/policy"
)

// Services are read only when a user asks about one, so they cost the API server no watch.

type serviceObject struct {
	Metadata kube.Meta
	Spec     struct {
		ClusterIPs, ExternalIPs                      []string
		LoadBalancerSourceRanges                     []string
		ExternalName                                 string
		InternalTrafficPolicy, ExternalTrafficPolicy string
		Ports                                        []struct {
			Name, Protocol string
			Port, NodePort uint16
		}
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP, IPMode string } }
	}
}

func (s serviceObject) Identity() kube.Meta { return s.Metadata }

// parseAll leaves out repeats, and text that is not an address, such as a headless Service's "None".
func parseAll(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		if addr, err := netip.ParseAddr(text); err == nil && !slices.Contains(parsed, addr.Unmap()) {
			parsed = append(parsed, addr.Unmap())
		}
	}
	return parsed
}

func (s serviceObject) model() *policy.Service {
	service := &policy.Service{
		Namespace: s.Metadata.Namespace, Name: s.Metadata.Name, ExternalName: s.Spec.ExternalName,
		ClusterIPs: parseAll(s.Spec.ClusterIPs...), ExternalIPs: parseAll(s.Spec.ExternalIPs...),
		InternalLocal: s.Spec.InternalTrafficPolicy == "Local", ExternalLocal: s.Spec.ExternalTrafficPolicy == "Local",
	}
	for _, balancer := range s.Status.LoadBalancer.Ingress {
		// kube-proxy writes no rules for the address of a load balancer that is a proxy.
		if balancer.IPMode != "Proxy" {
			service.BalancerIPs = append(service.BalancerIPs, parseAll(balancer.IP)...)
		}
	}
	service.ExternalIPs = append(service.ExternalIPs, service.BalancerIPs...)
	for _, text := range s.Spec.LoadBalancerSourceRanges {
		// The API allows spaces around each.
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
			service.SourceRanges = append(service.SourceRanges, prefix.Masked())
		}
	}
	for _, port := range s.Spec.Ports {
		service.Ports = append(service.Ports, policy.ServicePort{
			Name: port.Name, Protocol: policy.ProtocolNamed(port.Protocol), Number: port.Port, NodePort: port.NodePort,
		})
	}
	return service
}

type sliceObject struct {
	Metadata kube.Meta
	Ports    []struct {
		Name string
		Port uint16
	}
	Endpoints []struct {
		Addresses  []string
		NodeName   string
		Conditions struct{ Ready, Serving *bool }
	}
}

func (s sliceObject) Identity() kube.Meta { return s.Metadata }

// Services lists the Services of a namespace, or of all namespaces if that is empty.
func (f *Feed) Services(ctx context.Context, namespace string) ([]*policy.Service, error) {
	objects, err := kube.List[serviceObject](ctx, f.Client, kube.Path("api/v1", namespace, "services", ""), "")
	if err != nil {
		return nil, fmt.Errorf("list the Services: %w", err)
	}
	return models(objects), nil
}

// Endpoints lists a Service's endpoints that are ready or still serving.
func (f *Feed) Endpoints(ctx context.Context, service *policy.Service) (all []policy.Endpoint, _ error) {
	found, err := kube.List[sliceObject](ctx, f.Client, kube.Path("apis/discovery.k8s.io/v1", service.Namespace, "endpointslices", ""),
		"kubernetes.io/service-name="+service.Name)
	if err != nil {
		return nil, fmt.Errorf("list the endpoints of Service %s: %w", service, err)
	}
	for _, slice := range found {
		ports := map[string]uint16{}
		for _, port := range slice.Ports {
			ports[port.Name] = port.Port
		}
		for _, endpoint := range slice.Endpoints {
			// A condition that is not set is true, and kube-proxy uses only the first address.
			ready := endpoint.Conditions.Ready == nil || *endpoint.Conditions.Ready
			serving := endpoint.Conditions.Serving != nil && *endpoint.Conditions.Serving
			if usable := parseAll(endpoint.Addresses...); len(usable) > 0 && (ready || serving) {
				all = append(all, policy.Endpoint{Address: usable[0], Node: endpoint.NodeName, Ports: ports, Ready: ready})
			}
		}
	}
	return all, nil
}

// ClusterDNS returns the addresses of the cluster's DNS Service. Its name varies, but kubeadm, k3s, RKE2, Kubespray and the
// managed clusters all give it this label.
func (f *Feed) ClusterDNS(ctx context.Context) (all []netip.Addr, _ error) {
	objects, err := kube.List[serviceObject](ctx, f.Client, kube.Path("api/v1", policy.DNSNamespace, "services", ""), "k8s-app=kube-dns")
	if err != nil {
		return nil, fmt.Errorf("find the cluster's DNS Service: %w", err)
	}
	for _, service := range models(objects) {
		all = append(all, service.ClusterIPs...)
	}
	return all, nil
}
