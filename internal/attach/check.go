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
		if step.Plugin == e.plugin {
			recorded, err = true, errors.Join(err, e.checkStep(record, step))
		}
	}
	return recorded, err
}

func (e *Engine) checkStep(record *ledger.Record, step ledger.Step) error {
	if !step.Done {
		return fmt.Errorf("a call of %s has not finished", step.Plugin)
	}
	var faults []error
	if step.Leases != nil {
		faults = append(faults, ipam.Check(*step.Leases, ipam.OwnerOf(record.Key)))
	}
	if step.Veth != nil {
		faults = append(faults, link.CheckBridge(*step.Veth))
	}
	if step.Limit != nil {
		faults = append(faults, shape.Check(*step.Limit))
	}
	if step.Firewall != nil {
		faults = append(faults, e.Firewall.Check(record.Tag(), *step.Firewall))
	}
	return errors.Join(faults...)
}
