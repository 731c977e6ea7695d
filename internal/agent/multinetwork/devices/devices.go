// Package devices asks the kubelet which devices a pod was given.
package devices

import (
	"context"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Of returns the IDs of a pod's devices, by resource name. Each container's IDs are sorted.
func Of(ctx context.Context, kubeletDir string, pod ledger.Pod) (map[string][]string, error) {
	socket := filepath.Join(kubeletDir, "pod-resources", "kubelet.sock")
	conn, err := grpc.NewClient("unix:"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(64<<20)))
	var answer *api.ListPodResourcesResponse
	if err == nil {
		defer conn.Close()
		answer, err = api.NewPodResourcesListerClient(conn).List(ctx, new(api.ListPodResourcesRequest))
	}
	if err != nil {
		return nil, cni.TryAgainLater.Errorf("ask the kubelet at %s for the pod's devices (--kubelet-dir moves that): %w", socket, err)
	}
	ids := map[string][]string{}
	for _, listed := range answer.PodResources {
		if listed.Namespace != pod.Namespace || listed.Name != pod.Name {
			continue
		}
		for _, container := range listed.Containers {
			own := map[string][]string{}
			for _, devices := range container.Devices {
				own[devices.ResourceName] = append(own[devices.ResourceName], devices.DeviceIds...)
			}
			for resource, some := range own {
				ids[resource] = append(ids[resource], slices.Compact(slices.Sorted(slices.Values(some)))...)
			}
		}
	}
	return ids, nil
}
