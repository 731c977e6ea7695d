package policytest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// This is the specification, read as plainly as can be. It uses the policy packages' data, and none of their code.

// Allows reports whether a connection may start.
func (w World) Allows(flow Flow) bool {
	return w.Permits(policy.Egress, flow) && w.Permits(policy.Ingress, flow)
}

// Permits reports whether the policies on one side let it start.
func (w World) Permits(d policy.Direction, flow Flow) bool {
	if flow.From == flow.To {
		return true
	} else if d == policy.Egress {
		return w.permits(w.podAt(flow.From), "Egress", flow.To, flow)
	}
	server := w.podAt(flow.To)
	return server != nil && slices.Contains(server.NodeAddresses, flow.From) || w.permits(server, "Ingress", flow.From, flow)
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
	if pod == nil {
		return true
	} else if w.Calico != nil {
		return w.calicoPermits(pod, kind, other, flow)
	} else if action := w.firstAction("Admin", pod, kind, other, flow); action != "Pass" {
		return action != "Deny"
	}
	isolated := false
	for _, object := range w.Policies {
		isolates, allows := w.ruling(object, pod, kind, other, flow)
		if isolated = isolated || isolates; allows {
			return true
		}
	}
	return !isolated && w.firstAction("Baseline", pod, kind, other, flow) != "Deny"
}

func (w World) ruling(object *NetworkPolicy, pod *policy.Pod, kind string, other netip.Addr, flow Flow) (isolates, allows bool) {
	p := object.Spec
	kinds := p.PolicyTypes
	if len(kinds) == 0 && len(p.Egress) == 0 {
		kinds = []string{"Ingress"}
	} else if len(kinds) == 0 {
		kinds = []string{"Ingress", "Egress"}
	}
	if object.Trial || pod.Namespace != object.Namespace || !selects(&p.PodSelector, pod.Labels) || !slices.Contains(kinds, kind) {
		return false, false
	}
	for _, rule := range map[string][]source.Rule{"Ingress": p.Ingress, "Egress": p.Egress}[kind] {
		if anyOrNone(slices.Concat(rule.From, rule.To), func(peer source.Peer) bool { return w.isPeer(peer, pod.Namespace, other) }) &&
			anyOrNone(rule.Ports, func(port source.Port) bool { return w.isPort(port, flow) }) {
			return true, true
		}
	}
	return true, false
}

// firstAction returns the action of a tier's first matching rule, or else "Pass".
func (w World) firstAction(tier string, pod *policy.Pod, kind string, other netip.Addr, flow Flow) string {
	// The API leaves ties to the implementation, and says nothing of the older kinds beside the new one.
	place := func(p *ClusterPolicy) string {
		return fmt.Sprintf("%t %04d %s", p.Kind == BaselineKind, p.Spec.Priority, p.Name)
	}
	for _, p := range slices.SortedFunc(slices.Values(w.ClusterPolicies), func(a, b *ClusterPolicy) int { return cmp.Compare(place(a), place(b)) }) {
		if p.Trial || p.tier() != tier || !w.inPodSet(p.Spec.Subject, pod) {
			continue
		} else if action := w.actionOf(p, kind, other, flow); action != "" {
			return action
		}
	}
	return "Pass"
}

func (p *ClusterPolicy) tier() string {
	return map[policy.Kind]string{ClusterKind: p.Spec.Tier, AdminKind: "Admin", BaselineKind: "Baseline"}[p.Kind]
}

func (p *ClusterPolicy) rules(kind string) []source.ClusterRule {
	return map[string][]source.ClusterRule{"Ingress": p.Spec.Ingress, "Egress": p.Spec.Egress}[kind]
}

// actionOf returns the action of a policy's first matching rule, if it has one.
func (w World) actionOf(p *ClusterPolicy, kind string, other netip.Addr, flow Flow) string {
	for _, rule := range p.rules(kind) {
		if slices.ContainsFunc(slices.Concat(rule.From, rule.To),
			func(peer source.ClusterPeer) bool { return w.isClusterPeer(peer, other) || w.wasGiven(peer, flow) }) &&
			anyOrNone(rule.Protocols, func(protocol source.Protocol) bool { return w.isProtocol(protocol, flow) }) &&
			anyOrNone(rule.Ports, func(port source.AdminPort) bool { return w.isAdminPort(port, flow) }) {
			return rule.Action
		}
	}
	return ""
}

func (w World) inPodSet(set source.PodSet, pod *policy.Pod) bool {
	if pod == nil {
		return false
	} else if set.Namespaces != nil {
		return selects(set.Namespaces, w.Namespaces[pod.Namespace])
	}
	return selects(&set.Pods.NamespaceSelector, w.Namespaces[pod.Namespace]) && selects(&set.Pods.PodSelector, pod.Labels)
}

func (w World) isClusterPeer(peer source.ClusterPeer, addr netip.Addr) bool {
	if peer.Namespaces != nil || peer.Pods != nil {
		return w.inPodSet(peer.PodSet, w.podAt(addr))
	}
	for _, node := range w.Nodes {
		if peer.Nodes != nil && selects(peer.Nodes, node.Labels) && slices.Contains(node.Addresses, addr) {
			return true
		}
	}
	return slices.ContainsFunc(peer.Networks, func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) })
}

// wasGiven reports whether the client has the server's address under one of a peer's domain names.
func (w World) wasGiven(peer source.ClusterPeer, flow Flow) bool {
	for _, lookup := range w.Lookups {
		for _, written := range peer.DomainNames {
			want, have := strings.Split(strings.TrimSuffix(strings.ToLower(written), "."), "."), strings.Split(lookup.Name, ".")
			if extra := len(have) - len(want); want[0] == "*" && extra >= 0 {
				want, have = want[1:], have[extra+1:]
			}
			if slices.Equal(want, have) && slices.Contains(lookup.Pod, flow.From) && slices.Contains(lookup.Given, flow.To) {
				return true
			}
		}
	}
	return false
}

func (w World) isProtocol(protocol source.Protocol, flow Flow) bool {
	ports := map[ledger.Protocol]*source.ProtocolPorts{"tcp": protocol.TCP, "udp": protocol.UDP, "sctp": protocol.SCTP}[flow.Protocol]
	if ports == nil {
		return w.hasName(flow, protocol.DestinationNamedPort)
	} else if r := ports.DestinationPort.Range; r != nil {
		return r.Start <= int64(flow.Port) && int64(flow.Port) <= r.End
	}
	return ports.DestinationPort.Number == int64(flow.Port)
}

func (w World) isAdminPort(port source.AdminPort, flow Flow) bool {
	if r := port.PortRange; r != nil {
		return strings.EqualFold(r.Protocol, string(flow.Protocol)) && r.Start <= int64(flow.Port) && int64(flow.Port) <= r.End
	} else if n := port.PortNumber; n != nil {
		return strings.EqualFold(n.Protocol, string(flow.Protocol)) && n.Port == int64(flow.Port)
	}
	return w.hasName(flow, port.NamedPort)
}

// hasName reports whether the server's pod gives the flow's port a name.
func (w World) hasName(flow Flow, name string) bool {
	server := w.podAt(flow.To)
	return server != nil && slices.Contains(server.Ports, policy.NamedPort{Name: name, Protocol: flow.Protocol, Number: flow.Port})
}

func anyOrNone[T any](list []T, matches func(T) bool) bool {
	return len(list) == 0 || slices.ContainsFunc(list, matches)
}

func (w World) isPeer(peer source.Peer, namespace string, addr netip.Addr) bool {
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

func (w World) isPort(port source.Port, flow Flow) bool {
	switch {
	case !strings.EqualFold(cmp.Or(port.Protocol, "TCP"), string(flow.Protocol)):
		return false
	case port.Port.Name != "":
		return w.hasName(flow, port.Port.Name)
	case port.EndPort != 0:
		return port.Port.Number <= int64(flow.Port) && int64(flow.Port) <= port.EndPort
	case port.Port.Number != 0:
		return port.Port.Number == int64(flow.Port)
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
