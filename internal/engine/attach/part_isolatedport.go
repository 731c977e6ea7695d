package attach

import (
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// isolatedPortKind is a bridge port that cannot reach the bridge's other isolated ports.
func isolatedPortKind() kind {
	return kind{
		in:     func(p ledger.Parts) bool { return p.IsolatedPort != nil },
		make:   func(_ *making, p ledger.Parts) error { return link.Isolate(*p.IsolatedPort, true) },
		remove: func(_ *removal, p ledger.Parts) error { return link.Isolate(*p.IsolatedPort, false) },
		stage:  settings,
		check: func(host *hostSnapshot, _ *ledger.Record, p ledger.Parts) error {
			return host.links.CheckIsolated(*p.IsolatedPort)
		},
		repair:   func(_ *repairer, _ *ledger.Record, p ledger.Parts) error { return link.Isolate(*p.IsolatedPort, true) },
		hostLink: func(p ledger.Parts) ledger.HostLink { return *p.IsolatedPort },
		describe: func(d *description, p ledger.Parts) { d.add("setting", "host", "%s is isolated", p.IsolatedPort.Name) },
	}
}
