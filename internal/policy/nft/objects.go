package nft

import (
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// object is some chains or sets that the tables have only while a pod of this node needs them. Its name comes from its
// content, so pods and policies share it, and a change makes a new object.
type object struct {
	name string
	// uses has the objects that its rules refer to.
	uses []*object
	// declare adds its chains, its sets and their fixed elements to a change.
	declare func(*ruleset.Change)
	// group is set if its elements follow the cluster.
	group *group
	// pick is set if its elements follow the address sets.
	pick *pick
	// domain is set if its elements follow the DNS answers for that domain.
	domain string
}

func chainObject(name, comment string, rules []stmt.Clause, uses []*object) *object {
	return &object{name: name, uses: uses, declare: func(change *ruleset.Change) {
		change.AddChains = append(change.AddChains, ruleset.Chain{Name: named(name), Comment: comment, Rules: rules})
	}}
}

// fixedObject returns fixed rules that the tables have only while they are needed.
func fixedObject(name string, settings policy.Settings, build func(*fixedRules), uses ...*object) *object {
	return &object{name: name, uses: uses, declare: func(change *ruleset.Change) {
		f := &fixedRules{Settings: settings}
		build(f)
		change.AddSets, change.AddChains = append(change.AddSets, f.sets...), append(change.AddChains, f.chains...)
	}}
}

// loaded is an object that the tables have.
type loaded struct {
	*object
	users        int
	chains, sets []ruleset.Name
}

// objects counts the users of each loaded object.
type objects struct {
	byName map[string]*loaded
	// groups has the loaded groups by name, and fresh those among them that have no elements yet.
	groups, fresh map[string]*group
	// picks has the loaded picks, each with the members that its sets have.
	picks map[*pick]*policy.Members
	// domains has the loaded domains.
	domains map[string]bool
}

func newObjects() objects {
	return objects{map[string]*loaded{}, map[string]*group{}, map[string]*group{}, map[*pick]*policy.Members{}, map[string]bool{}}
}

// retain adds an object to the tables, with all that it uses, unless they have it.
func (all objects) retain(o *object, change *ruleset.Change) {
	if l := all.byName[o.name]; l != nil {
		l.users++
		return
	}
	for _, used := range o.uses {
		all.retain(used, change)
	}
	l, chains, sets := &loaded{object: o, users: 1}, len(change.AddChains), len(change.AddSets)
	o.declare(change)
	for _, chain := range change.AddChains[chains:] {
		l.chains = append(l.chains, chain.Name)
	}
	for _, set := range change.AddSets[sets:] {
		l.sets = append(l.sets, set.Name)
	}
	if all.byName[o.name] = l; o.group != nil {
		all.groups[o.name], all.fresh[o.name] = o.group, o.group
	} else if o.pick != nil {
		all.picks[o.pick] = nil
	} else if o.domain != "" {
		all.domains[o.domain] = true
	}
}

// release removes an object once its last user has gone. Within one change, every retain must come before every release.
func (all objects) release(o *object, change *ruleset.Change) {
	l := all.byName[o.name]
	if l.users--; l.users > 0 {
		return
	}
	delete(all.byName, o.name)
	delete(all.groups, o.name)
	delete(all.picks, l.pick)
	delete(all.domains, o.domain)
	change.RemoveChains, change.RemoveSets = append(change.RemoveChains, l.chains...), append(change.RemoveSets, l.sets...)
	for _, used := range l.uses {
		all.release(used, change)
	}
}
