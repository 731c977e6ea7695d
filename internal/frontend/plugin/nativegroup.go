package plugin

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
)

// serveNative lets the native type of a cluster honour a pod's annotations as multus does.
func serveNative(c *call, engine *attach.Engine) ([]byte, error) {
	f := &group{call: c, engine: engine, cluster: c.cluster("", ""), binDirs: filepath.SplitList(c.cniPath)}
	if c.parent != nil || !nativeSource(c).Store.Routed {
		return c.serveStep(engine)
	}
	switch c.verb {
	case "ADD", delegate.Replug:
		return f.addNative()
	case "CHECK":
		return nil, f.checkNative()
	case "GC":
		lists := f.listsInUse()
		if _, err := c.serveStep(engine); err != nil {
			return nil, err
		} else if keep, _ := c.keepList(); keep != nil {
			return nil, f.forwardGC(lists, multinet.DefaultCache.Attachments(), keep)
		}
		return nil, nil
	}
	return c.serveStep(engine)
}

// wantsNoNetworks reports whether the runtime itself says that the pod wants no other network.
// Such a pod starts without the agent and the API server, as a static pod must.
func (c *call) wantsNoNetworks() bool {
	var annotations map[string]string
	err := json.Unmarshal(c.runtimeConfig().Get("io.kubernetes.cri.pod-annotations"), &annotations)
	return err == nil && annotations != nil && annotations[multinet.NetworksAnnotation]+annotations[multinet.DefaultAnnotation] == ""
}

func (f *group) addNative() ([]byte, error) {
	if node, _ := f.engine.Ledger.Node(); f.verb == "ADD" && (node == nil || !node.MultiNetwork || f.pod().Namespace == "") {
		return f.serveStep(f.engine)
	}
	settings, err := askSettings(f.engine.Ledger.RunDir, !f.wantsNoNetworks())
	if f.verb == "ADD" && !settings.HotPlug && f.wantsNoNetworks() {
		return f.serveStep(f.engine)
	} else if err != nil {
		return nil, fmt.Errorf("ask which networks pod %s wants: %w", f.pod(), err)
	} else if err := f.with(cni.JSON(settings.Overrides)).decode(&f.config); err != nil {
		return nil, err
	} else if f.verb == delegate.Replug {
		return nil, f.replug()
	} else if settings.Fronted {
		return f.serveStep(f.engine)
	} else if err := f.findPod(); err != nil && !f.wantsNoNetworks() {
		return nil, err
	} else if !settings.HotPlug && f.found.Annotations[multinet.NetworksAnnotation]+f.found.Annotations[multinet.DefaultAnnotation] == "" {
		return f.serveStep(f.engine)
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

// checkNative is the CHECK of the native type in a cluster.
func (f *group) checkNative() error {
	members, err := f.recordedMembers()
	if err != nil {
		return err
	} else if len(members) == 0 {
		_, err := f.serveStep(f.engine)
		return err
	}
	// Its own member shares the record. Run as any other, it would check them all again.
	if own := members[0]; own.Key == f.key {
		// The runtime has the result of ADD, and a network that came later may have taken the default route.
		prev := f.hints(attach.Source{}).Prev
		prev.Routes = slices.DeleteFunc(prev.Routes, func(route cni.Route) bool {
			return !slices.ContainsFunc(own.Result.Routes, func(kept cni.Route) bool { return kept.Dst == route.Dst && kept.Gateway == route.Gateway })
		})
		text, err := prev.Encode(f.version)
		if err != nil {
			return err
		}
		var keys cni.Object
		_ = f.decode(&keys) // It has been decoded before.
		keys.Set("prevResult", json.RawMessage(text))
		if _, err := f.with(cni.JSON(keys)).serveStep(f.engine); err != nil {
			return err
		}
		members = members[1:]
	}
	return f.checkMembers(members)
}
