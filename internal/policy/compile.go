package policy

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/cleatnet/cleat/internal/firewall/nft/stmt"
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
	chains, groups map[Name]int
	// holders is who had each address last time, and here has those of this node.
	holders map[netip.Addr]holder
	here    map[netip.Addr]bool
	filled  map[Name]*group
	// local has the elements that are in no group.
	local map[Element]bool
}

type side struct {
	policy    *Policy
	direction Direction
}

// NewCompiler returns one for tables with these settings.
func NewCompiler(settings Settings) *Compiler {
	return &Compiler{
		settings: settings, translations: map[side]translation{}, chains: map[Name]int{}, groups: map[Name]int{},
		holders: map[netip.Addr]holder{}, here: map[netip.Addr]bool{},
	}
}

// Compile returns what brings the tables in line with the cluster.
func (c *Compiler) Compile(cluster *Cluster) (change Change) {
	if change.Replace = c.slots == 0; change.Replace {
		cluster.touch(slices.Collect(maps.Keys(cluster.claims)))
		cluster.touch(slices.Collect(maps.Keys(cluster.attached)))
	}
	if change.Replace || cluster.policiesTouched {
		c.translateAll(cluster, &change)
	}
	before := c.update(cluster)
	local, needed, slots := c.dispatch(cluster)
	if change.Replace {
		c.slots = max(firstSlots, 2*slots)
		fixed := newFrame(c.settings, c.slots)
		change.AddSets, change.AddChains = append(change.AddSets, fixed.sets...), append(change.AddChains, fixed.chains...)
	} else if slots > c.slots {
		*c = *NewCompiler(c.settings)
		return c.Compile(cluster)
	}
	for element := range c.local {
		if !local[element] {
			change.RemoveElements = append(change.RemoveElements, element)
		}
	}
	for element := range local {
		if !c.local[element] {
			change.AddElements = append(change.AddElements, element)
		}
	}
	change.Narrows = len(change.AddElements) > 0
	c.fill(needed, before, &change)
	c.local, c.filled = local, needed
	change.Narrows = change.Narrows || len(change.RemoveElements) > 0
	return change
}

// translateAll adds the chains and sets of new policies, and removes those that none refers to.
func (c *Compiler) translateAll(cluster *Cluster, change *Change) {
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

func (c *Compiler) count(t translation, step int, change *Change) {
	// tally reports whether the thing has just come, or just gone.
	tally := func(users map[Name]int, name Name) (came, went bool) {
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

// update takes in the addresses that were touched, and returns their former holders.
func (c *Compiler) update(cluster *Cluster) (before map[netip.Addr]holder) {
	before = make(map[netip.Addr]holder, len(cluster.touched))
	for addr := range cluster.touched {
		if !slices.Contains(c.settings.Families, kernel.FamilyOf(addr)) {
			continue
		}
		before[addr] = c.holders[addr]
		h := cluster.at(addr)
		if c.holders[addr] = h; h.pod == nil {
			delete(c.holders, addr)
		}
		if c.here[addr] = true; h.pod == nil || !h.here {
			delete(c.here, addr)
		}
	}
	cluster.touched = map[netip.Addr]bool{}
	return before
}

// dispatch returns the elements that lead this node's pods to their policies, the groups that those need, and the most slots that a pod takes.
func (c *Compiler) dispatch(cluster *Cluster) (local map[Element]bool, needed map[Name]*group, slots int) {
	local, needed = make(map[Element]bool, len(c.local)), make(map[Name]*group, len(c.filled))
	for addr := range c.here {
		pod, family, key := c.holders[addr].pod, kernel.FamilyOf(addr), string(addr.AsSlice())
		for _, d := range directions {
			policies := cluster.isolating(pod, d)
			if len(policies) == 0 {
				continue
			}
			slot := 0
			for _, policy := range policies {
				if t := c.translations[side{policy, d}]; t.entry != "" && !pod.Unknown {
					local[Element{slotMap(d, family, slot), key, t.entry}] = true
					slot++
					for _, g := range t.groups {
						needed[g.names.V4] = g
					}
				}
			}
			local[Element{slotMap(d, family, slot), key, DeniedChain(string(d))}] = true
			local[Element{Set: isolatedSet(d, family), Key: key}], local[Element{Set: selfSet(family), Key: key + key}] = true, true
			slots = max(slots, slot+1)
		}
	}
	c.guardElements(cluster, local)
	return local, needed, slots
}

func (c *Compiler) guardElements(cluster *Cluster, elements map[Element]bool) {
	for name, l := range cluster.byLink() {
		if l.Bridged && !c.settings.Bridges {
			continue
		}
		link := string(stmt.LinkName(name))
		elements[Element{Set: linksSet(l.Bridged), Key: link}] = true
		for _, addr := range l.Addresses {
			if cluster.attached[addr] == l {
				elements[Element{Set: sourcesSet(l.Bridged, kernel.FamilyOf(addr)), Key: link + string(addr.AsSlice())}] = true
			}
			if l.Bridged && elements[Element{Set: isolatedSet(Ingress, kernel.FamilyOf(addr)), Key: string(addr.AsSlice())}] {
				elements[Element{Set: isolatedPorts, Key: link}] = true
			}
		}
	}
}

// fill gives the needed groups their pods, and empties the rest.
func (c *Compiler) fill(needed map[Name]*group, before map[netip.Addr]holder, change *Change) {
	for name, g := range c.filled {
		for _, family := range c.settings.Families {
			if needed[name] == nil && c.groups[name] > 0 {
				change.EmptySets = append(change.EmptySets, *g.names.Of(family))
			}
		}
	}
	inNamespace := sync.OnceValue(c.byNamespace)
	for name, g := range needed {
		if c.filled[name] == nil {
			for namespace, addresses := range inNamespace() {
				if !g.concerns(namespace, c.holders[addresses[0]].namespace) {
					continue
				}
				for _, addr := range addresses {
					change.AddElements = append(change.AddElements, g.elements(addr, c.holders[addr])...)
				}
			}
			continue
		}
		for addr, former := range before {
			old, now := g.elements(addr, former), g.elements(addr, c.holders[addr])
			change.RemoveElements, change.AddElements = append(change.RemoveElements, without(old, now)...), append(change.AddElements, without(now, old)...)
		}
	}
}

func (c *Compiler) byNamespace() map[string][]netip.Addr {
	addresses := map[string][]netip.Addr{}
	for addr, h := range c.holders {
		addresses[h.pod.Namespace] = append(addresses[h.pod.Namespace], addr)
	}
	return addresses
}

// concerns reports whether any pod of a namespace could be in the group.
func (g *group) concerns(namespace string, labels Labels) bool {
	if selector := g.peer.NamespaceSelector; selector != nil {
		return selector.Matches(labels)
	}
	return g.port != "" || g.namespace == namespace
}

func without(elements, others []Element) []Element {
	return slices.DeleteFunc(slices.Clone(elements), func(e Element) bool { return slices.Contains(others, e) })
}
