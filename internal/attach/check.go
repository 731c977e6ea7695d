package attach

import (
	"errors"
	"fmt"

	"github.com/cleatnet/cleat/internal/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/link"
	"github.com/cleatnet/cleat/internal/shape"
)

// Check compares what the plugin made on the host with its record, and reports
// whether it has one. The container's side is the plugin's to check, against prevResult.
func (e *Engine) Check(key ledger.Key) (recorded bool, err error) {
	record, err := e.Ledger.Load(key.Tag())
	if record == nil {
		return false, err
	}
	for _, step := range record.Steps {
		if step.Plugin != e.plugin {
			continue
		} else if recorded = true; !step.Done {
			return true, fmt.Errorf("a call of %s has not finished", step.Plugin)
		}
		if err = errors.Join(err, checkHost(record, step.Parts, new(link.Survey)), e.CheckPolicy(step.Veth)); step.Firewall != nil {
			err = errors.Join(err, e.Firewall.Check(record.Tag(), *step.Firewall))
		}
	}
	return recorded, err
}

// checkHost covers all but the firewall, which is cheaper to check for many at once.
func checkHost(record *ledger.Record, parts ledger.Parts, survey *link.Survey) error {
	var faults []error
	if parts.Leases != nil {
		faults = append(faults, ipam.Check(*parts.Leases, ipam.OwnerOf(record.Key)))
	}
	if parts.DHCP != nil {
		faults = append(faults, parts.DHCP.Check())
	}
	if parts.Veth != nil {
		faults = append(faults, survey.Check(*parts.Veth), checkGuard(record))
	}
	if parts.Limit != nil {
		faults = append(faults, shape.Check(*parts.Limit))
	}
	if parts.IsolatedPort != nil {
		faults = append(faults, survey.CheckIsolated(*parts.IsolatedPort))
	}
	return errors.Join(faults...)
}
