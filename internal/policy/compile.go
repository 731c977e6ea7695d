package policy

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
)

// initialPolicyMaps is room for as many policies as commonly select one pod. A pod that needs more has the tables made anew.
const initialPolicyMaps = 32

// Compiler turns changes to a cluster into changes to the nftables tables. A new Compiler assumes that there are no tables.
//
// Every policy has its chains, so that a pod's coming or going changes only
// elements. A group has elements only while a pod of this node needs it.
type Compiler struct {
	settings Settings
	// policyMaps is zero until the first compilation.
	policyMaps int

	translations map[side]translation
	// chains and groups count the translations that refer to each.
	chains, groups map[ruleset.Name]int
	// holders is who had each address last time, and inNamespace has the same addresses by the namespace of their first
	// candidate.
	holders     map[netip.Addr]holder
	inNamespace map[string]map[netip.Addr]bool
	// placed has the addresses of this node's pods.
	placed       map[netip.Addr]placement
	filled       map[ruleset.Name]*group
	sourceFilter sourceFilter
	// networks is the pod network as the sets have it.
	networks []netip.Prefix
}

// placement is the elements that lead an address to its pod's policies, and what those need.
type placement struct {
	elements   []ruleset.Element
	groups     []*group
	policyMaps int
}

type side struct {
	policy    *Policy
	direction Direction
}

// NewCompiler returns a Compiler for tables with these settings.
func NewCompiler(settings Settings) *Compiler {
	return &Compiler{
		settings: settings, translations: map[side]translation{}, chains: map[ruleset.Name]int{}, groups: map[ruleset.Name]int{},
		holders: map[netip.Addr]holder{}, inNamespace: map[string]map[netip.Addr]bool{}, placed: map[netip.Addr]placement{},
	}
}

// Compile returns the change that makes the tables match the cluster.
func (c *Compiler) Compile(cluster *Cluster) (change ruleset.Change) {
	if change.Replace = c.policyMaps == 0; change.Replace {
		cluster.touch(slices.Collect(maps.Keys(cluster.listedBy)))
		cluster.touch(slices.Collect(maps.Keys(cluster.attached)))
	}
	policiesTouched := change.Replace || cluster.policiesTouched
	if policiesTouched {
		c.translateAll(cluster, &change)
	}
	moved := c.update(cluster)
	if policiesTouched {
		for addr := range c.placed {
			c.updatePlacement(cluster, addr, &change)
		}
	}
	for _, m := range moved {
		c.updatePlacement(cluster, m.addr, &change)
	}
	change.Narrows = len(change.AddElements) > 0
	needed, policyMaps := make(map[ruleset.Name]*group, len(c.filled)), 0
	for _, p := range c.placed {
		policyMaps = max(policyMaps, p.policyMaps)
		for _, g := range p.groups {
			needed[g.names.V4] = g
		}
	}
	if change.Replace {
		c.policyMaps = max(initialPolicyMaps, 2*policyMaps)
		fixed := newFixedRules(c.settings, c.policyMaps)
		change.AddSets, change.AddChains = append(change.AddSets, fixed.sets...), append(change.AddChains, fixed.chains...)
	} else if policyMaps > c.policyMaps {
		*c = *NewCompiler(c.settings)
		return c.Compile(cluster)
	}
	c.fill(cluster, needed, moved, &change)
	change.Narrows = change.Narrows || len(change.RemoveElements) > 0
	c.updateSourceFilter(cluster, &change)
	c.updatePodNetwork(cluster.networks, &change)
	cluster.networksTouched = false
	return change
}

// translateAll adds the chains and sets of new policies, and removes those that none refers to.
func (c *Compiler) translateAll(cluster *Cluster, change *ruleset.Change) {
	gone := maps.Clone(c.translations)
	for _, policies := range cluster.policies {
		for _, policy := range policies {
			for _, d := range directions {
				s := side{policy, d}
				if _, known := gone[s]; !known {
					c.translations[s] = translate(policy, d, c.settings.Families)
					c.count(c.translations[s], +1, change)
				}
				delete(gone, s)
			}
		}
	}
	for s, t := range gone {
		delete(c.translations, s)
		c.count(t, -1, change)
	}
	cluster.policiesTouched = false
}

func (c *Compiler) count(t translation, step int, change *ruleset.Change) {
	// tally reports whether the thing has just come, or just gone.
	tally := func(users map[ruleset.Name]int, name ruleset.Name) (came, went bool) {
		if users[name] += step; users[name] == 0 {
			delete(users, name)
			return false, true
		}
		return step > 0 && users[name] == 1, false
	}
	for i, chain := range t.chains {
		if came, went := tally(c.chains, chain.Name); came {
			change.AddChains = append(change.AddChains, chain)
		} else if went {
			change.RemoveChains = append(change.RemoveChains, chain.Name)
		}
		t.chains[i].Rules = nil // Only the name is needed again.
	}
	for _, g := range t.groups {
		came, went := tally(c.groups, g.names.V4)
		for _, family := range c.settings.Families {
			if came {
				change.AddSets = append(change.AddSets, g.set(family))
			} else if went {
				change.RemoveSets = append(change.RemoveSets, *g.names.Of(family))
			}
		}
	}
}

// move is an address whose holder may have changed.
type move struct {
	addr   netip.Addr
	former holder
}

// update looks up the holders of the touched addresses.
func (c *Compiler) update(cluster *Cluster) []move {
	moved := make([]move, 0, len(cluster.touched))
	for addr := range cluster.touched {
		if !slices.Contains(c.settings.Families, kernel.FamilyOf(addr)) {
			continue
		}
		former, h := c.holders[addr], cluster.at(addr)
		moved = append(moved, move{addr, former})
		if former.isPod() {
			namespace := former.candidates[0].Namespace
			delete(c.holders, addr)
			if delete(c.inNamespace[namespace], addr); len(c.inNamespace[namespace]) == 0 {
				delete(c.inNamespace, namespace)
			}
		}
		if h.isPod() {
			namespace := h.candidates[0].Namespace
			if c.inNamespace[namespace] == nil {
				c.inNamespace[namespace] = map[netip.Addr]bool{}
			}
			c.holders[addr], c.inNamespace[namespace][addr] = h, true
		}
	}
	cluster.touched = map[netip.Addr]bool{}
	return moved
}

// updatePlacement updates the elements that lead an address to its policies.
func (c *Compiler) updatePlacement(cluster *Cluster, addr netip.Addr, change *ruleset.Change) {
	old, now := c.placed[addr], placement{}
	if h := c.holders[addr]; h.here {
		now = c.placementOf(cluster, addr, h)
		c.placed[addr] = now
	} else {
		delete(c.placed, addr)
	}
	change.Swap(old.elements, now.elements)
}

func (c *Compiler) placementOf(cluster *Cluster, addr netip.Addr, h holder) (p placement) {
	family, key := kernel.FamilyOf(addr), ruleset.Key(addr.AsSlice())
	for _, d := range directions {
		isolating, granting := cluster.selecting(h, d)
		if len(isolating) == 0 {
			continue
		}
		index := 0
		for _, policy := range granting {
			if t := c.translations[side{policy, d}]; t.entry != "" {
				p.elements = append(p.elements, ruleset.Element{Set: policyMap(d, family, index), Key: key, Chain: t.entry})
				p.groups = append(p.groups, t.groups...)
				index++
			}
		}
		p.elements = append(p.elements, ruleset.Element{Set: policyMap(d, family, index), Key: key,
			Chain: DeniedChain(string(d))}, ruleset.Element{Set: isolatedSet(d, family), Key: key})
		p.policyMaps = max(p.policyMaps, index+1)
	}
	if len(p.elements) > 0 {
		p.elements = append(p.elements, ruleset.Element{Set: selfSet(family), Key: key + key})
	}
	return p
}

// updatePodNetwork updates the sets that hold the pod network's ranges.
func (c *Compiler) updatePodNetwork(networks []netip.Prefix, change *ruleset.Change) {
	if len(c.settings.TunnelPorts) == 0 || slices.Equal(c.networks, networks) {
		return
	}
	elements := func(ranges []netip.Prefix) (all []ruleset.Element) {
		for _, prefix := range ranges {
			all = append(all, ruleset.Element{
				Set: podNetworkSet(kernel.FamilyOf(prefix.Addr())), Key: ruleset.Key(prefix.Addr().AsSlice()),
				End: ruleset.Key(kernel.LastOf(prefix).Next().AsSlice()),
			})
		}
		return all
	}
	add, remove := kernel.Difference(c.networks, networks)
	change.AddElements = append(change.AddElements, elements(add)...)
	change.RemoveElements = append(change.RemoveElements, elements(remove)...)
	c.networks = networks
}

// fill gives the needed groups their pods, and empties the rest.
func (c *Compiler) fill(cluster *Cluster, needed map[ruleset.Name]*group, moved []move, change *ruleset.Change) {
	for name, g := range c.filled {
		for _, family := range c.settings.Families {
			if needed[name] == nil && c.groups[name] > 0 {
				change.EmptySets = append(change.EmptySets, *g.names.Of(family))
			}
		}
	}
	for name, g := range needed {
		switch {
		case c.filled[name] != nil:
			for _, m := range moved {
				change.Swap(g.elements(m.addr, m.former), g.elements(m.addr, c.holders[m.addr]))
			}
		case g.onlyHere:
			for addr := range c.placed {
				change.AddElements = append(change.AddElements, g.elements(addr, c.holders[addr])...)
			}
		default:
			for namespace, addresses := range c.inNamespace {
				if g.concerns(namespace, cluster.namespaces[namespace]) {
					for addr := range addresses {
						change.AddElements = append(change.AddElements, g.elements(addr, c.holders[addr])...)
					}
				}
			}
		}
	}
	c.filled = needed
}
