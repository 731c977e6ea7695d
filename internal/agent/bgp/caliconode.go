package bgp

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// calicoNode is calico-node's DaemonSet.
type calicoNode struct {
	Metadata kube.Meta
	Spec     struct {
		Template struct {
			Spec struct{ Containers []container }
		}
	}
}

type container struct {
	ReadinessProbe struct{ Exec struct{ Command []string } }
}

func (d calicoNode) Identity() kube.Meta { return d.Metadata }

// awaitsBIRD reports whether its pods are ready only with their BGP sessions up. The flags are -bird-ready and -bird6-ready,
// which an installation with BGP off does not have.
func (d calicoNode) awaitsBIRD() bool {
	return slices.ContainsFunc(d.Spec.Template.Spec.Containers, func(c container) bool {
		return strings.Contains(strings.Join(c.ReadinessProbe.Exec.Command, " "), "-bird")
	})
}

// followCalicoNode keeps awaitsBIRD true while that holds for the DaemonSet of any namespace, until ctx ends.
func followCalicoNode(ctx context.Context, client *kube.Client, awaitsBIRD *atomic.Bool, changed func()) {
	namespaces := map[string]bool{}
	note := func(one calicoNode, deleted bool) {
		if delete(namespaces, one.Metadata.Namespace); !deleted && one.awaitsBIRD() {
			namespaces[one.Metadata.Namespace] = true
		}
	}
	publish := func() {
		if now := len(namespaces) > 0; awaitsBIRD.Swap(now) != now {
			changed()
		}
	}
	kube.Feed[calicoNode]{
		Path: "/apis/apps/v1/daemonsets", FieldSelector: "metadata.name=calico-node",
		Replace: func(all []calicoNode, _ string) {
			clear(namespaces)
			for _, one := range all {
				note(one, false)
			}
			publish()
		},
		Change: func(one calicoNode, deleted bool) {
			note(one, deleted)
			publish()
		},
	}.Follow(ctx, client)
}
