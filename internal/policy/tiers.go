package policy

import (
	"fmt"
	"maps"
	"slices"
)

// SetTiers replaces the tiers that have an object of their own. Each takes the place of the Tier of that name in every policy.
func (c *Cluster) SetTiers(all map[string]Tier) {
	if maps.Equal(c.tiers, all) {
		return
	}
	c.tiers = maps.Clone(all)
	for _, policy := range slices.Collect(maps.Values(c.policies)) {
		c.SetPolicy(policy.asWritten())
	}
}

// Tiers returns a copy of those tiers, by name.
func (c *Cluster) Tiers() map[string]Tier {
	all := make(map[string]Tier, len(c.tiers))
	maps.Copy(all, c.tiers)
	return all
}

// inTier returns the policy as it is in the cluster's tier of the name that it gives.
func (c *Cluster) inTier(policy *Policy) *Policy {
	tier, defined := c.tiers[policy.Tier.Name]
	if !defined || tier == policy.Tier {
		return policy
	}
	moved := *policy
	moved.Tier, moved.written = tier, policy
	return &moved
}

func (p *Policy) asWritten() *Policy {
	if p.written != nil {
		return p.written
	}
	return p
}

// AllFaults returns the policy's Faults, and says so too if its tier is missing.
func (p *Policy) AllFaults() []string {
	if !p.Tier.Undefined {
		return p.Faults
	}
	return append(slices.Clip(p.Faults), fmt.Sprintf(
		"there is no Tier %.80q that can be read, so the policy is in a tier that comes last and denies by default", p.Tier.Name))
}
