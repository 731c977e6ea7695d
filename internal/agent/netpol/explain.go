package netpol

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/policy"
)

// subject is one end of a connection, as a user has named it.
type subject struct {
	address netip.Addr
	// pod is the name read as a pod's. If there is no such pod, it means the Service with the namespace and name below.
	pod ledger.Pod
	// kindPod is the name read as kubectl would read it, with "pod/" in front.
	kindPod         ledger.Pod
	namespace, name string
}

// parseSubject takes an address, [pod/][NAMESPACE/]NAME, svc/[NAMESPACE/]NAME, or NAME.NAMESPACE[.svc...].
func parseSubject(word string) subject {
	if addr, err := netip.ParseAddr(word); err == nil {
		return subject{address: addr.Unmap().WithZone("")}
	}
	parts := strings.Split(strings.ToLower(word), "/")
	s := subject{namespace: "default", name: parts[len(parts)-1], pod: podNamed(parts)}
	if len(parts) > 1 && slices.Contains([]string{"po", "pod", "pods"}, parts[0]) {
		s.kindPod = podNamed(parts[1:])
	}
	if len(parts) > 1 && slices.Contains([]string{"svc", "service", "services"}, parts[0]) {
		parts = parts[1:]
	}
	if labels := strings.Split(s.name, "."); len(parts) > 1 {
		s.namespace = parts[0]
	} else if len(labels) == 2 || len(labels) > 2 && labels[2] == "svc" {
		s.name, s.namespace = labels[0], labels[1]
	}
	return s
}

func podNamed(parts []string) ledger.Pod {
	if len(parts) == 1 {
		return ledger.Pod{Namespace: "default", Name: parts[0]}
	}
	return ledger.Pod{Namespace: parts[0], Name: strings.Join(parts[1:], "/")}
}

// ends returns an end for each address of a subject that is a pod or an address. The caller holds the lock.
func (e *enforcer) ends(s subject) (ends []agentapi.End, pod *policy.Pod, _ error) {
	if s.address.IsValid() {
		return []agentapi.End{e.cluster.End(s.address)}, nil, nil
	} else if s.kindPod.Name != "" && e.cluster.Pod(s.pod.Namespace, s.pod.Name) == nil {
		s.pod = s.kindPod
	}
	if pod = e.cluster.Pod(s.pod.Namespace, s.pod.Name); pod == nil {
		return nil, nil, fmt.Errorf("the cluster has no pod %.80q in namespace %.80q", s.pod.Name, s.pod.Namespace)
	}
	for _, addr := range e.cluster.AddressesOf(pod) {
		ends = append(ends, agentapi.End{Address: addr, Pod: pod.String()})
	}
	if len(ends) == 0 {
		return nil, pod, fmt.Errorf("pod %s has no address, as it has not started or has finished", pod)
	}
	return ends, pod, nil
}

// withExplainer runs one step of an answer under the lock. Requests to the API server go between the steps, outside the lock.
func (e *enforcer) withExplainer(step func(policy.Explainer) error) error {
	own, ownErr := kernel.OwnAddresses()
	e.mu.Lock()
	defer e.mu.Unlock()
	// Pending changes are loaded first, so that the answer is also what the kernel does.
	err := errors.Join(ownErr, e.sync())
	if agent.IsWaiting(err) && e.compiler == nil && e.ledger.Policed() {
		if drift, driftErr := ruleset.Drift(e.ledger); drift == "" && driftErr == nil {
			return fmt.Errorf("the last agent's rules are in force, and this one cannot explain them, as it is %w; %s",
				err, e.agent.Contact())
		}
	}
	if err != nil {
		return fmt.Errorf("NetworkPolicy is not in force: %w", err)
	}
	node := e.node()
	return step(policy.Explainer{
		Cluster: e.cluster, Settings: e.settings, Own: own, LinkTo: linkTo,
		Masquerades: func(addr netip.Addr) bool {
			return node.Masquerade && (node.Calico == nil || len(node.Calico.NATOutgoing) > 0) &&
				!kernel.Covers(slices.Concat(node.Networks, node.Exempt), kernel.SingleIP(addr))
		},
		Tunnelled: func(addr netip.Addr) bool {
			routes, _ := netlink.RouteGet(addr.AsSlice())
			return len(routes) > 0 && kernel.Covers(node.Subnets, kernel.SingleIP(kernel.Addr(routes[0].Src)))
		},
	})
}

// destination is what the far end of a question resolves to: addresses, or the frontends of Services and host ports.
type destination struct {
	ends   []agentapi.End
	fronts []policy.Front
	// name is set in place of both, for a DNS name.
	name string
	// doubt says why it could not be checked whether the addresses in ends are a Service's.
	doubt string
}

func (e *enforcer) explain(ctx context.Context, question agentapi.Question) (all []agentapi.Explanation, _ error) {
	proposed, err := e.feed.Translate(question.Proposed)
	if err != nil {
		return nil, err
	} else if all, err := e.explainSecondary(question, proposed); len(all) > 0 || err != nil {
		return all, err
	}
	if e.calico.Cluster != nil && question.Port != 0 {
		// Only Calico's rules can ask for the source port. This one is in the ephemeral range of every system.
		question.SourcePort = cmp.Or(question.SourcePort, 50000)
	}
	to, err := e.resolve(ctx, question)
	if err != nil {
		return nil, err
	}
	err = e.withProposed(newProposal(proposed), func(x policy.Explainer) error {
		clients, pod, err := e.ends(parseSubject(question.From))
		if err != nil {
			return fmt.Errorf("%w; give NAMESPACE/POD or an address", err)
		}
		if to.name != "" {
			all = e.explainName(x, clients, to.name, question)
		}
		for _, from := range clients {
			for _, end := range to.ends {
				switch flow := question.Between(from, end); {
				case from.Address.Is4() != end.Address.Is4():
				case pod != nil && pod.HostNetwork:
					all = append(all, x.ExplainFromNode(flow, pod.Node))
				default:
					all = append(all, x.ExplainFromAddress(flow))
				}
			}
			for _, front := range to.fronts {
				if from.Address.Is4() == front.Addr().Is4() {
					some, frontErr := x.ExplainFront(from, question.SourcePort, front)
					all, err = append(all, some...), cmp.Or(err, frontErr)
				}
			}
		}
		if len(all) == 0 && err == nil {
			return fmt.Errorf("%s and %.80s have no address family in common", clients[0], question.To)
		}
		return err
	})
	for i := range all {
		all[i].Allowed, all[i].Doubt, all[i].Contact = all[i].Allowed && to.doubt == "", to.doubt, e.agent.Contact()
	}
	return all, err
}

// resolve asks the API server about Services, unless the question is about a pod.
func (e *enforcer) resolve(ctx context.Context, question agentapi.Question) (to destination, _ error) {
	ctx, cancel := context.WithTimeout(ctx, agentapi.Timeout/2)
	defer cancel()
	s, isPod := parseSubject(question.To), false
	var podErr error
	if err := e.withExplainer(func(policy.Explainer) error {
		var pod *policy.Pod
		to.ends, pod, podErr = e.ends(s)
		isPod = pod != nil || s.address.IsValid() && to.ends[0].Pod != ""
		return nil
	}); err != nil || isPod {
		return to, cmp.Or(err, podErr)
	}
	name, certain := domainOf(question.To)
	if certain {
		return destination{name: name}, nil
	}
	services, err := e.feed.Services(ctx, s.namespace)
	if s.address.IsValid() {
		if err != nil {
			to.doubt = err.Error()
		}
		err = e.withExplainer(func(x policy.Explainer) error {
			front, found, err := x.FindFront(services, netip.AddrPortFrom(s.address, question.Port), question.Protocol, x.NodeAt(s.address))
			if found {
				to = destination{fronts: []policy.Front{front}}
			}
			return err
		})
		if err == nil && to.fronts != nil && to.fronts[0].Service != nil {
			to.fronts[0].Endpoints, err = e.feed.Endpoints(ctx, to.fronts[0].Service)
		}
		return to, err
	} else if err != nil {
		return to, fmt.Errorf("%w, and this node could not %w", podErr, err)
	}
	i := slices.IndexFunc(services, func(service *policy.Service) bool { return service.Name == s.name })
	if i < 0 && name != "" {
		return destination{name: name}, nil
	} else if i < 0 {
		return to, fmt.Errorf("%w, and no Service %.80q in namespace %.80q", podErr, s.name, s.namespace)
	}
	return e.resolveService(ctx, services[i], question)
}

func (e *enforcer) resolveService(ctx context.Context, service *policy.Service, question agentapi.Question) (to destination, _ error) {
	if service.ExternalName != "" {
		return to, fmt.Errorf("the Service %s is another name for %s; give that one's address", service, service.ExternalName)
	}
	endpoints, err := e.feed.Endpoints(ctx, service)
	if err != nil {
		return to, err
	}
	for _, addr := range service.ClusterIPs {
		front, err := service.FrontAt(netip.AddrPortFrom(addr, question.Port), question.Protocol)
		if err != nil {
			return to, err
		}
		front.Endpoints = endpoints
		to.fronts = append(to.fronts, front)
	}
	if len(to.fronts) > 0 {
		return to, nil
	}
	// The name of a headless Service stands for its endpoints' own addresses.
	err = e.withExplainer(func(x policy.Explainer) error {
		for _, endpoint := range endpoints {
			if endpoint.Ready {
				to.ends = append(to.ends, x.End(endpoint.Address))
			}
		}
		if len(to.ends) == 0 {
			return fmt.Errorf("the Service %s has no ready endpoint, so no connection to it can succeed", service)
		}
		return nil
	})
	return to, err
}
