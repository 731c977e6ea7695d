package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The chart gives the agents' pods this label, and this container.
const agentLabel, agentContainer = "app.kubernetes.io/name=cleat", "cleatd"

// agent is a node, and the agent's pod there.
type agent struct {
	node string
	// pod is nil if the node has none.
	pod *corev1.Pod
}

// agents returns the Linux nodes that the flags select, by name.
func (s *session) agents(ctx context.Context) (all []agent, _ error) {
	found, err := s.agentPods(ctx)
	if err != nil {
		return nil, err
	}
	onNode := map[string]*corev1.Pod{}
	for _, pod := range found {
		if other := onNode[pod.Spec.NodeName]; other == nil || whyAway(other) != "" {
			onNode[pod.Spec.NodeName] = pod
		}
	}
	selected, err := s.listMetadata(ctx, nodes, metav1.ListOptions{LabelSelector: s.nodeSelector})
	if err != nil {
		return nil, err
	}
	for _, node := range selected {
		if cmp.Or(node.Labels[corev1.LabelOSStable], "linux") == "linux" && (s.nodes == nil || slices.Contains(s.nodes, node.Name)) {
			all = append(all, agent{node.Name, onNode[node.Name]})
		}
	}
	for _, name := range s.nodes {
		if !slices.ContainsFunc(all, func(a agent) bool { return a.node == name }) {
			return nil, fmt.Errorf("the cluster has no Linux node %q that the flags select", name)
		}
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("the cluster has no Linux node that matches %q", s.nodeSelector)
	}
	slices.SortFunc(all, func(a, b agent) int { return strings.Compare(a.node, b.node) })
	return all, nil
}

// agentPods finds the agents' namespace, and returns their pods. Any tenant can label a pod, so only one with the node's network counts.
func (s *session) agentPods(ctx context.Context) ([]*corev1.Pod, error) {
	places := []string{s.agentNamespace}
	if s.agentNamespace == "" {
		places = []string{metav1.NamespaceSystem, metav1.NamespaceAll}
	}
	for _, namespace := range places {
		found, err := list[corev1.Pod](ctx, s.api, pods(namespace), metav1.ListOptions{LabelSelector: agentLabel})
		if err != nil {
			return nil, err
		}
		byNamespace := map[string][]*corev1.Pod{}
		for _, pod := range found {
			if pod.Spec.HostNetwork && pod.Spec.Containers[0].Name == agentContainer {
				byNamespace[pod.Namespace] = append(byNamespace[pod.Namespace], pod)
			}
		}
		if names := slices.Sorted(maps.Keys(byNamespace)); len(names) == 1 {
			s.agentNamespace = names[0]
			return byNamespace[names[0]], nil
		} else if len(names) > 1 {
			return nil, fmt.Errorf("there are agents in the namespaces %s; choose one with --agent-namespace", strings.Join(names, " and "))
		}
	}
	return nil, fmt.Errorf("no pod in %s is an agent with the label %s; install Cleat, or check --context and --agent-namespace",
		cmp.Or(s.agentNamespace, "any namespace"), agentLabel)
}

// whyAway says why a pod's agent cannot answer. It is empty if the agent should.
func whyAway(pod *corev1.Pod) string {
	if pod == nil {
		return "the node has no agent's pod"
	} else if slices.Contains(pod.Spec.Containers[0].Args, "--uninstall") {
		return "the node runs Cleat's uninstaller, and no agent"
	} else if pod.DeletionTimestamp != nil {
		return "the agent's pod is being deleted"
	} else if why := whyNotRunning(pod); why != "" {
		return "the agent is not running: " + why
	}
	return ""
}

// whyNotRunning is empty once a pod's first container runs.
func whyNotRunning(pod *corev1.Pod) string {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		state, last := status.State, cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated)
		main := status.Name == pod.Spec.Containers[0].Name
		switch {
		case state.Running != nil && main:
			return ""
		case state.Running != nil:
			return "its container " + status.Name + " has yet to finish"
		case state.Terminated != nil && state.Terminated.ExitCode == 0 && !main:
		case last != nil:
			lines := strings.Split(strings.TrimSpace(last.Message), "\n")
			// After a mistake in the arguments, the last line only points to the help.
			if len(lines) > 1 && strings.HasSuffix(lines[len(lines)-1], "--help'.") {
				lines = lines[:len(lines)-1]
			}
			return fmt.Sprintf("its container %s has ended with status %d (%s)", status.Name, last.ExitCode, cmp.Or(lines[len(lines)-1], last.Reason))
		case state.Waiting != nil:
			return strings.TrimSuffix(fmt.Sprintf("its container %s waits: %s: %s", status.Name, state.Waiting.Reason, state.Waiting.Message), ": ")
		}
	}
	return strings.TrimSuffix(fmt.Sprintf("its pod is %s: %s", pod.Status.Phase, pod.Status.Message), ": ")
}

// nodeOf returns the node of the pod that a word names, or "" if there is no such pod.
func (s *session) nodeOf(ctx context.Context, word string) (node, name string) {
	namespace, name, qualified := strings.Cut(strings.TrimPrefix(word, "pod/"), "/")
	if !qualified {
		namespace, name = s.namespace(), namespace
	}
	var pod corev1.Pod
	if s.get(ctx, pods(namespace), name, &pod) != nil {
		return "", ""
	}
	return pod.Spec.NodeName, namespace + "/" + name
}

// preferNode returns only the agent of one node, if that is among them.
func preferNode(agents []agent, node string) []agent {
	if i := slices.IndexFunc(agents, func(a agent) bool { return a.node == node }); i >= 0 {
		return agents[i : i+1]
	}
	return agents
}
