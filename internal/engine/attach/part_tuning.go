package attach

import (
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// tuningKind is sysctls and link settings in the container.
func tuningKind() kind {
	return kind{
		in: func(p ledger.Parts) bool { return p.Tuning != nil },
		// The MAC spoof check must know a new address before the interface has it.
		prepare:  func(m *making, _ ledger.Parts) error { return m.addSpoofCheck(m.record) },
		make:     func(m *making, p ledger.Parts) error { return link.Tune(m.Namespace, *p.Tuning) },
		remove:   (*removal).untune,
		stage:    settings,
		describe: (*description).tuning,
	}
}

// untune need not be certain of the namespace, since the part identifies its interface by index and MAC address.
func (r *removal) untune(parts ledger.Parts) error {
	ns, _ := r.Enter(r.record)
	if ns == nil {
		return nil
	}
	defer ns.Close()
	return link.Untune(ns, *parts.Tuning)
}

func (d *description) tuning(parts ledger.Parts) {
	tuning := parts.Tuning
	for _, sysctl := range slices.Sorted(maps.Keys(tuning.Sysctls)) {
		d.add("setting", "container", "%s = %s", sysctl, tuning.Sysctls[sysctl])
	}
	if tuning.Index != 0 {
		d.add("setting", "container", "%s on %s", tuning.Wanted, d.record.IfName)
	}
}
