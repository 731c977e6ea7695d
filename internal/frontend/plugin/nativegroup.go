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
	g := &group{call: c, engine: engine, cluster: c.cluster("", ""), binDirs: filepath.SplitList(c.cniPath)}
	if c.parent != nil || !nativeSource(c).Store.Routed {
		return c.serveStep(engine)
	}
	switch c.verb {
	case "ADD", delegate.Replug:
		return g.addNative()
	case "CHECK":
		return nil, g.checkNative()
	case "GC":
		lists := g.listsInUse()
		if _, err := c.serveStep(engine); err != nil {
			return nil, err
		} else if keep, _ := c.keepList(); keep != nil {
			return nil, g.forwardGC(lists, multinet.DefaultCache.Attachments(), keep)
		}
		return nil, nil
	}
	return c.serveStep(engine)
}

// wantsNoNetworks reports whether the runtime itself says that the pod wants no further network. Such a pod starts
// without the agent and the API server, as a static pod must.
func (c *call) wantsNoNetworks() bool {
	var annotations map[string]string
	err := json.Unmarshal(c.runtimeConfig().Get("io.kubernetes.cri.pod-annotations"), &annotations)
	return err == nil && annotations != nil && annotations[multinet.NetworksAnnotation]+annotations[multinet.DefaultAnnotation] == ""
}

func (g *group) addNative() ([]byte, error) {
	if node, _ := g.engine.Ledger.Node(); g.verb == "ADD" && (node == nil || !node.MultiNetwork || g.pod().Namespace == "") {
		return g.serveStep(g.engine)
	}
	settings, err := askSettings(g.engine.Ledger.RunDir, !g.wantsNoNetworks())
	if g.verb == "ADD" && !settings.HotPlug && g.wantsNoNetworks() {
		return g.serveStep(g.engine)
	} else if err != nil {
		return nil, fmt.Errorf("ask which networks pod %s wants: %w", g.pod(), err)
	} else if err := g.with(cni.JSON(settings.Overrides)).decode(&g.config); err != nil {
		return nil, err
	} else if g.verb == delegate.Replug {
		return nil, g.replug()
	} else if settings.Fronted {
		return g.serveStep(g.engine)
	} else if err := g.findPod(); err != nil && !g.wantsNoNetworks() {
		return nil, err
	} else if !settings.HotPlug && g.found.Annotations[multinet.NetworksAnnotation]+g.found.Annotations[multinet.DefaultAnnotation] == "" {
		return g.serveStep(g.engine)
	}
	// As a member, the native type gets all that the runtime gave it, whichever capabilities its own object declares.
	var keys cni.Object
	_ = g.decode(&keys) // It has been decoded before.
	capabilities := keys.Child("capabilities")
	for name := range g.runtimeConfig() {
		capabilities[name] = json.RawMessage("true")
	}
	keys.Set("capabilities", capabilities)
	keys.Delete("runtimeConfig")
	own, err := conflist.Parse(cni.JSON(keys))
	if err != nil {
		return nil, cni.InvalidConfig.Errorf("%w", err)
	}
	return g.add(own)
}

// checkNative is the CHECK of the native type in a cluster.
func (g *group) checkNative() error {
	members, err := g.recordedMembers()
	if err != nil {
		return err
	} else if len(members) == 0 {
		_, err := g.serveStep(g.engine)
		return err
	}
	// The native type's own member shares the record. If it were run like any other member, it would check them all again.
	if own := members[0]; own.Key == g.key {
		// The runtime has the result of ADD, and a network that came later may have taken the default route.
		prev := g.hints(attach.Source{}).Prev
		prev.Routes = slices.DeleteFunc(prev.Routes, func(route cni.Route) bool {
			return !slices.ContainsFunc(own.Result.Routes, func(kept cni.Route) bool {
				return kept.Dst == route.Dst && kept.Gateway == route.Gateway
			})
		})
		text, err := prev.Encode(g.version)
		if err != nil {
			return err
		}
		var keys cni.Object
		_ = g.decode(&keys) // It has been decoded before.
		keys.Set("prevResult", json.RawMessage(text))
		if _, err := g.with(cni.JSON(keys)).serveStep(g.engine); err != nil {
			return err
		}
		members = members[1:]
	}
	return g.checkMembers(members)
}
