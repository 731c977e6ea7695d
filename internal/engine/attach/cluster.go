package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/ledger"
)

// A burst of pods queues for one pool, while a DEL must not wait for an API server that is away.
const drawPatience, returnPatience = 50 * time.Second, 3 * time.Second

// errOffHost marks a removal that failed only for something off the host.
var errOffHost = errors.New("the record is kept, and the reaper will try again")

// deferred reports whether nothing failed but what a later try can do just as well. DEL then succeeds.
func deferred(err error) bool {
	if joined, ok := err.(interface{ Unwrap() []error }); ok { // Each branch counts.
		for _, one := range joined.Unwrap() {
			if !deferred(one) {
				return false
			}
		}
		return true
	}
	if inner := errors.Unwrap(err); inner != nil {
		return deferred(inner)
	}
	return errors.Is(err, errOffHost) || errors.Is(err, delegate.ErrNotFound) || errors.Is(err, unix.EROFS)
}

// AllocateFromPools takes addresses from the cluster's pools, and reaps the dead if they are in the way.
func (a *Attachment) AllocateFromPools(part ledger.Pooled, request agentapi.AllocateRequest) ([]netip.Prefix, error) {
	if err := a.note(func(parts *ledger.Parts) { parts.Pooled = &part }); err != nil {
		return nil, err
	}
	request.Key, request.Pod = a.record.Key, a.record.Pod
	refused := a.sourceConflict()
	var drawn agentapi.Allocation
	var err error
	a.outside(func() {
		drawn, err = agentapi.Query[agentapi.Allocation](agentapi.Cluster{RunDir: a.Ledger.RunDir, Access: part.Access}, agentapi.Allocate, request, drawPatience)
	})
	switch {
	case err == nil:
		part.Addresses, part.Namespace = drawn.Addresses, drawn.Namespace
		return part.Addresses, a.note(func(parts *ledger.Parts) { parts.Pooled = &part })
	case agentapi.Unconnected(err):
		a.step().Pooled = nil // Nobody was asked.
	case cni.CodeOf(err) == cni.NoAddress:
		err = refused(cni.TryAgainLater.Errorf("%w", err))
	}
	return nil, err
}

func (e *Engine) returnPooled(key ledger.Key, part ledger.Pooled, patience time.Duration) (err error) {
	cluster := agentapi.Cluster{RunDir: e.Ledger.RunDir, Access: part.Access}
	e.outside(func() {
		err = cluster.Tell(agentapi.Return, agentapi.ReturnRequest{Key: key, Pooled: part}, cmp.Or(patience, returnPatience))
	})
	if err != nil {
		return fmt.Errorf("return its addresses in %v to the cluster: %s; %w", part.Subnets, err.Error(), errOffHost)
	}
	return nil
}

// Retract records annotations to give the pod when the attachment ends.
func (a *Attachment) Retract(part ledger.Retraction) error {
	return a.note(func(parts *ledger.Parts) { parts.Retraction = &part })
}

func (h *held) retract(part ledger.Retraction) {
	_ = h.Annotate(part.Access, agentapi.Annotation{Pod: h.record.Pod, Values: part.Values, Provided: part.Provided}, time.Second)
}

// Annotate changes a pod's annotations, and keeps no import waiting for the API server.
func (e *Engine) Annotate(access ledger.APIAccess, change agentapi.Annotation, timeout time.Duration) (err error) {
	cluster := agentapi.Cluster{RunDir: e.Ledger.RunDir, Access: access}
	e.outside(func() { err = cluster.Tell(agentapi.Annotate, change, timeout) })
	return err
}
