package uplink

import (
	"errors"
	"math"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Backend is the model.Backend for the routing rules, so that they come, go and are repaired with the ports.
type Backend struct {
	host Host
	book *ledger.Ledger
	// strict has the uplinks that need srcValidMark.
	strict []string
}

// srcValidMark is a link on which Cleat sets src_valid_mark. Its strict rp_filter then uses the packet's mark, and so passes
// requests for containers as it passes those for the host.
type srcValidMark string

func (s srcValidMark) Label() model.Label {
	return model.Label{Key: string(kernel.LinkSysctl("ipv4", string(s), "src_valid_mark")) + " = 1"}
}

// NewBackend returns the back end for a host as it is now.
// arrivalMarks returns the bits that other programs' firewall rules may set in the mark of a packet that arrives on a link.
func NewBackend(host Host, book *ledger.Ledger, arrivalMarks func(link string) uint32) *Backend {
	b := &Backend{host: host, book: book}
	for _, one := range host.Uplinks {
		for _, name := range one.routedLinks {
			if one.Family == kernel.IPv4 && !slices.Contains(b.strict, name) && link.NeedsSrcValidMark(name, book) &&
				!one.losesMarkedPackets(name, arrivalMarks) {
				b.strict = append(b.strict, name)
			}
		}
	}
	return b
}

// losesMarkedPackets reports whether src_valid_mark on a link could make its strict rp_filter drop other programs' packets.
// The setting has the filter look for the way back with each packet's mark. That fails for a packet which arrives
// with a mark that a routing rule leads elsewhere, such as a transparent proxy's. A mark for the host's own packets does no harm.
func (u Uplink) losesMarkedPackets(name string, arrivalMarks func(link string) uint32) bool {
	possible := sync.OnceValue(func() uint32 {
		if shape.HasForeignIngress(name) {
			return math.MaxUint32
		}
		return arrivalMarks(name)
	})
	return slices.ContainsFunc(u.markRules, func(rule netlink.Rule) bool {
		mark := rule.Mark & maskOf(rule)
		if mark == 0 { // The rule selects unmarked packets, and so treats any with a bit of its mask otherwise.
			return possible()&maskOf(rule) != 0
		}
		if possible()&mark != mark && !isCiliums(rule) {
			return false
		}
		links, _ := link.DefaultRoute(u.Family, netip.Addr{}, mark)
		return !slices.Contains(links, name)
	})
}

// isCiliums recognises the rules for the marks that Cilium sets in eBPF, where no listing shows them.
func isCiliums(rule netlink.Rule) bool { return maskOf(rule) == 0xf00 }

// Fingerprint changes whenever the same ports need other items, here or in a driver.
func (b *Backend) Fingerprint() string {
	facts := []any{b.strict}
	for _, one := range b.host.Uplinks {
		facts = append(facts, one.Uplink, one.routing())
	}
	return model.Hash(facts...)
}

// Render implements model.Backend.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	if rules.Ports == nil {
		return nil
	}
	for _, target := range rules.Ports.Targets {
		family := kernel.FamilyOf(target.Address.Addr())
		if !slices.ContainsFunc(rules.Mappings(), func(m ledger.Mapping) bool { return kernel.FamilyOf(m.HostIP) == family }) {
			continue
		}
		containers := target.Address.Masked()
		if containers.Bits() == 0 {
			containers = kernel.SingleIP(target.Address.Addr()) // A rule from anywhere would take requests too.
		}
		for _, one := range b.host.Uplinks {
			if one.Family != family {
				continue
			}
			items = append(items, one.rules(containers))
			for _, name := range one.routedLinks {
				if family == kernel.IPv4 && slices.Contains(b.strict, name) {
					items = append(items, srcValidMark(name))
				}
			}
		}
	}
	return items
}

// Unused implements model.Pruner. A container whose address has no subnet has routing rules of its own.
func (b *Backend) Unused(kept []model.Item, usage model.Usage) (unused []model.Item) {
	for _, list := range model.Only[ruleList](kept) {
		if from := kernel.Prefix(list[0].Src); from.IsSingleIP() && usage.Released[from.Addr()] {
			unused = append(unused, list)
		}
	}
	return unused
}

// Read implements model.Backend.
func (b *Backend) Read() (items []model.Item, _ error) {
	names, err := link.WithSrcValidMark(b.book)
	for _, name := range names {
		items = append(items, srcValidMark(name))
	}
	for _, family := range kernel.Families {
		lists, readErr := readRules(family)
		items, err = append(items, lists...), errors.Join(err, readErr)
	}
	return items, err
}

// Write implements model.Backend.
func (b *Backend) Write(change model.Change) (err error) {
	for _, name := range model.Only[srcValidMark](change.Remove) {
		err = errors.Join(err, link.PutBackSrcValidMark(string(name), b.book))
	}
	for _, list := range model.Only[ruleList](change.Remove) {
		err = errors.Join(err, list.remove())
	}
	for _, list := range model.Only[ruleList](change.Add) {
		err = errors.Join(err, list.add())
	}
	for _, name := range model.Only[srcValidMark](change.Add) {
		err = errors.Join(err, link.SetSrcValidMark(string(name), b.book))
	}
	return err
}
