package policytest

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/policy"
	"github.com/cleatnet/cleat/internal/policy/source"
)

// This is what Calico does, read as plainly as can be. Of the product's code, it uses only the parser of selectors.

// ranked is a policy of any kind that selects a pod, with what it says of one connection.
type ranked struct {
	tier  string
	order float64
	name  string
	// action is empty if no rule decides.
	action string
}

func (w World) calicoPermits(pod *policy.Pod, kind string, other netip.Addr, flow Flow) bool {
	all := w.selecting(pod, kind, other, flow)
	slices.SortFunc(all, func(a, b ranked) int {
		first, _ := w.tier(a.tier)
		second, _ := w.tier(b.tier)
		return cmp.Or(cmp.Compare(first, second), cmp.Compare(a.tier, b.tier), cmp.Compare(a.order, b.order), cmp.Compare(a.name, b.name))
	})
	passed := ""
	for i, p := range all {
		_, passes := w.tier(p.tier)
		switch last := i == len(all)-1 || all[i+1].tier != p.tier; {
		case p.tier == passed:
		case p.action == "Pass":
			passed = p.tier
		case p.action != "":
			return p.action != "Deny"
		case last && !passes:
			return false
		}
	}
	return true // The namespace's profile allows everything.
}

func (w World) tier(name string) (order float64, passes bool) {
	if tier, exists := w.Calico.Tiers[name]; exists {
		return *cmp.Or(tier.Order, new(1e6)), tier.DefaultAction == "Pass"
	}
	order = map[string]float64{"kube-admin": 1e3, "adminnetworkpolicy": 1e3, "default": 1e6,
		"kube-baseline": 1e7, "baselineadminnetworkpolicy": 1e7}[name]
	return cmp.Or(order, math.Inf(1)), order != 0 && name != "default"
}

// old reports whether the release is before 3.32.
func (c *Calico) old() bool { return c.Release != 0 && c.Release < 32 }

// key is what Felix compares between policies of the same order. Only the old releases have the prefix.
func (c *Calico) key(namespace, prefix, name string) string {
	if c.old() {
		return strings.TrimPrefix(namespace+"/"+prefix+name, "/")
	}
	return name + "/" + namespace
}

func (w World) selecting(pod *policy.Pod, kind string, other netip.Addr, flow Flow) (all []ranked) {
	for _, p := range w.Policies {
		if isolates, allows := w.ruling(p, pod, kind, other, flow); isolates {
			all = append(all, ranked{"default", 1000, w.Calico.key(p.Namespace, "knp.default.", p.Name), map[bool]string{true: "Allow"}[allows]})
		}
	}
	for _, p := range w.ClusterPolicies {
		if !p.Trial && w.inPodSet(p.Spec.Subject, pod) && len(p.rules(kind)) > 0 {
			order := float64(p.Spec.Priority)
			if p.Kind == BaselineKind {
				order = 1001
			}
			tier := "kube-" + strings.ToLower(p.tier())
			if w.Calico.old() {
				tier = map[string]string{"Admin": "admin", "Baseline": "baselineadmin"}[p.tier()] + "networkpolicy"
			}
			all = append(all, ranked{tier, order, w.Calico.key("", "", p.Name), w.actionOf(p, kind, other, flow)})
		}
	}
	for _, p := range w.Calico.Policies {
		if p.Staged || !w.calicoSelects(p, w.endpointOf(pod)) || len(p.Spec.Types) > 0 && !slices.Contains(p.Spec.Types, kind) {
			continue
		}
		own := ranked{cmp.Or(p.Spec.Tier, "default"), *cmp.Or(p.Spec.Order, new(math.Inf(1))), w.Calico.key(p.Namespace, "", p.Name), ""}
		if w.Calico.old() && w.Calico.Release >= 29 {
			own.tier = "default"
			if prefix, _, found := strings.Cut(p.Name, "."); found {
				own.tier = prefix
			}
		}
		for _, rule := range map[string][]source.CalicoRule{"Ingress": p.Spec.Ingress, "Egress": p.Spec.Egress}[kind] {
			if own.action == "" && rule.Action != "Log" && w.calicoMatches(rule, p.Namespace, flow) {
				own.action = rule.Action
			}
		}
		all = append(all, own)
	}
	return all
}

// endpoint is a pod or a network set.
type endpoint struct {
	namespace, account                     string
	labels, namespaceLabels, accountLabels policy.Labels
	ports                                  []policy.NamedPort
}

func (w World) endpointIn(namespace string, own policy.Labels) endpoint {
	e := endpoint{namespace: namespace, labels: policy.Labels{}}
	maps.Copy(e.labels, own)
	if namespace != "" {
		e.labels["projectcalico.org/namespace"] = namespace
		e.namespaceLabels = policy.Labels{"projectcalico.org/name": namespace}
		maps.Copy(e.namespaceLabels, w.Namespaces[namespace])
	}
	for key, value := range e.namespaceLabels {
		e.labels["pcns."+key] = value
	}
	return e
}

func (w World) endpointOf(pod *policy.Pod) endpoint {
	own := maps.Clone(pod.Labels)
	maps.DeleteFunc(own, func(key, _ string) bool { return strings.HasPrefix(key, "pcns.") || strings.HasPrefix(key, "pcsa.") })
	e := w.endpointIn(pod.Namespace, own)
	e.account, e.ports = pod.ServiceAccount, pod.Ports
	e.labels["projectcalico.org/orchestrator"], e.labels["projectcalico.org/serviceaccount"] = "k8s", e.account
	for _, account := range w.Calico.Accounts {
		if account.Namespace == pod.Namespace && account.Name == e.account {
			e.accountLabels = policy.Labels{"projectcalico.org/name": e.account}
			maps.Copy(e.accountLabels, account.Labels)
		}
	}
	for key, value := range e.accountLabels {
		e.labels["pcsa."+key] = value
	}
	return e
}

func (w World) endpointsAt(addr netip.Addr) (all []endpoint) {
	if pod := w.podAt(addr); pod != nil {
		all = append(all, w.endpointOf(pod))
	}
	for _, set := range w.Calico.Sets {
		if inNets(set.Nets, addr) {
			all = append(all, w.endpointIn(set.Namespace, set.Labels))
		}
	}
	return all
}

func inNets(nets []string, addr netip.Addr) bool {
	return slices.ContainsFunc(nets, func(text string) bool {
		return text == addr.String() || strings.Contains(text, "/") && netip.MustParsePrefix(text).Contains(addr)
	})
}

func picks(text string, labels policy.Labels) bool {
	parsed, err := selector.Parse(text)
	if err != nil {
		panic(err)
	}
	return parsed.Matches(labels)
}

func (w World) calicoSelects(p CalicoPolicy, e endpoint) bool {
	return (p.Namespace == "" || p.Namespace == e.namespace) && !p.Spec.PreDNAT && !p.Spec.DoNotTrack &&
		picks(p.Spec.Selector, e.labels) && picks(p.Spec.NamespaceSelector, e.namespaceLabels) &&
		picks(p.Spec.ServiceAccountSelector, e.accountLabels)
}

func (w World) calicoMatches(rule source.CalicoRule, namespace string, flow Flow) bool {
	version, protocol := 4, map[string]string{"tcp": "6", "udp": "17", "sctp": "132", "icmp": "1"}[string(flow.Protocol)]
	if flow.From.Is6() {
		if version = 6; protocol == "1" {
			protocol = "58"
		}
	}
	isProtocol := func(written source.PortID) bool {
		number := map[string]int64{"TCP": 6, "UDP": 17, "SCTP": 132, "ICMP": 1, "ICMPv6": 58, "UDPLite": 136}[written.Name]
		return fmt.Sprint(cmp.Or(number, written.Number)) == cmp.Or(protocol, string(flow.Protocol))
	}
	isICMP := func(written *source.ICMPFields) bool {
		return *written.Type == flow.ICMPType && (written.Code == nil || *written.Code == flow.ICMPCode)
	}
	none := source.PortID{}
	return (rule.IPVersion == 0 || rule.IPVersion == version) &&
		(rule.Protocol == none || isProtocol(rule.Protocol)) && (rule.NotProtocol == none || !isProtocol(rule.NotProtocol)) &&
		(rule.ICMP == nil || isICMP(rule.ICMP)) && (rule.NotICMP == nil || !isICMP(rule.NotICMP)) &&
		w.isEntity(rule.Source, namespace, flow, netip.AddrPortFrom(flow.From, flow.SourcePort)) &&
		w.isEntity(rule.Destination, namespace, flow, netip.AddrPortFrom(flow.To, flow.Port)) &&
		(rule.Source.Services == nil || w.isOfService(rule.Source.Services, namespace, flow.From, nil)) &&
		(rule.Destination.Services == nil || w.isOfService(rule.Destination.Services, namespace, flow.To, &flow))
}

func (w World) isEntity(e source.EntityRule, namespace string, flow Flow, end netip.AddrPort) bool {
	addr, endpoints := end.Addr(), w.endpointsAt(end.Addr())
	ofFamily := func(text string) bool { return strings.Contains(text, ":") == addr.Is6() }
	if len(e.Nets) > 0 && !inNets(e.Nets, addr) ||
		len(e.NotNets) > 0 && (inNets(e.NotNets, addr) || !slices.ContainsFunc(e.NotNets, ofFamily)) {
		return false
	}
	excluded := func(one endpoint) bool { return e.NotSelector != "" && picks(e.NotSelector, one.labels) }
	if e.Selector != "" || e.NamespaceSelector != "" || e.ServiceAccounts != nil || e.NotSelector != "" && namespace != "" {
		endpoints = slices.DeleteFunc(endpoints, func(one endpoint) bool { return !isPicked(e, namespace, one) || excluded(one) })
		if len(endpoints) == 0 {
			return false
		}
	} else if slices.ContainsFunc(endpoints, excluded) {
		return false
	}
	isPort := func(written source.PortID) bool {
		var first, last uint16
		if n, _ := fmt.Sscanf(written.Name, "%d:%d", &first, &last); n > 0 {
			return first <= end.Port() && end.Port() <= max(first, last)
		}
		return written.Number != 0 && written.Number == int64(end.Port()) || slices.ContainsFunc(endpoints, func(one endpoint) bool {
			return slices.Contains(one.ports, policy.NamedPort{Name: written.Name, Protocol: flow.Protocol, Number: end.Port()})
		})
	}
	return anyOrNone(e.Ports, isPort) && !slices.ContainsFunc(e.NotPorts, isPort)
}

func isPicked(e source.EntityRule, namespace string, one endpoint) bool {
	inScope := picks(e.NamespaceSelector, one.namespaceLabels)
	switch e.NamespaceSelector {
	case "":
		inScope = namespace == "" || one.namespace == namespace
	case "all()":
		inScope = one.namespace != ""
	case "global()":
		inScope = one.namespace == ""
	}
	accounts := cmp.Or(e.ServiceAccounts, new(source.ServiceAccountMatch))
	return inScope && picks(e.Selector, one.labels) && picks(accounts.Selector, one.accountLabels) &&
		anyOrNone(accounts.Names, func(name string) bool { return name == one.account })
}

// isOfService takes the flow only if its port must be one of the endpoint's too.
func (w World) isOfService(service *source.ServiceMatch, namespace string, addr netip.Addr, flow *Flow) bool {
	return slices.ContainsFunc(w.Calico.Slices, func(s EndpointSlice) bool {
		return s.Service == service.Name && s.Namespace == cmp.Or(service.Namespace, namespace) &&
			slices.ContainsFunc(s.Endpoints, func(e source.SliceEndpoint) bool { return slices.Contains(e.Addresses, addr.String()) }) &&
			(flow == nil || slices.Contains(s.Ports, source.SlicePort{Protocol: strings.ToUpper(string(flow.Protocol)), Port: flow.Port}))
	})
}
