package policytest

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/policy"
)

// This is the specification, read as plainly as can be. It uses the policy package's data, and none of its code.

// Allows reports whether a connection may start.
func (w World) Allows(flow Flow) bool {
	client, server := w.podAt(flow.From), w.podAt(flow.To)
	if flow.From == flow.To {
		return true
	}
	fromOwnNode := server != nil && slices.Contains(server.NodeAddresses, flow.From)
	return w.permits(client, "Egress", flow.To, flow) && (fromOwnNode || w.permits(server, "Ingress", flow.From, flow))
}

func (w World) podAt(addr netip.Addr) *policy.Pod {
	for _, pod := range w.Pods {
		if !pod.HostNetwork && slices.Contains(pod.Addresses, addr) {
			return pod
		}
	}
	return nil
}

func (w World) permits(pod *policy.Pod, kind string, other netip.Addr, flow Flow) bool {
	isolated := false
	for _, p := range w.Policies {
		kinds := p.PolicyTypes
		if len(kinds) == 0 && len(p.Egress) == 0 {
			kinds = []string{"Ingress"}
		} else if len(kinds) == 0 {
			kinds = []string{"Ingress", "Egress"}
		}
		if pod == nil || pod.Namespace != p.Namespace || !selects(&p.PodSelector, pod.Labels) || !slices.Contains(kinds, kind) {
			continue
		}
		isolated = true
		for _, rule := range map[string][]policy.Rule{"Ingress": p.Ingress, "Egress": p.Egress}[kind] {
			if anyOrNone(slices.Concat(rule.From, rule.To), func(peer policy.Peer) bool { return w.isPeer(peer, p.Namespace, other) }) &&
				anyOrNone(rule.Ports, func(port policy.Port) bool { return w.isPort(port, flow) }) {
				return true
			}
		}
	}
	return !isolated
}

func anyOrNone[T any](list []T, matches func(T) bool) bool {
	return len(list) == 0 || slices.ContainsFunc(list, matches)
}

func (w World) isPeer(peer policy.Peer, namespace string, addr netip.Addr) bool {
	if peer.IPBlock != nil {
		has := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) }
		return has(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, has)
	}
	pod := w.podAt(addr)
	if pod == nil || peer.PodSelector != nil && !selects(peer.PodSelector, pod.Labels) {
		return false
	} else if peer.NamespaceSelector == nil {
		return pod.Namespace == namespace
	}
	return selects(peer.NamespaceSelector, w.Namespaces[pod.Namespace])
}

func (w World) isPort(port policy.Port, flow Flow) bool {
	switch {
	case !strings.EqualFold(cmp.Or(port.Protocol, "TCP"), string(flow.Protocol)):
		return false
	case port.Port.Name != "":
		server := w.podAt(flow.To)
		return server != nil && slices.ContainsFunc(server.Ports, func(named policy.NamedPort) bool {
			return named.Name == port.Port.Name && named.Protocol == flow.Protocol && named.Number == flow.Port
		})
	case port.EndPort != 0:
		return port.Port.Number <= flow.Port && flow.Port <= port.EndPort
	case port.Port.Number != 0:
		return port.Port.Number == flow.Port
	}
	return true
}

func selects(selector *policy.Selector, labels policy.Labels) bool {
	requirements := slices.Clone(selector.MatchExpressions)
	for key, value := range selector.MatchLabels {
		requirements = append(requirements, policy.Requirement{Key: key, Operator: "In", Values: []string{value}})
	}
	for _, r := range requirements {
		value, exists := labels[r.Key]
		in := exists && slices.Contains(r.Values, value)
		if !map[string]bool{"In": in, "NotIn": !in, "Exists": exists, "DoesNotExist": !exists}[r.Operator] {
			return false
		}
	}
	return true
}

// Probes returns the probes from one end to each of the Ports of another, with the model's verdicts.
func (w World) Probes(from, to End) (probes []Probe) {
	for _, port := range Ports {
		probes = append(probes, from.Probes(to, port, false)...)
	}
	for i := range probes {
		probes[i].Allowed = w.Allows(probes[i].Flow)
	}
	return probes
}
