package link

import (
	"errors"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

var reversePathFilter = func() setting {
	filter := sysctlSetting("ipv4", "rp_filter")
	filter.temporary = true
	return filter
}()

// LoosenReversePath makes the rp_filter of links loose if it is strict, and records the change. It skips links that are gone.
// The kernel takes the higher of a link's value and the host's, so no other link is affected.
func LoosenReversePath(names []string, book *ledger.Ledger) (err error) {
	for _, name := range names {
		if !filtersStrictly(name, kernel.IPv4) {
			continue
		}
		on, lookErr := byName(name)
		if err = errors.Join(err, lookErr); on != nil {
			err = errors.Join(err, reversePathFilter.ensure(on, "2", book))
		}
	}
	return err
}

// PutBackReversePath undoes LoosenReversePath. The ledger names the links, since the peers that they led to may be gone by now.
func PutBackReversePath(book *ledger.Ledger) error {
	records, err := book.Settings()
	for _, record := range records {
		if record.Name == reversePathFilter.name {
			err = errors.Join(err, reversePathFilter.putBack(record, book))
		}
	}
	return err
}
