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

// PutBackReversePath undoes LoosenReversePath.
func PutBackReversePath(names []string, book *ledger.Ledger) (err error) {
	for _, name := range names {
		on, lookErr := byName(name)
		if err = errors.Join(err, lookErr); on == nil {
			continue
		} else if record, found := reversePathFilter.recorded(on, book); found {
			err = errors.Join(err, reversePathFilter.putBack(record, book))
		}
	}
	return err
}
