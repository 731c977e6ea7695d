package attach

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A burst of pods queues for one pool, while a DEL must not wait for an API server that is away.
const allocateTimeout, returnTimeout = 50 * time.Second, 3 * time.Second

// pooledKind is addresses from the pools that the whole cluster shares.
func pooledKind() kind {
	return kind{
		in: func(p ledger.Parts) bool { return p.Pooled != nil },
		remove: func(r *removal, p ledger.Parts) error {
			return r.unlessForced("the cluster's pools", r.returnPooled(r.record.Key, *p.Pooled, r.reaper.timeout))
		},
		stage:  addresses,
		remote: true,
		describe: func(d *description, p ledger.Parts) {
			d.add("lease", "cluster", "%v in the pools of %v", p.Pooled.Addresses, p.Pooled.Subnets)
		},
	}
}

// AllocateFromPools takes addresses from the cluster's pools. If they are full, the ADD is tried again once the
// network's dead are reaped.
func (a *Attachment) AllocateFromPools(part ledger.Pooled, request agentapi.AllocateRequest) ([]netip.Prefix, error) {
	if err := a.note(ledger.Parts{Pooled: &part}); err != nil {
		return nil, err
	}
	request.Key, request.Pod = a.record.Key, a.record.Pod
	refused := a.sourceConflict()
	var allocation agentapi.Allocation
	var err error
	a.outside(func() {
		allocation, err = agentapi.Query[agentapi.Allocation](agentapi.Cluster{RunDir: a.Ledger.RunDir, Access: part.Access},
			agentapi.Allocate, request, allocateTimeout)
	})
	switch {
	case err == nil:
		part.Addresses, part.Namespace = allocation.Addresses, allocation.Namespace
		return part.Addresses, a.note(ledger.Parts{Pooled: &part})
	case agentapi.Unconnected(err):
		a.step().Pooled = nil // Nobody was asked.
	case cni.CodeOf(err) == cni.NoAddress:
		err = refused(cni.TryAgainLater.Errorf("%w", err))
	}
	return nil, err
}

func (e *Engine) returnPooled(key ledger.Key, part ledger.Pooled, timeout time.Duration) (err error) {
	cluster := agentapi.Cluster{RunDir: e.Ledger.RunDir, Access: part.Access}
	e.outside(func() {
		err = cluster.Tell(agentapi.Return, agentapi.ReturnRequest{Key: key, Pooled: part}, cmp.Or(timeout, returnTimeout))
	})
	if err != nil {
		return fmt.Errorf("return its addresses in %v to the cluster: %s; %w", part.Subnets, err.Error(), errOffHost)
	}
	return nil
}
