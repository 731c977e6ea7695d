package traffic

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Workload is the pods that one controller keeps, or that have the same lasting labels.
type Workload struct {
	Namespace, Name string
	// Selector is nil for a pod that has no lasting label.
	Selector *metav1.LabelSelector
	matcher  labels.Selector
}

func (w Workload) String() string { return w.Namespace + "/" + w.Name }

// Workloads has the controllers of each namespace.
type Workloads map[string][]Workload

// Add takes a controller. Its selector cannot change, so it also matches the pods of later rollouts.
func (w Workloads) Add(namespace, name string, selector *metav1.LabelSelector) {
	if matcher, err := metav1.LabelSelectorAsSelector(selector); err == nil && !matcher.Empty() {
		w[namespace] = append(w[namespace], Workload{namespace, name, selector, matcher})
	}
}

// passingLabels differ between the pods of one workload, or between its releases.
var passingLabels = []string{
	"pod-template-hash", "controller-revision-hash", "pod-template-generation", "rollouts-pod-template-hash",
	"statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-uid", "job-name",
	"version", "app.kubernetes.io/version", "chart", "helm.sh/chart",
}

func isPassing(key, _ string) bool {
	// The agent adds Calico's labels itself, and they are on no pod.
	return slices.Contains(passingLabels, key) || slices.ContainsFunc([]string{"batch.kubernetes.io/", "projectcalico.org/", "topology.kubernetes.io/"},
		func(prefix string) bool { return strings.HasPrefix(key, prefix) })
}

// podOf splits the name of an end's pod. It fails if the end is none, or may be one of several.
func podOf(end agentapi.End) (namespace, name string, ok bool) {
	namespace, name, ok = strings.Cut(end.Pod, "/")
	return namespace, name, ok && !strings.Contains(name, " ")
}

// Of returns the workload of an end that is a pod.
func (w Workloads) Of(end agentapi.End, podLabels map[string]string) (found Workload, isPod bool) {
	namespace, name, isPod := podOf(end)
	if !isPod {
		return found, false
	}
	// A canary's selector has all the terms of the main one's, and more. The wider one outlasts it.
	for _, one := range w[namespace] {
		if one.matcher.Matches(labels.Set(podLabels)) && (found.matcher == nil || len(one.matcher.String()) < len(found.matcher.String())) {
			found = one
		}
	}
	if found.matcher != nil {
		return found, true
	}
	lasting := maps.Clone(podLabels)
	if maps.DeleteFunc(lasting, isPassing); len(lasting) == 0 {
		return Workload{Namespace: namespace, Name: name}, true
	}
	name = cmp.Or(lasting["app.kubernetes.io/name"], lasting["app"], lasting["k8s-app"], lasting["run"], lasting[slices.Min(slices.Collect(maps.Keys(lasting)))], name)
	return Workload{Namespace: namespace, Name: name, Selector: &metav1.LabelSelector{MatchLabels: lasting}}, true
}

// Namespaces returns those of the pods in some records.
func Namespaces(records []agentapi.FlowRecord) []string {
	found := map[string]bool{}
	for _, r := range records {
		for _, end := range []agentapi.End{r.From, r.To} {
			if namespace, _, isPod := podOf(end); isPod {
				found[namespace] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(found))
}
