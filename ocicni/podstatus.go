package ocicni

import (
	"context"
	"errors"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/chain"
)

func (d *driver) GetPodNetworkStatus(pod PodNetwork) ([]NetResult, error) {
	return d.GetPodNetworkStatusWithContext(context.Background(), pod)
}

func (d *driver) GetPodNetworkStatusWithContext(ctx context.Context, pod PodNetwork) ([]NetResult, error) {
	release, err := d.turns.forPod(ctx, pod)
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
		list, err := d.listOf(ctx, e)
		if err != nil {
			return nil, err
		}
		result, err := d.check(ctx, pod, s, e, list)
		if err != nil {
			return nil, pod.failed("check", e.attachment(), err)
		}
		results = append(results, NetResult{result, e.attachment()})
	}
	return results, nil
}

func (d *driver) toCheck(ctx context.Context, pod PodNetwork) ([]*entry, error) {
	cached, err := d.cache.of(pod.ID)
	if err != nil {
		return nil, err
	}
	if len(pod.Networks) > 0 {
		return match(pod.ID, pod.Networks, cached)
	}
	name := d.catalog.defaultName()
	if cached = withoutLoopback(cached); len(cached) == 0 {
		list, err := d.catalog.needDefault(ctx)
		if err != nil {
			return nil, err
		}
		name = list.Name
	} else if !slices.ContainsFunc(cached, func(e *entry) bool { return e.Network == name }) {
		return cached, nil // The default has changed since set-up.
	}
	return match(pod.ID, []NetAttachment{{Name: name}}, cached)
}

func (d *driver) check(ctx context.Context, pod PodNetwork, s *sandbox, e *entry, list *chain.List) (types.Result, error) {
	if e.unfinished() {
		return nil, errors.New("its set-up never finished; tear the pod down")
	}
	if result := e.resultAs(versionOf(list)); result != nil {
		return result, d.runner.Check(ctx, list, e.call(pod), result)
	}
	// CHECK compares with ADD's result, so without one only the kernel can answer.
	result, err := s.observe(e.IfName)
	if err != nil {
		return nil, err
	}
	return result.GetAsVersion(versionOf(list))
}
