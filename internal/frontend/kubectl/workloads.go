package kubectl

import (
	"cmp"
	"context"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/frontend/kubectl/traffic"
)

// workloads reads the controllers of the namespaces that some flows concern.
func (s *session) workloads(ctx context.Context, records []agentapi.FlowRecord) (traffic.Workloads, error) {
	concerned := traffic.Namespaces(records)
	if len(concerned) > 8 {
		concerned = []string{metav1.NamespaceAll}
	}
	all := traffic.Workloads{}
	for _, namespace := range concerned {
		deployments, err1 := list[appsv1.Deployment](ctx, s.api, collection{"apps/v1", "deployments", namespace}, metav1.ListOptions{})
		statefulSets, err2 := list[appsv1.StatefulSet](ctx, s.api, collection{"apps/v1", "statefulsets", namespace}, metav1.ListOptions{})
		daemonSets, err3 := list[appsv1.DaemonSet](ctx, s.api, collection{"apps/v1", "daemonsets", namespace}, metav1.ListOptions{})
		if err := cmp.Or(err1, err2, err3); err != nil {
			return nil, err
		}
		for _, one := range deployments {
			all.Add(one.Namespace, one.Name, one.Spec.Selector)
		}
		for _, one := range statefulSets {
			all.Add(one.Namespace, one.Name, one.Spec.Selector)
		}
		for _, one := range daemonSets {
			all.Add(one.Namespace, one.Name, one.Spec.Selector)
		}
	}
	return all, s.addLabels(ctx, records)
}

// addLabels fills in the labels that an agent which does not follow NetworkPolicy lacks.
func (s *session) addLabels(ctx context.Context, records []agentapi.FlowRecord) error {
	labels, read := map[string]map[string]string{}, map[string]bool{}
	for i := range records {
		r := &records[i]
		for known, pod := range map[*map[string]string]string{&r.FromLabels: r.From.Pod, &r.ToLabels: r.To.Pod} {
			namespace, _, isPod := strings.Cut(pod, "/")
			if *known != nil || !isPod {
				continue
			} else if !read[namespace] {
				found, err := s.listMetadata(ctx, pods(namespace), metav1.ListOptions{})
				if read[namespace] = true; err != nil {
					return err
				}
				for _, one := range found {
					labels[namespace+"/"+one.Name] = one.Labels
				}
			}
			*known = labels[pod]
		}
	}
	return nil
}
