package uplink

import (
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Backend is the model.Backend for the routing rules, so that they come, go and are repaired with the ports.
type Backend struct {
	host Host
	book *ledger.Ledger
	// strict has the uplinks that need srcValidMark.
	strict []string
}

// srcValidMark is a link whose strict rp_filter goes by the mark, and so passes requests as it does those for the host.
type srcValidMark string

func (s srcValidMark) Label() model.Label {
	return model.Label{Key: string(kernel.LinkSysctl("ipv4", string(s), "src_valid_mark")) + " = 1"}
}

// NewBackend returns the back end for a host as it is now.
func NewBackend(host Host, book *ledger.Ledger) *Backend {
	b := &Backend{host: host, book: book}
	for _, one := range host.Uplinks {
		// Where others route by marks, the setting would change what becomes of their packets too.
		if one.Family == kernel.IPv4 && !one.besideMarks && link.NeedsSrcValidMark(one.Link, book) {
			b.strict = append(b.strict, one.Link)
		}
	}
	return b
}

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
			containers = kernel.Alone(target.Address.Addr()) // A rule from anywhere would take requests too.
		}
		for _, one := range b.host.Uplinks {
			if one.Family != family {
				continue
			}
			if items = append(items, one.rules(containers)); family == kernel.IPv4 && slices.Contains(b.strict, one.Link) {
				items = append(items, srcValidMark(one.Link))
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
