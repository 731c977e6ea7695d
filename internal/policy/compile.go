package policy

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/kernel"
)

// firstSlots is room for as many policies as commonly select one pod. A pod that needs more has the tables made anew.
const firstSlots = 32

// Compiler turns one cluster's changes into the tables'. A new one starts from no tables.
//
// Every policy has its chains, so that a pod's coming or going changes only
// elements. A group has elements only while a pod of this node needs it.
type Compiler struct {
	settings Settings
	// slots is zero until the first compilation.
	slots int

	translations map[side]translation
	// chains and groups count the translations that refer to each.
	chains, groups map[ruleset.Name]int
	// holders is who had each address last time, and inNamespace has the same pods by their namespaces.
	holders     map[netip.Addr]holder
	inNamespace map[string]map[netip.Addr]*Pod
	// placed has the addresses of this node's pods.
	placed map[netip.Addr]placement
	filled map[ruleset.Name]*group
	guards map[ruleset.Element]bool
}

// placement is the elements that lead an address to its pod's policies, and what those need.
type placement struct {
	elements []ruleset.Element
	groups   []*group
	slots    int
}

type side struct {
	policy    *Policy
	direction Direction
}

// NewCompiler returns one for tables with these settings.
func NewCompiler(settings Settings) *Compiler {
	return &Compiler{
		settings: settings, translations: map[side]translation{}, chains: map[ruleset.Name]int{}, groups: map[ruleset.Name]int{},
		holders: map[netip.Addr]holder{}, inNamespace: map[string]map[netip.Addr]*Pod{}, placed: map[netip.Addr]placement{},
	}
}

// Compile returns what brings the tables in line with the cluster.
func (c *Compiler) Compile(cluster *Cluster) (change ruleset.Change) {
	if change.Replace = c.slots == 0; change.Replace {
		cluster.touch(slices.Collect(maps.Keys(cluster.claims)))
		cluster.touch(slices.Collect(maps.Keys(cluster.attached)))
	}
	policiesTouched := change.Replace || cluster.policiesTouched
	if policiesTouched {
		c.translateAll(cluster, &change)
	}
	moved := c.update(cluster)
	if policiesTouched {
		for addr := range c.placed {
			c.place(cluster, addr, &change)
		}
	}
	for _, m := range moved {
		c.place(cluster, m.addr, &change)
	}
	change.Narrows = len(change.AddElements) > 0
	needed, slots := make(map[ruleset.Name]*group, len(c.filled)), 0
	for _, p := range c.placed {
		slots = max(slots, p.slots)
		for _, g := range p.groups {
			needed[g.names.V4] = g
		}
	}
	if change.Replace {
		c.slots = max(firstSlots, 2*slots)
		fixed := newFrame(c.settings, c.slots)
		change.AddSets, change.AddChains = append(change.AddSets, fixed.sets...), append(change.AddChains, fixed.chains...)
	} else if slots > c.slots {
		*c = *NewCompiler(c.settings)
		return c.Compile(cluster)
	}
	c.fill(cluster, needed, moved, &change)
	change.Narrows = change.Narrows || len(change.RemoveElements) > 0
	c.guard(cluster, &change)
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

// move is an address that may have changed hands.
type move struct {
	addr   netip.Addr
	former holder
}

// update takes in the addresses that were touched.
func (c *Compiler) update(cluster *Cluster) []move {
	moved := make([]move, 0, len(cluster.touched))
	for addr := range cluster.touched {
		if !slices.Contains(c.settings.Families, kernel.FamilyOf(addr)) {
			continue
		}
		former, h := c.holders[addr], cluster.at(addr)
		moved = append(moved, move{addr, former})
		if pod := former.pod; pod != nil {
			delete(c.holders, addr)
			if delete(c.inNamespace[pod.Namespace], addr); len(c.inNamespace[pod.Namespace]) == 0 {
				delete(c.inNamespace, pod.Namespace)
			}
		}
		if pod := h.pod; pod != nil {
			if c.inNamespace[pod.Namespace] == nil {
				c.inNamespace[pod.Namespace] = map[netip.Addr]*Pod{}
			}
			c.holders[addr], c.inNamespace[pod.Namespace][addr] = h, pod
		}
	}
	cluster.touched = map[netip.Addr]bool{}
	return moved
}

// place brings an address's own elements in line.
func (c *Compiler) place(cluster *Cluster, addr netip.Addr, change *ruleset.Change) {
	old, now := c.placed[addr], placement{}
	if h := c.holders[addr]; h.here {
		now = c.placementOf(cluster, addr, h.pod)
		c.placed[addr] = now
	} else {
		delete(c.placed, addr)
	}
	change.Swap(old.elements, now.elements)
}

func (c *Compiler) placementOf(cluster *Cluster, addr netip.Addr, pod *Pod) (p placement) {
	family, key := kernel.FamilyOf(addr), string(addr.AsSlice())
	for _, d := range directions {
		policies, slot := cluster.isolating(pod, d), 0
		if len(policies) == 0 {
			continue
		}
		for _, policy := range policies {
			if t := c.translations[side{policy, d}]; t.entry != "" && !pod.Unknown {
				p.elements, p.groups = append(p.elements, ruleset.Element{Set: slotMap(d, family, slot), Key: key, Chain: t.entry}), append(p.groups, t.groups...)
				slot++
			}
		}
		p.elements = append(p.elements, ruleset.Element{Set: slotMap(d, family, slot), Key: key, Chain: DeniedChain(string(d))}, ruleset.Element{Set: isolatedSet(d, family), Key: key})
		p.slots = max(p.slots, slot+1)
	}
	if len(p.elements) > 0 {
		p.elements = append(p.elements, ruleset.Element{Set: selfSet(family), Key: key + key})
	}
	return p
}

// guard brings the elements for the attachments in line.
func (c *Compiler) guard(cluster *Cluster, change *ruleset.Change) {
	elements := make(map[ruleset.Element]bool, len(c.guards))
	for addr := range cluster.attached {
		if family := kernel.FamilyOf(addr); slices.Contains(c.settings.Families, family) {
			elements[ruleset.Element{Set: attachedSet(family), Key: string(addr.AsSlice())}] = true
		}
	}
	for name, l := range cluster.byLink() {
		if l.Bridged && !c.settings.Bridges {
			continue
		}
		link := string(stmt.LinkName(name))
		elements[ruleset.Element{Set: linksSet(l.Bridged), Key: link}] = true
		for _, addr := range l.Addresses {
			if cluster.attached[addr] == l {
				elements[ruleset.Element{Set: sourcesSet(l.Bridged, kernel.FamilyOf(addr)), Key: link + string(addr.AsSlice())}] = true
			}
		}
		if l.Bridged && len(cluster.isolating(l.pod, Ingress)) > 0 {
			elements[ruleset.Element{Set: isolatedPorts, Key: link}] = true
		}
	}
	for element := range c.guards {
		if !elements[element] {
			change.RemoveElements = append(change.RemoveElements, element)
		}
	}
	for element := range elements {
		if !c.guards[element] {
			change.AddElements = append(change.AddElements, element)
		}
	}
	c.guards = elements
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
				change.AddElements = g.admit(change.AddElements, addr, c.holders[addr].pod)
			}
		default:
			for namespace, pods := range c.inNamespace {
				if g.concerns(namespace, cluster.namespaces[namespace]) {
					for addr, pod := range pods {
						change.AddElements = g.admit(change.AddElements, addr, pod)
					}
				}
			}
		}
	}
	c.filled = needed
}
