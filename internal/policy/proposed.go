package policy

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
)

// Allowance is what a question about proposed policies may still cost. Whoever asks has chosen their size, and every verdict
// goes through them again. Once it is spent, the verdicts mean nothing.
type Allowance struct {
	Until time.Time
	// Bytes is for the text of the rulings.
	Bytes int
}

// Spent is false for a nil Allowance.
func (a *Allowance) Spent() bool { return a != nil && (a.Bytes < 0 || time.Now().After(a.Until)) }

func (a *Allowance) charge(ruling agentapi.Ruling) {
	if a == nil {
		return
	}
	const stringHeader = 16
	a.Bytes -= len(ruling.Reason)
	for _, name := range ruling.Isolating {
		a.Bytes -= stringHeader + len(name)
	}
}

// With returns the cluster as it would be if some policies were applied. The result is only for reading, until the cluster's
// next change.
func (c *Cluster) With(proposed []*Policy, allowance *Allowance) *Cluster {
	if len(proposed) == 0 {
		return c
	}
	with, secondary := *c, *c.secondary
	with.policies, with.policiesIn = maps.Clone(c.policies), map[string][]*Policy{}
	for namespace, policies := range c.policiesIn {
		with.policiesIn[namespace] = slices.Clone(policies)
	}
	with.selections, with.sets.picked = map[selectionKey]Selection{}, map[string]map[pick]*Members{}
	with.changes, with.secondary = Changes{Addresses: map[netip.Addr]bool{}}, &secondary
	secondary.holders, secondary.ranges, with.allowance = nil, nil, allowance
	for _, policy := range proposed {
		with.SetPolicy(policy)
	}
	secondary.version = c.secondary.version
	return &with
}

// LabelsAt returns the labels of the pod that has an address, or nil unless there is exactly one.
func (c *Cluster) LabelsAt(addr netip.Addr) Labels {
	if h := c.At(addr); len(h.candidates) == 1 {
		return h.candidates[0].Labels
	}
	return nil
}
