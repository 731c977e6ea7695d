package netpol

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/netpol/enforce"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
)

// unloggedDrops compares the kernel's counters of denied packets with its log, which has a limit of rate.
type unloggedDrops struct {
	logged, missing atomic.Uint64
}

func (e *enforcer) setUpFlows() {
	e.agent.Publish(func(s *agent.Snapshot) { s.FlowPolicy = e })
	e.agent.OnStart(func() error {
		e.onDrop = e.agent.Snapshot().OnDrop
		return nil
	})
	e.agent.AddTask(agent.Task{Run: e.countUnlogged})
	e.agent.OnStatus(func(status *agentapi.Status) {
		if status.Policy = "enforced"; e.mode.Audit {
			status.Policy = "audit"
		}
	})
}

func (e *enforcer) keepDrop(drop agentapi.Drop) {
	e.drops.add(drop)
	if !drop.Trial && drop.Network == "" && drop.Stage == "" && drop.Reason != policy.PodToHost {
		e.unlogged.logged.Add(1)
	}
	if e.onDrop != nil {
		e.onDrop(drop)
	}
}

func (e *enforcer) countUnlogged(ctx context.Context) error {
	if e.onDrop == nil || e.mode.Audit {
		return nil
	}
	var denied uint64
	last := map[string]uint64{}
	for ticks := time.Tick(2 * time.Second); ctx.Err() == nil; {
		// The log lags the counters, so it is compared with their last reading.
		logged := e.unlogged.logged.Load()
		e.unlogged.missing.Store(max(e.unlogged.missing.Load(), denied-min(denied, logged)))
		for _, reason := range []string{string(policy.Ingress), string(policy.Egress), policy.Forged} {
			now, err := enforce.Denied(reason)
			if before, known := last[reason]; err != nil {
				continue
			} else if known && now >= before {
				denied += now - before
			} else if known {
				denied += now // A full load has reset the counter.
			}
			last[reason] = now
		}
		select {
		case <-ctx.Done():
		case <-ticks:
		}
	}
	return nil
}

// Unlogged implements agent.FlowPolicy.
func (e *enforcer) Unlogged() uint64 { return e.unlogged.missing.Load() }

// Informed implements agent.FlowPolicy.
func (e *enforcer) Informed() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.podsRead && e.feed.Listed()
}

// Describe implements agent.FlowPolicy.
func (e *enforcer) Describe(record *agentapi.FlowRecord, own func(netip.Addr) bool) (here bool) {
	e.mu.Lock()
	from, to := record.From.Address, record.To.Address
	if record.ClientHere, record.ServerHere = e.cluster.At(from).Here, e.cluster.At(to).Here; !record.ClientHere && !record.ServerHere {
		e.mu.Unlock()
		return false
	}
	record.From, record.To = e.cluster.End(from), e.cluster.End(to)
	record.FromLabels, record.ToLabels = e.cluster.LabelsAt(from), e.cluster.LabelsAt(to)
	verdict := e.cluster.Judge(record.Flow, own)
	e.mu.Unlock()
	record.To.Name = e.domains.nameOf(record.Flow)
	for _, side := range []struct {
		direction policy.Direction
		here      bool
		ruling    agentapi.Ruling
		decider   *agentapi.Decider
	}{
		{policy.Egress, record.ClientHere, verdict.Egress, &record.Egress}, {policy.Ingress, record.ServerHere, verdict.Ingress, &record.Ingress},
	} {
		switch *side.decider = side.ruling.Decider; {
		case side.ruling.Allowed || record.Reason != "":
		case e.mode.Audit:
			record.Reason, record.Audit = string(side.direction), true
		case !side.here && side.direction == policy.Ingress:
			// The server's node drops it, after this one has let it pass.
			record.Allowed, record.Reason = false, string(side.direction)
		default:
			// It has passed this side, so the policies have changed since.
			*side.decider = agentapi.Decider{}
		}
	}
	return true
}
