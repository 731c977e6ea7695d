package uplink

import (
	"errors"
	"slices"

	"github.com/cleatnet/cleat/internal/firewall/model"
	"github.com/cleatnet/cleat/internal/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
)

// Backend is the model.Backend for the routing rules, so that they come, go and are repaired with the ports.
type Backend struct {
	host  Host
	book  *ledger.Ledger
	items kernel.PerFamily[[]model.Item]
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
		items := b.items.Of(one.Family)
		*items = append(*items, one.rules())
		// Where others route by marks, the setting would change what becomes of their packets too.
		if one.Family == kernel.IPv4 && !one.besideMarks && link.NeedsSrcValidMark(one.Link, book) {
			*items = append(*items, srcValidMark(one.Link))
		}
	}
	return b
}

// Fingerprint changes whenever the same ports need other items, here or in a driver.
func (b *Backend) Fingerprint() string {
	return model.Hash(b.host.Marked(), model.Sum(slices.Concat(b.items.V4, b.items.V6)))
}

// Render implements model.Backend.
func (b *Backend) Render(rules model.Rules) (items []model.Item) {
	for _, family := range kernel.Families {
		if slices.ContainsFunc(rules.Mappings(), func(m ledger.Mapping) bool { return kernel.FamilyOf(m.HostIP) == family }) {
			items = append(items, *b.items.Of(family)...)
		}
	}
	return items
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
