package main

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
)

// nodeImages is half of the most that a kubelet reports.
const nodeImages = 25

// nodeObject returns a Node as a kubelet and the controllers leave it, with some more annotations.
func nodeObject(name string, address netip.Addr, podCIDR netip.Prefix, more map[string]string) object {
	annotations := map[string]string{
		"node.alpha.kubernetes.io/ttl": "0", "volumes.kubernetes.io/controller-managed-attach-detach": "true",
		"csi.volume.kubernetes.io/nodeid": fmt.Sprintf(`{"disk.csi.example.net":%q}`, name),
	}
	maps.Copy(annotations, more)
	condition := func(kind, status, reason, message string) object {
		const when = "2026-01-01T00:00:00Z"
		return object{"type": kind, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": when, "lastTransitionTime": when}
	}
	images := make([]object, nodeImages)
	for i := range images {
		repository := fmt.Sprintf("images.example.net/team-%d/service-%d", i%7, i)
		images[i] = object{"sizeBytes": 20e6 + 1234567*i, "names": []string{
			fmt.Sprintf("%s@sha256:%x", repository, sha256.Sum256([]byte(repository))), fmt.Sprintf("%s:v1.%d.0", repository, i),
		}}
	}
	id := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	resources := object{"cpu": "16", "memory": "65838280Ki", "ephemeral-storage": "203056560Ki", "hugepages-1Gi": "0", "hugepages-2Mi": "0", "pods": "110"}
	return object{
		"apiVersion": "v1", "kind": "Node",
		"metadata": object{"name": name, "annotations": annotations, "labels": object{
			"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
			"beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64", "node.kubernetes.io/instance-type": "standard-16",
			"topology.kubernetes.io/region": "region-1", "topology.kubernetes.io/zone": "zone-a",
		}},
		"spec": object{"podCIDR": podCIDR, "podCIDRs": []netip.Prefix{podCIDR}, "providerID": "example://" + id[:20]},
		"status": object{
			"capacity": resources, "allocatable": resources, "images": images,
			"addresses":       []object{{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}},
			"daemonEndpoints": object{"kubeletEndpoint": object{"Port": 10250}},
			"conditions": []object{
				condition("MemoryPressure", "False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
				condition("DiskPressure", "False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
				condition("PIDPressure", "False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
				condition("Ready", "True", "KubeletReady", "kubelet is posting ready status"),
			},
			"nodeInfo": object{
				"machineID": id[:32], "systemUUID": id[16:48], "bootID": id[32:], "architecture": "amd64", "operatingSystem": "linux",
				"kernelVersion": "6.1.0-30-amd64", "osImage": "Debian GNU/Linux 12 (bookworm)",
				"containerRuntimeVersion": "containerd://1.7.24", "kubeletVersion": "v1.34.3",
			},
		},
	}
}
