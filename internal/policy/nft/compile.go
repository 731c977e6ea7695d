// Package nft compiles the policy model to nftables. It is pure: it returns changes, and touches no host.
//
// A new connection's pod is looked up in a map, which leads to a chain with just the policies that select that pod. Pods with
// the same policies share that chain. The tables have only the policies and the selectors that this node's pods need.
package nft

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// Compiler turns changes to a cluster into changes to the nftables tables. A new Compiler assumes that there are no tables.
type Compiler struct {
	settings policy.Settings
	started  bool

	translator translator
	objects    objects
	holders    holders
	// placed has the addresses of this node's pods.
	placed       map[netip.Addr]placement
	sourceFilter sourceFilter
	veths, hosts interfaceRules
	// networks and subnets are the cluster's, as the sets have them.
	networks, subnets []netip.Prefix
	domains           Domains
}

// placement is the elements that lead an address to its pod's policies, and the objects that those need.
type placement struct {
	elements []ruleset.Element
	uses     []*object
	// snooped says that the pod has a rule with domains.
	snooped bool
}

// NewCompiler returns a Compiler for tables with these settings.
func NewCompiler(settings policy.Settings) *Compiler {
	return &Compiler{
		settings: settings, translator: translator{settings.Families, settings.Snooping, map[fragmentKey]fragment{}},
		objects: newObjects(), holders: newHolders(), placed: map[netip.Addr]placement{},
	}
}

// Compile returns the change that makes the tables match the cluster.
func (c *Compiler) Compile(cluster *policy.Cluster) (change ruleset.Change) {
	changes := cluster.TakeChanges()
	if change.Replace, c.started = !c.started, true; change.Replace {
		fixed := newFixedRules(c.settings)
		change.AddSets, change.AddChains = fixed.sets, fixed.chains
		for addr := range cluster.Addresses() {
			changes.Addresses[addr] = true
		}
	}
	moved, toPlace := make([]move, 0, len(changes.Addresses)), map[netip.Addr]bool{}
	for addr := range changes.Addresses {
		if slices.Contains(c.settings.Families, kernel.FamilyOf(addr)) {
			m := c.holders.set(addr, cluster.At(addr))
			m.wasUnidentified = !m.former.Identified() && kernel.Covers(c.networks, kernel.SingleIP(addr))
			if moved = append(moved, m); m.former.Here || c.holders.here[addr] {
				toPlace[addr] = true
			}
		}
	}
	if changes.Policies {
		c.translator.forgetOld(cluster)
		maps.Copy(toPlace, c.holders.here)
	}
	releaseVeths, releaseHosts := func() {}, func() {}
	if changes.HostEndpoints || changes.Policies || change.Replace {
		releaseHosts = c.updateHostEndpoints(cluster, &change)
	}
	if changes.Interfaces || change.Replace {
		releaseVeths = c.updateVeths(cluster, &change)
	}
	c.place(cluster, toPlace, &change)
	releaseVeths()
	releaseHosts()
	c.holders.fill(cluster, c.objects, moved, &change)
	c.objects.fillPicks(cluster, changes.Sets, &change)
	c.updateSourceFilter(cluster, &change)
	if updateRanges(podNetworkSet, c.networks, cluster.Networks(), &change) {
		change.Narrows = true
	}
	updateRanges(subnetsSet, c.subnets, cluster.Subnets(), &change)
	c.networks, c.subnets = cluster.Networks(), cluster.Subnets()
	c.updateDomains(cluster, &change)
	return change
}

// place updates the elements that lead some addresses to their policies.
func (c *Compiler) place(cluster *policy.Cluster, addresses map[netip.Addr]bool, change *ruleset.Change) {
	var unused []*object
	for addr := range addresses {
		old, now := c.placed[addr], placement{}
		if c.holders.here[addr] {
			now = c.placementOf(cluster, addr)
		}
		if slices.Equal(old.elements, now.elements) {
			continue
		} else if c.placed[addr] = now; len(now.elements) == 0 {
			delete(c.placed, addr)
		}
		for _, used := range now.uses {
			c.objects.retain(used, change)
		}
		unused = append(unused, old.uses...)
		change.Swap(old.elements, now.elements)
		change.Narrows = change.Narrows || len(now.elements) > 0
	}
	for _, o := range unused {
		c.objects.release(o, change)
	}
}

func (c *Compiler) placementOf(cluster *policy.Cluster, addr netip.Addr) (p placement) {
	family, key := kernel.FamilyOf(addr), ruleset.Key(addr.AsSlice())
	lead := func(s side, selection policy.Selection) {
		chain := c.translator.selection(selection, s)
		p.elements, p.uses = append(p.elements, ruleset.Element{Set: policyMap(s, family), Key: key, Chain: chain.name}), append(p.uses, chain)
	}
	for _, d := range policy.Directions {
		selection := cluster.Selection(c.holders.at[addr], d)
		if enforced := selection.Enforced(); enforced.CanDeny(d) {
			lead(side{direction: d}, enforced)
			p.elements = append(p.elements, ruleset.Element{Set: isolatedSet(d, family), Key: key})
		}
		if selection.HasTrial() && selection.CanDeny(d) {
			lead(side{direction: d, trial: true}, selection)
			p.uses = append(p.uses, trialHooks(c.settings, d))
		}
		if d == policy.Egress && selection.HasDomains() {
			c.snoop(addr, &p)
		}
	}
	if len(p.elements) > 0 {
		p.elements = append(p.elements, ruleset.Element{Set: selfSet(family), Key: key + key})
	}
	return p
}

// updateRanges turns the old ranges of a pair of sets into the new ones.
func updateRanges(setOf func(kernel.Family) ruleset.Name, old, now []netip.Prefix, change *ruleset.Change) (changed bool) {
	if slices.Equal(old, now) {
		return false
	}
	elements := func(ranges []netip.Prefix) (all []ruleset.Element) {
		for _, prefix := range ranges {
			all = append(all, interval(setOf(kernel.FamilyOf(prefix.Addr())),
				policy.Range{First: prefix.Addr(), Last: kernel.LastOf(prefix)}))
		}
		return all
	}
	add, remove := kernel.Difference(old, now)
	change.AddElements = append(change.AddElements, elements(add)...)
	change.RemoveElements = append(change.RemoveElements, elements(remove)...)
	return true
}
