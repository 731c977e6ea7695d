package policytest

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// MultiKind is the kind for secondary networks.
const MultiKind policy.Kind = "MultiNetworkPolicy"

// MultiPolicy is a MultiNetworkPolicy as a user writes it. Each of its networks is NAMESPACE/NAME.
type MultiPolicy struct {
	NetworkPolicy
	Networks []string
}

// Model translates it. Its annotation leaves out the policy's own namespace.
func (p *MultiPolicy) Model() *policy.Policy {
	annotations := Annotations(p.Trial)
	annotations[source.NetworksAnnotation] = strings.ReplaceAll(" "+strings.Join(p.Networks, ", "), " "+p.Namespace+"/", " ")
	return source.MultiNetworkPolicy(p.Spec).Translate(source.Meta{Namespace: p.Namespace, Name: p.Name, Annotations: annotations})
}

// MultiPolicy returns a random policy for one of the lists of networks.
func (d *Dice) MultiPolicy(name string, lists ...[]string) *MultiPolicy {
	return &MultiPolicy{*d.Policy(name), Pick(d, lists...)}
}

// AllowsBetween reports whether a connection may start from a client on one secondary network to a server on another, or the same.
func (w World) AllowsBetween(clients, servers string, flow Flow) bool {
	return w.permitsOn(clients, flow.From, "Egress", flow.To, flow) && w.permitsOn(servers, flow.To, "Ingress", flow.From, flow)
}

func (w World) permitsOn(network string, own netip.Addr, kind string, other netip.Addr, flow Flow) bool {
	pod, isolated := w.on(network).podAt(own), false
	for _, p := range w.MultiPolicies {
		if pod != nil && slices.Contains(p.Networks, network) {
			isolates, allows := w.on(append([]string{network}, p.Networks...)...).ruling(&p.NetworkPolicy, pod, kind, other, flow)
			if isolated = isolated || isolates; allows {
				return true
			}
		}
	}
	return !isolated
}

// on returns a world whose pods have their addresses on some secondary networks. The first network to have an address decides.
func (w World) on(networks ...string) World {
	seen := World{Namespaces: w.Namespaces}
	for _, network := range networks {
		for _, pod := range w.Pods {
			there := *pod
			there.Addresses = pod.Secondary[network]
			seen.Pods = append(seen.Pods, &there)
		}
	}
	return seen
}
