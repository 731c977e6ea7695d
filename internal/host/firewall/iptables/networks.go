package iptables

import (
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/ipset"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// mostRanges is how many of the pod network's ranges get rules of their own. Each forwarded packet passes those. An IP set is
// used only for more ranges than that, because saved rules that name a set cannot be restored at boot.
const mostRanges = 16

// networkSet is the IP set of one family's part of the pod network.
type networkSet struct {
	name   string
	ranges []netip.Prefix
}

func (b *Backend) networkSet(node ledger.Node) networkSet {
	return b.rangeSet("POD-NETWORK", node.Slot, node.Networks)
}

func (b *Backend) nodeSet(node ledger.Node) networkSet {
	return b.rangeSet("NODES", node.Slot, node.TunnelSenders)
}

// rangeSet returns a set with no name if the ranges get rules of their own.
func (b *Backend) rangeSet(name string, slot ledger.Slot, ranges []netip.Prefix) networkSet {
	set := networkSet{ranges: kernel.OfFamily(ranges, b.Family)}
	if len(set.ranges) > mostRanges && b.CanMatchSets() {
		set.name = slot.Mark(ipset.Prefix+name+kernel.Pick(b.Family, "4", "6"), "-")
	}
	return set
}

// side is how iptables names the source or the destination, in a plain match and in a set's.
type side struct{ option, flag string }

var (
	fromSide = side{"-s", "src"}
	toSide   = side{"-d", "dst"}
)

// matches returns the words of the rules that together make up a match.
func (n networkSet) matches(of side, match model.Match) (all [][]string) {
	switch {
	case match.PodNetwork && n.name != "":
		return [][]string{{"-m", "set", "--match-set", n.name, of.flag}}
	case match.PodNetwork:
		for _, network := range n.ranges {
			all = append(all, []string{of.option, network.String()})
		}
		return all
	case !match.IsValid():
		return [][]string{nil}
	case match.Not:
		return [][]string{{"!", of.option, match.String()}}
	}
	return [][]string{{of.option, match.String()}}
}

// Fill implements model.SetBackend.
func (b *Backend) Fill(items, known []model.Item) (changes int, err error) {
	before := setsOf(known)
	for name, ranges := range setsOf(items) {
		var count int
		if have, found := before[name]; found {
			count, err = ipset.Change(name, have, ranges)
		} else {
			count, err = ipset.Ensure(name, b.Family, ranges)
		}
		if changes += count; err != nil {
			break
		}
	}
	return changes, err
}

func setsOf(items []model.Item) map[string][]netip.Prefix {
	sets := map[string][]netip.Prefix{}
	for _, r := range model.Only[rule](items) {
		if r.set.name != "" {
			sets[r.set.name] = r.set.ranges
		}
	}
	return sets
}

// ProbeSets reports what keeps a back end from matching IP sets, if anything. It tries one in a scratch namespace.
func ProbeSets(driver ledger.Driver, family kernel.Family) error {
	if kernel.IPSet.Disabled() {
		return fmt.Errorf("CLEAT_WITHOUT withholds %s", kernel.IPSet)
	}
	tool, err := FindTool(driver, family)
	if err != nil {
		return err
	}
	return kernel.InNewNamespace(func() error {
		const name = ipset.Prefix + "PROBE"
		if _, err := ipset.Ensure(name, family, nil); err != nil {
			return err
		}
		return tool.Restore(Script{"filter": {"-A FORWARD -m set --match-set " + name + " src"}})
	})
}
