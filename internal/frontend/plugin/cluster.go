package plugin

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/ledger"
)

// cluster returns the way to the API server. The kubeconfig is used only if no agent has one.
func (c *call) cluster(kubeconfig, server string) agentapi.Cluster {
	access := ledger.APIAccess{Server: server, Path: c.cniPath}
	if kubeconfig != "" {
		access.Kubeconfig, _ = filepath.Abs(multinet.HostPath(kubeconfig))
	}
	return agentapi.Cluster{RunDir: ledger.FromEnvironment().RunDir, Access: access}
}

// lookUpPod finds nothing for a container that is not a pod. Podman gives its containers a pod's name, but no
// namespace.
func (c *call) lookUpPod(cluster agentapi.Cluster) (pod agentapi.Pod, found bool, err error) {
	if c.pod().Namespace == "" || c.pod().Name == "" {
		return pod, false, nil
	}
	if pod, err = agentapi.Query[agentapi.Pod](cluster, agentapi.GetPod, c.pod(), agentapi.Timeout); err != nil {
		return pod, false, fmt.Errorf("look up pod %s: %w", c.pod(), err)
	}
	return pod, true, nil
}

// askSettings asks for the agent's settings. A call that needs them waits for an agent that is starting again.
func askSettings(runDir string, needed bool) (agentapi.MultiNetwork, error) {
	timeout := time.Second
	if needed {
		agentapi.AwaitRestart(runDir)
		timeout = agentapi.Timeout
	}
	return agentapi.Ask[agentapi.MultiNetwork](runDir, agentapi.GetMultiNetwork, nil, timeout)
}
