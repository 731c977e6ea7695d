package policytest

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/ledger"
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

// SecondaryEnd is a pod's interface on a network, or with no pod a machine there.
type SecondaryEnd struct {
	Pod     ledger.Pod
	Network string
}

// AllowsBetween reports whether a connection may start between two ends on secondary networks.
func (w World) AllowsBetween(client, server SecondaryEnd, flow Flow) bool {
	return w.permitsOn(client, flow.From, "Egress", flow.To, flow) && w.permitsOn(server, flow.To, "Ingress", flow.From, flow)
}

func (w World) permitsOn(end SecondaryEnd, own netip.Addr, kind string, other netip.Addr, flow Flow) bool {
	at, isolated := slices.IndexFunc(w.Pods, func(pod *policy.Pod) bool { return pod.Pod == end.Pod }), false
	if at < 0 {
		return true
	}
	// Its own policies know the pod by its interface, whichever address it uses.
	pod := *w.Pods[at]
	pod.Addresses = []netip.Addr{own}
	for _, p := range w.MultiPolicies {
		if slices.Contains(p.Networks, end.Network) {
			seen := w.on(append([]string{end.Network}, p.Networks...)...)
			seen.Pods = slices.Insert(seen.Pods, 0, &pod)
			isolates, allows := seen.ruling(&p.NetworkPolicy, &pod, kind, other, flow)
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
