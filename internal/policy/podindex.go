package policy

import "github.com/cleatnet/cleat/internal/ledger"

// podIndex has the cluster's pods, so that those of one namespace or of this node can be found without a look at all the others.
type podIndex struct {
	node        string
	inNamespace map[string]map[string]*Pod
	here        map[podName]*Pod
}

func newPodIndex(node string) podIndex {
	return podIndex{node, map[string]map[string]*Pod{}, map[podName]*Pod{}}
}

// get returns the pod of that name, or nil.
func (x podIndex) get(name ledger.Pod) *Pod { return x.inNamespace[name.Namespace][name.Name] }

// add takes a pod whose name is free.
func (x podIndex) add(pod *Pod) {
	if x.inNamespace[pod.Namespace] == nil {
		x.inNamespace[pod.Namespace] = map[string]*Pod{}
	}
	if x.inNamespace[pod.Namespace][pod.Name] = pod; pod.Node == x.node {
		x.here[nameOf(pod.Pod)] = pod
	}
}

func (x podIndex) remove(pod *Pod) {
	delete(x.here, nameOf(pod.Pod))
	if delete(x.inNamespace[pod.Namespace], pod.Name); len(x.inNamespace[pod.Namespace]) == 0 {
		delete(x.inNamespace, pod.Namespace)
	}
}

func (x podIndex) all(yield func(*Pod) bool) {
	for _, pods := range x.inNamespace {
		for _, pod := range pods {
			if !yield(pod) {
				return
			}
		}
	}
}
