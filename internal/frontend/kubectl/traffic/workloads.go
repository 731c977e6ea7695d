package traffic

import (
	"cmp"
	"maps"
	"regexp"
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
	"statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-uid", jobLabel,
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
	// One selector can have all the terms of another, and more. A Job's pod can match any, and is no part of it.
	job, isJob := podLabels[jobLabel]
	for _, one := range w[namespace] {
		if !isJob && one.matcher.Matches(labels.Set(podLabels)) && (found.matcher == nil || len(one.matcher.String()) > len(found.matcher.String())) {
			found = one
		}
	}
	if found.matcher != nil {
		return found, true
	}
	lasting := maps.Clone(podLabels)
	maps.DeleteFunc(lasting, isPassing)
	selector := &metav1.LabelSelector{MatchLabels: lasting}
	switch {
	case isJob:
		// A Job often has some of its application's labels, and rights that the application must not get.
		selector.MatchExpressions = []metav1.LabelSelectorRequirement{{Key: jobLabel, Operator: metav1.LabelSelectorOpExists}}
		name = runSuffix.ReplaceAllString(job, "")
	case len(lasting) == 0:
		return Workload{Namespace: namespace, Name: name}, true
	default:
		name = cmp.Or(lasting["app.kubernetes.io/name"], lasting["app"], lasting["k8s-app"], lasting["run"], lasting[slices.Min(slices.Collect(maps.Keys(lasting)))], name)
	}
	return Workload{Namespace: namespace, Name: name, Selector: selector}, true
}

// jobLabel is on the pods of every Job.
const jobLabel = "job-name"

// runSuffix is what a CronJob adds to its name for each Job.
var runSuffix = regexp.MustCompile(`-[0-9]{8,}$`)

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
