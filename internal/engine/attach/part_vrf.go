package attach

import (
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// vrfKind is the container's interface as a member of a VRF.
func vrfKind() kind {
	return kind{
		in:   func(p ledger.Parts) bool { return p.VRF != nil },
		make: func(m *making, p ledger.Parts) error { return link.JoinVRF(m.Namespace, *p.VRF) },
		remove: func(r *removal, p ledger.Parts) error {
			return r.inContainer(func(ns *kernel.Namespace) error { return link.LeaveVRF(ns, *p.VRF) })
		},
		stage: settings,
		describe: func(d *description, p ledger.Parts) {
			d.add("setting", "container", "%s is in the VRF %s, with table %d", d.record.IfName, p.VRF.Name, p.VRF.Table)
		},
	}
}
