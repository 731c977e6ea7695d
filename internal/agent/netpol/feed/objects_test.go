package feed

import (
	"encoding/json"
	"slices"
	"testing"
)

func TestNamedPortsOfInitContainers(t *testing.T) {
	var object policyPod
	if err := json.Unmarshal([]byte(`{"spec": {"containers": [{"ports": [{"name": "main", "containerPort": 1}]}], "initContainers": [
		{"ports": [{"name": "init", "containerPort": 2, "hostPort": 2}]},
		{"restartPolicy": "Always", "ports": [{"name": "sidecar", "containerPort": 3}]}]}}`), &object); err != nil {
		t.Fatal(err)
	}
	for calico, want := range map[bool][]string{false: {"main", "sidecar"}, true: {"main", "init", "sidecar"}} {
		pod := (&Feed{calico: calico}).pod(object)
		var got []string
		for _, port := range pod.Ports {
			got = append(got, port.Name)
		}
		if !slices.Equal(got, want) || len(pod.HostPorts) > 0 {
			t.Errorf("with calico %t: got %v and the host ports %v, want %v and none", calico, got, pod.HostPorts, want)
		}
	}
}
