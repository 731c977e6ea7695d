package netpol

import (
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/policy"
)

// cutSecondary cuts the connections on secondary networks that a change has forbidden, and lets those go on that are allowed again.
func (e *enforcer) cutSecondary() (err error) {
	s := &e.secondary
	e.mu.Lock()
	cuts, interfaces := e.settings.Cuts(), e.cluster.Interfaces()
	e.mu.Unlock()
	s.mu.Lock()
	tables, scanHost := slices.Collect(maps.Values(s.tables)), s.scanHost
	s.scanHost = false
	s.mu.Unlock()
	if !cuts {
		return nil
	}
	if scanHost {
		var own func(netip.Addr) bool
		if own, err = kernel.OwnAddresses(); err == nil {
			err = enforce.CutBesideVeths(interfaces, own, e.forbidsThrough)
		}
		s.mu.Lock()
		s.scanHost = s.scanHost || err != nil
		s.mu.Unlock()
	}
	for _, t := range tables {
		if podErr := e.inPod(t, func() error { return e.cutInPod(t) }); !errors.Is(podErr, errClosed) {
			err = errors.Join(err, podErr)
		}
	}
	return err
}

func (e *enforcer) cutInPod(t *podTable) error {
	if !t.scan {
		return nil
	}
	count, err := enforce.CutInPod(t.interfaces, e.forbidsThrough)
	if t.scan = err != nil; count > 0 {
		e.cuts.Add(float64(count))
		slog.Info("cut connections that MultiNetworkPolicy forbids", "pod", t.interfaces[0].Pod.String(), "count", count)
	}
	return err
}

func (e *enforcer) forbidsThrough(i policy.Interface, flow agentapi.Flow, d policy.Direction) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.cluster.ForbidsThrough(i, flow, d)
}
