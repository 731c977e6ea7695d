package link

import (
	"github.com/vishvananda/netlink"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// srcValidMark makes a link's rp_filter use the packet's mark when it looks up the reverse path.
var srcValidMark = sysctlSetting("ipv4", "src_valid_mark")

// NeedsSrcValidMark reports whether a link has a strict rp_filter that ignores marks, or would if Cleat
// had not set src_valid_mark.
func NeedsSrcValidMark(name string, book *ledger.Ledger) bool {
	on, _ := byName(name)
	if on == nil || !filtersStrictly(name, kernel.IPv4) {
		return false
	}
	all, _ := kernel.LinkSysctl("ipv4", "all", srcValidMark.name).Get()
	own, _ := srcValidMark.get(on)
	return all == "0" && srcValidMark.original(on, own, book) == "0"
}

// SetSrcValidMark turns src_valid_mark on for a link, and records the change. It does nothing if the link is gone.
func SetSrcValidMark(name string, book *ledger.Ledger) error {
	on, err := byName(name)
	if on == nil {
		return err
	}
	return srcValidMark.ensure(on, "1", book)
}

// PutBackSrcValidMark undoes SetSrcValidMark.
func PutBackSrcValidMark(name string, book *ledger.Ledger) error {
	return eachSrcValidMark(book, func(on netlink.Link, record ledger.Setting) error {
		if on.Attrs().Name != name {
			return nil
		}
		return srcValidMark.putBack(record, book)
	})
}

// WithSrcValidMark lists the links on which Cleat has turned src_valid_mark on.
func WithSrcValidMark(book *ledger.Ledger) (names []string, _ error) {
	err := eachSrcValidMark(book, func(on netlink.Link, _ ledger.Setting) error {
		names = append(names, on.Attrs().Name)
		return nil
	})
	return names, err
}

func eachSrcValidMark(book *ledger.Ledger, do func(netlink.Link, ledger.Setting) error) error {
	records, err := book.Settings()
	for _, record := range records {
		if record.Name != srcValidMark.name || err != nil {
			continue
		}
		if on := srcValidMark.stillChanged(record); on != nil {
			err = do(on, record)
		}
	}
	return err
}
