// Package uplink routes the replies of published ports as the host routes its own, where it does that by source address.
// It finds the links concerned, and keeps the routing rules for the marks that the firewall's drivers set.
package uplink

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
)

// A mark is markBase and a number from 1 to marks, which avoids Cilium's bits.
const markBase, marks uint32 = 0x1000, 0x7f

// policiesLabel is the conntrack label that kube-network-policies gives to every connection that it allows.
// An uplink with that label would get the replies of all published ports, and the requests to Services.
const policiesLabel = 100

// Uplink is some addresses of a link, to which the same routing rules apply.
type Uplink struct {
	model.Uplink
	// bySource are those rules.
	bySource link.Rules
	// routedLinks are the links that requests are expected on, which are known even where model.Uplink takes them from any.
	routedLinks []string
	// markRules are other programs' routing rules that select by a mark.
	markRules link.Rules
}

// Host is what the host's routing rules ask for.
type Host struct {
	Uplinks []Uplink
	// Used says that it has uplinks, or routing rules for former ones.
	Used bool
}

// Read finds the uplinks. On a host with no rule for a source address, it only lists the routing rules.
func Read() (host Host, _ error) {
	if !link.SelectsBySourceOrMark() {
		return host, nil // Every call of a plugin comes here.
	}
	for _, family := range kernel.Families {
		rules, err := link.AllRules(family)
		if err != nil {
			return host, err
		}
		others := slices.DeleteFunc(slices.Clone(rules), Owns)
		uplinks, err := find(family, others)
		if err != nil {
			return host, err
		}
		host.Uplinks = append(host.Uplinks, withMarks(uplinks, others)...)
		host.Used = host.Used || len(host.Uplinks) > 0 || len(others) < len(rules)
	}
	return host, nil
}

// Marked returns the uplinks as the firewall's drivers need them.
func (h Host) Marked() (all []model.Uplink) {
	for _, one := range h.Uplinks {
		all = append(all, one.Uplink)
	}
	return all
}

// At returns the uplink that takes requests for an address from a link, if any.
func (h Host) At(name string, addr netip.Addr) (model.Uplink, bool) {
	for _, one := range h.Uplinks {
		if (len(one.Links) == 0 || slices.Contains(one.Links, name)) && slices.Contains(one.Addresses, addr) {
			return one.Uplink, true
		}
	}
	return model.Uplink{}, false
}

// find returns the uplinks in a fixed order, with no marks yet.
func find(family kernel.Family, rules link.Rules) (uplinks []Uplink, _ error) {
	bySource := slices.DeleteFunc(rules.General(), func(rule netlink.Rule) bool {
		return rule.Src == nil || rule.Invert || rule.Table == link.SteeringTable
	})
	if len(bySource) == 0 {
		return nil, nil
	}
	addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, int(family)) })
	if err != nil {
		return nil, fmt.Errorf("list %s addresses: %w", family, err)
	}
	slices.SortFunc(addresses, func(a, b netlink.Addr) int {
		return cmp.Or(cmp.Compare(a.LinkIndex, b.LinkIndex), kernel.Addr(a.IP).Compare(kernel.Addr(b.IP)))
	})
	for _, address := range addresses {
		addr := kernel.Addr(address.IP)
		own := slices.DeleteFunc(slices.Clone(bySource),
			func(rule netlink.Rule) bool { return !kernel.Prefix(rule.Src).Contains(addr) })
		if !addr.IsGlobalUnicast() ||
			!slices.ContainsFunc(own, func(rule netlink.Rule) bool { return rule.Table != unix.RT_TABLE_UNSPEC }) {
			continue
		}
		// A rule for the gateway on a link of Cleat's is meant for the containers' subnet.
		holder, _ := netlink.LinkByIndex(address.LinkIndex)
		if holder == nil || link.IsOwn(holder) {
			continue
		}
		found := Uplink{Uplink: model.Uplink{Link: holder.Attrs().Name, Family: family}, bySource: own}
		i := slices.IndexFunc(uplinks,
			func(other Uplink) bool { return other.Link == found.Link && other.routing() == found.routing() })
		if i < 0 {
			found.findLinks(holder, addr)
			i, uplinks = len(uplinks), append(uplinks, found)
		}
		uplinks[i].Addresses = slices.Compact(append(uplinks[i].Addresses, addr))
	}
	return uplinks, nil
}

// findLinks sets the links on which requests for an address arrive: the link that has the address,
// and those by which the address's own table leaves, such as a tunnel that a provider routes the address through.
func (u *Uplink) findLinks(holder netlink.Link, addr netip.Addr) {
	links, table := link.DefaultRoute(u.Family, addr, 0)
	if slices.ContainsFunc(u.bySource, func(rule netlink.Rule) bool { return rule.Table == table }) {
		u.routedLinks = links
	}
	// Nothing arrives on these, and a routing daemon may announce their addresses on any link.
	if holder.Attrs().RawFlags&unix.IFF_LOOPBACK != 0 || holder.Type() == "dummy" {
		return
	}
	if !slices.Contains(u.routedLinks, u.Link) {
		u.routedLinks = append(u.routedLinks, u.Link)
	}
	u.Links = u.routedLinks
}

// withMarks gives each uplink a mark that no other program's routing rule tells from an unmarked packet, and leaves out those
// for which there is none. The mark follows from the link's name, so that open connections keep theirs as other uplinks come
// and go.
func withMarks(uplinks []Uplink, others link.Rules) (marked []Uplink) {
	var read uint32
	var markRules link.Rules
	for _, rule := range others {
		if read |= maskOf(rule); maskOf(rule) != 0 && rule.Table != link.SteeringTable {
			markRules = append(markRules, rule)
		}
	}
	for _, one := range uplinks {
		one.Yields, one.markRules = read|model.UplinkMask, markRules
		first := crc32.ChecksumIEEE([]byte(one.Link)) % marks
		for try := range marks {
			one.Mark = markBase + 1 + (first+try)%marks
			if one.Label() != policiesLabel &&
				!slices.ContainsFunc(marked, func(other Uplink) bool { return other.Mark == one.Mark }) &&
				!slices.ContainsFunc(others, func(rule netlink.Rule) bool { return clashes(rule, one.Uplink) }) {
				marked = append(marked, one)
				break
			}
		}
	}
	return marked
}

// clashes reports whether a rule would tell an uplink's packets from unmarked ones, or is for a mark that looks like theirs.
func clashes(rule netlink.Rule, u model.Uplink) bool {
	matches := func(mark uint32) bool { return (mark^rule.Mark)&maskOf(rule) == 0 }
	return matches(u.Mark) != matches(0) || rule.Mark&model.UplinkMask == u.Mark
}

func maskOf(rule netlink.Rule) uint32 {
	if rule.Mask == nil {
		return 0
	}
	return *rule.Mask
}
