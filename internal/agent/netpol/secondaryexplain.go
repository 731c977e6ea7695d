package netpol

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
)

// explainSecondary answers a question that is about secondary networks, and returns nothing for any other.
func (e *enforcer) explainSecondary(question agentapi.Question, proposed []*policy.Policy) (all []agentapi.Explanation, err error) {
	if !e.secondary.served.Load() && question.Network == "" {
		return nil, nil
	}
	// The answer must also be what the kernel does, unless the cluster never stops changing.
	for try, current := 0, false; try < 5 && !current; try++ {
		all, current, err = e.loadAndExplain(question, proposed)
	}
	for i := range all {
		all[i].Audit, all[i].Contact = e.mode.Audit, e.agent.Contact()
	}
	return all, err
}

// loadAndExplain loads the pending changes before it answers. current says that no other has come in between.
func (e *enforcer) loadAndExplain(question agentapi.Question,
	proposed []*policy.Policy) (all []agentapi.Explanation, current bool, _ error) {
	s := &e.secondary
	s.mu.Lock()
	failed, loadErr := e.loadSecondary()
	version := s.version
	s.mu.Unlock()
	from, to := parseSubject(question.From), parseSubject(question.To)
	err := e.withProposed(newProposal(proposed), func(policy.Explainer) error {
		networks := e.networksFor(question, from, to)
		if current = len(networks) == 0 || version == e.cluster.SecondaryVersion(); len(networks) == 0 {
			return nil
		} else if !s.served.Load() {
			return errors.New("the cluster lacks the kind MultiNetworkPolicy, so secondary networks allow every connection")
		} else if loadErr != nil {
			return loadErr
		}
		var err error
		for _, network := range networks {
			some, networkErr := e.explainOn(network, from, to, question, failed)
			all, err = append(all, some...), errors.Join(err, networkErr)
		}
		if len(all) > 0 {
			return nil
		}
		return err
	})
	return all, current || err != nil, err
}

// networksFor returns the secondary networks that a question is about. Without a name, they are those where a pod has one of its
// addresses, unless the pod network has that too. The caller holds the lock.
func (e *enforcer) networksFor(question agentapi.Question, from, to subject) (networks []string) {
	if strings.Contains(question.Network, "/") {
		return []string{question.Network}
	} else if question.Network != "" {
		namespace := "default"
		for _, s := range []subject{to, from} {
			if pod := e.podOf(s); pod != nil {
				namespace = pod.Namespace
			}
		}
		return []string{namespace + "/" + question.Network}
	}
	for _, s := range []subject{from, to} {
		if s.address.IsValid() && !e.cluster.At(s.address).Identified() {
			networks = append(networks, e.cluster.NetworksAt(s.address)...)
		}
	}
	slices.Sort(networks)
	return slices.Compact(networks)
}

// podOf returns nil unless a subject names a pod. The caller holds the lock.
func (e *enforcer) podOf(s subject) *policy.Pod {
	if pod := e.cluster.Pod(s.pod.Namespace, s.pod.Name); pod != nil {
		return pod
	}
	return e.cluster.Pod(s.kindPod.Namespace, s.kindPod.Name)
}

// explainOn answers for one network. failed has the containers whose rules could not be loaded. The caller holds the lock.
func (e *enforcer) explainOn(
	network string, from, to subject, question agentapi.Question, failed map[string]error,
) (all []agentapi.Explanation, _ error) {
	clients, clientErr := e.endsOn(network, from)
	servers, err := e.endsOn(network, to)
	if err := errors.Join(clientErr, err); err != nil {
		return nil, err
	}
	for _, i := range e.cluster.Interfaces() {
		if err := failed[i.Sandbox]; err != nil && i.Network == network {
			return nil, err
		}
	}
	for _, client := range clients {
		for _, server := range servers {
			if client.Address.Is4() == server.Address.Is4() && (!client.Address.IsUnspecified() || !server.Address.IsUnspecified()) {
				all = append(all, e.cluster.JudgeBetween(client, server, question.Protocol, question.Port))
			}
		}
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("%.80s and %.80s have no known addresses of one family on %s", question.From, question.To, network)
	}
	return all, nil
}

// endsOn returns the ends that a subject has on a network. The caller holds the lock.
func (e *enforcer) endsOn(network string, s subject) ([]policy.SecondaryEnd, error) {
	if s.address.IsValid() {
		return []policy.SecondaryEnd{e.cluster.SecondaryEndAt(network, s.address)}, nil
	}
	pod := e.podOf(s)
	if pod == nil {
		return nil, fmt.Errorf("the cluster has no pod %.80q in namespace %.80q; give NAMESPACE/POD or an address", s.pod.Name,
			s.pod.Namespace)
	} else if ends := e.cluster.SecondaryEndsOf(network, pod); len(ends) > 0 {
		return ends, nil
	}
	return nil, noAddressOn(network, pod)
}

// noAddressOn names the networks that the pod does have, since the usual cause is a misspelt name or the wrong namespace.
func noAddressOn(network string, pod *policy.Pod) error {
	others := "nor on any other secondary network"
	if len(pod.Secondary) > 0 {
		others = "only on " + strings.Join(slices.Sorted(maps.Keys(pod.Secondary)), ", ")
	}
	return fmt.Errorf("pod %s has no known address on %.80q, %s; for a network with no IPAM, ask on the pod's own node",
		pod, network, others)
}
