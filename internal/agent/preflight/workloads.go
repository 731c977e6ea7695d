package preflight

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/calico"
	"github.com/cleatnet/cleat/internal/cluster/kube"
)

type metadata struct {
	kube.Meta
	Labels, Annotations map[string]string
}

func (s *survey) nodes(ctx context.Context) error {
	var windows, encrypting []string
	err := each(ctx, s, "/api/v1/nodes", "", func(node struct{ Metadata metadata }) {
		meta := node.Metadata
		if meta.Labels["kubernetes.io/os"] == "windows" {
			windows = append(windows, meta.Name)
		}
		if meta.Annotations[kube.CalicoPrefix+"WireguardPublicKey"]+meta.Annotations[kube.CalicoPrefix+"WireguardPublicKeyV6"] != "" {
			encrypting = append(encrypting, meta.Name)
		}
	})
	if len(windows) > 0 {
		s.add(differs, "Node "+some(windows), "Cleat does not run on Windows, so Calico must stay there, with Typha if it uses that")
	}
	if len(encrypting) > 0 {
		s.add(refused, "Node "+some(encrypting), "it publishes a WireGuard key: %s", noWireGuard)
	}
	return err
}

const qosPrefix = "qos.projectcalico.org/"

// podAnnotations are those that Cleat does not follow.
var podAnnotations = map[string]struct {
	level   level
	instead string
}{
	"cni.projectcalico.org/floatingIPs":           {stopsTakeover, "the floating addresses would stop working, and Cleat starts no such pod"},
	"cni.projectcalico.org/allowedSourcePrefixes": {stopsTakeover, "a pod can send only from its own addresses, and Cleat starts no such pod"},
	qosPrefix: {differs, "Cleat limits only bandwidth, by the annotations kubernetes.io/ingress-bandwidth and egress-bandwidth"},
}

func (s *survey) pods(ctx context.Context) error {
	selector := "status.phase!=Succeeded,status.phase!=Failed"
	if s.node != "" {
		selector += ",spec.nodeName=" + s.node
	}
	using := map[string][]string{}
	err := each(ctx, s, "/api/v1/pods", selector, func(pod struct{ Metadata metadata }) {
		name := pod.Metadata.Namespace + "/" + pod.Metadata.Name
		for key, value := range pod.Metadata.Annotations {
			if strings.HasPrefix(key, qosPrefix) {
				key = qosPrefix
			}
			if _, matters := podAnnotations[key]; matters && value != "" && value != "[]" {
				using[key] = slices.Compact(append(using[key], name))
			}
		}
	})
	for _, key := range slices.Sorted(maps.Keys(using)) {
		s.add(podAnnotations[key].level, "Pod "+some(using[key]), "the annotation %s: %s", key, podAnnotations[key].instead)
	}
	return err
}

const needsControllers = "keep calico-kube-controllers running"

func (s *survey) pools(ctx context.Context) error {
	return each(ctx, s, calico.Path("ippools", ""), "", func(pool calico.Object[calico.Pool]) {
		object := "IPPool " + pool.Meta.Name
		if pool.Err != nil {
			s.add(stopsTakeover, object, "%v", pool.Err)
		} else if slices.Contains(pool.Spec.AllowedUses, calico.LoadBalancer) {
			s.add(differs, object, "Cleat advertises the addresses of LoadBalancer Services, but gives none out; %s", needsControllers)
		}
	})
}

// controllers checks for the work of calico-kube-controllers that the agent does not do.
func (s *survey) controllers(ctx context.Context) error {
	var statuses []string
	err := each(ctx, s, calico.Path("caliconodestatuses", ""), "", func(one calico.Object[struct{}]) { statuses = append(statuses, one.Meta.Name) })
	if len(statuses) > 0 {
		s.add(differs, "CalicoNodeStatus "+some(statuses), "Cleat does not fill these in; see `cleat peers`")
	}
	return err
}
