package policy

import (
	"iter"
	"maps"
	"net/netip"
	"reflect"
	"slices"
)

// AddressSet is some addresses that rules pick by the set's labels, or by its Service. It is never changed once a Cluster has it.
type AddressSet struct {
	ID
	Labels Labels
	// Service, if set, is the NAMESPACE/NAME of the Service whose endpoints it has. No Filter picks such a set.
	Service string
	Ranges  []Range
	// Ports are at each of its ranges that is a single address.
	Ports []NamedPort
	// Faults says what has been left out, and UID which object that is to be reported for.
	UID    string
	Faults []string
}

// Sets picks address sets. Exactly one field is set.
type Sets struct {
	Filter  Filter `json:",omitempty"`
	Service string `json:",omitempty"`
}

// Members is what some address sets have between them. Callers share it, and must not change it.
type Members struct {
	// Ranges are in order, and neither overlap nor touch.
	Ranges []Range
	// Sockets has the ports by their names.
	Sockets map[string][]Socket

	// picks reports whether a set is one of them.
	picks func(*AddressSet) bool
}

// Contains reports whether any of the ranges has an address.
func (m *Members) Contains(addr netip.Addr) bool {
	at, _ := slices.BinarySearchFunc(m.Ranges, addr, func(r Range, addr netip.Addr) int { return r.Last.Compare(addr) })
	return at < len(m.Ranges) && m.Ranges[at].Contains(addr)
}

// addressSets has the cluster's address sets, and caches what rules have picked of them.
type addressSets struct {
	byID map[ID]*AddressSet
	// ofService has the same sets by their Service. The labelled ones are under "".
	ofService map[string]map[ID]*AddressSet
	// picked has the cache in the same way, so that a Service's endpoints can change without touching the rest.
	picked map[string]map[pick]*Members
	age    int
}

type pick struct {
	filter string
	needs  Match
}

func newAddressSets() addressSets {
	return addressSets{byID: map[ID]*AddressSet{}, ofService: map[string]map[ID]*AddressSet{}, picked: map[string]map[pick]*Members{}}
}

// LabelledSets returns the sets that are no Service's.
func (c *Cluster) LabelledSets() iter.Seq[*AddressSet] { return maps.Values(c.sets.ofService[""]) }

// SetAddressSet adds a set, or replaces the set with the same ID.
func (c *Cluster) SetAddressSet(set *AddressSet) {
	if reflect.DeepEqual(c.sets.byID[set.ID], set) {
		return
	}
	c.RemoveAddressSet(set.ID)
	if c.sets.ofService[set.Service] == nil {
		c.sets.ofService[set.Service] = map[ID]*AddressSet{}
	}
	c.sets.byID[set.ID], c.sets.ofService[set.Service][set.ID] = set, set
	c.touchSet(set)
}

// RemoveAddressSet removes a set, if it exists.
func (c *Cluster) RemoveAddressSet(id ID) {
	old := c.sets.byID[id]
	if old == nil {
		return
	}
	delete(c.sets.byID, id)
	if delete(c.sets.ofService[old.Service], id); len(c.sets.ofService[old.Service]) == 0 {
		delete(c.sets.ofService, old.Service)
	}
	c.touchSet(old)
}

// SetAddressSets replaces all sets of a kind.
func (c *Cluster) SetAddressSets(kind Kind, all []*AddressSet) {
	gone := maps.Clone(c.sets.byID)
	for _, set := range all {
		delete(gone, set.ID)
		c.SetAddressSet(set)
	}
	for id := range gone {
		if id.Kind == kind {
			c.RemoveAddressSet(id)
		}
	}
}

// touchSet notes that a set has come or gone. A cluster can have thousands, and each rule picks few.
func (c *Cluster) touchSet(set *AddressSet) {
	for key, members := range c.sets.picked[set.Service] {
		if members.picks(set) {
			delete(c.sets.picked[set.Service], key)
			c.changes.Sets = true
		}
	}
}

// touchSets forgets all that has been picked of a Service's sets, or with "" of the labelled ones.
func (c *Cluster) touchSets(service string) {
	if c.sets.picked[service] != nil {
		delete(c.sets.picked, service)
		c.changes.Sets = true
	}
}

// Members returns the members of the sets that are picked with at least the given certainty. The result is the same pointer
// for as long as they have not changed, and after a change Changes.Sets is true.
func (c *Cluster) Members(sets Sets, needs Match) *Members {
	key := pick{needs: needs}
	if sets.Filter != nil {
		key.filter = sets.Filter.String()
	}
	if known := c.sets.picked[sets.Service][key]; known != nil {
		return known
	}
	m := &Members{Sockets: map[string][]Socket{}, picks: func(set *AddressSet) bool {
		return sets.Filter == nil ||
			sets.Filter.Match(Entity{Namespace: set.Namespace, Labels: set.Labels, NamespaceLabels: c.namespaces[set.Namespace]}) >= needs
	}}
	for _, set := range c.sets.ofService[sets.Service] {
		if m.picks(set) {
			m.add(set)
		}
	}
	m.Ranges = Merged(m.Ranges)
	if c.sets.picked[sets.Service] == nil {
		c.sets.picked[sets.Service] = map[pick]*Members{}
	}
	c.sets.picked[sets.Service][key] = m
	return m
}

func (m *Members) add(set *AddressSet) {
	m.Ranges = append(m.Ranges, set.Ranges...)
	for _, port := range set.Ports {
		for _, r := range set.Ranges {
			if r.First == r.Last {
				m.Sockets[port.Name] = append(m.Sockets[port.Name], Socket{r.First, port.Protocol.Number(), port.Number})
			}
		}
	}
}

// agePicks is told of each policy that goes. Now and then it empties the cache, which would keep what only those have picked.
func (c *Cluster) agePicks() {
	const every = 1024
	if c.sets.age++; c.sets.age%every == 0 {
		for service := range c.sets.picked {
			c.touchSets(service)
		}
	}
}

// Merged returns the same addresses in order, in ranges that neither overlap nor touch.
func Merged(ranges []Range) (all []Range) {
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b Range) int { return a.First.Compare(b.First) }) {
		if last := len(all) - 1; last < 0 || !all[last].Contains(r.First) && all[last].Last.Next() != r.First {
			all = append(all, r)
		} else if all[last].Last.Less(r.Last) {
			all[last].Last = r.Last
		}
	}
	return all
}
