package netpol

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/policy"
)

// The rules cannot change during a step of an answer, and anybody who may look can propose policies.
const (
	// A list of flows is judged in steps of usualStep. No step may take more than longestStep.
	usualStep, longestStep = 50 * time.Millisecond, 2 * time.Second
	maxVerdictBytes        = 16 << 20
)

// proposal is the policies of one question that are not applied.
type proposal struct {
	policies  []*policy.Policy
	allowance policy.Allowance
}

func newProposal(policies []*policy.Policy) *proposal {
	return &proposal{policies, policy.Allowance{Bytes: maxVerdictBytes}}
}

// withProposed is withExplainer for a cluster that also has a proposal's policies. All such steps together hold the lock for at
// most half of the time.
func (e *enforcer) withProposed(p *proposal, step func(policy.Explainer) error) error {
	if len(p.policies) == 0 {
		return e.withExplainer(step)
	}
	var took time.Duration
	e.proposing.Lock()
	defer func() { time.AfterFunc(took, e.proposing.Unlock) }()
	return e.withExplainer(func(x policy.Explainer) error {
		started, applied := time.Now(), e.cluster
		defer func() { e.cluster, took = applied, time.Since(started) }()
		p.allowance.Until = started.Add(longestStep)
		e.cluster = applied.With(p.policies, &p.allowance)
		x.Cluster = e.cluster
		if err := step(x); !p.allowance.Spent() {
			return err
		}
		return errors.New("judging by these policies would cost the node too much; give fewer of them, or ask about fewer connections")
	})
}

// Propose implements agent.FlowPolicy.
func (e *enforcer) Propose(ctx context.Context, objects []json.RawMessage, records []agentapi.FlowRecord) error {
	policies, err := e.feed.Translate(objects)
	for p := newProposal(policies); err == nil && len(records) > 0; {
		if ctx.Err() != nil {
			return errors.New("judging by these policies takes too long; give fewer of them, or ask about fewer connections")
		}
		err = e.withProposed(p, func(x policy.Explainer) error {
			for started := time.Now(); len(records) > 0 && time.Since(started) < usualStep; records = records[1:] {
				r := &records[0]
				if r.Network == "" && x.End(r.From.Address).Pod == r.From.Pod && x.End(r.To.Address).Pod == r.To.Pod {
					r.Proposed = new(x.Explain(r.Flow))
				}
			}
			return nil
		})
	}
	return err
}
