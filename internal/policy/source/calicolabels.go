package source

import (
	"maps"
	"strings"

	"github.com/cleatnet/cleat/internal/base/selector"
	"github.com/cleatnet/cleat/internal/policy"
)

// The labels that Calico adds by itself, and the prefixes under which a pod has those of its namespace and service account.
const (
	nameLabel         = "projectcalico.org/name"
	namespaceLabel    = "projectcalico.org/namespace"
	accountLabel      = "projectcalico.org/serviceaccount"
	orchestratorLabel = "projectcalico.org/orchestrator"

	namespacePrefix, accountPrefix = "pcns.", "pcsa."
)

func withLabel(labels policy.Labels, key, value string) policy.Labels {
	all := make(policy.Labels, len(labels)+1)
	maps.Copy(all, labels)
	all[key] = value
	return all
}

// CalicoLabels returns the labels of a namespace or a service account, as Calico has them.
func CalicoLabels(name string, labels policy.Labels) policy.Labels {
	return withLabel(labels, nameLabel, name)
}

// CalicoPodLabels returns a pod's labels as Calico has them. Kubernetes' own policies see them too.
func CalicoPodLabels(pod *policy.Pod) policy.Labels {
	labels := withLabel(pod.Labels, namespaceLabel, pod.Namespace)
	// With these, a pod could pretend to be in another namespace, or to have another account.
	maps.DeleteFunc(labels, func(key, _ string) bool {
		return strings.HasPrefix(key, namespacePrefix) || strings.HasPrefix(key, accountPrefix) || key == accountLabel
	})
	if labels[orchestratorLabel] = "k8s"; pod.ServiceAccount != "" {
		labels[accountLabel] = pod.ServiceAccount
	}
	return labels
}

// calicoFilter tests a selector against an entity's own labels and those that it inherits.
type calicoFilter struct {
	selector selector.Selector
	text     string
}

func filterOf(terms ...selector.Selector) policy.Filter {
	whole := selector.And(terms...)
	return &calicoFilter{whole, whole.String()}
}

func (f *calicoFilter) String() string { return f.text }

// MarshalText implements policy.Filter.
func (f *calicoFilter) MarshalText() ([]byte, error) { return []byte(f.text), nil }

// Match implements policy.Filter. The result is certain unless the evaluation has asked for a label that is not known.
func (f *calicoFilter) Match(e policy.Entity) policy.Match {
	doubt := false
	matches := f.selector.Evaluate(func(key string) (value string, found bool) {
		if value, found = e.Labels[key]; found {
			return value, true
		} else if inherited, ofNamespace := strings.CutPrefix(key, namespacePrefix); ofNamespace {
			value, found = e.NamespaceLabels[inherited]
			doubt = doubt || e.Namespace != "" && e.NamespaceLabels == nil
		} else if e.Unknown && key == namespaceLabel {
			return e.Namespace, true
		} else if e.Unknown {
			doubt = true
		} else if inherited, ofAccount := strings.CutPrefix(key, accountPrefix); ofAccount {
			value, found = e.AccountLabels[inherited]
		}
		return value, found
	}, true)
	switch {
	case doubt:
		return policy.Maybe
	case matches:
		return policy.Yes
	}
	return policy.No
}
