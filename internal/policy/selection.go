package policy

import (
	"iter"
	"maps"
	"reflect"
	"slices"
)

// SetPolicy adds a policy, or replaces the policy with the same ID.
func (c *Cluster) SetPolicy(policy *Policy) {
	if policy = c.inTier(policy); reflect.DeepEqual(c.policies[policy.ID], policy) {
		return
	}
	c.RemovePolicy(policy.ID)
	list := c.policiesIn[policy.Subject.Namespace]
	at, _ := slices.BinarySearchFunc(list, policy, comparePolicies)
	c.policies[policy.ID], c.policiesIn[policy.Subject.Namespace] = policy, slices.Insert(list, at, policy)
	c.touchPolicy(policy)
}

// RemovePolicy removes a policy, if it exists.
func (c *Cluster) RemovePolicy(id ID) {
	old := c.policies[id]
	if old == nil {
		return
	}
	delete(c.policies, id)
	namespace := old.Subject.Namespace
	c.policiesIn[namespace] = slices.DeleteFunc(c.policiesIn[namespace], func(p *Policy) bool { return p == old })
	if len(c.policiesIn[namespace]) == 0 {
		delete(c.policiesIn, namespace)
	}
	c.touchPolicy(old)
	c.agePicks()
}

// SetPolicies replaces all policies of a kind. With a namespace, it replaces only those in that namespace.
func (c *Cluster) SetPolicies(kind Kind, namespace string, all []*Policy) {
	kept := make(map[ID]bool, len(all))
	for _, policy := range all {
		kept[policy.ID] = true
		c.SetPolicy(policy)
	}
	old := maps.Values(c.policies)
	if namespace != "" {
		old = slices.Values(slices.Clone(c.policiesIn[namespace]))
	}
	for policy := range old {
		if policy.Kind == kind && !kept[policy.ID] {
			c.RemovePolicy(policy.ID)
		}
	}
}

func (c *Cluster) touchPolicy(policy *Policy) {
	c.changes.Policies = true
	if len(policy.Networks) > 0 {
		c.touchSecondary()
	}
	clear(c.selections)
}

// Policies returns the number of policies.
func (c *Cluster) Policies() int { return len(c.policies) }

// Policy returns a policy, or nil.
func (c *Cluster) Policy(id ID) *Policy { return c.policies[id] }

// Selected is a policy that selects a pod.
type Selected struct {
	*Policy
	// Doubtful says that it only may select the pod. Its rules then allow nothing, and deny all that they would deny or pass.
	Doubtful bool
}

// Check is one test of a connection against a rule, and what follows if the result is at least Needs.
type Check struct {
	*Rule
	// Number is the rule's place in its list, from 1.
	Number int
	Action Action
	Needs  Match
	// Rest says that the check before it has taken every connection whose peer is certain, so only the doubtful ones matter.
	Rest bool
}

// Checks returns a policy's tests in order. They never allow what the complete facts would deny. What follows a Pass could go
// either way, so a connection that only may match a Pass rule is denied.
func (s Selected) Checks(d Direction) iter.Seq[Check] {
	return func(yield func(Check) bool) {
		rules := s.Rules[d]
		for i := range rules {
			rule := &rules[i]
			if rule.Action != Deny && !s.Doubtful && !yield(Check{Rule: rule, Number: i + 1, Action: rule.Action, Needs: Yes}) {
				return
			}
			denies := rule.Action == Deny || rule.Action == Pass && (s.Doubtful || rule.canBeInDoubt())
			rest := rule.Action == Pass && !s.Doubtful && !rule.namesPorts() && len(rule.Conditions) == 0
			if denies && !yield(Check{Rule: rule, Number: i + 1, Action: Deny, Needs: Maybe, Rest: rest}) {
				return
			}
		}
	}
}

// canBeInDoubt reports whether the rule's result depends on which pod has an address, or on the labels of a namespace.
func (r *Rule) canBeInDoubt() bool {
	picks := func(p Peer) bool { return p.Pods != nil || p.Sets != nil && p.Sets.Filter != nil }
	return slices.ContainsFunc(r.Peers, picks) || r.namesPorts() ||
		slices.ContainsFunc(r.Conditions, func(test Condition) bool { return slices.ContainsFunc(test.peers(), picks) })
}

func (r *Rule) namesPorts() bool {
	return slices.ContainsFunc(r.Ports, func(p Port) bool { return p.Name != "" })
}

// Selection is the policies that select a pod in one direction, in order. Callers share it, and must not change it.
type Selection []Selected

// Tiers splits a selection by tier.
func (s Selection) Tiers() iter.Seq2[Tier, Selection] {
	return func(yield func(Tier, Selection) bool) {
		for rest := s; len(rest) > 0; {
			end := 1
			for end < len(rest) && rest[end].Tier == rest[0].Tier {
				end++
			}
			tier := rest[0].Tier
			if rest[0].early() {
				tier.Default = Pass
			}
			if !yield(tier, rest[:end]) {
				return
			}
			rest = rest[end:]
		}
	}
}

// HasTrial reports whether any of its policies is on trial.
func (s Selection) HasTrial() bool {
	return slices.ContainsFunc(s, func(one Selected) bool { return one.Trial })
}

// Enforced returns it without the policies that are on trial.
func (s Selection) Enforced() Selection {
	if !s.HasTrial() {
		return s
	}
	return slices.DeleteFunc(slices.Clone(s), func(one Selected) bool { return one.Trial })
}

// CanDeny reports whether it has a default or a rule that could deny a connection. A Pass rule alone cannot. A Log rule
// counts, since the kernel has a pod's rules either all or not at all. So does any policy of an early stage, whose Allow
// rules have an effect.
func (s Selection) CanDeny(d Direction) bool {
	return slices.ContainsFunc(s, func(one Selected) bool {
		return one.Tier.Default == Deny || one.early() ||
			slices.ContainsFunc(one.Rules[d], func(r Rule) bool { return r.Action == Deny || r.Action == Log })
	})
}

type selectionKey struct {
	pod       *Pod
	direction Direction
	network   string
}

// keptSelections limits the cache of selections. It is well above what a node's pods need, so the cache fills up only with
// pods that have changed or gone.
const keptSelections = 4096

// selectionOf returns the policies that select one pod.
func (c *Cluster) selectionOf(pod candidate, d Direction) Selection {
	selection, known := c.selections[selectionKey{pod.Pod, d, c.view.network}]
	if known {
		return selection
	}
	for _, namespace := range []string{"", pod.Namespace} {
		for _, policy := range c.policiesIn[namespace] {
			if match := policy.selects(pod); match != No && policy.appliesTo(d) && policy.covers(c.view.network) {
				selection = append(selection, Selected{policy, match == Maybe})
			}
		}
	}
	slices.SortFunc(selection, compareSelected)
	if len(c.selections) >= keptSelections {
		clear(c.selections)
	}
	c.selections[selectionKey{pod.Pod, d, c.view.network}] = selection
	return selection
}

func compareSelected(a, b Selected) int { return comparePolicies(a.Policy, b.Policy) }

// Selection returns the policies that select the holder of an address, with those on trial. If the holder has several
// candidates, a policy is doubtful unless it selects each of them. A candidate that no policy selects has every right, so it
// takes none away.
func (c *Cluster) Selection(h Holder, d Direction) Selection {
	if len(h.candidates) == 1 {
		return c.selectionOf(h.candidates[0], d)
	}
	certain, restricted := map[*Policy]int{}, 0
	for _, pod := range h.candidates {
		own := c.selectionOf(pod, d)
		if len(own.Enforced()) > 0 {
			restricted++
		}
		for _, one := range own {
			if certain[one.Policy] += 0; !one.Doubtful {
				certain[one.Policy]++
			}
		}
	}
	var merged Selection
	for policy, count := range certain {
		merged = append(merged, Selected{policy, count == 0 || count < restricted})
	}
	slices.SortFunc(merged, compareSelected)
	return merged
}
