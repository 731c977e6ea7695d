package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
	"github.com/cleatnet/cleat/internal/host/firewall/ruleset"
	"github.com/cleatnet/cleat/internal/policy"
)

// group is the pods or nodes that a rule refers to, in a set for each family. Its exported fields make its name.
type group struct {
	// Peers are ORed. An address is a member if it matches at least as certainly as Needs.
	Peers []policy.Peer `json:",omitempty"`
	Needs policy.Match
	// OnlyDoubtful leaves out the addresses that certainly match.
	OnlyDoubtful bool `json:",omitempty"`
	// Restricts says that it is negated, or a Deny or Pass rule's, so a new member may lose a connection.
	Restricts bool `json:",omitempty"`
	// With a Port, the group is the pods that have its name, each with the port's number.
	Port     policy.Port `json:",omitzero"`
	OnlyHere bool        `json:",omitempty"`
	// With Names, it is the ports of those names that its Peers have, each with its address and protocol.
	Names []string `json:",omitempty"`
	// Identified makes it every address whose holder is known.
	Identified bool `json:",omitempty"`

	sets kernel.PerFamily[ruleset.Name]
}

// setsNamed returns the names of an object's two sets.
func setsNamed(kind, hash string) kernel.PerFamily[ruleset.Name] {
	return kernel.PerFamily[ruleset.Name]{V4: named(kind + "4_" + hash), V6: named(kind + "6_" + hash)}
}

func (g *group) object(kind string, families []kernel.Family) *object {
	g.sets = setsNamed(kind, hashed(g))
	return &object{name: g.sets.V4.Text, group: g, declare: func(change *ruleset.Change) {
		for _, family := range families {
			set := ruleset.Set{Name: *g.sets.Of(family), Key: []string{addressType(family).Name}}
			if g.Port.Name != "" {
				set.Key = append(set.Key, nftables.TypeInetService.Name)
			} else if g.Names != nil {
				set.Key = socketKey(family)
			}
			change.AddSets = append(change.AddSets, set)
		}
	}}
}

// ofNodes reports whether its peers are nodes. A group never has both those and pods.
func (g *group) ofNodes() bool { return len(g.Peers) > 0 && g.Peers[0].Nodes != nil }

// notPods is no namespace's name. It keeps the nodes' addresses, which can be thousands, apart from the groups of pods.
const notPods = "-"

// namespaceOf returns notPods for a holder that is no pod, and "" for one that is not certainly one pod.
func namespaceOf(h policy.Holder) string {
	if !h.IsPod() {
		return notPods
	}
	return h.Namespace()
}

// within returns the group as it is for the holders with some result of namespaceOf, or nil if none of them can be a member.
// Their namespace is then tested once, and not for each pod.
func (g *group) within(namespace string, labels policy.Labels) *group {
	if namespace == notPods && !g.Identified && !g.ofNodes() {
		return nil
	} else if namespace == notPods || namespace == "" || len(g.Peers) == 0 || g.ofNodes() {
		return g
	}
	var peers []policy.Peer
	for _, peer := range g.Peers {
		if match := peer.Pods.MatchNamespace(namespace, labels); match == policy.Yes {
			peers = append(peers, policy.Peer{Pods: &policy.Pods{Selector: peer.Pods.Selector, Filter: peer.Pods.Filter}})
		} else if match >= g.Needs {
			peers = append(peers, peer)
		}
	}
	if peers == nil {
		return nil
	}
	narrowed := *g
	narrowed.Peers = peers
	return &narrowed
}

func (g *group) has(addr netip.Addr, h policy.Holder) bool {
	for _, peer := range g.Peers {
		if match := peer.Match(addr, h); match >= g.Needs && (match == policy.Maybe || !g.OnlyDoubtful) {
			return true
		}
	}
	return g.Identified && h.Identified()
}

// appendElements appends the elements that an address contributes to the group's set.
func (g *group) appendElements(all []ruleset.Element, addr netip.Addr, h policy.Holder) []ruleset.Element {
	set := *g.sets.Of(kernel.FamilyOf(addr))
	switch {
	case g.OnlyHere && !h.Here:
	case g.Port.Name != "":
		for _, number := range h.PortsNamed(g.Port, g.Needs) {
			all = append(all, ruleset.Element{Set: set, Key: ruleset.Key(stmt.Concat(addr.AsSlice(), stmt.Port(number)))})
		}
	case g.Names != nil:
		for _, at := range h.SocketsNamed(addr, g.Peers, g.Names, g.Needs) {
			all = append(all, socketElement(set, at))
		}
	case g.has(addr, h):
		all = append(all, ruleset.Element{Set: set, Key: ruleset.Key(addr.AsSlice())})
	}
	return all
}

// holders is who had each address at the last compilation. It fills the groups.
type holders struct {
	at map[netip.Addr]policy.Holder
	// inNamespace has the same addresses by namespace, and here those of this node.
	inNamespace map[string]map[netip.Addr]bool
	here        map[netip.Addr]bool
}

func newHolders() holders {
	return holders{map[netip.Addr]policy.Holder{}, map[string]map[netip.Addr]bool{}, map[netip.Addr]bool{}}
}

// move is an address whose holder may have changed.
type move struct {
	addr   netip.Addr
	former policy.Holder
	// wasUnidentified says that every rule which denies pods has denied it already.
	wasUnidentified bool
}

func (all holders) set(addr netip.Addr, h policy.Holder) move {
	former := all.at[addr]
	delete(all.at, addr)
	delete(all.here, addr)
	if delete(all.inNamespace[namespaceOf(former)], addr); len(all.inNamespace[namespaceOf(former)]) == 0 {
		delete(all.inNamespace, namespaceOf(former))
	}
	if h.IsPod() || h.Identified() {
		if all.inNamespace[namespaceOf(h)] == nil {
			all.inNamespace[namespaceOf(h)] = map[netip.Addr]bool{}
		}
		all.at[addr], all.inNamespace[namespaceOf(h)][addr] = h, true
	}
	if h.Here && h.IsPod() {
		all.here[addr] = true
	}
	return move{addr: addr, former: former}
}

// fill gives the fresh groups their elements, and updates the others for the addresses that have moved.
func (all holders) fill(cluster *policy.Cluster, loaded objects, moved []move, change *ruleset.Change) {
	// A full load has so many elements that to grow one list for all would take longer than to find them.
	var filled [][]ruleset.Element
	var scratch []ruleset.Element
	add := func(g *group, addresses map[netip.Addr]bool) {
		scratch = scratch[:0]
		for addr := range addresses {
			scratch = g.appendElements(scratch, addr, all.at[addr])
		}
		filled = append(filled, slices.Clone(scratch))
	}
	for name, g := range loaded.groups {
		switch {
		case loaded.fresh[name] == nil:
			for _, m := range moved {
				added, removed := len(change.AddElements), len(change.RemoveElements)
				change.Swap(g.appendElements(nil, m.addr, m.former), g.appendElements(nil, m.addr, all.at[m.addr]))
				restricts := g.Restricts && (g.ofNodes() || !m.wasUnidentified)
				change.Narrows = change.Narrows || len(change.RemoveElements) > removed || restricts && len(change.AddElements) > added
			}
		case g.OnlyHere:
			add(g, all.here)
		default:
			for namespace, addresses := range all.inNamespace {
				if narrowed := g.within(namespace, cluster.Namespace(namespace)); narrowed != nil {
					add(narrowed, addresses)
				}
			}
		}
	}
	if filled != nil {
		change.AddElements = slices.Concat(append(filled, change.AddElements)...)
	}
	clear(loaded.fresh)
}

// rangesObject returns a set of fixed addresses for each family that the ranges have.
func rangesObject(ranges []policy.Range, families []kernel.Family) (_ *object, sets kernel.PerFamily[ruleset.Name]) {
	ranges = policy.Merged(ranges)
	names := setsNamed("ranges", hashed(ranges, families))
	for _, r := range ranges {
		if family := kernel.FamilyOf(r.First); slices.Contains(families, family) {
			*sets.Of(family) = *names.Of(family)
		}
	}
	return &object{name: names.V4.Text, declare: func(change *ruleset.Change) {
		for _, family := range families {
			if set := *sets.Of(family); set.Text != "" {
				change.AddSets = append(change.AddSets, ruleset.Set{Name: set, Key: []string{addressType(family).Name}, Intervals: true})
			}
		}
		for _, r := range ranges {
			if set := *sets.Of(kernel.FamilyOf(r.First)); set.Text != "" {
				change.AddElements = append(change.AddElements, interval(set, r))
			}
		}
	}}, sets
}

func interval(set ruleset.Name, r policy.Range) ruleset.Element {
	return ruleset.Element{Set: set, Key: ruleset.Key(r.First.AsSlice()), End: ruleset.Key(r.Last.Next().AsSlice())}
}
