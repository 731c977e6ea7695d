package plugin

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// cluster returns the way to the API server. The kubeconfig counts only where no agent has one.
func (c *call) cluster(kubeconfig, server string) agentapi.Cluster {
	access := ledger.APIAccess{Server: server, Path: c.cniPath}
	if kubeconfig != "" {
		access.Kubeconfig, _ = filepath.Abs(multinet.HostPath(kubeconfig))
	}
	return agentapi.Cluster{RunDir: ledger.FromEnvironment().RunDir, Access: access}
}

// lookUpPod finds nothing for a container that is no pod. Podman names its own, but gives no namespace.
func (c *call) lookUpPod(cluster agentapi.Cluster) (pod agentapi.Pod, found bool, err error) {
	if c.pod().Namespace == "" || c.pod().Name == "" {
		return pod, false, nil
	}
	if pod, err = agentapi.Query[agentapi.Pod](cluster, agentapi.GetPod, c.pod(), agentapi.Timeout); err != nil {
		return pod, false, fmt.Errorf("look up pod %s: %w", c.pod(), err)
	}
	return pod, true, nil
}

func (c *call) argList() (args [][2]string) {
	for pair := range strings.SplitSeq(c.args, ";") {
		if key, value, _ := strings.Cut(pair, "="); key != "" {
			args = append(args, [2]string{key, value})
		}
	}
	return args
}

func (c *call) runtimeConfig() cni.Object {
	var keys cni.Object
	_ = c.decode(&keys) // It has been decoded before.
	return keys.Child("runtimeConfig")
}

// serveNative lets the native type of a cluster honour a pod's annotations as multus does.
func serveNative(c *call, engine *attach.Engine) ([]byte, error) {
	f := &group{call: c, engine: engine, cluster: c.cluster("", ""), binDirs: filepath.SplitList(c.cniPath)}
	if c.parent != nil || !nativeSource(c).Store.Routed {
		return c.serveAlone(engine)
	}
	switch c.verb {
	case "ADD", delegate.Replug:
		return f.addNative()
	case "CHECK":
		return nil, f.checkNative()
	case "GC":
		lists := f.listsInUse()
		if _, err := c.serveAlone(engine); err != nil {
			return nil, err
		} else if keep, _ := c.keepList(); keep != nil {
			return nil, f.forwardGC(lists, multinet.DefaultCache.Attachments(), keep)
		}
		return nil, nil
	}
	return c.serveAlone(engine)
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

// asksNothing reports whether the runtime itself says that the pod wants no other network.
// Such a pod starts without the agent and the API server, as a static pod must.
func (c *call) asksNothing() bool {
	var annotations map[string]string
	err := json.Unmarshal(c.runtimeConfig().Get("io.kubernetes.cri.pod-annotations"), &annotations)
	return err == nil && annotations != nil && annotations[multinet.NetworksAnnotation]+annotations[multinet.DefaultAnnotation] == ""
}

func (f *group) addNative() ([]byte, error) {
	if node, _ := f.engine.Ledger.Node(); f.verb == "ADD" && (node == nil || !node.MultiNetwork || f.pod().Namespace == "") {
		return f.serveAlone(f.engine)
	}
	settings, err := askSettings(f.engine.Ledger.RunDir, !f.asksNothing())
	if f.verb == "ADD" && !settings.HotPlug && f.asksNothing() {
		return f.serveAlone(f.engine)
	} else if err != nil {
		return nil, fmt.Errorf("ask which networks pod %s wants: %w", f.pod(), err)
	} else if err := f.with(cni.JSON(settings.Overrides)).decode(&f.config); err != nil {
		return nil, err
	} else if f.verb == delegate.Replug {
		return nil, f.replug()
	} else if settings.Fronted {
		return f.serveAlone(f.engine)
	} else if err := f.findPod(); err != nil && !f.asksNothing() {
		return nil, err
	} else if !settings.HotPlug && f.found.Annotations[multinet.NetworksAnnotation]+f.found.Annotations[multinet.DefaultAnnotation] == "" {
		return f.serveAlone(f.engine)
	}
	// As a member it is given what the runtime gave, whatever its own object declares.
	var keys cni.Object
	_ = f.decode(&keys) // It has been decoded before.
	capabilities := keys.Child("capabilities")
	for name := range f.runtimeConfig() {
		capabilities[name] = json.RawMessage("true")
	}
	keys.Set("capabilities", capabilities)
	keys.Delete("runtimeConfig")
	own, err := conflist.Parse(cni.JSON(keys))
	if err != nil {
		return nil, cni.InvalidConfig.Errorf("%w", err)
	}
	return f.add(own)
}
