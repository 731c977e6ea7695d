package ocicni

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cleatnet/cleat/internal/cni"
)

func (d *driver) GetPodNetworkStatus(pod PodNetwork) ([]NetResult, error) {
	return d.GetPodNetworkStatusWithContext(context.Background(), pod)
}

func (d *driver) GetPodNetworkStatusWithContext(ctx context.Context, pod PodNetwork) ([]NetResult, error) {
	release, err := d.podLocks.forPod(ctx, pod)
	if err != nil {
		return nil, err
	}
	defer release()
	s, err := openSandbox(pod.NetNS)
	if err != nil {
		return nil, err
	}
	defer s.Close()
	if err := s.checkLoopback(); err != nil {
		return nil, err
	}
	entries, err := d.toCheck(ctx, pod)
	if err != nil {
		return nil, err
	}
	var results []NetResult
	for _, e := range entries {
		result, err := d.check(ctx, pod, s, e)
		if err != nil {
			return nil, err
		}
		results = append(results, NetResult{result, e.attachment()})
	}
	return results, nil
}

func (d *driver) toCheck(ctx context.Context, pod PodNetwork) ([]*entry, error) {
	cached, err := d.cache.of(pod.ID)
	if err != nil {
		slog.Warn("checking a pod without its CNI results", "sandbox", pod.ID, "error", err)
	}
	if len(pod.Networks) > 0 {
		return entriesFor(pod.ID, pod.Networks, cached)
	}
	name := d.catalog.defaultName()
	if cached = inSetUpOrder(withoutLoopback(cached)); len(cached) == 0 {
		// With no default network, the name stays empty, and check looks only at the interface.
		if list, err := d.catalog.requireDefault(ctx); err == nil {
			name = list.Name
		}
	} else if cached[0].Network != name {
		return cached, nil // The default has changed since set-up, and the first result must still have the pod's address.
	}
	return entriesFor(pod.ID, []NetAttachment{{Name: name}}, cached)
}

// check runs CHECK for one attachment, and returns its result. CRI-O has a pod recreated for any error. So if the
// plugins cannot answer, check looks at the pod's interface instead.
func (d *driver) check(ctx context.Context, pod PodNetwork, s *sandbox, e *entry) (types.Result, error) {
	if e.unfinished() {
		return nil, pod.failed("check", e.attachment(), errors.New("its set-up never finished; tear the pod down"))
	}
	version := types100.ImplementedSpecVersion
	list, pluginErr := d.listOf(ctx, e)
	if pluginErr == nil {
		version = versionOf(list)
	} else if e.file == "" && len(pod.Networks) > 0 {
		return nil, pluginErr // Nothing says that the pod was ever on that network.
	}
	// CHECK compares with ADD's result, so without that result only the interface can be examined.
	result := e.resultAs(version)
	if result != nil && pluginErr == nil {
		if pluginErr = d.runner.Check(ctx, list, e.call(pod), result); pluginErr == nil {
			return result, nil
		} else if isCheckFailure(pluginErr) {
			return nil, pod.failed("check", e.attachment(), pluginErr)
		}
	}
	result, err := s.confirm(e.IfName, result)
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return nil, pod.failed("check", e.attachment(), errors.Join(pluginErr, err))
	} else if pluginErr != nil {
		slog.Warn("cannot run CHECK; the pod's interface is intact", "network", e.Network, "sandbox", pod.ID, "error", pluginErr)
	}
	return result.GetAsVersion(version)
}

// isCheckFailure reports whether err means that a plugin has found the attachment broken. It is false if the plugin is
// missing, has crashed, or says that it or its daemon is busy or unavailable.
func isCheckFailure(err error) bool {
	refusal, answered := errors.AsType[*types.Error](err)
	return answered && !slices.Contains([]cni.Code{cni.TryAgainLater, cni.NotAvailable}, cni.Code(refusal.Code))
}
