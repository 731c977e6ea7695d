package kubectl

import (
	"context"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// namesAllPods reports whether every agent knows the other nodes' pods. It does if it follows NetworkPolicy.
func namesAllPods(agents []agent) bool {
	return !slices.ContainsFunc(agents, func(a agent) bool {
		return a.pod != nil && !slices.Contains(a.pod.Spec.Containers[0].Args, "--network-policy")
	})
}

// splitFilter takes the filter's names out of a request, unless the nodes can match them. They are then for the merged records.
func splitFilter(agents []agent, request *agentapi.FlowsRequest) (rest agentapi.FlowFilter) {
	if f := &request.FlowFilter; !namesAllPods(agents) {
		rest = agentapi.FlowFilter{Namespace: f.Namespace, From: f.From, To: f.To, Either: f.Either}
		f.Namespace, f.From, f.To, f.Either = "", "", "", ""
	}
	return rest
}

// namePods names the ends that no node has, as happens when one of a flow's two agents has restarted.
func (s *session) namePods(ctx context.Context, records []agentapi.FlowRecord) error {
	running, err := list[corev1.Pod](ctx, s.api, pods(metav1.NamespaceAll), metav1.ListOptions{FieldSelector: "status.phase=Running"})
	owners := map[netip.Addr]*corev1.Pod{}
	for _, pod := range running {
		for _, one := range pod.Status.PodIPs {
			if address, err := netip.ParseAddr(one.IP); err == nil && !pod.Spec.HostNetwork {
				owners[address] = pod
			}
		}
	}
	for i := range records {
		r := &records[i]
		for _, end := range []*agentapi.End{&r.From, &r.To} {
			// A pod that is younger than the flow has got the address from another.
			if pod := owners[end.Address]; pod != nil && end.Pod == "" && r.Network == "" && !pod.CreationTimestamp.After(r.First) {
				end.Pod = pod.Namespace + "/" + pod.Name
			}
		}
	}
	return err
}
