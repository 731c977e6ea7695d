package nft

import (
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// pick is the address sets that a rule refers to, in one set for each family. Its exported fields make its name.
type pick struct {
	Sets  policy.Sets
	Needs policy.Match
	// Restricts says that a new member may lose a connection.
	Restricts bool `json:",omitempty"`
	// With Names, it has the ports of those names, and not the addresses.
	Names []string `json:",omitempty"`

	sets     kernel.PerFamily[ruleset.Name]
	families []kernel.Family
}

// inSets returns a match for each family, for the packets whose fields are in some address sets.
func (t translator) inSets(sets policy.Sets, wanted group, f *fragment, fields func(kernel.Family) []stmt.Field) (all []match) {
	p := &pick{Sets: sets, Needs: wanted.Needs, Restricts: wanted.Restricts, Names: wanted.Names, families: t.families}
	p.sets = setsNamed("sets", hashed(p))
	f.uses = append(f.uses, &object{name: p.sets.V4.Text, pick: p, declare: p.declare})
	for _, family := range t.families {
		all = append(all, match{family, stmt.MemberOf(p.sets.Of(family).Text, fields(family)...)})
	}
	return all
}

func (p *pick) declare(change *ruleset.Change) {
	for _, family := range p.families {
		set := ruleset.Set{Name: *p.sets.Of(family), Key: socketKey(family)}
		if p.Names == nil {
			set.Key, set.Intervals = []string{addressType(family).Name}, true
		}
		change.AddSets = append(change.AddSets, set)
	}
}

// elements returns those of some members, which may be nil.
func (p *pick) elements(members *policy.Members) map[ruleset.Element]bool {
	all := map[ruleset.Element]bool{}
	if members == nil {
		return all
	}
	for _, name := range p.Names {
		for _, at := range members.Sockets[name] {
			if family := kernel.FamilyOf(at.Address); slices.Contains(p.families, family) {
				all[socketElement(*p.sets.Of(family), at)] = true
			}
		}
	}
	for i := 0; i < len(members.Ranges) && p.Names == nil; i++ {
		if family := kernel.FamilyOf(members.Ranges[i].First); slices.Contains(p.families, family) {
			all[interval(*p.sets.Of(family), members.Ranges[i])] = true
		}
	}
	return all
}

// fillPicks gives the fresh picks their elements. If the address sets have changed, it updates the others too.
func (all objects) fillPicks(cluster *policy.Cluster, changed bool, change *ruleset.Change) {
	for p, before := range all.picks {
		if before != nil && !changed {
			continue
		}
		now := cluster.Members(p.Sets, p.Needs)
		if all.picks[p] = now; now == before {
			continue
		}
		gone := p.elements(before)
		for element := range p.elements(now) {
			if !gone[element] {
				change.AddElements = append(change.AddElements, element)
				change.Narrows = change.Narrows || p.Restricts && before != nil
			}
			delete(gone, element)
		}
		for element := range gone {
			change.RemoveElements, change.Narrows = append(change.RemoveElements, element), true
		}
	}
}
